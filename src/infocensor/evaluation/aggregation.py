"""A server that knows whose records it holds: how it pools them, and what bounds it.

It still guesses a class for each record, but with the person's other records in view, and each
person counts once. Where the attribute is the person's own, that is one guess for each person.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from infocensor.attacks.attacker import Case, Logits
from infocensor.attacks.classical import run_attackers
from infocensor.attacks.summaries import summarise
from infocensor.data.dataset import AttackRows
from infocensor.data.membership import number_runs
from infocensor.evaluation.scoring import Scorer
from infocensor.evaluation.suites import Predictions
from infocensor.leakage.certificate import Certificate, Holdings
from infocensor.models.release import Release
from infocensor.support.randomness import derive_seed

# No one record counts for more than this, in log probability.
SUREST = 10.0
# How much people may differ in their scores, as a share of how much one person's records do.
SPREADS = (0.0, 0.01, 0.03, 0.1, 0.3, 1.0, 10.0)
LEADERS = 3
# An attacker on summaries learns from about this many bundles, if there are fewer people.
TRAINING_RECORD_SETS = 2000


class RecordSets(NamedTuple):
    """Each person's rows, dealt at random into lots of the size that the server holds. By row."""

    number: Tensor
    # Which of its person's bundles it is in.
    turn: Tensor
    size: Tensor
    # A person's add up to one. Rows that are left over get none.
    weights: Tensor


def _by_record_set(values: Tensor, number: Tensor, reduce: str) -> Tensor:
    """For each row, the `reduce` of its bundle's values."""
    index = number[:, None].expand_as(values)
    empty = values.new_zeros(int(number.max()) + 1, values.shape[1])
    return empty.scatter_reduce(0, index, values, reduce, include_self=False)[number]


