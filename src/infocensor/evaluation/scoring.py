"""Scores attackers' logits: accuracies with their intervals, recalls and the area under the ROC."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import cross_entropy

from infocensor.attacks.attacker import Logits
from infocensor.data.dataset import AttackRows, Labels
from infocensor.evaluation.results import Attack, AttackResult, ClassRecall, ValidationScore
from infocensor.evaluation.selection import COMPARISONS, rank_by_validation, select_headline
from infocensor.leakage.certificate import Metric
from infocensor.support.statistics import Rate, grouped_interval, weighted_sum, wilson_interval

# Each attacker's logits, by its name.
Predictions = dict[str, Logits]


def _roc_area(scores: Tensor, positive: Tensor, weights: Tensor) -> float:
    """Returns the weighted area under the ROC curve.

    Importing scikit-learn for this would take a third of a small audit.
    """
    negatives, order = scores[~positive].sort()
    weight_below = torch.cat([weights.new_zeros(1), weights[~positive][order].cumsum(0)])
    below = torch.searchsorted(negatives, scores[positive], side="left")
    not_above = torch.searchsorted(negatives, scores[positive], side="right")
    outranked = (weight_below[below] + weight_below[not_above]) / 2 / weight_below[-1]
    return float(outranked @ weights[positive] / weights[positive].sum())


@dataclass(frozen=True)
class Scorer:
    """Scores logits against one attribute, on the attacker's validation and test rows."""

    labels: Labels
    rows: AttackRows
    # Each row's person. Intervals allow for rows of one person being alike.
    groups: NDArray[np.intp]
    confidence: float
    # If given, people count and not rows: the weights of one person's rows add up to one.
    weights: Tensor | None = None
    # If given, accuracy is the mean of the classes' recalls under these shares.
    mix: Tensor | None = None
    # Validation accuracies this close together count as tied.
    tie: float = 0.0

    @cached_property
    def row_weights(self) -> Tensor:
        return torch.ones(len(self.groups)).double() if self.weights is None else self.weights

    def shares(self, rows: Tensor) -> Tensor:
        """Returns each class's share among these rows."""
        totals = self.labels.codes[rows].bincount(self.row_weights[rows], len(self.labels.classes))
        return (totals / totals.sum()).round(decimals=12)

    def mix_among(self, rows: Tensor) -> Tensor:
        """Returns the class shares to compare an accuracy on these rows with.

        The shares of all rows are the better estimate, unless these rows differ significantly.
        """
        overall, among_rows = self.shares(torch.arange(len(self.groups))), self.shares(rows)
        people = len(np.unique(self.groups[rows.numpy()]))
        low, high = wilson_interval(float(among_rows.max()), people, 0.999)
        return overall if low <= overall[among_rows.argmax()] <= high else among_rows

    def rate(self, hits: Tensor, rows: Tensor) -> Rate:
        """Returns the share of hits among these rows. With no rows, its interval is 0 to 1."""
        weights, groups = self.row_weights[rows], self.groups[rows.numpy()]
        if not weights.any():
            return Rate(0.0, 0.0, 1.0)
        rate = float(weights[hits].sum() / weights.sum())
        if self.weights is None:
            return Rate(rate, *grouped_interval(hits.numpy(), groups, self.confidence))
        # The test people's own spread would be too narrow: a few others may leak completely.
        by_person = np.bincount(groups - groups.min(), weights.numpy())
        effective_people = float(by_person.sum() ** 2 / np.square(by_person).sum())
        rate = min(rate, 1.0)
        return Rate(rate, *wilson_interval(rate, effective_people, self.confidence))

    def adjusted_for(self, comparisons: int) -> "Scorer":
        """Returns a scorer whose intervals are Bonferroni-adjusted for so many comparisons."""
        return replace(self, confidence=1 - (1 - self.confidence) / comparisons)

    def restricted_to(
        self, rows: Tensor, predictions: Mapping[str, Logits]
    ) -> tuple["Scorer", Predictions]:
        """Returns a scorer and predictions for only those test rows that are among `rows`."""
        kept = torch.isin(self.rows.test, rows)
        scorer = replace(self, rows=self.rows._replace(test=self.rows.test[kept]), mix=None)
        return scorer, {
            name: logits._replace(test=logits.test[kept]) for name, logits in predictions.items()
        }

    def validation(self, logits: Logits, metric: Metric = "accuracy") -> AttackResult:
        """Returns one attacker's validation accuracy and loss."""
        rows = self.rows.validation
        truth, weights, scores = self.labels.codes[rows], self.row_weights[rows], logits.validation
        if metric == "balanced":
            scores = self._without_prior(scores)
            weights = weights / self.shares(rows)[truth].clamp_min(1e-12)
        losses = cross_entropy(scores, truth, reduction="none")
        loss = float((losses.double() @ weights / weights.sum()).nan_to_num(1e30, 1e30))
        accuracy = float(weights[scores.argmax(1) == truth].sum() / weights.sum())
        result = {"stop_accuracy": accuracy if len(truth) else None, "stop_loss": loss}
        result["stop_error"] = 0.5 / max(1, len(truth)) ** 0.5
        if self.tie:
            result["stop_tie"] = self.tie
        return result

    def result(self, name: str, logits: Logits, metric: Metric = "accuracy") -> AttackResult:
        """Returns all that `select_headline` needs to know of one attacker."""
        predicted = self._predicted_classes(logits, metric)
        accuracy, low, high = self._accuracy(predicted, metric)
        adjusted = self.adjusted_for(COMPARISONS)._accuracy(predicted, metric)
        shares = self._class_weights(metric)
        baseline = (self.shares(self.rows.test) if shares is None else shares).max()
        return {
            "attack": name,
            "accuracy": accuracy,
            "low": max(0.0, low),
            "high": high,
            **self.validation(logits, metric),
            "sure": max(0.0, adjusted.low),
            "blind": float(baseline),
        }

    def ranking(
        self, predictions: Mapping[str, Logits], metric: Metric = "accuracy"
    ) -> tuple[ValidationScore, ...]:
        """Returns the attackers, with the best on the validation rows first."""
        ranked = rank_by_validation(
            self.validation(logits, metric) | {"attack": name}
            for name, logits in predictions.items()
        )
        return tuple(
            ValidationScore(name=result["attack"], validation_accuracy=result["stop_accuracy"])
            for result in ranked
        )

    def finalists(
        self, predictions: Mapping[str, Logits], metric: Metric = "accuracy"
    ) -> list[AttackResult]:
        """Returns the results that can be the headline: the best on validation and on test rows."""
        truth, weights = self.labels.codes[self.rows.test], self.row_weights[self.rows.test]
        if (shares := self._class_weights(metric)) is not None:
            weights = weights * (shares / self.shares(self.rows.test).clamp_min(1e-12))[truth]

        def test_hits(name: str) -> float:
            return float(weights[self._predicted_classes(predictions[name], metric) == truth].sum())

        names = [score.name for score in self.ranking(predictions, metric)[:1]]
        if (best_on_test := max(predictions, key=test_hits)) not in names:
            names.append(best_on_test)
        return [self.result(name, predictions[name], metric) for name in names]

    def headline(self, predictions: Mapping[str, Logits], metric: Metric = "accuracy") -> Attack:
        """Returns the attack that `select_headline` picks among these attackers."""
        best = select_headline(self.finalists(predictions, metric))
        return Attack(
            name=best["attack"], accuracy=best["accuracy"], low=best["low"], high=best["high"]
        )

    def balanced(self, predictions: Mapping[str, Logits]) -> dict[str, Any]:
        """Returns an audit's fields for the best balanced attack: its recalls and its AUC."""
        attack = self.headline(predictions, "balanced")
        logits = predictions[attack.name]
        recalls = self._recalls(self._predicted_classes(logits, "balanced"))
        truth, weights = self.labels.codes[self.rows.test], self.row_weights[self.rows.test]
        present = truth[weights > 0].unique().tolist()
        auc = None
        if len(present) > 1:
            scores = logits.test.log_softmax(1).nan_to_num()
            auc = float(np.mean([_roc_area(scores[:, c], truth == c, weights) for c in present]))
        groups = (
            ClassRecall(
                label=self.labels.classes[code],
                rows=int((self.labels.codes == code).sum()),
                scored_rows=int((truth == code).sum()),
                scored_people=len(np.unique(self.groups[self.rows.test[truth == code].numpy()])),
                recall=recall.value if code in present else None,
                low=recall.low,
                high=recall.high,
            )
            for code, recall in enumerate(recalls)
        )
        return {
            "balanced_attack": attack.name,
            "balanced_accuracy": attack.accuracy,
            "balanced_low": attack.low,
            "balanced_high": attack.high,
            "auc": auc,
            "groups": tuple(groups),
        }

    @cached_property
    def _prior(self) -> Tensor:
        return self.shares(self.rows.train)

    def _without_prior(self, scores: Tensor) -> Tensor:
        """Returns logits less the training prior, which is best for balanced accuracy."""
        return scores - torch.where(self._prior > 0, self._prior.log(), torch.inf).float()

    def _predicted_classes(self, logits: Logits, metric: Metric) -> Tensor:
        scores = logits.test if metric == "accuracy" else self._without_prior(logits.test)
        return scores.argmax(1)

    def _class_weights(self, metric: Metric) -> Tensor | None:
        """Returns each recall's weight in this metric, or None if hits are simply counted."""
        if metric == "accuracy":
            return self.mix
        classes = len(self.labels.classes)
        return torch.full((classes,), 1 / classes, dtype=torch.float64)

    def _accuracy(self, predicted: Tensor, metric: Metric) -> Rate:
        if (shares := self._class_weights(metric)) is None:
            return self.rate(predicted == self.labels.codes[self.rows.test], self.rows.test)
        return weighted_sum(self._recalls(predicted), shares.tolist())

    def _recalls(self, predicted: Tensor) -> list[Rate]:
        rows = self.rows.test
        truth = self.labels.codes[rows]
        classes = (truth == code for code in range(len(self.labels.classes)))
        return [self.rate(predicted[among] == truth[among], rows[among]) for among in classes]
