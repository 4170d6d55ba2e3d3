"""From a ledger to its two data frames: a row per model and split, and a row per attack."""

import math
from typing import Any

import pandas as pd

from infocensor.attacks.scoring import Cell, ranked
from infocensor.jobs.ledger import Entry, Ledger
from infocensor.report.naming import recipe_name, schedule_name
from infocensor.support.errors import InputError
from infocensor.support.intervals import wilson_interval

FORMAT_VERSION = 1
PAPER_ATTACKS = ("basic", "decensor")
_CELL_COLUMNS = ["attack", "lr", "dropout", "weight_decay", "accuracy", "stop_accuracy", "epochs"]
_FIGURES = [
    "accuracy",
    "basic",
    "decensor",
    "majority",
    "mi_prediction",
    "avg_spd",
    "certified",
    "status",
    "task_majority",
    "label_only",
    "raw_input",
    "basic_chosen",
    "decensor_chosen",
    "strongest",
    "strongest_attack",
    "chosen",
    "chosen_attack",
    "chosen_low",
    "chosen_high",
    "scored_rows",
    "scored_groups",
    "test_groups",
    "attack",
    "certified_balanced",
    "refuted_certificate",
    "keeps",
]


def _identity(entry: Entry, split: str) -> dict[str, Any]:
    return {"task": entry.task, "method": entry.method, "seed": entry.seed, "split": split}


def _variant(entry: Entry) -> dict[str, Any]:
    return {
        key: v if isinstance(v, int | float | str) else str(v) for key, v in entry.variant.items()
    }


def attack_cells(ledger: Ledger, entry: Entry, split: str) -> list[Cell]:
    """Every planned cell, or an error: a maximum over fewer would flatter the defence."""
    diverged = (
        entry.encoding in ledger.results
        and ledger.results[entry.encoding].summary["status"] == "diverged"
    )
    cells: list[Cell] = []
    for key in entry.job_keys():
        result = ledger.results.get(key)
        if result is None or (
            not diverged
            and len(result.summary.get("cells", ())) < len(result.job.get("settings", ()))
        ):
            raise InputError(
                f"Results are missing for {entry.name} (job {key}). "
                "Run `dvc repro --force attack`, or the sweep, again to compute them."
            )
        if key in entry.splits[split].attacks:
            cells += result.summary["cells"]
    return cells


def _chosen(cells: list[Cell], rows: int) -> Cell:
    """The headline attack. A ledger of 0.2.0 stored no intervals, so its `rows` give one."""
    for cell in ranked(cells):
        return (
            dict(zip(("low", "high"), wilson_interval(cell["accuracy"], rows), strict=True)) | cell
        )
    return {}


def _refuted(ledger: Ledger, entry: Entry, certified: float | None) -> bool:
    """Whether an attack's interval lies above the bound. Only `train` scores on new records."""
    if certified is None or "train" not in entry.splits:
        return False
    # Where people have several rows, the attack counts rows and the certificate people.
    scored = ledger.results[entry.splits["train"].auxiliary].summary
    low = _chosen(attack_cells(ledger, entry, "train"), scored["scored_rows"]).get("low", 0)
    return bool(low > certified and scored.get("scored_groups") == scored["scored_rows"])


def summary_row(ledger: Ledger, entry: Entry, split: str) -> dict[str, Any]:
    cells = attack_cells(ledger, entry, split)
    model = dict(ledger.results[entry.encoding].summary)
    model.setdefault("keeps", "classes")
    fairness = model.pop("fairness", {}).get(entry.attribute, {})
    row = model | fairness | ledger.results[entry.splits[split].auxiliary].summary
    if entry.certificate:
        certificate = ledger.results[entry.certificate].summary
        row["certified"] = certificate.get("upper_bound")
        row["certified_balanced"] = certificate.get("balanced", {}).get("upper_bound")
        if _refuted(ledger, entry, row["certified"]):
            row |= {"refuted_certificate": row["certified"]}
            row |= {"certified": None, "certified_balanced": None}
    rows = row.get("scored_groups", row["scored_rows"])
    for attack in PAPER_ATTACKS:
        own = [cell for cell in cells if cell["attack"] == attack]
        row[attack] = max((cell["accuracy"] for cell in own), default=None)
        row[f"{attack}_chosen"] = _chosen(own, rows).get("accuracy")
    if cells:
        strongest = max(cells, key=lambda cell: cell["accuracy"])
        row |= {"strongest": strongest["accuracy"], "strongest_attack": strongest["attack"]}
    if chosen := _chosen(cells, rows):
        row |= {"chosen": chosen["accuracy"], "chosen_attack": chosen["attack"]}
        row |= {"chosen_low": chosen["low"], "chosen_high": chosen["high"]}
    # Without validation rows, as in the paper, only the scored rows can choose.
    row["attack"] = row.get("chosen", row.get("strongest"))
    return {name: math.nan if row.get(name) is None else row[name] for name in _FIGURES}


def summary_frame(ledger: Ledger) -> pd.DataFrame:
    return pd.DataFrame(
        _identity(entry, split)
        | summary_row(ledger, entry, split)
        | {"profile": ledger.profile, "data_rows": entry.data_rows}
        | {"published_data": entry.published_data, "data_sha256": entry.data_sha256}
        | {"variant": entry.variant_label, "format_version": FORMAT_VERSION}
        | {"recipe": recipe_name(ledger, entry), "schedule": schedule_name(ledger, entry)}
        | {"model_job": entry.model}
        | _variant(entry)
        for entry in ledger.entries
        for split in entry.splits
    )


def attacks_frame(ledger: Ledger) -> pd.DataFrame:
    rows = [
        _identity(entry, split)
        | {name: cell.get(name) for name in _CELL_COLUMNS}
        | {"variant": entry.variant_label}
        for entry in ledger.entries
        for split in entry.splits
        for cell in attack_cells(ledger, entry, split)
    ]
    frame = pd.DataFrame(
        rows, columns=["task", "method", "seed", "split", *_CELL_COLUMNS, "variant"]
    )
    frame.attrs["format_version"] = FORMAT_VERSION
    return frame
