"""Embeddings on disk, by the hash of what was embedded, so that training embeds nothing twice."""

import os
import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path

from platformdirs import user_cache_path

from infocensor.support.defaults import means_off
from infocensor.support.errors import InputError
from infocensor.support.fingerprints import content_hash, library_version

VARIABLE = "INFOCENSOR_CACHE"
_LIBRARIES = ("torch", "transformers", "sentence_transformers", "tokenizers")
_announce: ContextVar[Callable[[str], None] | None] = ContextVar("announce", default=None)


def library_versions() -> list[str | None]:
    return list(map(library_version, _LIBRARIES))


@contextmanager
def keeping_embeddings(tell: Callable[[str], None]) -> Iterator[None]:
    """They are uncensored, so they are kept only inside this block, which says where."""
    token = _announce.set(cache(tell))
    try:
        yield
    finally:
        _announce.reset(token)


class EmbeddingCache:
    """Of one backbone, in a folder that is its owner's alone."""

    def __init__(self, backbone: object | None) -> None:
        named, tell = os.environ.get(VARIABLE, ""), _announce.get()
        self.path: Path | None = None
        if backbone is not None and tell and not means_off(named):
            base = Path(named).expanduser() if named else user_cache_path("infocensor")
            folder = (base / "embeddings").absolute()
            self.path = folder / f"{content_hash([backbone, library_versions()])}.sqlite"
            tell(f"Uncensored embeddings are kept in {folder}. {VARIABLE}=off keeps none.")

    @contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        try:
            if self.path:
                self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
                self.path.touch(0o600)
            with closing(sqlite3.connect(self.path or ":memory:", timeout=60)) as db, db:
                db.execute("CREATE TABLE IF NOT EXISTS known (hash BLOB PRIMARY KEY, vector BLOB)")
                yield db
        except (OSError, sqlite3.Error) as error:
            raise InputError(
                f"The embedding cache {self.path} cannot be used ({error}). Delete it, or set "
                f"{VARIABLE} to another folder or to 'off'."
            ) from None

    def find(self, hashes: Sequence[bytes]) -> dict[bytes, bytes]:
        with self._opened() as db:
            query = "SELECT hash, vector FROM known WHERE hash = ?"
            return dict(pair for digest in hashes for pair in db.execute(query, (digest,)))

    def add(self, vectors: Mapping[bytes, bytes]) -> None:
        with self._opened() as db:
            db.executemany("INSERT OR IGNORE INTO known VALUES (?, ?)", vectors.items())
