"""A model's folder: its files, the checks that none was changed, and what speaks against it."""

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

FORMAT_VERSION = 4
RECORD, ENCODER, HEAD = "model.json", "encoder.safetensors", "head.safetensors"
TRAINING_ROWS, BACKBONE = "training_rows.safetensors", "backbone.safetensors"
REPORT, REPORT_VERSION = "report.json", 4
REPORT_FILES = (REPORT, "audit.html", "tradeoff.png")
# Written beside a finished model when an attack beats its certificate.
REFUTATION, REFUTATION_VERSION = "refuted.json", 1
MODEL_FILES = (RECORD, ENCODER, HEAD, TRAINING_ROWS, BACKBONE, REFUTATION, *REPORT_FILES)
# How `fit` words a defence that is worse than none. Version 3 kept that fact only in these words.
WORSE_THAN_NONE = "It LEAKS MORE THAN the undefended model"

# A file's name to its content.
ReadFile = Callable[[str], bytes]


class ClientRecord(Schema):
    """The part of model.json that a client needs to read its rows."""

    # By input column, the share of rows that lacked its commonest value.
    variety: dict[str, float] = {}
    sha256: dict[str, str] = {}
    # How it missed its budget, leaked more than no defence, or had its certificate refuted.
    known_leak: str | None = None


def model_folder(path: Path) -> Path:
    """The pipeline keeps a folder per seed; with one seed, their parent will do."""
    recover(path)
    seeds = [] if (path / RECORD).exists() else list(path.glob("seed-*"))
    return seeds[0] if len(seeds) == 1 else path


def folder_reader(folder: Path) -> ReadFile:
    def read(name: str) -> bytes:
        if not (folder / name).is_file():
            raise InputError(f"{folder} has no {name}. Give a model folder with all of its files.")
        return (folder / name).read_bytes()

    return read


def checked(read: ReadFile, name: str, record: ClientRecord, source: object) -> bytes:
    content = read(name)
    if hashlib.sha256(content).hexdigest() != record.sha256.get(name):
        raise InputError(f"{source}/{name} is damaged: its hash is not the one in {RECORD}.")
    return content


def checksum_of(document: dict[str, Any]) -> str:
    """A hash of model.json. It lies in the head's file, which no text editor can change."""
    return content_hash(document | {"sha256": {**document["sha256"], HEAD: None}})


def checksum_holds(read: ReadFile) -> bool | None:
    """None for a model of version 1, which has no seal."""
    # The library reads a file's metadata only from a path.
    head = read(HEAD)
    header = json.loads(head[8 : 8 + int.from_bytes(head[:8], "little")])
    seal = header.get("__metadata__", {}).get(RECORD)
    return bool(seal == checksum_of(json.loads(read(RECORD)))) if seal else None


def audit_failure(audit: dict[str, Any]) -> str | None:
    """What an audit's JSON holds against a model: a refuted certificate, or a budget not passed."""
    if audit.get("errors"):
        return str(audit["errors"][0])
    sections = audit["attributes"] | (
        {"the attributes together": j} if (j := audit["joint"]) else {}
    )
    budget = audit["budget"]
    for name, found in sections.items():
        if found["verdict"] in ("leaks", "inconclusive"):
            return f"Its verdict on {name} is `{found['verdict']}`, at a budget of {budget:g}."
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


def leak_beside(folder: Path, record: dict[str, Any]) -> str | None:
    """Returns a known leak that the model's `record`, from model.json, does not hold."""
    if (file := folder / REFUTATION).is_file():
        refutation = parse_versioned(file.read_bytes(), REFUTATION_VERSION, file)
        if refutation.get("model") == record["sha256"][ENCODER]:
            return f"{refutation['reason']} This is recorded in {file}."
    if (version := record["format_version"]) < 4 and (file := folder / REPORT).is_file():
        report = parse_versioned(file.read_bytes(), REPORT_VERSION, file)
        if leak := _leak_in_old_report(report, version):
            return leak
    # `dvc pull` does not bring refuted.json to artifacts/*/*/seed-N, but brings the summary.
    summary = folder.resolve().parent.parent.parent.parent / "reports" / "summary.csv"
    if (folder / "result.json").is_file() and summary.is_file():
        key = json.loads((folder / "result.json").read_bytes())["key"]
        for row in csv.DictReader(summary.read_text("utf-8").splitlines()):
            if row.get("model_job") == key and row.get("refuted_certificate"):
                return f"An attack refuted its certificate for {row['task']}: see {summary.name}."
    return None


def refuse_leak(leak: str | None, accepted: bool) -> None:
    if leak and not accepted:
        raise InputError(
            f"This model did not pass its audit. {leak} Fit it again. To use it all the same, "
            "pass --accept-leak, or accept_leak=True in Python."
        )
