"""Choosing among attackers on the validation rows, and scoring the winner once."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.metrics import roc_auc_score
from torch import Tensor

from infocensor.attacks.grid import Guesses
from infocensor.auditing.findings import Attack, Candidate, GroupRecall
from infocensor.certificate import Metric
from infocensor.data.dataset import AttackRows, Labels
from infocensor.evaluation import hit_rate, majority_rate
from infocensor.intervals import average_interval, grouped_interval, wilson_interval
from infocensor.tables.labels import MAX_CLASSES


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
    overall, own = majority_rate(labels.codes), majority_rate(labels.codes[rows])
    low, high = wilson_interval(own, len(rows), 0.999)
    return overall if low <= overall <= high else own


@dataclass(frozen=True)
class Judge:
    labels: Labels
    rows: AttackRows
    groups: NDArray[np.intp]
    confidence: float

    def candidates(self, guesses: Mapping[str, Guesses]) -> tuple[Candidate, ...]:
        """Best first. Ties go to the lower validation loss."""
        truth = self.labels.codes[self.rows.stop]
        loss = {
            name: float(torch.nn.functional.cross_entropy(g.stop, truth))
            for name, g in guesses.items()
        }
        found = [
            Candidate(name=name, validation_accuracy=hit_rate(g.stop.argmax(1), truth))
            for name, g in guesses.items()
        ]
        return tuple(sorted(found, key=lambda c: (-c.validation_accuracy, loss[c.name])))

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
        name = self.candidates(guesses)[0].name
        hits = (guesses[name].score.argmax(1) == self.labels.codes[self.rows.score]).numpy()
        low, high = grouped_interval(hits, self.groups[self.rows.score.numpy()], self.confidence)
        return Attack(name=name, accuracy=float(hits.mean()), low=low, high=high)

    def balanced(self, guesses: Mapping[str, Guesses]) -> dict[str, Any]:
        attack, recalls = self._balanced(guesses)
        truth = self.labels.codes[self.rows.score]
        posteriors = guesses[attack.name].score.log_softmax(1).nan_to_num()
        present = truth.unique().tolist()
        areas = [roc_auc_score(truth == c, posteriors[:, c]) for c in present if len(present) > 1]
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