@dataclass(frozen=True)
class PersonAggregator:
    """Up to `records` of each person are pooled. With None, the server cannot link any."""

    # It counts rows.
    plain: Scorer
    records: int | None
    seed: int
    # The rows whose mix of classes a figure is held against.
    among: Tensor
    # A hash of each row's content. Keyed noise shows which of a person's records are equal.
    contents: Tensor | None = None

    @classmethod
    def of_all(
        cls, plain: Scorer, seed: int, among: Tensor, contents: Tensor | None
    ) -> "PersonAggregator":
        return cls(plain, int(np.bincount(plain.groups).max()), seed, among, contents)

    def holding(self, records: int | None) -> "PersonAggregator":
        return self if records == self.records else replace(self, records=records)

    @cached_property
    def _people(self) -> Tensor:
        return torch.from_numpy(np.unique(self.plain.groups, return_inverse=True)[1])

    @cached_property
    def sizes(self) -> Tensor:
        """Each person's number of rows."""
        return self._people.bincount()

    @cached_property
    def varying(self) -> int:
        """The number of people whose records differ in their class."""
        pairs = pd.DataFrame({"person": self._people, "class": self.plain.labels.codes})
        return int((pairs.groupby("person")["class"].nunique() > 1).sum())

    @property
    def pools(self) -> bool:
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
        """Where people have several rows, luck in who is scored would swamp a plain accuracy."""
        if len(self.sizes) == len(self._people):
            return self.plain
        scorer = replace(self.plain, weights=self._record_sets.weights if self.records else None)
        # Two standard errors. Among few people, the most hits are mostly the most luck.
        bundles = len(self._record_sets.number[self.plain.rows.validation].unique())
        tie = bundles**-0.5 if self.pools and bundles and not self.varying else 0.0
        return replace(scorer, mix=scorer.mix_among(self.among), tie=tie)

    @property
    def majority(self) -> float:
        return float(self.scorer.mix_among(self.among).max())

    @cached_property
    def _asked(self) -> Tensor:
        return torch.cat([self.plain.rows.validation, self.plain.rows.test])

    def _logits(self, evidence: Tensor) -> Logits:
        """From the log likelihoods of the asked rows."""
        scores = (
            evidence + self.scorer.shares(self.plain.rows.train).clamp_min(1e-9).log()
        ).float()
        return Logits(*scores.split([len(rows) for rows in self.plain.rows[1:]]))

    def _evidence(self, logits: Logits, prior: Tensor | None = None) -> Tensor:
        """An attacker's log odds, less the prior that it learnt."""
        prior = self.plain.shares(self.plain.rows.train) if prior is None else prior
        logs = torch.cat([logits.validation, logits.test]).double().log_softmax(1).nan_to_num()
        return logs - prior.clamp_min(1e-9).log()

    @cached_property
    def _can_calibrate(self) -> bool:
        return len(self.plain.labels.codes[self.plain.rows.validation].unique()) > 1

    def _calibrated(self, scores: Tensor) -> Logits:
        """Fits how a bundle's scores rise with its class, on the validation people.

        A person's records are alike, so many of them may tell little more than a few.
        """
        stop, sizes = self.plain.rows.validation, self._record_sets.size[self._asked]
        if not self._can_calibrate:
            return self._logits(scores * sizes[:, None])
        scores, weights = scores - scores.mean(1, keepdim=True), self._record_sets.weights[stop]
        truth = torch.eye(scores.shape[1]).double()[self.plain.labels.codes[stop]]
        fits = []
        for spread in SPREADS if len(sizes.unique()) > 1 else SPREADS[:1]:
            precision = 1 / (spread + 1 / sizes.double())
            counted = weights * precision[: len(stop)]
            known, usual = scores[: len(stop)], counted @ truth / counted.sum()
            centre = counted @ known / counted.sum()
            across = counted @ (truth - usual).square().sum(1) + 1e-9
            slope = counted @ ((known - centre) * (truth - usual)).sum(1) / across
            errors = (known - centre - slope * (truth - usual)).square().sum(1)
            variance = counted @ errors / weights.sum() / (scores.shape[1] - 1) + 1e-9
            # A few validation people must not talk an attacker out of its guesses.
            slope = slope.clamp_min((variance / across).sqrt())
            loss = variance.log() - weights @ precision[: len(stop)].log() / weights.sum()
            fits.append((float(loss), precision * slope / variance, centre - slope * usual))
        _, factor, offset = min(fits, key=lambda fit: fit[0])
        return self._logits(factor[:, None] * (scores - offset))

    def pooled(self, attempts: Predictions) -> Predictions:
        """What becomes of attacks on single records."""
        if self.scorer.weights is None:
            return attempts
        evidence = {name: self._evidence(logits) for name, logits in attempts.items()}
        singly = {name: self._logits(found) for name, found in evidence.items()}
        if not self.pools or not attempts:
            return singly
        number, sizes = (
            self._record_sets.number[self._asked],
            self._record_sets.size[self._asked, None],
        )
        evidence = {name: found.clamp_min(-SUREST) for name, found in evidence.items()}
        means = {name: _by_record_set(found, number, "mean") for name, found in evidence.items()}
        summed = {name: self._calibrated(found) for name, found in means.items()}
        leaders = sorted(summed, key=lambda n: self.scorer.validation(summed[n])["stop_loss"])
        best = torch.stack([evidence[name] for name in leaders[:LEADERS]]).mean(0)
        together = "the best attackers" if len(leaders) > 1 else leaders[0]
        mean = _by_record_set(best, number, "mean")
        most = _by_record_set(best - best.mean(1, keepdim=True), number, "amax")
        return {
            **(singly if self.varying else {}),
            **{f"{name}, summed": logits for name, logits in summed.items()},
            f"{together}, summed": self._calibrated(mean),
            f"{together}, summed as they are": self._logits(mean * sizes),
            f"{together}, on the most telling record": self._calibrated(most),
        }

    def summaries(self, releases: Release, *, few: bool = False) -> Predictions:
        """Attacks on what no single record shows. With `few`, only the quick ones."""
        if not self.pools:
            return {}
        (number, turn, _, weights), (fit, stop, score) = self._record_sets, self.plain.rows
        fit = fit[(turn[fit] <= TRAINING_RECORD_SETS // len(self.sizes)) & (weights[fit] > 0)]
        rows = torch.cat([fit, stop, score]).sort().values
        rows = rows[number[rows].argsort(stable=True)]
        used, sizes = number[rows].unique_consecutive(return_counts=True)
        labels = self.plain.labels.take(rows[sizes.cumsum(0) - 1])
        parts = [torch.searchsorted(used, number[part]) for part in (fit, stop, score)]
        split = AttackRows(*(part.unique() for part in parts))
        prior = labels.codes[split.train].bincount(minlength=len(labels.classes)) / len(split.train)
        asked = torch.cat([split.validation, split.test]).sort()
        places = asked.indices[torch.searchsorted(asked.values, torch.cat(parts[1:]))]

        found = dict(self._in_context(releases) if self.varying and not few else ())
        contents = self.contents[rows] if releases.noisy and self.contents is not None else None
        for view, features, names in summarise(releases, rows, sizes, contents, self.seed, few=few):
            case = Case(Release(features), labels, split, self.seed)
            for name, logits in run_attackers(case, names).items():
                scores = torch.cat([logits.validation, logits.test])[places]
                evidence = self._evidence(Logits(scores, scores[:0]), prior)
                # Trees know how sure they are, and the others do not.
                as_is = name == "trees" or not self._can_calibrate
                found[f"{name} on {view}"] = (self._logits if as_is else self._calibrated)(evidence)
        return found

    def _in_context(self, releases: Release) -> Iterator[tuple[str, Logits]]:
        """A record's own class may show only once its person's usual release is taken off."""
        sent = releases.once()
        sent = sent - _by_record_set(sent, self._record_sets.number, "mean")
        case = Case(Release(sent), self.plain.labels, self.plain.rows, self.seed)
        for name, logits in run_attackers(case, ("quadratic", "trees")).items():
            yield f"{name}, less the person's mean", self._logits(self._evidence(logits))

    def sample(self, rows: Tensor) -> Tensor:
        """One bundle of each person among `rows`, person by person."""
        rows = rows[self._record_sets.turn[rows] == 0].sort().values
        return rows[self._people[rows].argsort(stable=True)]

    def no_certificate(self, releases: Release) -> str | None:
        if self.pools and self.varying and not releases.no_certificate:
            return "a bound on a person needs one class for each, and some have several"
        return releases.no_certificate

    def certify(self, sent: Release, rows: Tensor, **options: Any) -> Certificate:
        """From the people of `rows`, unless `no_certificate` gives a reason."""
        labels, rows = self.plain.labels, self.sample(rows)
        if not self.pools:
            return sent.certify(labels, rows, **options)
        people = self._people[rows]
        sizes = people.unique_consecutive(return_counts=True)[1]
        contents = rows if self.contents is None else self.contents[rows]
        places = pd.Series(people).groupby(people.numpy()).cumcount()
        # Where each record's content first stands among its person's.
        firsts = places.groupby([people.numpy(), contents.numpy()]).transform("first")
        kinds = number_runs(torch.tensor(firsts.to_numpy()), sizes)
        return sent.certify_people(labels, rows, Holdings(sizes, kinds), **options)
