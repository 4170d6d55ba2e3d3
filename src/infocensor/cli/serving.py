"""Commands that put a stored model to use."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, cast

import click

from infocensor.cli.shared import (
    FILE,
    FOLDER,
    columns_option,
    dates_option,
    decimal_option,
    device_option,
    force_option,
    group_option,
    jobs_option,
    long_option,
    plain_warnings,
    tell,
    trust_option,
    unusual_option,
)
from infocensor.support.errors import reject_unused_options

_replace_option = click.option(
    "--force",
    is_flag=True,
    help="Replace --out even if it is no earlier output of this kind. In a folder, also remove the "
    "outputs of shards that are gone.",
)
_leak_option = click.option(
    "--accept-leak",
    is_flag=True,
    help="Use a model that failed its audit, or ids or an order of rows that leak an attribute.",
)


@click.command()
@click.argument("model", metavar="DIR", type=FOLDER)
@click.argument("file")
@click.option(
    "--out",
    required=True,
    help="A .parquet, .csv or .tsv file, or a folder or URL for a file a shard.",
)
@click.option("--pool", help="Send the shards to this work pool.")
@click.option("--store", metavar="URL", help="For --pool.  [default: the project's compute.store]")
@click.option(
    "--id",
    "id_column",
    metavar="COL",
    help="Copy this column to the output, whose rows are then ordered by a hash of it.",
)
@group_option("Whose each row is, which gives its key. It is copied to the output too.")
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
@unusual_option
@click.option("--query", is_flag=True, help="The texts are queries, and get that prompt.")
@long_option
@decimal_option
@dates_option
@device_option
@jobs_option
@trust_option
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
    reject_unused_options(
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

            return run_on_pool(tasks, client, model, trust_code, pool, store)

        rows = encode_shards(client, file, out, options, force, run, tell)
    else:
        with computing(device, jobs):
            rows = encode_file(client, file, Path(out), force=force, **options)
    if client.stochastic and options["seed"] is not None:
        tell("Warning: whoever guesses the seed can subtract the noise. No certificate holds.")
    elif client.stochastic and options["id_column"] and options["noise_key"] is None:
        tell(f"The noise is keyed by {local_key_file()}. Other machines need {KEY_VARIABLE}.")
    tell(f"Wrote {rows:,} rows to {out}.")


@click.command()
@click.argument("model", metavar="DIR", type=FOLDER)
@click.argument("file")
@click.option(
    "--out", type=FILE, help="A .parquet, .csv or .tsv file.  [default: CSV on standard output]"
)
@click.option("--id", "id_column", metavar="COL", help="Copy this column to the output.")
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
        tell(f"Wrote {predict_file(model, file, out, id_column, force):,} rows to {out}.")


@click.command()
@click.argument("model", metavar="DIR", type=FOLDER)
@click.option("--out", metavar="DIR", type=FOLDER, required=True)
@click.option(
    "--audit", type=FILE, help="JSON from `audit --model --json`, for the card.  [default: fit's]"
)
@trust_option
@_leak_option
@force_option
def export(model: Path, out: Path, audit: Path | None, trust_code: bool, **options: bool) -> None:
    """Package both halves: an ONNX client, an MLflow model of the head, and a model card."""
    from infocensor.auditing.findings import read_audit
    from infocensor.exporting.package import export_model
    from infocensor.serving.model import load

    opened = load(model, trust_code=trust_code)
    with plain_warnings():
        export_model(opened, out, audit=read_audit(audit) if audit else None, **options)
    tell(f"Wrote {out}. Its MODEL_CARD.md says how to run each half.")


COMMANDS = (encode, predict, export)
