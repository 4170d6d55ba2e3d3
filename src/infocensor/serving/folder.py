"""A model's folder: its files, their integrity checks, and any record of a known leak."""

import csv
import hashlib
import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from infocensor.data.schema import Schema
from infocensor.support.errors import InputError
from infocensor.support.files import json_bytes, parse_versioned, recover, write_bytes
from infocensor.support.fingerprints import content_hash
from infocensor.support.spec import added_later

FORMAT_VERSION = 4
RECORD, ENCODER, HEAD = "model.json", "encoder.safetensors", "head.safetensors"
TRAINING_ROWS, BACKBONE = "training_rows.safetensors", "backbone.safetensors"
REPORT, REPORT_VERSION = "report.json", 4
REPORT_FILES = (REPORT, "audit.html", "tradeoff.png")
# Written beside a finished model when an attack beats its certificate.
REFUTATION, REFUTATION_VERSION = "refuted.json", 1
MODEL_FILES = (RECORD, ENCODER, HEAD, TRAINING_ROWS, BACKBONE, REFUTATION, *REPORT_FILES)
# How `fit` reports a defence that is worse than none. Version 3 stored that only as this text.
WORSE_THAN_NONE = "It LEAKS MORE THAN the undefended model"

# Takes a file's name, and returns its content.
ReadFile = Callable[[str], bytes]


class ClientRecord(Schema):
    """The part of model.json that a client needs to read its rows."""

    # By input column, the share of rows that lacked its commonest value.
    variety: dict[str, float] = {}
    sha256: dict[str, str] = {}
    # Says how the model missed its budget, leaked more than no defence, or had its certificate
    # refuted.
    known_leak: str | None = None
    # How many records of one person the audit in `fit` covered, if it assumed a limit.
    audited_records: int | None = added_later(None)


def model_folder(path: Path) -> Path:
    """Returns the folder that holds model.json, after recovering from any interrupted write.

    The pipeline keeps a folder for each seed. If there is only one, `path` may be its parent.
    """
    recover(path)
    seeds = [] if (path / RECORD).exists() else list(path.glob("seed-*"))
    return seeds[0] if len(seeds) == 1 else path


def folder_reader(folder: Path) -> ReadFile:
    """Returns a function that reads a file of the model by name, and refuses a missing one."""

    def read(name: str) -> bytes:
        if not (folder / name).is_file():
            raise InputError(f"{folder} has no {name}. Give a model folder with all of its files.")
        return (folder / name).read_bytes()

    return read


def read_verified(read: ReadFile, name: str, record: ClientRecord, source: object) -> bytes:
    """Returns a file's content, after checking it against its hash in model.json."""
    content = read(name)
    if hashlib.sha256(content).hexdigest() != record.sha256.get(name):
        raise InputError(f"{source}/{name} is damaged: its hash is not the one in {RECORD}.")
    return content


def checksum_of(document: dict[str, Any]) -> str:
    """Returns the checksum of the content of model.json.

    It is stored in the head's binary file, out of a text editor's reach. It therefore leaves out
    that file's own hash.
    """
    return content_hash(document | {"sha256": {**document["sha256"], HEAD: None}})


def checksum_holds(read: ReadFile) -> bool | None:
    """Returns whether model.json matches its checksum, or None for version 1, which has none."""
    # The safetensors library reads metadata only from a path, so the header is parsed here.
    head = read(HEAD)
    header = json.loads(head[8 : 8 + int.from_bytes(head[:8], "little")])
    stored = header.get("__metadata__", {}).get(RECORD)
    return bool(stored == checksum_of(json.loads(read(RECORD)))) if stored else None


def audit_failure(audit: dict[str, Any]) -> str | None:
    """Returns why a model failed this audit (given as its JSON), or None if it did not.

    A model fails if its certificate was refuted, or if a verdict is `leaks` or `inconclusive`.
    """
    if audit.get("errors"):
        return str(audit["errors"][0])
    sections = dict(audit["attributes"])
    if audit["joint"]:
        sections["the attributes together"] = audit["joint"]
    budget = audit["budget"]
    for name, section in sections.items():
        if section["verdict"] in ("leaks", "inconclusive"):
            return f"Its verdict on {name} is `{section['verdict']}`, at a budget of {budget:g}."
    for name, risk in audit.get("risks", {}).items():
        if risk["verdict"] in ("leaks", "inconclusive"):
            return f"Its verdict on the risk `{name}` is `{risk['verdict']}`."
    return None


def refutation_file(encoder_hash: str, reason: str) -> bytes:
    """Returns the content of refuted.json."""
    return json_bytes(
        {"format_version": REFUTATION_VERSION, "model": encoder_hash, "reason": reason}
    )


def record_refutation(path: Path, encoder_hash: str, reason: str) -> None:
    """Writes into a model's folder that its certificate was refuted, where `encode` sees it."""
    file = model_folder(path) / REFUTATION
    try:
        write_bytes(file, refutation_file(encoder_hash, reason))
    except OSError as error:
        warnings.warn(
            f"{file} cannot be written ({error.strerror}), so `encode` will not know that this "
            "model's certificate was refuted. Take the model out of use.",
            stacklevel=2,
        )


def _leak_in_old_report(report: dict[str, Any], version: int) -> str | None:
    """Returns the failure that a model of an earlier version recorded only in its report."""
    conclusion: str = report["conclusion"]
    if WORSE_THAN_NONE in conclusion:
        return conclusion[conclusion.index(WORSE_THAN_NONE) :]
    if version < 3 and conclusion.startswith(("NO MODEL met", "NOT CERTIFIED")):
        return conclusion
    return audit_failure(report["audit"]) if version < 3 else None


def leak_from_other_files(folder: Path, record: dict[str, Any]) -> str | None:
    """Returns a known leak that is recorded outside model.json, whose content is `record`.

    It looks in refuted.json, in an older model's report, and in the pipeline's summary.
    """
    if (file := folder / REFUTATION).is_file():
        refutation = parse_versioned(file.read_bytes(), REFUTATION_VERSION, file)
        if refutation.get("model") == record["sha256"][ENCODER]:
            return f"{refutation['reason']} This is recorded in {file}."
    version, file = record["format_version"], folder / REPORT
    if version < 4 and file.is_file():
        report = parse_versioned(file.read_bytes(), REPORT_VERSION, file)
        if leak := _leak_in_old_report(report, version):
            return leak
    # `dvc pull` does not restore refuted.json in artifacts/*/*/seed-N, but it restores the summary.
    summary = folder.resolve().parent.parent.parent.parent / "reports" / "summary.csv"
    if (folder / "result.json").is_file() and summary.is_file():
        key = json.loads((folder / "result.json").read_bytes())["key"]
        for row in csv.DictReader(summary.read_text("utf-8").splitlines()):
            if row.get("model_job") == key and row.get("refuted_certificate"):
                return f"An attack refuted its certificate for {row['task']}: see {summary.name}."
    return None


def refuse_leak(leak: str | None, accepted: bool) -> None:
    """Raises an InputError if the model has a known leak that the user has not accepted."""
    if leak and not accepted:
        raise InputError(
            f"This model did not pass its audit. {leak} Fit it again. To use it all the same, "
            "pass --accept-leak, or accept_leak=True in Python."
        )
