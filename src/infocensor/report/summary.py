"""A ledger as frames: a row for each attack, each model, each mean over seeds, and the limit."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from infocensor.attacks.attacker import Setting
from infocensor.data.splits import MIN_UNSEEN
from infocensor.evaluation import stored
from infocensor.evaluation.results import AttackResult
from infocensor.jobs.ledger import Entry, Ledger
from infocensor.models.methods import METHODS
from infocensor.support.errors import InputError
from infocensor.support.estimates import Runs, estimate
from infocensor.support.statistics import mean_interval, wilson_interval

# Keys that size a method's helpers or steady its arithmetic, and say little about the recipe.
_MINOR = ("kind", "hidden", "critic_hidden", "alternations", "temperature")

FORMAT_VERSION = 1
_CELL_COLUMNS = ["attack", "lr", "dropout", "weight_decay", "accuracy", "stop_accuracy", "epochs"]
# In the order of summary.csv's columns.
_FIGURES = [
    *("accuracy", "basic", "decensor", "majority", "mi_prediction", "avg_spd", "certified"),
    *("status", "task_majority", "label_only", "raw_input", "basic_chosen", "decensor_chosen"),
    *("strongest", "strongest_attack", "chosen", "chosen_attack", "chosen_low", "chosen_high"),
    *("scored_rows", "scored_groups", "test_groups", "attack", "certified_balanced"),
    *("refuted_certificate", "keeps", "exposure", "exposure_low", "exposure_high"),
    *("exposure_class", "pooled", "pooled_low", "pooled_high", "pooled_attack", "pooled_majority"),
    *("pooled_records", "certified_pooled", "too_few_people", "undeclared"),
    *("validation_accuracy", "validation_attack"),
]
# A run's hits by person, from which its errors are worked out. They stay out of summary.csv.
TALLIES = {"accuracy": "tally", "attack": "attack_tally", "raw_input": "raw_tally"}

IDENTITY = ["task", "method", "variant"]
FIGURES = ("accuracy", "basic", "decensor", "attack", "certified", "mi_prediction", "avg_spd")
# For a dataset with a group: a person's figures, from all their records.
POOLED = ("pooled", "certified_pooled")
# The number of independent rows behind each accuracy.
_ROWS = {"accuracy": "test_groups"} | dict.fromkeys(
    (*FIGURES[1:4], "strongest", "pooled", "raw_input"), "scored_groups"
)
_REFERENCES = (
    *("majority", "label_only", "task_majority", "validation_accuracy", "validation_attack"),
    *("refuted_certificate", "pooled_majority", "pooled_records"),
)
_ORIGIN = (
    *("recipe", "schedule", "profile", "data_rows", "published_data", "data_sha256", "keeps"),
    *("too_few_people", "undeclared"),
)
_POINT, _LIMITS = ["task", "lambda"], ["accuracy", "attack", "certified"]


def _pairs(keys: dict[str, Any]) -> str:
    return " ".join(f"{k}={v:g}" if isinstance(v, float) else f"{k}={v}" for k, v in keys.items())


def _training(ledger: Ledger, entry: Entry) -> dict[str, Any]:
    """Returns the model's training job. A baseline's is that of the model that it edits."""
    result = ledger.results[entry.model]
    if "schedule" in result.job:
        return result.job
    trained = (other for other in ledger.results.values() if other.job.get("kind") == "train")
    return next(other.job for other in trained if other.digest in result.inputs)


def recipe_name(ledger: Ledger, entry: Entry) -> str:
    job = ledger.results[entry.model].job
    keys = job.get("config") or job.get("baseline", {})
    # A pool's PostgreSQL gives a job's keys back in an order of its own.
    fields = METHODS[job["method"]].Config.model_fields if job.get("method") in METHODS else {}
    order = [*(field.alias or name for name, field in fields.items()), *sorted(keys)]
    named = {k: keys[k] for k in order if k not in _MINOR and keys.get(k, False) is not False}
    return _pairs(named | {"dim": _training(ledger, entry)["network"]["dim"]})


def schedule_name(ledger: Ledger, entry: Entry) -> str:
    keys = _training(ledger, entry)["schedule"]
    schedule = {k: v for k, v in keys.items() if v or k not in ("shift", "flip")}
    schedule["lr_cuts"] = "/".join(f"{cut:g}" for cut in schedule["lr_cuts"]) or "none"
    return _pairs(schedule)


def _identity(entry: Entry, split: str) -> dict[str, Any]:
    return {"task": entry.task, "method": entry.method, "seed": entry.seed, "split": split}


def _variant(entry: Entry) -> dict[str, Any]:
    return {
        key: v if isinstance(v, int | float | str) else str(v) for key, v in entry.variant.items()
    }


def attacker_name(result: Mapping[str, Any]) -> str:
    """Returns the name of one attacker within its job: its setting, if it has one."""
    if "lr" not in result:
        return str(result["attack"])
    return str(Setting(**{name: result[name] for name in Setting.model_fields}))


def attack_cells(ledger: Ledger, entry: Entry, split: str) -> list[AttackResult]:
    """Returns every attacker's result. If one is missing it raises, lest a defence look better."""
    diverged = (
        entry.encoding in ledger.results
        and ledger.results[entry.encoding].summary["status"] == "diverged"
    )
    cells: list[AttackResult] = []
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


