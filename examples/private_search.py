"""A search over each person's own notes, in FAISS. docs/private-search.md explains it.

INFOCENSOR_NOISE_KEY=… python examples/private_search.py RELEASE notes.csv AUTHOR "a query"

RELEASE is the export of a personal model. The notes have the columns id, author and text.
It needs the export's requirements.txt, and faiss-cpu.
"""

import csv
import os
import runpy
import sys
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import faiss
import numpy as np


class Server:
    """It holds rotated vectors and their ids, and never a text or a key."""

    def __init__(self) -> None:
        # One for each person: vectors that were rotated differently cannot be compared.
        self.indexes: dict[str, Any] = {}

    def put(self, person: str, ids: list[int], vectors: np.ndarray) -> None:
        if person not in self.indexes:
            self.indexes[person] = faiss.IndexIDMap(faiss.IndexFlatIP(vectors.shape[1]))
        self.delete(person, ids)
        self.indexes[person].add_with_ids(vectors, np.array(ids))

    def delete(self, person: str, ids: list[int]) -> None:
        self.indexes[person].remove_ids(np.array(ids))

    def search(self, person: str, query: np.ndarray, count: int) -> list[int]:
        _, (found,) = self.indexes[person].search(query, count)
        return [int(note) for note in found if note >= 0]


class Device:
    """One person's. It has their notes and their own key, which is of no use for anyone else."""

    def __init__(self, client: Mapping[str, Any], server: Server, person: str, key: str) -> None:
        self.client, self.server, self.person, self.key = client, server, person, key
        self.notes: dict[int, str] = {}

    def _released(self, texts: list[str], *, query: bool = False) -> Any:
        return self.client["encode_texts"](texts, key=self.key, query=query)

    def save(self, notes: Mapping[int, str]) -> None:
        """Adds these notes, or replaces those that were edited."""
        self.notes |= notes
        self.server.put(self.person, list(notes), self._released(list(notes.values())))

    def delete(self, note: int) -> None:
        del self.notes[note]
        self.server.delete(self.person, [note])

    def search(self, query: str, count: int = 5) -> list[str]:
        found = self.server.search(self.person, self._released([query], query=True), count)
        return [self.notes[note] for note in found]

    def change_key(self, key: str) -> None:
        """If a key is lost or changed, the vectors find nothing, and the notes are sent again."""
        self.key = key
        self.save(self.notes)


def devices(release: str, notes: str, backend_key: str) -> dict[str, Device]:
    """Each author's device, with their notes in one server's index."""
    client, server = runpy.run_path(str(Path(release, "client.py"))), Server()
    written: dict[str, dict[int, str]] = defaultdict(dict)
    with Path(notes).open(encoding="utf-8-sig", newline="") as file:
        for row in csv.DictReader(file):
            written[row["author"]][int(row["id"])] = row["text"]
    made = {}
    for author, theirs in written.items():
        # The backend that signs people in holds this key. The search server must not.
        made[author] = Device(client, server, author, client["person_key"](backend_key, author))
        made[author].save(theirs)
    return made


if __name__ == "__main__":
    if len(sys.argv) != 5:
        sys.exit(__doc__)
    release, notes, author, query = sys.argv[1:]
    device = devices(release, notes, os.environ["INFOCENSOR_NOISE_KEY"])[author]
    print(*device.search(query), sep="\n")
