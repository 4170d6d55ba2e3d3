"""Tasks that training never saw, learnt from a release by a linear model."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from infocensor.data.dataset import Dataset
from infocensor.models.layers import minimise
from infocensor.support.errors import InputError
from infocensor.tables.frames import find_column
from infocensor.tables.labels import (
    Labels,
    Missing,
    check_classes,
    clean_labels,
    encode_labels,
    sort_classes,
)
from infocensor.tables.selection import Selection
from infocensor.training.evaluation import hit_rate, majority_rate

MIN_LABELS, MAX_ROWS = 100, 20_000


def read_probes(chosen: Selection, names: Sequence[str], missing: Missing) -> dict[str, Labels]:
    """A row with no label has the code -1."""
    found = {}
    for name in (find_column(chosen.whole, name, chosen.source) for name in names):
        if name in chosen.sensitive:
            raise InputError(f"'{name}' is to be hidden, so it cannot be a probe.")
        column = clean_labels(chosen.whole[name], missing)
        check_classes(column.dropna(), chosen.source)
        if column.notna().sum() < MIN_LABELS:
            raise InputError(f"The probe '{name}' needs {MIN_LABELS} labelled rows.")
        found[name] = encode_labels(column, sort_classes(column.dropna().unique()))
    return found


def _labelled(data: Dataset, labels: Labels, role: str) -> Tensor:
    rows = data.rows(role)
    return rows[labels.codes[rows] >= 0]


def blind_probe(data: Dataset, labels: Labels) -> float:
    return majority_rate(labels.codes[_labelled(data, labels, "test")])


def probe_accuracy(released: Tensor, data: Dataset, labels: Labels) -> float:
    """Of a logistic regression on the training rows' directions, scored on the test rows."""
    known, test = _labelled(data, labels, "train"), _labelled(data, labels, "test")
    known = known[:: 1 + len(known) // MAX_ROWS]
    unit = normalize(released - released[known].mean(0), dim=1)
    weight = torch.zeros(unit.shape[1], len(labels.classes), requires_grad=True)
    bias, inputs, codes = (
        torch.zeros(len(labels.classes), requires_grad=True),
        unit[known],
        labels.codes[known],
    )
    minimise(
        lambda: (
            cross_entropy(inputs @ weight + bias, codes) + weight.square().sum() / (4 * len(codes))
        ),
        [weight, bias],
    )
    return hit_rate((unit[test] @ weight + bias).argmax(1), labels.codes[test])
