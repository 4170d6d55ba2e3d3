"""Embeddings on disk, by the hash of what was embedded, so that nothing is embedded twice."""

import os
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from platformdirs import user_cache_path

from infocensor.support.errors import InputError

VARIABLE = "INFOCENSOR_CACHE"


class EmbeddingCache:
    """Of one backbone. It holds uncensored embeddings, so its folder is its owner's alone."""

    def __init__(self, key: str | None) -> None:
        named = os.environ.get(VARIABLE)
        folder = (Path(named) if named else user_cache_path("infocensor")) / "embeddings"
        self.path = None if key is None or named == "off" else folder / f"{key}.sqlite"

    @contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        try:
            if self.path:
                self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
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
            return dict(pair for own in hashes for pair in db.execute(query, (own,)))

    def add(self, vectors: Mapping[bytes, bytes]) -> None:
        with self._opened() as db:
            db.executemany("INSERT OR IGNORE INTO known VALUES (?, ?)", vectors.items())
