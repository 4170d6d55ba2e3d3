"""What the adversary holds."""

from dataclasses import dataclass

import torch
from torch import Tensor

from infocensor.data.dataset import AttackRows
from infocensor.support.errors import InputError
from infocensor.support.randomness import seeded

# As a number of records, this means all that a person has.
ALL_RECORDS = 1_000_000


@dataclass(frozen=True)
class ThreatModel:
    """The adversary is the server. It holds releases, and knows the attribute of some people.

    Attributes:
        records: How many records of one person it can link together. With None it can link none,
            and accuracy counts records. Otherwise accuracy counts people.
        releases: How many releases of each record it holds, each with fresh noise.
        known_texts: For a personal index, how many texts it knows to be in every account.
    """

    records: int | None = None
    releases: int = 1
    known_texts: int = 0

    def known_rows(self, rows: AttackRows, seed: int) -> Tensor:
        """Returns the rows of the known texts, drawn from the attacker's training rows."""
        if self.known_texts > len(rows.train):
            raise InputError(f"--known can be {len(rows.train):,} at most, for this table.")
        with seeded("known texts", seed):
            return rows.train[torch.randperm(len(rows.train))[: self.known_texts]]
