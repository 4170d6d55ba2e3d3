"""Commands that use a stored model: `encode`, `predict` and `export`."""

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
    long_texts_option,
    plain_warnings,
    print_message,
    trust_option,
    unusual_option,
)
from infocensor.support.errors import reject_unused_options

_replace_option = click.option(
    "--force",
    is_flag=True,
    help="Replace --out even if this command did not write it. In a folder, also remove the "
    "outputs of input shards that no longer exist.",
)
_leak_option = click.option(
    "--accept-leak",
    is_flag=True,
    help="Proceed even if the model failed its audit, or the ids or row order leak an attribute.",
)


@click.command()
@click.argument("model", metavar="DIR", type=FOLDER)
@click.argument("file")
@click.option(
    "--out",
    required=True,
    help="A .parquet, .csv or .tsv file, or a folder or URL that gets one file per input shard.",
)
@click.option("--pool", help="Send the shards to this work pool.")
@click.option(
    "--store",
    metavar="URL",
    help="The job store for --pool.  [default: the project's compute.store]",
)
@click.option(
    "--id",
    "id_column",
    metavar="COL",
    help="Copy this column to the output, whose rows are then ordered by a hash of it.",
)
@group_option(
    "The column with each row's person id, from which their key is derived. It is copied to the "
    "output too."
)
@click.option(
    "--seed", type=click.IntRange(min=0), help="For tests only: it lets others remove the noise."
)
@click.option(
    "--noise-key",
    metavar="KEY",
    help="The secret key for a personal model's rotations, or with --id for the noise.  "
    "[default: INFOCENSOR_NOISE_KEY; for noise, else one that is made for this machine]",
)
@columns_option("--constant", "Assert that this input is meant to be blank.")
@unusual_option
@click.option("--query", is_flag=True, help="Embed the texts as queries, with the query prompt.")
@long_texts_option
@decimal_option
@dates_option
@device_option
@jobs_option
@trust_option
@_leak_option
@_replace_option
@plain_warnings()
def encode(model: Path, file: str, out: str, trust_code: bool, force: bool, **options: Any) -> None:
    """Write the released representation of each row of FILE. This is the client's half."""
    from infocensor.serving.noise import local_key_file
    from infocensor.serving.streaming import encode_file, open_client
    from infocensor.support.keys import KEY_VARIABLE
    from infocensor.support.runtime import computing

    # The variable is read here, because click would treat an empty one as unset.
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
        from infocensor.serving.shard_processes import run_locally
        from infocensor.serving.shard_task import ShardTask

        def run(tasks: list[ShardTask], key: str | None) -> Iterable[tuple[int, list[str]]]:
            if not pool:
                return run_locally(tasks, client, (model, trust_code, key), device, jobs)
            from infocensor.pipelines.encoding import run_on_pool

            return run_on_pool(tasks, client, model, trust_code, pool, store)

        rows = encode_shards(client, file, out, options, force, run, print_message)
    else:
        with computing(device, jobs):
            rows = encode_file(client, file, Path(out), force=force, **options)
    if client.stochastic and options["seed"] is not None:
        print_message(
            "Warning: whoever guesses the seed can subtract the noise. No certificate holds."
        )
    elif client.stochastic and options["id_column"] and options["noise_key"] is None:
        print_message(
            f"The noise is keyed by {local_key_file()}. Other machines need {KEY_VARIABLE}."
        )
    print_message(f"Wrote {rows:,} rows to {out}.")


@click.command()
@click.argument("model", metavar="DIR", type=FOLDER)
@click.argument("file")
@click.option(
    "--out", type=FILE, help="A .parquet, .csv or .tsv file.  [default: CSV on standard output]"
)
@click.option("--id", "id_column", metavar="COL", help="Copy this column to the output.")
@click.option(
    "--typed",
    is_flag=True,
    expose_value=False,
    help="Has no effect: predictions always have the target's type.",
)
@_replace_option
@plain_warnings()
def predict(model: Path, file: str, out: Path | None, id_column: str | None, force: bool) -> None:
    """Predict from the representations in FILE, with the head alone. This is the server's half."""
    from infocensor.serving.streaming import predict_chunks, predict_file
    from infocensor.tables.writer import write_delimited

    if out is None:
        # Whatever the console's encoding, or an id would not leave as it came.
        cast(Any, sys.stdout).reconfigure(encoding="utf-8")
        ids = [id_column] if id_column else []
        write_delimited(predict_chunks(model, file, id_column, ids), sys.stdout, ",")
    else:
        print_message(f"Wrote {predict_file(model, file, out, id_column, force):,} rows to {out}.")


@click.command()
@click.argument("model", metavar="DIR", type=FOLDER)
@click.option("--out", metavar="DIR", type=FOLDER, required=True)
@click.option(
    "--audit",
    type=FILE,
    help="The output of `audit --model --json`, for the model card.  "
    "[default: the audit from `fit`]",
)
@trust_option
@_leak_option
@force_option
def export(model: Path, out: Path, audit: Path | None, trust_code: bool, **options: bool) -> None:
    """Package both halves: an ONNX client, an MLflow model of the head, and a model card."""
    from infocensor.auditing.findings import read_audit
    from infocensor.exporting.package import export_model
    from infocensor.serving.model import load

    loaded = load(model, trust_code=trust_code)
    with plain_warnings():
        export_model(loaded, out, audit=read_audit(audit) if audit else None, **options)
    print_message(f"Wrote {out}. Its MODEL_CARD.md says how to run each half.")


COMMANDS = (encode, predict, export)
