"""Commands for people's own data."""

import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import click

from infocensor.support.errors import InputError, refuse_idle
from infocensor.support.files import check_replaceable, json_bytes, write_text

CommandT = TypeVar("CommandT", bound=Callable[..., Any])

_FILE = click.Path(dir_okay=False, path_type=Path)
_FOLDER = click.Path(file_okay=False, path_type=Path)
_force_option = click.option(
    "--force", is_flag=True, help="Replace what an earlier run wrote to --out."
)
_replace_option = click.option(
    "--force", is_flag=True, help="Replace --out even if it is no earlier output of this kind."
)
_leak_option = click.option(
    "--accept-leak",
    is_flag=True,
    help="Use a model that did not pass its budget, or an id that tells the attribute.",
)
_trust_option = click.option(
    "--trust-code", is_flag=True, help="Run the code of a model whose network is a user's own."
)
_long_option = click.option(
    "--long-texts",
    type=click.Choice(["cut", "parts"]),
    help="For a text past the backbone's length: cut it, or embed it in parts and take their mean.",
)
_id_option = click.option(
    "--id", "id_column", metavar="COL", help="Copy this column to the output."
)


def _parse_bins(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> dict[str, Any]:
    bins: dict[str, Any] = {}
    for value in values:
        name, _equals, wanted = value.rpartition("=")
        try:
            edges = [float(edge) for edge in wanted.split(",") if edge]
            bins[name] = edges if "," in wanted else int(wanted)
        except ValueError:
            edges = []
        if not (name and edges):
            raise click.BadParameter(f"'{value}' is neither COL=COUNT nor COL=EDGE,EDGE,…")
    return bins


decimal_option = click.option(
    "--decimal",
    type=click.Choice([".", ","]),
    help="The decimal mark, for a file that has two readings.",
)


def columns_option(name: str, meaning: str, **options: Any) -> Callable[[CommandT], CommandT]:
    text = f"{meaning} Repeat it for several."
    return click.option(name, metavar="COL", multiple=True, help=text, **options)


_unusual_option = columns_option("--unusual", "Vouch that this input's unit and scale are meant.")
_device_option = click.option(
    "--device", type=click.Choice(["auto", "cpu", "cuda"]), help="[default: a GPU if there is one]"
)
_jobs_option = click.option(
    "--jobs", type=click.IntRange(min=1), help="The cores to use.  [default: torch's threads]"
)
_TABLE_OPTIONS = (
    columns_option("--sensitive", "An attribute to hide. Only `fit --personal` can do without."),
    columns_option("--drop", "A column to leave out."),
    click.option("--group", metavar="COL", help="A person's id. The verdict is then for a person."),
    click.option(
        "--records", metavar="K", type=int, help="Judge K records of a person.  [default: all]"
    ),
    click.option("--unlinked", is_flag=True, help="Vouch that the server cannot link records."),
    click.option(
        "--bins",
        metavar="COL=N",
        multiple=True,
        callback=_parse_bins,
        help="Bin a numeric label: age=4 for quartiles, or age=30,50 for those edges.",
    ),
    click.option("--budget", metavar="POINTS", type=float, help="The leak over a blind guess."),
    click.option(
        "--metric",
        type=click.Choice(["accuracy", "balanced", "exposure"]),
        help="What the budget is in.  [default: it must hold in all three]",
    ),
    click.option("--releases", metavar="K", default=1, help="Judge K releases of one record."),
    click.option(
        "--missing",
        metavar="WORD",
        multiple=True,
        callback=lambda _, __, words: words or None,
        help="A word or number that means 'no value'. Repeat it for several, or give '' for none.  "
        "[default: NA, null, ? and the like]",
    ),
    click.option(
        "--equal-rows",
        type=click.Choice(["people", "copies"]),
        help="With no --group: whether alike rows are different people, or copies of one.",
    ),
    click.option("--text", metavar="COL", help="Embed this column's texts with --backbone."),
    click.option("--image", metavar="COL", help="Embed the images at this column's paths."),
    click.option("--backbone", metavar="NAME", help="A Hugging Face name, or a folder."),
    click.option(
        "--prompt", help="Before each text: its name, or itself.  [default: a document's]"
    ),
    _long_option,
    click.option("--image-size", metavar="PIXELS", type=int, help="[default: the backbone's own]"),
    click.option(
        "--known",
        metavar="M",
        default=0,
        help="For a personal model: the server knows M texts of every account.",
    ),
    click.option(
        "--queries", metavar="FILE", help="With no target: real queries, to measure what they find."
    ),
    click.option("--seed", type=click.IntRange(min=0), default=0, show_default=True),
    decimal_option,
    _device_option,
    _jobs_option,
    click.option("--json", "as_json", is_flag=True, help="Print JSON in place of the summary."),
)


def table_options(command: CommandT) -> CommandT:
    for option in reversed(_TABLE_OPTIONS):
        command = option(command)
    return command


def _tell(message: object, *_: object) -> None:
    from infocensor.support.text import printable

    click.echo(printable(message), err=True)


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Shows each of the library's warnings once, as a line, whatever Python's filters say."""
    tell_once = cache(_tell)
    with warnings.catch_warnings():
        warnings.filterwarnings("always", category=UserWarning)
        warnings.showwarning = lambda message, *_, **__: tell_once(f"Warning: {message}")
        yield


@click.command()
@click.argument("file")
@click.option("--target", metavar="COL", help="The task label, to compare with what it gives away.")
@table_options
@click.option("--model", metavar="DIR", type=_FOLDER, help="FILE holds this model's raw inputs.")
@click.option("--reference", metavar="FILE", help="The same rows before censoring, with no model.")
@click.option("--certified", is_flag=True, help="Pass the budget only with a certificate.")
@click.option("--all-new", is_flag=True, help="Vouch that the model has seen none of these rows.")
@columns_option("--constant", "Vouch that deployed rows lack this input too.")
@_unusual_option
@click.option("--keyed", is_flag=True, help="Attack keyed noise, with --group as the person's id.")
@click.option("--min-accuracy", metavar="PERCENT", type=float, help="The task must reach this too.")
@_trust_option
@click.option("--attacker", "attackers", metavar="CLASS", multiple=True, help="Add FILE.py:Class.")
@click.option("--confidence", type=float, default=0.95, show_default=True)
@click.option("--html", type=_FILE, help="Also write a self-contained page with plots.")
def audit(
    file: str, as_json: bool, html: Path | None, sensitive: tuple[str, ...], **options: Any
) -> None:
    """How much does the representation in FILE leak?

    With --budget or --min-accuracy it is a gate: exit 1 if it fails, 3 if that cannot be told,
    else 0.
    """
    from infocensor.auditing.api import audit as run
    from infocensor.auditing.render import audit_html, audit_text, is_audit_page
    from infocensor.serving.model import load
    from infocensor.support.runtime import tune_process
    from infocensor.tables.shards import holds

    given = filter(None, (file, options["reference"], options["queries"]))
    if html and any(holds(source, html) for source in given):
        raise InputError(f"{html} is the input itself. Give another name to --html.")
    if html and html.exists() and html.stat().st_size and not is_audit_page(html):
        raise InputError(f"{html} exists, and is no audit's page. Give another name to --html.")
    tune_process()
    trust_code = options.pop("trust_code")
    options["model"] = options["model"] and load(options["model"], trust_code=trust_code)
    with plain_warnings():
        found = run(file, list(dict.fromkeys(sensitive)), progress=_tell, **options)
    click.echo(json_bytes(found.to_dict()).rstrip() if as_json else audit_text(found))
    if html:
        write_text(html, audit_html(found))
    sys.exit(found.exit_code)


@click.command()
@click.argument("file")
@click.option("--target", metavar="COL", help="What to predict. With none, neighbours are kept.")
@click.option(
    "--task",
    type=click.Choice(["classification", "regression"]),
    help="For a target of numbers.  [default: by its values]",
)
@columns_option("--features", "An input.  [default: an embedding if there is one, or else all]")
@table_options
@click.option("--out", metavar="DIR", type=_FOLDER, required=True, help="Where the model goes.")
@click.option(
    "--method",
    help="`tilted` sends only a class, and leaks least. Or prediction, standard, adversarial, "
    "tiprdc, vae, noise, leace, or FILE.py:Class.  "
    "[default: infocensor; with no target, geometry]",
)
@click.option(
    "--recipe",
    help="For infocensor: `authors` takes their estimator and no warm-up.  [default: default]",
)
@click.option("--strength", type=float, help="The method's λ.  [default: searched for]")
@click.option(
    "--max-accuracy-loss",
    metavar="POINTS",
    type=float,
    help="It must hold on held-out rows.  [default: the search aims at 1.5]",
)
@click.option(
    "--min-neighbours",
    metavar="PERCENT",
    type=float,
    help="With no target: keep this share of ten neighbours.",
)
@click.option("--personal", is_flag=True, help="With --group: give each person a secret rotation.")
@click.option("--certified", is_flag=True, help="With no target: send a centroid, with a bound.")
@click.option(
    "--centroids",
    metavar="N",
    type=click.IntRange(2, 256),
    help="For --certified.  [default: up to 32, by the rows]",
)
@click.option("--query-prompt", help="As --prompt, for queries.  [default: the backbone's own]")
@columns_option("--probe", "With no target: a label to score the release on, unseen in training.")
@columns_option("--categorical", "Read it as categories, even if it holds numbers.")
@columns_option("--numeric", "Read it as numbers, even if they have leading zeros.")
@click.option("--dates", type=click.Choice(["day-first", "month-first"]), help="For 01/02/2024.")
@click.option("--epochs", type=click.IntRange(min=1), help="[default: by the table's size]")
@click.option(
    "--dim",
    type=click.IntRange(1, 4096),
    help="The representation's width.  [default: 16 or more; with no target, searched for]",
)
@_force_option
def fit(
    file: str, out: Path, force: bool, as_json: bool, sensitive: tuple[str, ...], **options: Any
) -> None:
    """Train a censored model on the table in FILE, and audit it on held-out rows.

    If no model reaches the goal, or the model is of no use, it is saved and the exit status is 1.
    """
    from infocensor.fitting.api import fit as run
    from infocensor.fitting.fit_report import FitReport
    from infocensor.serving.folder import MODEL_FILES, REPORT
    from infocensor.support.runtime import tune_process

    check_replaceable(out, MODEL_FILES, force)
    if Path(file).resolve().is_relative_to(out.resolve()):
        raise InputError(f"{file} lies inside {out}, which would be replaced. Move it out first.")
    tune_process()
    with plain_warnings():
        model = run(file, sensitive=list(dict.fromkeys(sensitive)), progress=_tell, **options)
    model.save(out, force=force)
    if model.report is None:
        return _tell(f"Saved the model in {out}.")
    report = FitReport.read(model.report)
    click.echo(model.report_files[REPORT].rstrip() if as_json else report.text())
    _tell(f"Saved the model in {out}, with audit.html and tradeoff.png.")
    sys.exit(0 if report.goal_met else 1)


@click.command()
@click.argument("model", metavar="DIR", type=_FOLDER)
@click.argument("file")
@click.option(
    "--out",
    required=True,
    help="A .parquet, .csv or .tsv file, or a folder or URL for a file a shard.",
)
@click.option("--pool", help="Send the shards to this work pool.")
@click.option("--store", metavar="URL", help="For --pool.  [default: the project's compute.store]")
@_id_option
@click.option(
    "--group", metavar="COL", help="Whose each row is, which gives its key. It is copied too."
)
@click.option(
    "--seed", type=click.IntRange(min=0), help="For tests only: it lets others remove the noise."
)
@click.option(
    "--noise-key",
    metavar="KEY",
    help="The secret behind a personal model's rotations, or with --id behind the noise.  "
    "[default: INFOCENSOR_NOISE_KEY; for noise, else one that is made for this machine]",
)
@columns_option("--constant", "Vouch that this input is meant to be blank.")
@_unusual_option
@click.option("--query", is_flag=True, help="The texts are queries, and get that prompt.")
@_long_option
@decimal_option
@_device_option
@_jobs_option
@_trust_option
@_leak_option
@_replace_option
@plain_warnings()
def encode(model: Path, file: str, out: str, trust_code: bool, force: bool, **options: Any) -> None:
    """The client's half: write the released representation of each row of FILE."""
    from infocensor.serving.noise import local_key_file
    from infocensor.serving.streaming import encode_file, open_client
    from infocensor.support.keys import KEY_VARIABLE
    from infocensor.support.runtime import computing

    # Not through click, which takes an empty variable for none.
    if options["noise_key"] is None:
        options["noise_key"] = os.environ.get(KEY_VARIABLE)
    client = open_client(model, file, trust_code=trust_code)
    pool, store, device, jobs = map(options.pop, ("pool", "store", "device", "jobs"))
    by_shard = out.endswith("/") or Path(out).is_dir() or not Path(out).suffix
    refuse_idle(
        ("--pool", pool and not by_shard, "a folder as --out"),
        ("--store", store and not pool, "--pool"),
        ("A URL as --out", "://" in out and not by_shard, "a folder's name, which ends in /"),
        ("--device", device and pool, "this machine, not --pool"),
        ("--jobs", jobs and pool, "this machine, not --pool"),
    )
    if by_shard:
        from infocensor.serving.batch import encode_shards
        from infocensor.serving.shard_processes import run_here
        from infocensor.serving.shard_task import ShardTask

        def run(tasks: list[ShardTask], key: str | None) -> Iterable[tuple[int, list[str]]]:
            if not pool:
                return run_here(tasks, client, (model, trust_code, key), device, jobs)
            from infocensor.pipelines.encoding import run_on_pool

            return run_on_pool(tasks, model, trust_code, pool, store)

        rows = encode_shards(client, file, out, options, force, run, _tell)
    else:
        with computing(device, jobs):
            rows = encode_file(client, file, Path(out), force=force, **options)
    if client.stochastic and options["seed"] is not None:
        _tell("Warning: whoever guesses the seed can subtract the noise. No certificate holds.")
    elif client.stochastic and options["id_column"] and options["noise_key"] is None:
        _tell(f"The noise is keyed by {local_key_file()}. Other machines need {KEY_VARIABLE}.")
    _tell(f"Wrote {rows:,} rows to {out}.")


@click.command()
@click.argument("model", metavar="DIR", type=_FOLDER)
@click.argument("file")
@click.option(
    "--out", type=_FILE, help="A .parquet, .csv or .tsv file.  [default: CSV on standard output]"
)
@_id_option
@click.option("--typed", is_flag=True, expose_value=False, help="In the target's type, as always.")
@_replace_option
@plain_warnings()
def predict(model: Path, file: str, out: Path | None, id_column: str | None, force: bool) -> None:
    """The server's half: predict from the representations in FILE, with the head alone."""
    from infocensor.serving.streaming import predict_chunks, predict_file
    from infocensor.tables.writer import write_delimited

    if out is None:
        # Whatever the console's encoding, or an id would not leave as it came.
        cast(Any, sys.stdout).reconfigure(encoding="utf-8")
        ids = [id_column] if id_column else []
        write_delimited(predict_chunks(model, file, id_column, ids), sys.stdout, ",")
    else:
        _tell(f"Wrote {predict_file(model, file, out, id_column, force):,} rows to {out}.")


@click.command()
@click.argument("model", metavar="DIR", type=_FOLDER)
@click.option("--out", metavar="DIR", type=_FOLDER, required=True)
@click.option(
    "--audit", type=_FILE, help="JSON from `audit --model --json`, for the card.  [default: fit's]"
)
@_trust_option
@_leak_option
@_force_option
def export(model: Path, out: Path, audit: Path | None, trust_code: bool, **options: bool) -> None:
    """Package both halves: an ONNX client, an MLflow model of the head, and a model card."""
    from infocensor.auditing.findings import read_audit
    from infocensor.exporting.package import export_model
    from infocensor.serving.model import load

    opened = load(model, trust_code=trust_code)
    with plain_warnings():
        export_model(opened, out, audit=read_audit(audit) if audit else None, **options)
    _tell(f"Wrote {out}. Its MODEL_CARD.md says how to run each half.")


COMMANDS = (audit, fit, encode, predict, export)
