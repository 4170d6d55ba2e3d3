"""Person-level aggregation: attacks and bounds for a server that knows whose records it holds.

It still predicts a class for each record, but with the person's other records in view, and each
person counts once. Where the attribute is the person's own, that is one prediction for each person.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from infocensor.attacks.attacker import Case, Logits
from infocensor.attacks.classical import run_attackers
from infocensor.attacks.combined import combine
from infocensor.attacks.summaries import summarise
from infocensor.data.dataset import AttackRows
from infocensor.data.membership import number_runs
from infocensor.evaluation.scoring import Predictions, Scorer
from infocensor.evaluation.selection import COMBINED, COMBINED_ON_PEOPLE
from infocensor.leakage.certificate import Certificate, PersonRecords
from infocensor.models.release import Release
from infocensor.support.randomness import derive_seed

# No one record counts for more than this, in log probability.
MAX_EVIDENCE = 10.0
# The ratios to try of the scores' variance between people to that within a person.
VARIANCE_RATIOS = (0.0, 0.01, 0.03, 0.1, 0.3, 1.0, 10.0)
# So many of the best attackers are also averaged.
LEADERS = 3
# An attacker on summaries learns from about this many record sets, if there are fewer people.
TRAINING_RECORD_SETS = 2000


class RecordSets(NamedTuple):
    """Each person's rows, divided at random into sets of as many as the server holds.

    Every field has one value for each row.
    """

    # The row's set, among all sets.
    number: Tensor
    # The row's set, among those of its person.
    turn: Tensor
    size: Tensor
    # One person's weights add up to one. Rows that fill no whole set get none.
    weights: Tensor


def _by_record_set(values: Tensor, number: Tensor, reduce: str) -> Tensor:
    """Returns for each row the mean or maximum of the values in its record set."""
    index = number[:, None].expand_as(values)
    empty = values.new_zeros(int(number.max()) + 1, values.shape[1])
    return empty.scatter_reduce(0, index, values, reduce, include_self=False)[number]


@dataclass(frozen=True)
class PersonAggregator:
    """Combines up to `records` of each person. With None, the server cannot link any."""

    # The scorer that counts rows, whoever's they are.
    by_row: Scorer
    records: int | None
    seed: int
    # The rows whose class shares give the majority-class baseline.
    baseline_rows: Tensor
    # A hash of each row's content. Keyed noise shows which of a person's records are equal.
    contents: Tensor | None = None
    _with_other_records: dict[int | None, "PersonAggregator"] = field(
        default_factory=dict, init=False
    )

    def holding(self, records: int | None) -> "PersonAggregator":
        """Returns the aggregator of a server that links so many records of a person."""
        if records == self.records:
            return self
        if records not in self._with_other_records:
            self._with_other_records[records] = replace(self, records=records)
        return self._with_other_records[records]

    @cached_property
    def _people(self) -> Tensor:
        return torch.from_numpy(np.unique(self.by_row.groups, return_inverse=True)[1])

    @cached_property
    def sizes(self) -> Tensor:
        """Returns each person's number of rows."""
        return self._people.bincount()

    @cached_property
    def varying(self) -> int:
        """Returns the number of people whose records differ in their class."""
        pairs = pd.DataFrame({"person": self._people, "class": self.by_row.labels.codes})
        return int((pairs.groupby("person")["class"].nunique() > 1).sum())

    @property
    def pools(self) -> bool:
        """Returns whether the server holds more than one record of anybody."""
        return (self.records or 1) > 1 and len(self.sizes) < len(self._people)

    @cached_property
    def _record_sets(self) -> RecordSets:
        people, held = self._people, self.records or 1
        order = np.random.default_rng(derive_seed("bundles", self.seed)).permutation(len(people))
        places = pd.Series(order, order).groupby(people.numpy()[order]).cumcount().sort_index()
        turn, turns = torch.tensor(places.to_numpy()) // held, (self.sizes // held).clamp_min(1)
        _, number, sizes = (people * len(people) + turn).unique(
            return_inverse=True, return_counts=True
        )
        weights = (turn < turns[people]).double() / turns[people]
        return RecordSets(number, turn, sizes[number], weights / sizes[number])

    @cached_property
    def scorer(self) -> Scorer:
        """Returns the scorer for this server.

        Where people have several rows, the luck of who is in the test set would swamp a plain
        accuracy. So it weights each class's recall by that class's share overall.
        """
        if len(self.sizes) == len(self._people):
            return self.by_row
        scorer = replace(self.by_row, weights=self._record_sets.weights if self.records else None)
        # Two standard errors. Among few people, the most hits are mostly the most luck.
        sets = len(self._record_sets.number[self.by_row.rows.validation].unique())
        tie = sets**-0.5 if self.pools and sets and not self.varying else 0.0
        return replace(scorer, mix=scorer.mix_among(self.baseline_rows), tie=tie)

    @property
    def majority(self) -> float:
        """Returns the majority-class baseline."""
        return float(self.scorer.mix_among(self.baseline_rows).max())

    @cached_property
    def _predicted_rows(self) -> Tensor:
        return torch.cat([self.by_row.rows.validation, self.by_row.rows.test])

    def _logits(self, evidence: Tensor) -> Logits:
        """Returns logits from the log likelihoods of the validation and test rows."""
        scores = (
            evidence + self.scorer.shares(self.by_row.rows.train).clamp_min(1e-9).log()
        ).float()
        return Logits(*scores.split([len(rows) for rows in self.by_row.rows[1:]]))

    def _evidence(self, logits: Logits, prior: Tensor | None = None) -> Tensor:
        """Returns an attacker's log likelihoods: its log posteriors less the prior it learnt."""
        prior = self.by_row.shares(self.by_row.rows.train) if prior is None else prior
        logs = torch.cat([logits.validation, logits.test]).double().log_softmax(1).nan_to_num()
        return logs - prior.clamp_min(1e-9).log()

    @cached_property
    def _can_calibrate(self) -> bool:
        return len(self.by_row.labels.codes[self.by_row.rows.validation].unique()) > 1

    def _calibrated(self, scores: Tensor) -> Logits:
        """Returns logits from a record set's mean scores, calibrated on the validation people.

        It fits a line from class to mean score. A person's records are alike, so many of them may
        reveal little more than a few, and each of `VARIANCE_RATIOS` is tried for how much.
        """
        validation, sizes = (
            self.by_row.rows.validation,
            self._record_sets.size[self._predicted_rows],
        )
        if not self._can_calibrate:
            return self._logits(scores * sizes[:, None])
        scores, weights = (
            scores - scores.mean(1, keepdim=True),
            self._record_sets.weights[validation],
        )
        truth = torch.eye(scores.shape[1]).double()[self.by_row.labels.codes[validation]]
        fits = []
        spreads = VARIANCE_RATIOS if len(sizes.unique()) > 1 else VARIANCE_RATIOS[:1]
        for spread in spreads:
            precision = 1 / (spread + 1 / sizes.double())
            counted = weights * precision[: len(validation)]
            known, prior = scores[: len(validation)], counted @ truth / counted.sum()
            centre = counted @ known / counted.sum()
            across = counted @ (truth - prior).square().sum(1) + 1e-9
            slope = counted @ ((known - centre) * (truth - prior)).sum(1) / across
            errors = (known - centre - slope * (truth - prior)).square().sum(1)
            variance = counted @ errors / weights.sum() / (scores.shape[1] - 1) + 1e-9
            # A few validation people must not flatten or reverse a good attacker.
            slope = slope.clamp_min((variance / across).sqrt())
            loss = variance.log() - weights @ precision[: len(validation)].log() / weights.sum()
            fits.append((float(loss), precision * slope / variance, centre - slope * prior))
        _, factor, offset = min(fits, key=lambda fitted: fitted[0])
        return self._logits(factor[:, None] * (scores - offset))

    def pooled(self, predictions: Predictions) -> Predictions:
        """Returns attacks on people, made by combining these attacks on single records."""
        if self.scorer.weights is None:
            return predictions
        evidence = {name: self._evidence(logits) for name, logits in predictions.items()}
        unpooled = {name: self._logits(found) for name, found in evidence.items()}
        if not self.pools or not predictions:
            return unpooled
        number, sizes = (
            self._record_sets.number[self._predicted_rows],
            self._record_sets.size[self._predicted_rows, None],
        )
        evidence = {name: found.clamp_min(-MAX_EVIDENCE) for name, found in evidence.items()}
        means = {name: _by_record_set(found, number, "mean") for name, found in evidence.items()}
        summed = {name: self._calibrated(found) for name, found in means.items()}
        leaders = sorted(summed, key=lambda n: self.scorer.validation(summed[n])["stop_loss"])
        best = torch.stack([evidence[name] for name in leaders[:LEADERS]]).mean(0)
        together = "the best attackers" if len(leaders) > 1 else leaders[0]
        mean = _by_record_set(best, number, "mean")
        most = _by_record_set(best - best.mean(1, keepdim=True), number, "amax")
        return {
            **(unpooled if self.varying else {}),
            **{f"{name}, summed": logits for name, logits in summed.items()},
            f"{together}, summed": self._calibrated(mean),
            f"{together}, summed as they are": self._logits(mean * sizes),
            f"{together}, on the most revealing record": self._calibrated(most),
        }

    def summaries(self, releases: Release, *, few: bool = False) -> Predictions:
        """Attacks summaries of a person's records. With `few`, only the quick attackers run."""
        if not self.pools:
            return {}
        (number, turn, _, weights), (train, validation, test) = self._record_sets, self.by_row.rows
        train = train[
            (turn[train] <= TRAINING_RECORD_SETS // len(self.sizes)) & (weights[train] > 0)
        ]
        rows = torch.cat([train, validation, test]).sort().values
        rows = rows[number[rows].argsort(stable=True)]
        used, sizes = number[rows].unique_consecutive(return_counts=True)
        labels = self.by_row.labels.take(rows[sizes.cumsum(0) - 1])
        parts = [torch.searchsorted(used, number[part]) for part in (train, validation, test)]
        split = AttackRows(*(part.unique() for part in parts))
        prior = labels.codes[split.train].bincount(minlength=len(labels.classes)) / len(split.train)
        asked = torch.cat([split.validation, split.test]).sort()
        places = asked.indices[torch.searchsorted(asked.values, torch.cat(parts[1:]))]

        found = dict(self._in_context(releases)) if self.varying and not few else {}
        contents = self.contents[rows] if releases.noisy and self.contents is not None else None
        for view, features, names in summarise(releases, rows, sizes, contents, self.seed, few=few):
            case = Case(Release(features), labels, split, self.seed)
            for name, logits in run_attackers(case, names).items():
                scores = torch.cat([logits.validation, logits.test])[places]
                evidence = self._evidence(Logits(scores, scores[:0]), prior)
                # The trees' probabilities are calibrated already.
                if name == "trees" or not self._can_calibrate:
                    found[f"{name} on {view}"] = self._logits(evidence)
                else:
                    found[f"{name} on {view}"] = self._calibrated(evidence)
        return found

    def with_summaries(self, pooled: Predictions, summaries: Predictions) -> Predictions:
        """Returns the results of `pooled` and of `summaries`, with an attack that combines them."""
        on_records = pooled.get(f"{COMBINED}, summed")
        if on_records is None or not (summaries and self._can_calibrate):
            return pooled | summaries
        scorer, validation = self.scorer, self.by_row.rows.validation
        together = combine(
            [on_records, *summaries.values()],
            scorer.shares(scorer.rows.train),
            scorer.labels.codes[validation],
            scorer.row_weights[validation],
        )
        return pooled | summaries | {COMBINED_ON_PEOPLE: together}

    def _in_context(self, releases: Release) -> Iterator[tuple[str, Logits]]:
        """Attacks each release less its person's mean, which may uncover the record's class."""
        sent = releases.once()
        sent = sent - _by_record_set(sent, self._record_sets.number, "mean")
        case = Case(Release(sent), self.by_row.labels, self.by_row.rows, self.seed)
        for name, logits in run_attackers(case, ("quadratic", "trees")).items():
            yield f"{name}, less the person's mean", self._logits(self._evidence(logits))

    def sample(self, rows: Tensor) -> Tensor:
        """Returns one record set of each person among `rows`, person by person."""
        rows = rows[self._record_sets.turn[rows] == 0].sort().values
        return rows[self._people[rows].argsort(stable=True)]

    def no_certificate(self, releases: Release) -> str | None:
        """Returns why no bound holds against this server, or None if one does."""
        if self.pools and self.varying and not releases.no_certificate:
            return "a bound on a person needs one class for each, and some have several"
        return releases.no_certificate

    def certify(self, sent: Release, rows: Tensor, **options: Any) -> Certificate:
        """Returns a bound from the people of `rows`. Ask `no_certificate` first."""
        labels, rows = self.by_row.labels, self.sample(rows)
        if not self.pools:
            return sent.certify(labels, rows, **options)
        people = self._people[rows]
        sizes = people.unique_consecutive(return_counts=True)[1]
        contents = rows if self.contents is None else self.contents[rows]
        places = pd.Series(people).groupby(people.numpy()).cumcount()
        # Where each record's content first stands among its person's.
        firsts = places.groupby([people.numpy(), contents.numpy()]).transform("first")
        kinds = number_runs(torch.tensor(firsts.to_numpy()), sizes)
        return sent.certify_people(labels, rows, PersonRecords(sizes, kinds), **options)
