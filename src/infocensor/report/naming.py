"""Short names for how a model was made, from the record of its job."""

from typing import Any

from infocensor.jobs.ledger import Entry, Ledger

# Keys that size a method's helpers or steady its arithmetic, and say little about the recipe.
_MINOR = ("kind", "hidden", "critic_hidden", "alternations", "temperature")


def _pairs(keys: dict[str, Any]) -> str:
    return " ".join(f"{k}={v:g}" if isinstance(v, float) else f"{k}={v}" for k, v in keys.items())


def _training(ledger: Ledger, entry: Entry) -> dict[str, Any]:
    """The model's training job. A baseline's is that of the standard model that it edits."""
    result = ledger.results[entry.model]
    if "schedule" in result.job:
        return result.job
    trained = (other for other in ledger.results.values() if other.job.get("kind") == "train")
    return next(other.job for other in trained if other.digest in result.inputs)


def recipe_name(ledger: Ledger, entry: Entry) -> str:
    job = ledger.results[entry.model].job
    keys = job.get("config") or job.get("baseline", {})
    named = {key: value for key, value in keys.items() if key not in _MINOR and value is not False}
    return _pairs(named | {"dim": _training(ledger, entry)["network"]["dim"]})


def schedule_name(ledger: Ledger, entry: Entry) -> str:
    keys = _training(ledger, entry)["schedule"]
    schedule = {k: v for k, v in keys.items() if v or k not in ("shift", "flip")}
    schedule["lr_cuts"] = "/".join(f"{cut:g}" for cut in schedule["lr_cuts"]) or "none"
    return _pairs(schedule)
