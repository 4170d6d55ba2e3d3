"""The progress of a running training. It lies in the store, where any machine can follow it."""

import time
from collections.abc import Callable
from pathlib import PurePosixPath

from pydantic import ValidationError

from infocensor.jobs.store import Store
from infocensor.support.spec import Spec

History = list[dict[str, float]]


class Progress(Spec):
    """A training's finished epochs. Times are in seconds since 1970."""

    format_version: int = 1
    started: float
    updated: float
    device: str
    history: History = []
    epoch_times: tuple[float, ...] = ()


def _name(key: str) -> str:
    return f"checkpoints/{key}.json"


def read_progress(store: Store, key: str) -> Progress | None:
    """Returns what an unfinished job last reported, or None."""
    try:
        return Progress.model_validate_json(store.read(_name(key)) or b"")
    except ValidationError:
        return None


def keys_in_progress(store: Store) -> set[str]:
    """Returns the keys of the trainings that have begun and not finished. Some may have died."""
    names = map(PurePosixPath, store.listing("checkpoints"))
    return {name.stem for name in names if name.suffix == ".json"}


class ProgressWriter:
    """Writes one job's progress to the store, and passes it to `listener`."""

    def __init__(
        self,
        store: Store,
        key: str,
        device: str,
        listener: Callable[[Progress], None] | None,
        *,
        resumes: bool,
    ) -> None:
        self._store, self._key, self._listener = store, key, listener
        earlier, now = read_progress(store, key) if resumes else None, time.time()
        self.latest = earlier or Progress(started=now, updated=now, device=device)
        self._has_written = earlier is not None

    def write(self, history: History | None = None) -> None:
        """Reports the metrics of all finished epochs, or without them that the job has begun."""
        now = time.time()
        history = self.latest.history if history is None else history
        times = (*self.latest.epoch_times, *[now] * len(history))[: len(history)]
        changes = {"updated": now, "history": history, "epoch_times": times}
        self.latest, self._has_written = self.latest.model_copy(update=changes), True
        self._store.write(_name(self._key), self.latest.model_dump_json().encode())
        if self._listener:
            self._listener(self.latest)

    def remove(self) -> None:
        """Deletes the progress, once the job's result is stored."""
        if self._has_written:
            self._store.remove(_name(self._key))
