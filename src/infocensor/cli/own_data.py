"""Commands that audit a user's own data, and fit a model on it."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from infocensor.cli.shared import (
    FILE,
    FOLDER,
    CommandT,
    columns_option,
    dates_option,
    decimal_option,
    device_option,
    force_option,
    group_option,
    jobs_option,
    long_texts_option,
    plain_warnings,
    print_message,
    trust_option,
    unusual_option,
)
from infocensor.support.errors import InputError
from infocensor.support.files import check_replaceable, json_bytes, write_text


def _parse_bins(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> dict[str, Any]:
    """Parses the values of `--bins` into a number of bins, or a list of edges, per column."""
    bins: dict[str, Any] = {}
    for value in values:
        name, _equals, count_or_edges = value.rpartition("=")
        if name in bins:
            raise click.BadParameter(f"'{name}' is given twice, and can be binned in one way only")
        try:
            edges = [float(edge) for edge in count_or_edges.split(",") if edge]
            bins[name] = edges if "," in count_or_edges else int(count_or_edges)
        except ValueError:
            edges = []
        if not (name and edges):
            raise click.BadParameter(f"'{value}' is neither COL=COUNT nor COL=EDGE,EDGE,…")
    return bins


_TABLE_OPTIONS = (
    columns_option(
        "--sensitive", "A sensitive attribute. `fit` needs one, except with --personal."
    ),
    columns_option("--drop", "A column to leave out."),
    group_option("The column with each row's person id. The verdict is then per person."),
    click.option(
        "--records",
        metavar="K",
        type=int,
        help="Assume that the attacker has K records per person.  [default: all]",
    ),
    click.option(
        "--unlinked", is_flag=True, help="Assert that the server cannot link a person's records."
    ),
    click.option(
        "--bins",
        metavar="COL=N",
        multiple=True,
        callback=_parse_bins,
        help="Bin a numeric label: age=4 for quartiles, or age=30,50 for those edges.",
    ),
    click.option(
        "--budget",
        metavar="POINTS",
        type=float,
        help="The leak to allow, in percentage points over the majority-class baseline or chance.",
    ),
    click.option(
        "--metric",
        type=click.Choice(["accuracy", "balanced", "exposure"]),
        help="The metric that --budget applies to. `exposure` is the true minus the false positive "
        "rate, at 1% false positives.  [default: all three]",
    ),
    click.option(
        "--releases",
        metavar="K",
        default=1,
        help="Assume that each record is sent K times, with fresh noise.",
    ),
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
        help="With no --group: whether near-identical rows are different people, or copies of one.",
    ),
    click.option("--text", metavar="COL", help="Embed this column's texts with --backbone."),
    click.option(
        "--source-text",
        metavar="COL",
        help="The text that each ready embedding was made from, to measure how many of its words "
        "can be recovered. It is no feature.",
    ),
    click.option("--image", metavar="COL", help="Embed the images at this column's paths."),
    click.option(
        "--backbone", metavar="NAME", help="A pretrained model: a Hugging Face name, or a folder."
    ),
    click.option(
        "--prompt",
        help="The prefix for each text: the name of one of the backbone's prompts, or the prefix "
        "itself.  [default: the backbone's prompt for documents]",
    ),
    long_texts_option,
    click.option(
        "--image-size",
        metavar="PIXELS",
        type=int,
        help="The side length that images are resized to.  [default: the backbone's own]",
    ),
    click.option(
        "--known",
        metavar="M",
        default=0,
        help="For a personal model: assume that the server knows M texts of every account.",
    ),
    click.option(
        "--queries",
        metavar="FILE",
        help="With no target: real queries, on which to measure recall@10.",
    ),
    click.option("--seed", type=click.IntRange(min=0), default=0, show_default=True),
    decimal_option,
    dates_option,
    device_option,
    jobs_option,
    click.option("--json", "as_json", is_flag=True, help="Print JSON in place of the summary."),
)


def table_options(command: CommandT) -> CommandT:
    """Adds the options that `audit` and `fit` share to a command."""
    for option in reversed(_TABLE_OPTIONS):
        command = option(command)
    return command


def _risk_gate(flag: str, attack: str) -> Callable[[CommandT], CommandT]:
    text = f"The points that an attacker may gain over chance at {attack}."
    return click.option(flag, metavar="POINTS", type=float, help=text)


@click.command()
@click.argument("file")
@click.option(
    "--target",
    metavar="COL",
    help="The task label, to compare the leak with what the label alone reveals.",
)
@table_options
@click.option(
    "--model", metavar="DIR", type=FOLDER, help="Audit this model. FILE then holds its raw inputs."
)
@click.option(
    "--reference", metavar="FILE", help="Without --model: the same rows before censoring."
)
@_risk_gate("--max-text-recovery", "recovering a text's words, in F1")
@_risk_gate("--max-matching", "picking the record that was sent from a list")
@_risk_gate("--max-linking", "linking a record to its person")
@_risk_gate("--max-membership", "detecting the model's training people, in AUC")
@click.option("--show-words", is_flag=True, help="Put examples of recovered words in the report.")
@click.option("--certified", is_flag=True, help="Pass the budget only with a certificate.")
@click.option(
    "--all-new", is_flag=True, help="Assert that the model was trained on none of these rows."
)
@columns_option("--constant", "Assert that this input is blank or constant in deployment too.")
@unusual_option
@click.option("--keyed", is_flag=True, help="Attack keyed noise, with --group as the person's id.")
@click.option(
    "--min-accuracy", metavar="PERCENT", type=float, help="Also require this task accuracy."
)
@trust_option
@click.option(
    "--attacker",
    "attackers",
    metavar="CLASS",
    multiple=True,
    help="Add your own attacker, as FILE.py:Class.",
)
@click.option("--confidence", type=float, default=0.95, show_default=True)
@click.option("--html", type=FILE, help="Also write a self-contained page with plots.")
def audit(
    file: str, as_json: bool, html: Path | None, sensitive: tuple[str, ...], **options: Any
) -> None:
    """Measure what a server can learn from the representation in FILE.

    It infers attributes, recovers words, matches records, links people and detects training
    people, as far as the input allows each.

    With --budget, a --max option or --min-accuracy, the exit status is 0 if it passes, 1 if it
    fails, and 3 if it cannot tell.
    """
    from infocensor.auditing.api import audit as run
    from infocensor.auditing.render import audit_html, audit_text, check_page_path
    from infocensor.serving.folder import record_refutation
    from infocensor.serving.model import load
    from infocensor.support.runtime import tune_process
    from infocensor.tables.shards import holds

    inputs = filter(None, (file, options["reference"], options["queries"]))
    if html and any(holds(source, html) for source in inputs):
        raise InputError(f"{html} is the input itself. Give another name to --html.")
    if html:
        check_page_path(html)
    tune_process()
    folder, trust_code = options.pop("model"), options.pop("trust_code")
    model = load(folder, trust_code=trust_code) if folder else None
    with plain_warnings():
        result = run(
            file, list(dict.fromkeys(sensitive)), model=model, progress=print_message, **options
        )
        if folder and model and result.errors:
            record_refutation(folder, model.encoder_hash, result.errors[0])
    click.echo(json_bytes(result.to_dict()).rstrip() if as_json else audit_text(result))
    if html:
        write_text(html, audit_html(result))
    sys.exit(result.exit_code)


@click.command()
@click.argument("file")
@click.option(
    "--target",
    metavar="COL",
    help="The column to predict. Without one, each row's nearest neighbours are preserved.",
)
@click.option(
    "--task",
    type=click.Choice(["classification", "regression"]),
    help="How to treat a numeric target.  [default: inferred from its values]",
)
@columns_option(
    "--features", "An input column.  [default: an embedding if there is one, or else all]"
)
@table_options
@click.option(
    "--out", metavar="DIR", type=FOLDER, required=True, help="The folder to save the model in."
)
@click.option(
    "--method",
    help="`infocensor` sends a noisy vector, `tilted` only a class, and `auto` picks the better of "
    "the two. The others are prediction, standard, adversarial, tiprdc, vae, noise, leace, or "
    "FILE.py:Class.  [default: auto for a target of classes, unless --strength, --recipe or --dim "
    "is given; otherwise infocensor; with no target, geometry]",
)
@click.option(
    "--recipe",
    help="For infocensor: `authors` uses the estimator of the paper's authors, and no warm-up.  "
    "[default: default]",
)
@click.option(
    "--strength", type=float, help="The method's privacy weight λ.  [default: searched for]"
)
@click.option(
    "--max-accuracy-loss",
    metavar="POINTS",
    type=float,
    help="The accuracy that may be lost against an undefended model, in percentage points. It must "
    "hold on held-out rows.  [default: the search aims at 1.25]",
)
@click.option(
    "--min-neighbours",
    metavar="PERCENT",
    type=float,
    help="With no target: the share of each row's ten nearest neighbours to keep (recall@10).",
)
@click.option("--personal", is_flag=True, help="With --group: give each person a secret rotation.")
@click.option(
    "--certified",
    is_flag=True,
    help="With no target: send only a centroid, which allows a certificate.",
)
@click.option(
    "--centroids",
    metavar="N",
    type=click.IntRange(2, 256),
    help="The number of centroids for --certified.  [default: up to 32, by the number of rows]",
)
@click.option("--query-prompt", help="As --prompt, for queries.  [default: the backbone's own]")
@columns_option(
    "--probe", "With no target: a label for a linear probe of the release. Training never sees it."
)
@columns_option("--categorical", "Read this column as categories, even if it holds numbers.")
@columns_option("--numeric", "Read this column as numbers, even if they have leading zeros.")
@click.option("--epochs", type=click.IntRange(min=1), help="[default: by the table's size]")
@click.option(
    "--dim",
    type=click.IntRange(1, 4096),
    help="The representation's dimension.  [default: 16 or more; with no target, searched for]",
)
@click.option("--verbose", is_flag=True, help="Also print every trial, and the audit in full.")
@force_option
def fit(
    file: str,
    out: Path,
    force: bool,
    as_json: bool,
    verbose: bool,
    sensitive: tuple[str, ...],
    **options: Any,
) -> None:
    """Train a censored model on the table in FILE, and audit it on held-out rows.

    If no model reaches the goal, or the model is of no use, it is still saved, but the exit status
    is 1.
    """
    from infocensor.fitting.api import fit as run
    from infocensor.fitting.fit_report import FitReport
    from infocensor.serving.folder import MODEL_FILES, REPORT
    from infocensor.support.runtime import tune_process
    from infocensor.tables.shards import holds

    check_replaceable(out, MODEL_FILES, force)
    if holds(out, file):
        raise InputError(f"{file} lies inside {out}, which would be replaced. Move it out first.")
    tune_process()
    with plain_warnings():
        model = run(
            file, sensitive=list(dict.fromkeys(sensitive)), progress=print_message, **options
        )
    model.save(out, force=force)
    if model.report is None:
        return print_message(f"Saved the model in {out}.")
    report = FitReport.read(model.report)
    click.echo(model.report_files[REPORT].rstrip() if as_json else report.text(verbose=verbose))
    print_message(f"Saved the model in {out}, with audit.html and tradeoff.png.")
    sys.exit(0 if report.goal_met else 1)


@click.command()
@click.argument("name", type=click.Choice(["adult", "speeches"]))
def example(name: str) -> None:
    """Download real sample data, and write it into this folder as NAME.csv.

    `adult` is a census table, with income as a task and sex or race to hide. `speeches` has
    sentences from political speeches, with the party to hide.
    """
    from infocensor.data.examples import write_example

    click.echo(write_example(name, Path()))


COMMANDS = (example, audit, fit)
