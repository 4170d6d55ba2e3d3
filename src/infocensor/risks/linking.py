"""Linking: the server holds some people's records, and asks whose a new record is.

It learns a metric from other people, in which one person's records lie close together.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import normalize

from infocensor.attacks.attacker import attacker_view
from infocensor.data.dataset import AttackRows
from infocensor.evaluation.exposure import FALSE_POSITIVE_RATE
from infocensor.evaluation.results import AttackResult
from infocensor.evaluation.selection import select_headline
from infocensor.models.release import Release
from infocensor.risks.results import NotTested, Risk, RiskResult
from infocensor.support.randomness import seeded
from infocensor.support.statistics import wilson_interval

CANDIDATES, MIN_PEOPLE_TO_LINK, MAX_PEOPLE = 100, 20, 1500
# Each person's new record is drawn this many times.
ROUNDS = 5

# Scores each new record (a row) against each person (a column), from the mean and the number of
# that person's known records.
Similarity = Callable[[Tensor, Tensor, Tensor], Tensor]


class _Linked(NamedTuple):
    """One attacker's results on some people."""

    top_one: float
    true_positive_rate: float
    people: int
    records: int


def _cosine(new: Tensor, means: Tensor, counts: Tensor) -> Tensor:
    return normalize(new, dim=1) @ normalize(means, dim=1).T


def _means(features: Tensor, person: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the mean and the number of each person's rows. People are numbered from zero."""
    counts = person.bincount()
    sums = features.new_zeros(len(counts), features.shape[1]).index_add_(0, person, features)
    return sums / counts[:, None], counts


def _attackers(
    releases: Release, train: Tensor, people: Tensor
) -> dict[str, tuple[Tensor, Similarity]]:
    """Returns each attacker's features of all rows, and its similarity."""
    sent = releases.unscaled()
    attackers: dict[str, tuple[Tensor, Similarity]] = {
        "cosine": (normalize(sent, dim=1), _cosine),
        "centred cosine": (sent - sent[train].mean(0), _cosine),
    }
    person = people[train].unique(return_inverse=True)[1]
    if (freedom := len(train) - int(person.max()) - 1) < 2:
        return attackers
    features = attacker_view(Release(releases.once()), train, whiten=True)(
        torch.arange(len(people))
    )
    residuals = features[train] - _means(features[train], person)[0][person]
    within, axes = torch.linalg.eigh((residuals.T @ residuals / freedom).double())
    # The total variance is one in every direction, and what is not within people is between them.
    within = within.float().clamp(1e-4, 1)
    between = ((1 - within) / within).clamp_min(1e-3)
    features = features @ axes.float() / within.sqrt()

    def likelihood(new: Tensor, means: Tensor, counts: Tensor) -> Tensor:
        """Returns the log likelihood under probabilistic linear discriminant analysis."""
        uncertainty = between / (1 + counts[:, None] * between)
        expected, precision = counts[:, None] * uncertainty * means, 1 / (1 + uncertainty)
        constant = (expected.square() * precision - precision.log()).sum(1)
        in_population = (new.square() / (1 + between)).sum(1, keepdim=True)
        distances = new.square() @ precision.T - 2 * new @ (expected * precision).T + constant
        return torch.sub(in_population, distances) / 2

    return attackers | {
        "whitened cosine": (features, _cosine),
        "learnt cosine": (features * (between / (1 + between)) ** 0.25, _cosine),
        "likelihood": (features, likelihood),
    }


def _chance_of_first_place(ahead: Tensor, people: int) -> Tensor:
    """Returns the chance that a random set of candidates holds none of the people `ahead`."""
    drawn = torch.arange(min(CANDIDATES, people) - 1)
    return ((people - 1 - ahead[:, None] - drawn).clamp_min(0) / (people - 1 - drawn)).prod(1)


def _link(
    features: Tensor, similarity: Similarity, rows: Tensor, people: Tensor, records: int | None
) -> _Linked:
    """Links one record of each person among `rows` to up to `records` of their others."""
    person = people[rows].unique(return_inverse=True)[1]
    count, top_one, true_positives = int(person.max()) + 1, [], []
    for _ in range(ROUNDS):
        order = torch.randperm(len(rows))
        place = torch.tensor(
            pd.Series(person[order]).groupby(person[order].numpy()).cumcount().to_numpy()
        )
        new = order[place == 0]
        known = order[(place > 0) & (place <= (records or len(rows)))]
        means, counts = _means(features[rows[known]], person[known])
        scores = similarity(features[rows[new[person[new].argsort()]]], means, counts).double()
        # Many scores are equal if the release is a class, and a random jitter breaks those ties.
        scores = scores.nan_to_num() + 1e-9 * torch.rand_like(scores)
        true = scores.diagonal()
        top_one.append(_chance_of_first_place((scores > true[:, None]).sum(1), count).mean())
        false = scores[~torch.eye(count, dtype=torch.bool)]
        threshold = false.kthvalue(round((1 - FALSE_POSITIVE_RATE) * len(false))).values
        true_positives.append((true > threshold).float().mean())
    return _Linked(
        float(np.mean(top_one)), float(np.mean(true_positives)), count, int(counts.median())
    )


def _with_several_records(rows: Tensor, people: Tensor) -> Tensor:
    """Returns the rows of a sample of the people who have two or more."""
    ids, counts = people[rows].unique(return_counts=True)
    ids = ids[counts > 1]
    return rows[torch.isin(people[rows], ids[torch.randperm(len(ids))[:MAX_PEOPLE]])]


def linking(
    releases: Release,
    rows: AttackRows,
    groups: NDArray[np.intp],
    records: int | None,
    *,
    confidence: float,
    seed: int,
) -> RiskResult:
    """Returns how often a new record is linked to the right one of 100 people.

    It is the exact mean over all sets of 100 test people, or for all of them if there are fewer.
    The server holds up to `records` other records of each, and with None all of them.
    """
    people = torch.from_numpy(groups)
    with seeded("linking", seed):
        validation, test = (_with_several_records(part, people) for part in rows[1:])
        if len(people[test].unique()) < MIN_PEOPLE_TO_LINK:
            return NotTested(
                not_tested=f"fewer than {MIN_PEOPLE_TO_LINK} scored people have two records"
            )
        attackers = _attackers(releases, rows.train, people)
        tested = {name: _link(*each, test, people, records) for name, each in attackers.items()}
        validated = {}
        if len(people[validation].unique()) > 1:
            validated = {
                name: _link(*each, validation, people, records).top_one
                for name, each in attackers.items()
            }
    count = len(people[test].unique())
    candidates, adjusted = min(CANDIDATES, count), 1 - (1 - confidence) / len(attackers)

    def result(name: str) -> AttackResult:
        value = tested[name].top_one
        low, high = wilson_interval(value, count, confidence)
        return {
            "attack": name,
            "accuracy": value,
            "low": low,
            "high": high,
            "stop_accuracy": validated.get(name),
            "sure": wilson_interval(value, count, adjusted)[0],
            "blind": 1 / candidates,
        }

    best = select_headline(list(map(result, attackers)))
    return Risk(
        value=best["accuracy"],
        low=best["low"],
        high=best["high"],
        baseline=1 / candidates,
        people=count,
        candidates=candidates,
        records=tested[best["attack"]].records,
        true_positive_rate=tested[best["attack"]].true_positive_rate,
    )
