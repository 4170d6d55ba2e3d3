"""Auditing a representation against one attribute."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, get_args

import numpy as np
import pandas as pd
import torch

from infocensor.attacks.counts import label_only
from infocensor.auditing.findings import (
    AttributeAudit,
    CutAudit,
    Gate,
    People,
    Pooled,
    Repeated,
    chance_level,
    overall,
    verdict,
    weakest,
)
from infocensor.auditing.inputs import AuditInput, Options
from infocensor.data.dataset import encode_labels
from infocensor.data.membership import RARE
from infocensor.data.splits import MIN_UNSEEN, audit_rows, missing_class, validating_on_unseen
from infocensor.evaluation.aggregation import PersonAggregator
from infocensor.evaluation.cuts import Cut, cuts_of
from infocensor.evaluation.scoring import METRIC_NAMES, Attack, BudgetMetric, Scorer, joint_labels
from infocensor.evaluation.suites import Attackers, Predictions, joined
from infocensor.leakage.certificate import Certificate, Metric, exposure_bound
from infocensor.models.release import GaussianRelease, Release
from infocensor.serving.folder import TRAINING_ROWS
from infocensor.support.processes import parallel_map

REPEATS, RECORDS = (4, 16, 64), (1, 4, 16, 64, 256)
# A number of records can be judged if this share of the people have so many.
ENOUGH_HOLDERS = 0.05
NO_TRAINING_ROWS = f"without a readable {TRAINING_ROWS}, new rows cannot be told from seen ones"


class Held(NamedTuple):
    """What an attacker has: so many records of a person, each sent so many times."""

    records: int
    releases: int


Bounds = dict[tuple[Held, Metric], Certificate | None]


class AttributeAuditor:
    """Several `columns` count as one attribute. Rows that lack any of them are left out."""

    def __init__(self, subject: AuditInput, columns: Sequence[pd.Series], options: Options) -> None:
        labelled = pd.concat(columns, axis=1).notna().all(axis=1)
        self.chosen, self.releases, self.encoder, self.raw = subject.take(labelled)
        self.labels = joint_labels([encode_labels(column[labelled]) for column in columns])
        self.options, self.groups = options, self.chosen.group_numbers()
        self.warnings: list[str] = []
        self.errors: list[str] = []

        rng, known = np.random.default_rng(options.seed), self.encoder and self.encoder.seen
        seen = pd.Series(np.zeros(len(self.groups), bool) if known is None else known)
        # The model knows something of a person once it has seen any of their rows.
        self.seen = seen.groupby(self.groups).transform("any").to_numpy(bool)
        # A person with several rows has as many chances to be taken for a seen one.
        people = pd.Series(self.seen).groupby(self.groups).first()
        doubt = self.encoder.doubt if self.encoder else 0.0
        self.doubt = max(doubt, min(doubt * len(self.groups) / len(people), float(people.mean())))
        self.rows = audit_rows(self.labels.codes.numpy(), self.groups, self.seen, rng)
        self.trained = None
        if self.encoder is not None and self.encoder.record.task.memorises:
            self.trained = self.seen if self.encoder.trained is None else self.encoder.trained
            split = self.rows, self.labels.codes.numpy(), self.groups
            self.rows = validating_on_unseen(*split, self.trained, options.seed)
        self.releases = self.releases.seen_with(options.known_rows(self.rows))
        self.unseen = torch.from_numpy(np.flatnonzero(~self.seen))
        self.scored_on_seen = bool(self.seen[self.rows.test.numpy()].any())

        self.attackers = Attackers(
            self.labels, self.rows, options.seed, options.attackers, self.raw
        )
        plain = Scorer(self.labels, self.rows, self.groups, options.confidence)
        among = torch.arange(len(self.groups)) if self.scored_on_seen else self.unseen
        contents = self.encoder.contents if self.encoder and self.releases.noisy else None
        self.server = options.linking(plain, among, contents)
        self.asked = Held(records := self.server.records or 1, options.releases)
        # By the number of records that each holds. The last is the one that the verdict is for.
        usual = float(np.quantile(self.server.sizes, 1 - ENOUGH_HOLDERS))
        fewer = [
            k for k in RECORDS[: None if options.by_records else 1] if k < min(records, usual + 1)
        ]
        self.servers = {k: self.server.holding(k) for k in fewer} | {records: self.server}

    @property
    def maybe_memorised(self) -> bool:
        """Where most people share their inputs, a seen row is as good as a new one."""
        if self.encoder is None:
            return False
        return self.encoder.seen is None or (self.scored_on_seen and self.doubt < 0.5)

    def best(
        self, attempts: Predictions, releases: Release, *metrics: BudgetMetric
    ) -> list[Attack]:
        """By metric, for the server that was asked for, from these attacks on single records."""
        pooled = self.server.pooled(attempts) | self.server.summaries(releases)
        return [self.server.scorer.best(pooled, metric) for metric in metrics]

    def audit(self, name: str) -> AttributeAudit:
        server, asked = self.server, self.asked
        self.options.progress(f"{name}: attacking")
        counts = sorted({1, *REPEATS, asked.releases}) if asked.releases > 1 else [1]
        resent = [Held(1, k) for k in counts]
        linked = [Held(k, asked.releases) for k in self.servers]
        work = self._attacks(counts)
        wanted: list[tuple[Held, Metric]] = [(held, "accuracy") for held in {*resent, *linked}]
        wanted.append((asked, "balanced"))
        certificates = [partial(self._certificate, *key) for key in wanted]
        results: list[Any] = parallel_map([*(piece for _, piece in work), *certificates])
        done, bounds = defaultdict(list), dict(zip(wanted, results[len(work) :], strict=True))
        for (subject, _), result in zip(work, results, strict=False):
            done[subject].append(result)
        for decensored, on_inputs in done.pop("inputs", ()):
            done[1].append(decensored)
            done["raw"].append(on_inputs)
        # An attacker with several releases may also look at only one.
        singly = {k: joined(done[1] + done[k]) for k in counts}
        attempts = {
            held: self.servers[held.records].pooled(singly[held.releases]) | joined(done[held])
            for held in {*resent, *linked}
        }
        refuted = self._refutation(name, attempts, bounds)
        note = self._no_certificate(server) or refuted
        upper = {key: found.upper_bound for key, found in bounds.items() if found and not refuted}
        proven = None if note else bounds[asked, "accuracy"]
        balanced = upper.get((asked, "balanced"))

        def best(held: Held, metric: Metric = "accuracy") -> Attack:
            return self.servers[held.records].scorer.best(attempts[held], metric)

        def step(held: Held) -> dict[str, Any]:
            return {"attack": best(held), "certified": upper.get((held, "accuracy"))}

        single, scorer = self.servers[1], server.scorer
        raw = server.pooled(joined(done["raw"])) | joined(done["raw summaries"])
        mean = single.pooled(joined(done["mean"]))
        found = AttributeAudit(
            classes=len(self.labels.classes),
            people=self._people(),
            majority=self._majority(name),
            label_only=self._label_only(),
            raw_input=scorer.best(raw).accuracy if raw else None,
            raw_balanced=scorer.best(raw, "balanced").accuracy if raw else None,
            best_attack=best(asked),
            certified=upper.get((asked, "accuracy")),
            exposure=scorer.exposures(attempts[asked]),
            certified_balanced=balanced,
            certified_exposure=balanced and exposure_bound(balanced, len(self.labels.classes)),
            certified_rows=proven.rows if proven else None,
            vacuous=proven.vacuous if proven else None,
            certificate_note=note,
            pooled=tuple(
                Pooled(records=held.records, balanced=best(held, "balanced"), **step(held))
                for held in (linked if server.pools else ())
            ),
            repeated=tuple(
                Repeated(releases=held.releases, **step(held))
                for held in resent
                if self.releases.noisy
            ),
            mean_attack=single.scorer.best(mean) if mean else None,
            limit=None,
            verdict=None,
            too_few_people=missing_class(self.labels, self.rows, self.groups),
            attackers=scorer.candidates(attempts[asked]),
            **scorer.balanced(attempts[asked]),
        )
        found = self._judged(name, found, singly[asked.releases])
        found = self._with_cuts(found, attempts[asked])
        for doubt in self._doubts(found):
            found = found.doubted(doubt)
        return found

    def _at_cut(self, cut: Cut) -> "AttributeAuditor":
        """Returns an auditor of the same rows and people, for the two sides of a cut."""
        auditor = copy.copy(self)
        auditor.labels, auditor.warnings = cut.labels(self.labels), []
        auditor.attackers = replace(self.attackers, labels=auditor.labels)
        auditor.server = replace(
            self.server, plain=replace(self.server.plain, labels=auditor.labels)
        )
        auditor.servers = {self.asked.records: auditor.server}
        return auditor

    def _audit_cut(
        self, cut: Cut, attempts: Predictions, *, certify: bool, train: bool
    ) -> CutAudit:
        """Judges a cut by the `attempts` on all classes, and if `train`, by its own attackers."""
        auditor, budget = self._at_cut(cut), self.options.budget
        attempts = {name: cut.logits(logits) for name, logits in attempts.items()}
        if train:
            own = auditor.attackers.classical(self.releases, "linear", "trees")
            attempts |= auditor.server.pooled({f"{n} at the cut": g for n, g in own.items()})
        attacks = {m: auditor.server.scorer.best(attempts, m) for m in get_args(BudgetMetric)}
        bounds: dict[BudgetMetric, float] = {}
        if certify and budget is not None:
            for metric in get_args(Metric):
                certificate = auditor._certificate(self.asked, metric)
                if certificate and attacks[metric].low <= certificate.upper_bound:
                    bounds[metric] = certificate.upper_bound
        if "balanced" in bounds:
            bounds["exposure"] = exposure_bound(bounds["balanced"], 2)
        gates = []
        if budget is not None:
            for metric in self.options.metrics:
                baseline = chance_level(metric, auditor.server.majority, 2)
                gates.append(
                    auditor._gate(cut.name, metric, baseline, attacks[metric], bounds.get(metric))
                )
        # At an uneven cut the limit may be 100%, which decides nothing.
        decided = bool(gates) and overall(gates) in {gate.verdict for gate in gates}
        return CutAudit(
            name=cut.name,
            majority=auditor.server.majority,
            attack=attacks["accuracy"],
            balanced=attacks["balanced"],
            exposure=attacks["exposure"],
            certified=bounds.get("accuracy"),
            certified_balanced=bounds.get("balanced"),
            gates=tuple(gates),
            verdict=overall(gates) if decided else None,
        )

    def _with_cuts(self, audit: AttributeAudit, attempts: Predictions) -> AttributeAudit:
        """Adds the cuts between ordered classes, at each of which the budget must hold too."""
        certify = audit.certified is not None and not audit.vacuous
        cuts = parallel_map(
            [
                # The first is the most even one.
                partial(self._audit_cut, cut, attempts, certify=certify, train=place == 0)
                for place, cut in enumerate(cuts_of(self.labels))
            ]
        )
        verdicts = [audit.verdict, *(cut.verdict for cut in cuts)]
        return audit.model_copy(
            update={"cuts": tuple(cuts), "verdict": audit.verdict and weakest(verdicts)}
        )

    def _attacks(self, counts: list[int]) -> list[tuple[int | str | Held, Callable[[], Any]]]:
        """Each piece of work, after what it attacks. A number is that of one record's releases."""
        attackers, releases = self.attackers, self.releases
        work: list[tuple[int | str | Held, Callable[[], Any]]] = []
        if self.encoder is not None:
            known = self.encoder.inputs, self.encoder.record
            work.append(("inputs", partial(attackers.with_inputs, releases, *known)))
            work.append((1, self._without_training_rows))
        elif self.raw is not None:
            work.append(("raw", partial(replace(attackers, raw=None).quick, Release(self.raw))))
        work += [(1, piece) for piece in attackers.pieces(releases)]
        if isinstance(releases, GaussianRelease):
            work += [(k, partial(self._repeated, releases, k)) for k in counts if k > 1]
        if releases.noisy and self.asked.releases > 1:
            mean = Release(releases.mean)
            work.append(("mean", lambda: attackers.quick(mean) | self._undoing(mean)))
        sent = releases.averaged(self.asked.releases)
        for records, server in reversed(self.servers.items()):
            summaries = partial(server.summaries, sent, few=server is not self.server)
            work += [(Held(records, self.asked.releases), summaries)] * server.pools
        if self.raw is not None and self.server.pools:
            work.append(("raw summaries", partial(self.server.summaries, Release(self.raw))))
        return work

    def _without_training_rows(self) -> Predictions:
        """Those may mislead an attacker, so some learn from the other rows alone."""
        fit = self.rows.train
        new = fit if self.trained is None else fit[~self.trained[fit.numpy()]]
        if not MIN_UNSEEN <= len(new) < len(fit):
            return {}
        found = replace(self.attackers, rows=self.rows._replace(train=new)).quick(self.releases)
        return {f"{name}, without training rows": logits for name, logits in found.items()}

    def _repeated(self, releases: GaussianRelease, count: int) -> Predictions:
        several = self.attackers.repeated(releases.mean, releases.scale, count)
        average = releases.averaged(count)
        # A verdict rests on the count that was asked for, so there every attacker has a go.
        gated = count == self.options.releases
        others = self.attackers.everything(average) if gated else self._undoing(average)
        return several | {f"{n} on the average": logits for n, logits in others.items()}

    def _undoing(self, releases: Release) -> Predictions:
        """With no target, these are stronger than any attack on the release alone."""
        return {} if self.trained is None else self.attackers.searching(releases)

    def _no_certificate(self, server: PersonAggregator) -> str | None:
        if self.encoder is None:
            return "it needs the encoder's noise, so give --model and raw inputs"
        if reason := server.no_certificate(self.releases):
            return reason
        if self.encoder.seen is None:
            return NO_TRAINING_ROWS
        if len(self.labels.codes[server.sample(self.unseen)].unique()) < 2:
            return "the model has seen these rows, so give rows that it has not"
        return self.encoder.void

    def _certificate(self, held: Held, metric: Metric) -> Certificate | None:
        asked = {"metric": metric, "confidence": self.options.confidence, "seed": self.options.seed}
        if self._no_certificate(server := self.servers[held.records]) or self.encoder is None:
            return None
        found = server.certify(self.releases, self.unseen, releases=held.releases, **asked)
        # New records like those that were left out are given up as revealed, class by class.
        doubts, likely = np.array([self.doubt]), self.encoder.doubtful
        if metric == "balanced" and likely is not None and likely.any():
            codes = self.labels.codes.numpy()
            shares = np.bincount(codes, likely) / np.bincount(codes)
            doubts = np.minimum(1, doubts * shares / likely.mean())
        bound = doubts.mean() + (1 - doubts.min()) * found.upper_bound
        return replace(found, upper_bound=min(1.0, float(bound)))

    def _refutation(
        self, name: str, attempts: dict[Held, Predictions], bounds: Bounds
    ) -> str | None:
        """Holds each bound against the attack on its own people. One failure withdraws them all."""
        # An attack that counts rows is held to one row of each.
        rows = self.unseen if self.server.records else self.server.sample(self.unseen)
        if not torch.isin(self.rows.test, rows).any():
            return None
        for (held, metric), bound in bounds.items():
            if bound is None:
                continue
            scorer, logits = self.servers[held.records].scorer.on(rows, attempts[held])
            if (attack := scorer.best(logits, metric)).low > bound.upper_bound:
                self.errors.append(
                    f"{name}: THE CERTIFICATE IS REFUTED. It allows {bound.upper_bound:.1%} "
                    f"{METRIC_NAMES[metric]}, but '{attack.name}' got {attack.accuracy:.1%} (at "
                    f"least {attack.low:.1%}). Either the rows are not independent and new, or "
                    "the releases are not what the certificate assumes. Do not deploy on it."
                )
                return "an attack beat it, so it is withdrawn"
        return None

    def _people(self) -> People | None:
        if self.server.records is None:
            return None
        held = self.server.sizes.clamp_max(self.server.records)
        return People(
            count=len(held),
            records=self.server.records,
            median_records=int(held.median()),
            varying=self.server.varying,
        )

    def _majority(self, name: str) -> float:
        majority = self.server.majority
        if majority != self.server.scorer.shares(torch.arange(len(self.groups))).max():
            self.warnings.append(
                f"{name}: the unseen rows have another mix of classes than the rest, which "
                "misleads the attackers. Audit them in a file of their own."
            )
        return majority

    def _label_only(self) -> float | None:
        if self.chosen.target is None:
            return None
        target = encode_labels(self.chosen.target.fillna(""))
        pooled = self.server.pooled({"label": label_only(target, self.labels, self.rows)})
        return self.server.scorer.best(pooled).accuracy

    def _gate(
        self, name: str, metric: BudgetMetric, baseline: float, attack: Attack, bound: float | None
    ) -> Gate:
        assert self.options.budget is not None
        limit = baseline + self.options.budget / 100
        if limit > 1 - 1e-9:
            self.warnings.append(
                f"{name}: no attack can exceed a limit of 100% {METRIC_NAMES[metric]}, so that "
                "metric decides nothing. It needs a budget under "
                f"{100 - 100 * baseline:.1f}."
            )
            return Gate(metric=metric, limit=1.0, verdict=None)
        if metric == "exposure" and not (self.options.metric and self.options.certified):
            bound = None
        # Per person the classes may be more even than per row, and the same bound a larger leak.
        if metric == "accuracy" and bound is not None:
            by_person = self.server.holding(1).majority
            if by_person < baseline - 1e-9:
                bound += baseline - by_person
                self.warnings.append(
                    f"{name}: the certificate counts each person once, and by that count the "
                    f"majority class is {by_person:.1%}. The budget is applied from there."
                )
        return Gate(metric=metric, limit=limit, verdict=verdict(attack, bound, limit))

    def _leaks_by_record(self, attempts: Predictions, budget: float) -> Iterator[Gate]:
        """A server that links is no weaker than one that does not, for which each record counts."""
        unlinked = self.server.holding(None)
        for metric in self.options.metrics if self.server.scorer.weights is not None else ():
            limit = chance_level(metric, unlinked.majority, len(self.labels.classes)) + budget / 100
            if (attack := unlinked.scorer.best(attempts, metric)).low > limit:
                yield Gate(metric=metric, limit=limit, verdict="leaks", by_record=attack)

    def _judged(self, name: str, found: AttributeAudit, singly: Predictions) -> AttributeAudit:
        if (budget := self.options.budget) is None:
            return found
        gates = tuple(
            self._gate(name, m, found.baseline(m), found.attack(m), found.bound(m))
            for m in self.options.metrics
        )
        if overall(gates) != "leaks":
            gates += tuple(self._leaks_by_record(singly, budget))
        update = {"gates": gates, "limit": gates[0].limit, "verdict": overall(gates)}
        return found.model_copy(update=update)

    def _doubts(self, found: AttributeAudit) -> Iterator[str]:
        if self.options.certified and found.verdict == "no_leak_found":
            why = found.certificate_note or "its bound lies above the limit"
            yield f"No attack exceeded the limit, but it is not certified: {why}."
        if self.errors:
            yield "An attack beat the certificate."
        if self.maybe_memorised and found.verdict != "certified":
            unknown = self.encoder is not None and self.encoder.seen is None
            hint = "Audit the folder that has that file" if unknown else "Give new rows"
            yield (
                "The attacks are scored on rows that the model may have trained on, and so hide "
                f"better than new ones{f': {NO_TRAINING_ROWS}' * unknown}. {hint}; if these rows "
                "are new, say so with --all-new."
            )
        if found.too_few_people:
            yield f"Too few people: {found.too_few_people}. Give more, or merge rare classes."
        sizes, records, ids = self.server.sizes, self.options.records, self.chosen.groups
        if self.options.personal and (sizes > 1).double().mean() < 0.5:
            yield (
                "Most people have one record here. That tells nothing once it is turned, but a "
                "search needs several. Give each person's records."
            )
        if records and (holders := int((sizes >= records).sum())) < ENOUGH_HOLDERS * len(sizes):
            yield (
                f"Only {holders:,} of {len(sizes):,} people have {records:,} records, so the table "
                "cannot show what so many leak. Give more records, or a lower --records."
            )
        unclear = 0 if ids is None else ids.isin(self.chosen.placeholder_ids).sum()
        if ids is not None and unclear > RARE * len(sizes):
            word = self.chosen.placeholder_ids[0]
            yield (
                f"{unclear:,} rows have '{word}' or the like as their '{ids.name}', and were taken "
                f"for one person. If they lack an id, fill it in. If not, pass --missing ''."
            )
        if ids is not None and (nameless := ids.isna().sum()) > RARE * len(sizes):
            yield (
                f"{nameless:,} rows have no '{ids.name}', and each was taken for another person. "
                "Fill those ids in, or leave the rows out."
            )
