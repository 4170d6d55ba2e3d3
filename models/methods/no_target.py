"""What the methods for embeddings with no target share: they first learn to read the attributes."""

from typing import NamedTuple

import torch
from torch import Tensor

from infocensor.data.dataset import Dataset
from infocensor.models.methods.base import ConfigT, Method
from infocensor.models.networks.readers import Readers, train_readers
from infocensor.support.seeding import seeded


class Reading(NamedTuple):
    readers: Readers
    # For each training row, from the reader that did not learn from it.
    unseen: Tensor


def read_attributes(data: Dataset, seed: int) -> Reading:
    rows = data.rows("train")
    labels = [own.take(rows) for own in data.sensitive.values()]
    with seeded("readers", seed):
        return Reading(*train_readers(data.inputs[rows], labels, torch.tensor(data.people())[rows]))


class NoTarget(Method[ConfigT]):
    serves = ("geometry",)
    reading: Reading

    def prepare(self, data: Dataset, seed: int) -> None:
        self.reading = data.remembered(("reading", seed), lambda: read_attributes(data, seed))
