"""Choosing among attackers on the validation rows, and scoring the winner once."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.metrics import roc_auc_score
from torch import Tensor

from infocensor.attacks.grid import Guesses
from infocensor.auditing.findings import Attack, Candidate, GroupRecall
from infocensor.data.dataset import AttackRows, Labels
from infocensor.evaluation import hit_rate, majority_rate
from infocensor.intervals import grouped_interval, wilson_interval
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

    def best(self, guesses: Mapping[str, Guesses]) -> Attack:
        name = self.candidates(guesses)[0].name
        hits = (guesses[name].score.argmax(1) == self.labels.codes[self.rows.score]).numpy()
        low, high = grouped_interval(hits, self.groups[self.rows.score.numpy()], self.confidence)
        return Attack(name=name, accuracy=float(hits.mean()), low=low, high=high)

    def balanced(self, guesses: Mapping[str, Guesses]) -> dict[str, Any]:
        """An attacker that divides out the prior, which gives rare classes their due."""
        codes, classes = self.labels.codes, len(self.labels.classes)
        counts = codes[self.rows.fit].bincount(minlength=classes)
        log_prior = torch.where(counts > 0, counts.log(), torch.inf)

        def mean_recall(scores: Tensor, truth: Tensor) -> float:
            hits = ((scores - log_prior).argmax(1) == truth).double()
            return float(
                (truth.bincount(hits, classes) / truth.bincount(minlength=classes)).nanmean()
            )

        name = max(guesses, key=lambda n: mean_recall(guesses[n].stop, codes[self.rows.stop]))
        scores, truth = guesses[name].score, codes[self.rows.score]
        predictions, posteriors = (scores - log_prior).argmax(1), scores.log_softmax(1).nan_to_num()
        present = truth.unique().tolist()
        areas = [roc_auc_score(truth == c, posteriors[:, c]) for c in present if len(present) > 1]
        return {
            "balanced_attack": name,
            "balanced_accuracy": mean_recall(scores, truth),
            "auc": float(np.mean(areas)) if areas else None,
            "groups": tuple(self._recall(code, predictions, truth) for code in range(classes)),
        }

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
