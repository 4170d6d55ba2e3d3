"""Choosing among attackers on the validation rows, and scoring the winner once."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from infocensor.attacks.attacker import Logits
from infocensor.data.dataset import AttackRows, Labels
from infocensor.leakage.certificate import Metric
from infocensor.support.spec import Spec
from infocensor.support.statistics import Rate, grouped_interval, weighted_sum, wilson_interval
from infocensor.tables.labels import MAX_CLASSES

# One trained attacker's figures, as plain data.
AttackResult = dict[str, Any]

# What a budget can be in. Only the first two have certificates of their own.
BudgetMetric = Literal["accuracy", "balanced", "exposure"]
METRIC_NAMES = {"accuracy": "accuracy", "balanced": "balanced accuracy", "exposure": "exposure"}
# The share of the others that an attacker may wrongly pick, while it seeks one class.
FALSE_POSITIVE_RATE = 0.01
# In standard errors.
SIGNIFICANT_MARGIN = 2.5
# An attacker that is picked by its score gets an interval that allows for so many rivals.
COMPARISONS = 50


class Attack(Spec):
    """An attacker chosen on the validation rows, and its one score on the held-out rows."""

    name: str
    accuracy: float
    low: float
    high: float


class ValidationScore(Spec):
    name: str
    validation_accuracy: float


class GroupRecall(Spec):
    label: str
    rows: int
    scored_rows: int
    recall: float | None
    low: float
    high: float


class Exposure(Spec):
    """The share of one class that an attacker finds, while it wrongly picks few of the others."""

    label: str
    name: str
    found: float
    wrongly_picked: float
    # The interval of the one less the other, and that difference on the validation rows.
    low: float
    high: float
    validation: float


def most_exposed(exposures: Iterable[Exposure]) -> Exposure:
    return max(exposures, key=lambda exposure: exposure.found - exposure.wrongly_picked)


def exposure_attack(exposures: Sequence[Exposure]) -> Attack:
    """For the class that is most exposed, whichever that is."""
    worst = most_exposed(exposures)
    low, high = max(e.low for e in exposures), max(e.high for e in exposures)
    return Attack(name=worst.name, accuracy=worst.found - worst.wrongly_picked, low=low, high=high)


def ranked(cells: Iterable[AttackResult]) -> list[AttackResult]:
    """The one rule for the headline attack: the best on the validation rows comes first.

    Ties go to the lower validation loss, and with few people an accuracy within `stop_tie` of the
    best is a tie. The scored rows play no part.
    """
    judged = [cell for cell in cells if cell["stop_accuracy"] is not None]
    tied = max((cell["stop_accuracy"] - cell.get("stop_tie", 0) for cell in judged), default=0)
    return sorted(judged, key=lambda c: (-min(c["stop_accuracy"], tied), c.get("stop_loss") or 0))


def unless_beaten(cells: Sequence[AttackResult]) -> AttackResult:
    """The validation rows' choice, unless they were so few that another plainly scores higher.

    That one's interval then starts at its `sure` score, which allows for the picking.
    """
    chosen, rival = (ranked(cells) or cells)[0], max(cells, key=lambda cell: cell["sure"])
    beaten = rival["sure"] > max(chosen["accuracy"], rival["blind"])
    return rival | {"low": rival["sure"]} if beaten else chosen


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


def _area(scores: Tensor, positive: Tensor, weights: Tensor) -> float:
    """Under the ROC curve. Importing scikit-learn for this would take a third of a small audit."""
    others, order = scores[~positive].sort()
    under = torch.cat([weights.new_zeros(1), weights[~positive][order].cumsum(0)])
    ranks = [torch.searchsorted(others, scores[positive], side=side) for side in ("left", "right")]
    beaten = (under[ranks[0]] + under[ranks[1]]) / 2 / under[-1]
    return float(beaten @ weights[positive] / weights[positive].sum())


def _log_odds(scores: Tensor) -> Tensor:
    """Of each class against the others. Unlike a probability, they still differ near certainty."""
    logs = scores.double().log_softmax(1)
    return (logs - (-logs.expm1()).log()).nan_to_num().clamp(-50, 50)


@dataclass(frozen=True)
class Scorer:
    labels: Labels
    rows: AttackRows
    groups: NDArray[np.intp]
    confidence: float
    # With these, people count and not rows: the weights of a person's rows add up to one.
    weights: Tensor | None = None
    # With these shares of the classes, `best` gives a blind guess on them plus the attack's gain.
    mix: Tensor | None = None
    # Validation accuracies this close together are a tie.
    tie: float = 0.0

    @cached_property
    def row_weights(self) -> Tensor:
        return torch.ones(len(self.groups)).double() if self.weights is None else self.weights

    def shares(self, rows: Tensor) -> Tensor:
        """Of each class among these rows."""
        totals = self.labels.codes[rows].bincount(self.row_weights[rows], len(self.labels.classes))
        return (totals / totals.sum()).round(decimals=12)

    def mix_among(self, rows: Tensor) -> Tensor:
        """The shares to hold a figure from `rows` against.

        Those of all rows are the better estimate, unless `rows` plainly have a different mix.
        """
        overall, among_rows = self.shares(torch.arange(len(self.groups))), self.shares(rows)
        people = len(np.unique(self.groups[rows.numpy()]))
        low, high = wilson_interval(float(among_rows.max()), people, 0.999)
        return overall if low <= overall[among_rows.argmax()] <= high else among_rows

    def _rate(self, hits: Tensor, rows: Tensor) -> Rate:
        """With no row to go by, it is zero, and its interval wide open."""
        weights, groups = self.row_weights[rows], self.groups[rows.numpy()]
        if not weights.any():
            return Rate(0.0, 0.0, 1.0)
        rate = float(weights[hits].sum() / weights.sum())
        if self.weights is None:
            return Rate(rate, *grouped_interval(hits.numpy(), groups, self.confidence))
        # However alike the scored people seem, a few others may be read through and through.
        people = np.bincount(groups - groups.min(), weights.numpy())
        worth = float(people.sum() ** 2 / np.square(people).sum())
        return Rate(rate := min(rate, 1.0), *wilson_interval(rate, worth, self.confidence))

    def validation(self, logits: Logits, metric: Metric = "accuracy") -> AttackResult:
        known, weights = (
            self.labels.codes[self.rows.validation],
            self.row_weights[self.rows.validation],
        )
        scores = logits.validation
        if metric == "balanced":
            scores = self._evened(scores)
            weights = weights / self.shares(self.rows.validation)[known].clamp_min(1e-12)
        losses = cross_entropy(scores, known, reduction="none")
        loss = float((losses.double() @ weights / weights.sum()).nan_to_num(1e30, 1e30))
        accuracy = float(weights[scores.argmax(1) == known].sum() / weights.sum())
        cell = {"stop_accuracy": accuracy if len(known) else None, "stop_loss": loss}
        return cell | ({"stop_tie": self.tie} if self.tie else {})

    def _evened(self, scores: Tensor) -> Tensor:
        """Without the prior, which gives rare classes their due."""
        return scores - torch.where(self._prior > 0, self._prior.log(), torch.inf).float()

    @cached_property
    def _prior(self) -> Tensor:
        return self.shares(self.rows.train)

    def _predictions(self, logits: Logits, metric: Metric) -> Tensor:
        return (logits.test if metric == "accuracy" else self._evened(logits.test)).argmax(1)

    def _shares_in(self, metric: Metric) -> Tensor | None:
        classes = len(self.labels.classes)
        even = torch.full((classes,), 1 / classes, dtype=torch.float64)
        return self.mix if metric == "accuracy" else even

    def cell(self, name: str, logits: Logits, metric: Metric = "accuracy") -> AttackResult:
        predictions, rows = self._predictions(logits, metric), self.rows.test
        if (shares := self._shares_in(metric)) is None:
            rate, low, high = self._rate(predictions == self.labels.codes[rows], rows)
        else:
            rate, low, high = weighted_sum(self._recalls(predictions), shares.tolist())
        scored = {"attack": name, "accuracy": rate, "low": max(0.0, low), "high": high}
        return scored | self.validation(logits, metric)

    def _adjusted_for(self, chances: int) -> "Scorer":
        return replace(self, confidence=1 - (1 - self.confidence) / chances)

    def contenders(
        self, logits: Mapping[str, Logits], metric: Metric = "accuracy"
    ) -> list[AttackResult]:
        """For `unless_beaten`: the best on the validation rows, and on the scored ones."""
        truth, weights = self.labels.codes[self.rows.test], self.row_weights[self.rows.test]
        if (shares := self._shares_in(metric)) is not None:
            weights = weights * (shares / self.shares(self.rows.test).clamp_min(1e-12))[truth]
        top = max(
            logits, key=lambda n: weights[self._predictions(logits[n], metric) == truth].sum()
        )
        return [
            self.cell(name, logits[name], metric)
            | {"sure": self._adjusted_for(COMPARISONS).cell(name, logits[name], metric)["low"]}
            | {"blind": float((self.shares(self.rows.test) if shares is None else shares).max())}
            for name in dict.fromkeys([*(c.name for c in self.candidates(logits, metric)[:1]), top])
        ]

    def candidates(
        self, logits: Mapping[str, Logits], metric: Metric = "accuracy"
    ) -> tuple[ValidationScore, ...]:
        """The best on the validation rows comes first."""
        cells = ranked(self.validation(g, metric) | {"attack": name} for name, g in logits.items())
        return tuple(
            ValidationScore(name=c["attack"], validation_accuracy=c["stop_accuracy"]) for c in cells
        )

    def on(self, rows: Tensor, logits: Mapping[str, Logits]) -> tuple["Scorer", dict[str, Logits]]:
        """The same contest, scored only on those of its rows that are among `rows`."""
        kept = torch.isin(self.rows.test, rows)
        scorer = replace(self, rows=self.rows._replace(test=self.rows.test[kept]), mix=None)
        return scorer, {name: g._replace(test=g.test[kept]) for name, g in logits.items()}

    def best(self, logits: Mapping[str, Logits], metric: BudgetMetric = "accuracy") -> Attack:
        if metric == "exposure":
            return exposure_attack(self.exposures(logits))
        best = unless_beaten(self.contenders(logits, metric))
        return Attack(
            name=best["attack"], **{key: best[key] for key in ("accuracy", "low", "high")}
        )

    def balanced(self, logits: Mapping[str, Logits]) -> dict[str, Any]:
        attack = self.best(logits, "balanced")
        recalls = self._recalls(self._predictions(logits[attack.name], "balanced"))
        truth, weights = self.labels.codes[self.rows.test], self.row_weights[self.rows.test]
        logs = logits[attack.name].test.log_softmax(1).nan_to_num()
        present = truth[weights > 0].unique().tolist()
        areas = [_area(logs[:, c], truth == c, weights) for c in present if len(present) > 1]
        groups = (
            GroupRecall(
                label=self.labels.classes[code],
                rows=int((self.labels.codes == code).sum()),
                scored_rows=int((truth == code).sum()),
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
            "auc": float(np.mean(areas)) if areas else None,
            "groups": tuple(groups),
        }

    def _recalls(self, predictions: Tensor) -> list[Rate]:
        truth = self.labels.codes[rows := self.rows.test]
        members = (truth == code for code in range(len(self.labels.classes)))
        return [self._rate(predictions[some] == truth[some], rows[some]) for some in members]

    def exposures(self, logits: Mapping[str, Logits]) -> tuple[Exposure, ...]:
        """For each class, the attacker and the threshold are chosen on the validation rows."""
        (_, stop, score), classes = self.rows, torch.arange(len(self.labels.classes))
        # Lots break ties, as among the people who send one class.
        drawn = np.random.default_rng(0x107).random(self.groups.max() + 1)
        lots = torch.from_numpy(1e-9 * drawn[self.groups, None])

        def sides(rows: Tensor) -> tuple[Tensor, Tensor]:
            """By class, the weights of its rows and of the others."""
            members = self.labels.codes[rows, None] == classes
            weights = self.row_weights[rows, None]
            return weights * members, weights * ~members

        sought, others = sides(stop)
        others_shares = normalize(others, 1, 0)

        def picks(name: str) -> tuple[Tensor, Tensor]:
            odds = _log_odds(logits[name].validation) + lots[stop]
            falling, order = odds.sort(0, descending=True)
            wrong = others_shares.gather(0, order).cumsum(0)
            threshold = falling[(wrong > FALSE_POSITIVE_RATE).byte().argmax(0), classes]
            return odds > threshold, _log_odds(logits[name].test) + lots[score] > threshold

        def gains(rows: Tensor, picked: Iterable[Tensor]) -> Tensor:
            sought, others = (normalize(side, 1, 0) for side in sides(rows))
            return torch.stack([((sought - others) * some).sum(0) for some in picked])

        names = sorted(logits, key=lambda name: self.validation(logits[name])["stop_loss"])
        on_stop, on_score = zip(*map(picks, names), strict=True)
        validated, in_class, outside = gains(stop, on_stop), sought.sum(0), others.sum(0)
        # Whoever finds most has often only the luck of a low threshold, and then picks far more
        # than its share wrongly. So the least loss wins, unless another plainly finds more.
        luck = ((FALSE_POSITIVE_RATE + 1 / outside) * (1 / in_class + 1 / outside)).sqrt()
        chosen = (validated >= validated.amax(0) - SIGNIFICANT_MARGIN * luck).byte().argmax(0)
        rivals = gains(score, on_score).argmax(0)

        def exposure(code: int, at: int, chances: int) -> Exposure:
            members = self.labels.codes[score] == code
            rates, wider = (
                [
                    scorer._rate(on_score[at][side, code], score[side])
                    for side in (members, ~members)
                ]
                # Any one class can fail a gate, so they share the chance of a false alarm.
                for scorer in (self, self._adjusted_for(chances * len(classes)))
            )
            return Exposure(
                label=self.labels.classes[code],
                name=names[at],
                found=rates[0].value,
                wrongly_picked=rates[1].value,
                low=weighted_sum(wider, (1, -1)).low,
                high=weighted_sum(rates, (1, -1)).high,
                validation=float(validated[at, code]),
            )

        # As in `unless_beaten`.
        pairs = (
            (exposure(code, int(chosen[code]), 1), exposure(code, int(rivals[code]), COMPARISONS))
            for code in classes.tolist()
        )
        return tuple(b if b.low > max(0, a.found - a.wrongly_picked) else a for a, b in pairs)
