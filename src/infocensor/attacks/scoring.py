"""Choosing among attackers on the validation rows, and scoring the winner once."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from infocensor.attacks.attacker import Guesses
from infocensor.attacks.grid import accuracy
from infocensor.data.dataset import AttackRows, Labels
from infocensor.leakage.certificate import Metric
from infocensor.models.task import majority_rate
from infocensor.support.spec import Spec
from infocensor.support.statistics import average_interval, grouped_interval, wilson_interval
from infocensor.tables.labels import MAX_CLASSES

# One trained attacker's figures, as plain data.
Cell = dict[str, Any]


class Attack(Spec):
    """An attacker chosen on the validation rows, and its one score on the held-out rows."""

    name: str
    accuracy: float
    low: float
    high: float


class Candidate(Spec):
    name: str
    validation_accuracy: float


class GroupRecall(Spec):
    label: str
    rows: int
    scored_rows: int
    recall: float | None
    low: float
    high: float


def ranked(cells: Iterable[Cell]) -> list[Cell]:
    """The one rule for the headline attack: the best on the validation rows comes first.

    Ties go to the lower validation loss. The scored rows play no part.
    """
    judged = [cell for cell in cells if cell["stop_accuracy"] is not None]
    return sorted(judged, key=lambda cell: (-cell["stop_accuracy"], cell.get("stop_loss") or 0))


def joint_labels(attributes: list[Labels]) -> Labels:
    stacked = torch.stack([attribute.codes for attribute in attributes], 1)
    combinations, codes = stacked.unique(dim=0, return_inverse=True)
    names = (
        " & ".join(a.classes[code] for a, code in zip(attributes, row, strict=True))
        for row in combinations.tolist()
    )
    return Labels(codes, tuple(names))


def auditable_joint(attributes: list[Labels]) -> Labels | None:
    """Several attributes as one, unless they form too many combinations to learn."""
    joint = joint_labels(attributes)
    few = len(joint.classes) <= min(MAX_CLASSES, len(joint.codes) / 2)
    return joint if few and len(attributes) > 1 else None


def majority_for(labels: Labels, rows: Tensor) -> float:
    """The majority class to hold a figure from `rows` against.

    That of all rows is the better estimate, unless `rows` plainly have a different mix.
    """
    overall, among_rows = majority_rate(labels.codes), majority_rate(labels.codes[rows])
    low, high = wilson_interval(among_rows, len(rows), 0.999)
    return overall if low <= overall <= high else among_rows


def _area(scores: Tensor, positive: Tensor) -> float:
    """Under the ROC curve. Importing scikit-learn for this would take a third of a small audit."""
    others = scores[~positive].sort().values
    ranks = [torch.searchsorted(others, scores[positive], side=side) for side in ("left", "right")]
    return float(torch.cat(ranks).double().mean()) / len(others)


@dataclass(frozen=True)
class Judge:
    labels: Labels
    rows: AttackRows
    groups: NDArray[np.intp]
    confidence: float

    def cell(self, name: str, guesses: Guesses) -> Cell:
        truth, known = self.labels.codes[self.rows.score], self.labels.codes[self.rows.stop]
        hits = (guesses.score.argmax(1) == truth).numpy()
        low, high = grouped_interval(hits, self.groups[self.rows.score.numpy()], self.confidence)
        loss = float(torch.nn.functional.cross_entropy(guesses.stop, known).nan_to_num(1e30, 1e30))
        scored = {"attack": name, "accuracy": float(hits.mean()), "low": low, "high": high}
        return scored | {"stop_accuracy": accuracy(guesses.stop, known), "stop_loss": loss}

    def candidates(self, guesses: Mapping[str, Guesses]) -> tuple[Candidate, ...]:
        cells = ranked(self.cell(*pair) for pair in guesses.items())
        return tuple(
            Candidate(name=c["attack"], validation_accuracy=c["stop_accuracy"]) for c in cells
        )

    def on(
        self, rows: Tensor, guesses: Mapping[str, Guesses]
    ) -> tuple["Judge", dict[str, Guesses]]:
        """The same contest, scored only on those of its rows that are among `rows`."""
        kept = torch.isin(self.rows.score, rows)
        judge = replace(self, rows=self.rows._replace(score=self.rows.score[kept]))
        return judge, {name: g._replace(score=g.score[kept]) for name, g in guesses.items()}

    def best(self, guesses: Mapping[str, Guesses], metric: Metric = "accuracy") -> Attack:
        if metric == "balanced":
            return self._balanced(guesses)[0]
        best = ranked(self.cell(*pair) for pair in guesses.items())[0]
        return Attack(
            name=best["attack"], **{key: best[key] for key in ("accuracy", "low", "high")}
        )

    def balanced(self, guesses: Mapping[str, Guesses]) -> dict[str, Any]:
        attack, recalls = self._balanced(guesses)
        truth = self.labels.codes[self.rows.score]
        posteriors = guesses[attack.name].score.log_softmax(1).nan_to_num()
        present = truth.unique().tolist()
        areas = [_area(posteriors[:, c], truth == c) for c in present if len(present) > 1]
        return {
            "balanced_attack": attack.name,
            "balanced_accuracy": attack.accuracy,
            "balanced_low": attack.low,
            "balanced_high": attack.high,
            "auc": float(np.mean(areas)) if areas else None,
            "groups": recalls,
        }

    def _balanced(self, guesses: Mapping[str, Guesses]) -> tuple[Attack, tuple[GroupRecall, ...]]:
        """An attacker that divides out the prior, which gives rare classes their due.

        A class with no scored row counts as missed, and its interval as wide open.
        """
        codes, classes = self.labels.codes, len(self.labels.classes)
        counts = codes[self.rows.fit].bincount(minlength=classes)
        log_prior = torch.where(counts > 0, counts.log(), torch.inf)

        def mean_recall(name: str) -> float:
            truth = codes[self.rows.stop]
            hits = ((guesses[name].stop - log_prior).argmax(1) == truth).double()
            return float(
                (truth.bincount(hits, classes) / truth.bincount(minlength=classes)).nanmean()
            )

        name = max(guesses, key=mean_recall)
        predictions = (guesses[name].score - log_prior).argmax(1)
        recalls = [self._recall(c, predictions, codes[self.rows.score]) for c in range(classes)]
        rates = [(group.recall or 0.0, group.low, group.high) for group in recalls]
        low, high = average_interval(rates)
        accuracy = sum(rate for rate, _, _ in rates) / classes
        return Attack(name=name, accuracy=accuracy, low=low, high=high), tuple(recalls)

    def _recall(self, code: int, predictions: Tensor, truth: Tensor) -> GroupRecall:
        members = truth == code
        hits = (predictions[members] == code).numpy()
        groups = self.groups[self.rows.score[members].numpy()]
        low, high = grouped_interval(hits, groups, self.confidence) if len(hits) else (0.0, 1.0)
        return GroupRecall(
            label=self.labels.classes[code],
            rows=int((self.labels.codes == code).sum()),
            scored_rows=len(hits),
            recall=float(hits.mean()) if len(hits) else None,
            low=low,
            high=high,
        )