def _attack_summaries(ledger: Ledger, entry: Entry, split: str) -> list[dict[str, Any]]:
    return [ledger.results[job].summary for job in entry.splits[split].attacks]


def _certificate_columns(ledger: Ledger, entry: Entry) -> dict[str, Any]:
    """Returns the model's certified bounds. If an attack refutes one, all are withdrawn."""
    if not entry.certificate:
        return {}
    certificate = ledger.results[entry.certificate].summary
    plain = certificate.get("upper_bound")
    balanced = certificate.get("balanced", {}).get("upper_bound")
    pooled = certificate.get("pooled", {}).get("upper_bound")
    # Only the `train` split tests its attackers on records that are new to the model.
    if "train" in entry.splits:
        counts = ledger.results[entry.splits["train"].auxiliary].summary
        # A certificate counts people. Where they have several rows, only the pooled attack does.
        one_row_each = counts.get("scored_groups") == counts["scored_rows"]
        bounds = ({"cells": plain} if one_row_each else {"pooled": pooled}) | {"balanced": balanced}
        summaries = _attack_summaries(ledger, entry, "train")
        if refuted := stored.refuted_bound(summaries, bounds, counts["scored_rows"]):
            return {"refuted_certificate": refuted}
    return {"certified": plain, "certified_balanced": balanced, "certified_pooled": pooled}


def _is_uninformative(model: dict[str, Any], entry: Entry) -> bool:
    """Returns whether a classifier's 95% interval reaches down to the majority-class baseline."""
    if model["keeps"] != "classes" or "test_groups" not in model:
        return False
    if entry.grouped and "tally" in model:
        low, _ = estimate([[model["tally"]]]).interval()
    else:
        low, _ = wilson_interval(model["accuracy"], model["test_groups"])
    return bool(low <= model["task_majority"])


def summary_row(ledger: Ledger, entry: Entry, split: str) -> dict[str, Any]:
    """Returns one model's metrics under one auxiliary split. Those that it lacks are NaN."""
    results = attack_cells(ledger, entry, split)
    model = dict(ledger.results[entry.encoding].summary)
    model.setdefault("keeps", "classes")
    if model["status"] == "ok" and _is_uninformative(model, entry):
        model["status"] = "uninformative"
    model["validation_attack"] = model.get("validation_attacks", {}).get(entry.attribute)
    fairness = model.pop("fairness", {}).get(entry.attribute, {})
    row = model | fairness | ledger.results[entry.splits[split].auxiliary].summary
    row |= _certificate_columns(ledger, entry) | stored.paper_columns(results)
    if not row.get("too_few_people"):
        row |= stored.headline_columns(results, row.get("scored_groups", row["scored_rows"]))
        row |= stored.person_columns(_attack_summaries(ledger, entry, split))
    row["undeclared"] = entry.undeclared
    names = [*_FIGURES, *TALLIES.values()]
    return {name: math.nan if row.get(name) is None else row[name] for name in names}


def refutation_of(ledger: Ledger, entry: Entry) -> str | None:
    """Returns how an attack beat this model's certificate, if one did."""
    if not (entry.certificate and "train" in entry.splits):
        return None
    bound = summary_row(ledger, entry, "train")["refuted_certificate"]
    if math.isnan(bound):
        return None
    return f"An attack refuted its certificate of {bound:.1%} for {entry.task}."


def summary_frame(ledger: Ledger) -> pd.DataFrame:
    return pd.DataFrame(
        _identity(entry, split)
        | summary_row(ledger, entry, split)
        | {"profile": ledger.profile, "data_rows": entry.data_rows}
        | {"published_data": entry.published_data, "data_sha256": entry.data_sha256}
        | {"variant": entry.variant_label, "format_version": FORMAT_VERSION}
        | {"recipe": recipe_name(ledger, entry), "schedule": schedule_name(ledger, entry)}
        | {"model_job": entry.model, "fold": entry.fold, "grouped": entry.grouped}
        | {"tuned": _pairs(entry.tuned)}
        | _variant(entry)
        for entry in ledger.entries
        for split in entry.splits
    )


def attacks_frame(ledger: Ledger) -> pd.DataFrame:
    rows = [
        _identity(entry, split)
        | {name: cell.get(name) for name in _CELL_COLUMNS}
        | {"eliminated": cell.get("eliminated", False)}
        | {"variant": entry.variant_label, "fold": entry.fold}
        for entry in ledger.entries
        for split in entry.splits
        for cell in attack_cells(ledger, entry, split)
    ]
    columns = ["task", "method", "seed", "split", *_CELL_COLUMNS, "eliminated", "variant", "fold"]
    frame = pd.DataFrame(rows, columns=columns)
    frame.attrs["format_version"] = FORMAT_VERSION
    return frame


def _by_run(runs: pd.DataFrame) -> Any:
    """Groups the rows by fold if there are several folds, and otherwise by seed."""
    return runs.groupby("fold" if runs["fold"].nunique() > 1 else "seed")


def runs_of(runs: pd.DataFrame, column: str) -> Runs:
    """Returns the hits by person behind a metric, or nothing if they were not stored."""
    name = TALLIES.get(column, "")
    if name not in runs or runs[name].isna().any():
        return []
    return [part[name].tolist() for _, part in _by_run(runs)]


def _interval(runs: pd.DataFrame, column: str) -> tuple[float, float]:
    folds = runs["fold"].nunique()
    if (runs["grouped"].any() or folds > 1) and (tallies := runs_of(runs, column)):
        low, high = estimate(tallies).interval()
        return max(low, 0.0), min(high, 1.0)
    if len(runs) > 1 or column not in _ROWS:
        means = _by_run(runs)[column].mean(skipna=False)
        # Nadeau and Bengio's allowance for the rows that folds' models share.
        wider = math.sqrt(1 + folds / (folds - 1)) if folds > 1 else 1
        return mean_interval((means.mean() + wider * (means - means.mean())).tolist())
    rate, rows = runs[column].iloc[0], runs[_ROWS[column]].iloc[0]
    return (math.nan, math.nan) if math.isnan(rate + rows) else wilson_interval(rate, rows)


def _average(runs: pd.DataFrame, also: Sequence[str]) -> dict[str, Any]:
    failed = runs.loc[runs["status"] != "ok", "status"]
    row: dict[str, Any] = dict(runs[IDENTITY].iloc[0]) | {
        "seeds": runs["seed"].nunique(),
        "folds": runs["fold"].nunique(),
        "status": failed.iloc[0] if len(failed) else "ok",
        "failed_seeds": len(failed),
    }
    for column in (*FIGURES, "strongest", *POOLED, "raw_input"):
        # A broken model leaks little, and must not be read as a good defence.
        shown = column in ("accuracy", "raw_input") or failed.empty
        row[column] = runs[column].mean(skipna=False) if shown else math.nan
        low, high = _interval(runs, column) if shown else (math.nan, math.nan)
        row |= {f"{column}_low": low, f"{column}_high": high}
    row |= {name: runs[name].mean() for name in (*_REFERENCES, *also)}
    # Any one fold may lack a class.
    return (
        row
        | dict(runs[list(_ORIGIN)].bfill().iloc[0])
        | {"model_jobs": " ".join(runs["model_job"])}
    )


def average_seeds(summary: pd.DataFrame, also: Sequence[str] = ()) -> pd.DataFrame:
    """Returns a row per model of one split. `also` names more columns to average.

    With several seeds the interval is Student's, over the seeds. With one it is Wilson's, over
    the scored rows, which leaves out the variation of training. Where people have several rows, or
    there are folds, it is that of `estimate`.
    """
    # A stored summary may be from before some columns.
    lacking = dict.fromkeys((name for name in _FIGURES if name not in summary), math.nan)
    lacking |= {} if "fold" in summary else {"fold": math.nan, "grouped": False}
    groups = summary.assign(**lacking).groupby(IDENTITY, sort=False)
    return pd.DataFrame(_average(runs, also) for _, runs in groups)


def limit_frame(ledger: Ledger) -> pd.DataFrame:
    """Returns the estimated frontier, averaged over seeds. It needs `prediction` or `tilted`."""
    # Several models share one classifier, and any of them holds it.
    holders = {entry.measure: entry for entry in ledger.entries if entry.measure}
    points = []
    for key, entry in holders.items():
        summary = ledger.results[key].summary
        unsaid = {"certified": math.nan} if entry.undeclared else {}
        if (people := summary.get("people", MIN_UNSEEN)) < MIN_UNSEEN and entry.grouped:
            unsaid = {"attack": math.nan, "certified": math.nan}
        origin = {"task": entry.task, "model_jobs": entry.model, "people": summary.get("people")}
        origin["note"] = f"{people} people are too few for a limit" if "attack" in unsaid else ""
        points += [origin | point | unsaid for point in summary.get("limit", ())]
    frame = pd.DataFrame(points, columns=[*_POINT, *_LIMITS, "model_jobs", "people", "note"])
    merged: Any = dict.fromkeys(_LIMITS, "mean") | {
        "model_jobs": " ".join,
        "people": "min",
        "note": "max",
    }
    return pd.DataFrame(frame.groupby(_POINT, sort=False, as_index=False).agg(merged))
