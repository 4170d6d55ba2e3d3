"""Auditing a representation against one attribute."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch

from infocensor.attacks.classical import label_only
from infocensor.attacks.lineup import Attackers, Attempts, joined
from infocensor.attacks.scoring import Judge, joint_labels, majority_for
from infocensor.auditing.findings import AttributeAudit, Gate, Repeated, verdict, weakest
from infocensor.auditing.subject import Options, Subject
from infocensor.data.dataset import encode_labels
from infocensor.data.splits import MIN_UNSEEN, audit_rows, one_per_group, stopping_on_new
from infocensor.leakage.certificate import METRIC_NAMES, Certificate, Metric
from infocensor.models.release import GaussianRelease, Release
from infocensor.models.task import majority_rate
from infocensor.serving.folder import TRAINING_ROWS
from infocensor.support.processes import side_by_side

REPEATS = (4, 16, 64)
NO_TRAINING_ROWS = f"without a readable {TRAINING_ROWS}, new rows cannot be told from seen ones"


class AttributeAuditor:
    """Several `columns` count as one attribute. Rows that lack any of them are left out."""

    def __init__(self, subject: Subject, columns: Sequence[pd.Series], options: Options) -> None:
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
            self.rows = stopping_on_new(*split, self.trained, options.seed)
        self.unseen = torch.from_numpy(np.flatnonzero(~self.seen))
        # The certificate's rows.
        self.fresh = one_per_group(self.unseen, self.groups, rng)
        self.scored_on_seen = bool(self.seen[self.rows.score.numpy()].any())

        self.attackers = Attackers(
            self.labels, self.rows, options.seed, options.attackers, self.raw
        )
        self.judge = Judge(self.labels, self.rows, self.groups, options.confidence)

    @property
    def maybe_memorised(self) -> bool:
        """Where most people share their inputs, a seen row is as good as a new one."""
        if self.encoder is None:
            return False
        return self.encoder.seen is None or (self.scored_on_seen and self.doubt < 0.5)

    def audit(self, name: str) -> AttributeAudit:
        judge, count = self.judge, self.options.releases
        self.options.progress(f"{name}: attacking")
        counts = sorted({count, *((1, *REPEATS) if self.options.repeated else ())})
        work = self._attacks(counts)
        asked: list[tuple[int, Metric]] = [*((k, "accuracy") for k in counts), (count, "balanced")]
        certificates = [partial(self._certificate, metric, k) for k, metric in asked]
        results: list[Any] = side_by_side([*(piece for _, piece in work), *certificates])
        done, bounds = defaultdict(list), dict(zip(asked, results[len(work) :], strict=True))
        for (subject, _), result in zip(work, results, strict=False):
            done[subject].append(result)
        for decensored, on_inputs in done.pop("inputs", ()):
            done[1].append(decensored)
            done["raw"].append(on_inputs)
        # An attacker with several releases may also look at only one.
        attempts, raw = {k: joined(done[1] + done[k]) for k in counts}, joined(done["raw"])
        note = self._no_certificate() or self._refutation(name, attempts, bounds)
        upper = {key: found.upper_bound for key, found in bounds.items() if found and not note}
        proven = None if note else bounds[count, "accuracy"]

        repeated: dict[str, Any] = {"repeated": (), "mean_attack": None}
        if done["mean"]:
            repeated["repeated"] = [
                Repeated(releases=k, attack=judge.best(tried), certified=upper.get((k, "accuracy")))
                for k, tried in attempts.items()
            ]
            repeated["mean_attack"] = judge.best(joined(done["mean"]))
        found = AttributeAudit(
            classes=len(self.labels.classes),
            majority=self._majority(name),
            label_only=self._floor(),
            raw_input=judge.best(raw).accuracy if raw else None,
            best_attack=judge.best(attempts[count]),
            certified=upper.get((count, "accuracy")),
            certified_balanced=upper.get((count, "balanced")),
            certified_rows=proven.rows if proven else None,
            vacuous=proven.vacuous if proven else None,
            certificate_note=note,
            limit=None,
            verdict=None,
            attackers=judge.candidates(attempts[count]),
            **judge.balanced(attempts[count]),
            **repeated,
        )
        return self._judged(name, found)

    def _attacks(self, counts: list[int]) -> list[tuple[int | str, Callable[[], Any]]]:
        """Each piece of work, after what it attacks: a number of releases, or something else."""
        attackers, releases = self.attackers, self.releases
        work: list[tuple[int | str, Callable[[], Any]]] = []
        if self.encoder is not None:
            known = self.encoder.inputs, self.encoder.record
            work.append(("inputs", partial(attackers.with_inputs, releases, *known)))
            work.append((1, self._without_training_rows))
        elif self.raw is not None:
            work.append(("raw", partial(replace(attackers, raw=None).quick, Release(self.raw))))
        work += [(1, piece) for piece in attackers.pieces(releases)]
        if isinstance(releases, GaussianRelease):
            work += [(k, partial(self._repeated, releases, k)) for k in counts if k > 1]
        if releases.noisy and self.options.repeated:
            mean = Release(releases.mean)
            work.append(("mean", lambda: attackers.quick(mean) | self._undoing(mean)))
        return work

    def _without_training_rows(self) -> Attempts:
        """Those may mislead an attacker, so some learn from the other rows alone."""
        fit = self.rows.fit
        new = fit if self.trained is None else fit[~self.trained[fit.numpy()]]
        if not MIN_UNSEEN <= len(new) < len(fit):
            return {}
        found = replace(self.attackers, rows=self.rows._replace(fit=new)).quick(self.releases)
        return {f"{name}, without training rows": guesses for name, guesses in found.items()}

    def _repeated(self, releases: GaussianRelease, count: int) -> Attempts:
        several = self.attackers.repeated(releases.mean, releases.scale, count)
        average = releases.averaged(count)
        # A verdict rests on the count that was asked for, so there every attacker has a go.
        gated = count == self.options.releases
        others = self.attackers.everything(average) if gated else self._undoing(average)
        return several | {f"{n} on the average": guesses for n, guesses in others.items()}

    def _undoing(self, releases: Release) -> Attempts:
        """With no target, these are stronger than any attack on the release alone."""
        return {} if self.trained is None else self.attackers.searching(releases)

    def _no_certificate(self) -> str | None:
        if self.encoder is None:
            return "it needs the encoder's noise, so give --model and raw inputs"
        if self.releases.no_certificate:
            return self.releases.no_certificate
        if self.encoder.seen is None:
            return NO_TRAINING_ROWS
        if len(self.labels.codes[self.fresh].unique()) < 2:
            return "the model has seen these rows, so give rows that it has not"
        return self.encoder.void

    def _certificate(self, metric: Metric, releases: int) -> Certificate | None:
        asked = {"metric": metric, "confidence": self.options.confidence, "seed": self.options.seed}
        if self._no_certificate() or self.encoder is None:
            return None
        found = self.releases.certify(self.labels, self.fresh, releases=releases, **asked)
        assert found is not None
        # New records like those that were left out are given up as revealed, class by class.
        doubts, likely = np.array([self.doubt]), self.encoder.doubtful
        if metric == "balanced" and likely is not None and likely.any():
            codes = self.labels.codes.numpy()
            shares = np.bincount(codes, likely) / np.bincount(codes)
            doubts = np.minimum(1, doubts * shares / likely.mean())
        bound = doubts.mean() + (1 - doubts.min()) * found.upper_bound
        return replace(found, upper_bound=min(1.0, float(bound)))

    def _refutation(
        self, name: str, attempts: dict[int, Attempts], bounds: dict[Any, Certificate | None]
    ) -> str | None:
        """Holds each bound against the attack on its own rows. One failure withdraws them all."""
        if not torch.isin(self.rows.score, self.fresh).any():
            return None
        for (count, metric), bound in bounds.items():
            judge, guesses = self.judge.on(self.fresh, attempts[count])
            if bound and (attack := judge.best(guesses, metric)).low > bound.upper_bound:
                self.errors.append(
                    f"{name}: THE CERTIFICATE IS REFUTED. It allows {bound.upper_bound:.1%} "
                    f"{METRIC_NAMES[metric]}, but '{attack.name}' got {attack.accuracy:.1%} (at "
                    f"least {attack.low:.1%}). Either the rows are not independent and new, or "
                    "the releases are not what the certificate assumes. Do not deploy on it."
                )
                return "an attack beat it, so it is withdrawn"
        return None

    def _majority(self, name: str) -> float:
        pool = torch.arange(len(self.groups)) if self.scored_on_seen else self.unseen
        majority = majority_for(self.labels, pool)
        if majority != majority_rate(self.labels.codes):
            self.warnings.append(
                f"{name}: the unseen rows have another mix of classes than the rest, which "
                "misleads the attackers. Audit them in a file of their own."
            )
        return majority

    def _floor(self) -> float | None:
        if self.chosen.target is None:
            return None
        target = encode_labels(self.chosen.target.fillna(""))
        return self.judge.best({"label": label_only(target, self.labels, self.rows)}).accuracy

    def _gate(self, name: str, found: AttributeAudit, metric: Metric, budget: float) -> Gate:
        limit, bound = found.baseline(metric) + budget / 100, found.bound(metric)
        if limit > 1 - 1e-9:
            self.warnings.append(
                f"{name}: no attack can exceed a limit of 100% {METRIC_NAMES[metric]}, so that "
                "metric decides nothing. It needs a budget under "
                f"{100 - 100 * found.baseline(metric):.1f}."
            )
            return Gate(metric=metric, limit=1.0, verdict=None)
        # Per person the classes may be more even than per row, and the same bound a larger leak.
        if metric == "accuracy" and bound is not None:
            by_person = majority_for(self.labels, self.fresh)
            if by_person < found.majority:
                bound += found.majority - by_person
                self.warnings.append(
                    f"{name}: the certificate counts each person once, and by that count the "
                    f"majority class is {by_person:.1%}. The budget is applied from there."
                )
        return Gate(metric=metric, limit=limit, verdict=verdict(found.attack(metric), bound, limit))

    def _judged(self, name: str, found: AttributeAudit) -> AttributeAudit:
        if (budget := self.options.budget) is not None:
            gates = tuple(self._gate(name, found, m, budget) for m in self.options.metrics)
            overall = weakest([gate.verdict for gate in gates])
            update = {"gates": gates, "limit": gates[0].limit, "verdict": overall}
            found = found.model_copy(update=update)
        if self.options.certified and found.verdict == "no_leak_found":
            why = found.certificate_note or "its bound lies above the limit"
            return found.doubted(f"No attack exceeded the limit, but it is not certified: {why}.")
        if self.errors:
            return found.doubted("An attack beat the certificate.")
        if self.maybe_memorised and found.verdict != "certified":
            unknown = self.encoder is not None and self.encoder.seen is None
            cure = "Audit the folder that has that file" if unknown else "Give new rows"
            return found.doubted(
                "The attacks are scored on rows that the model may have trained on, and so hide "
                f"better than new ones{f': {NO_TRAINING_ROWS}' * unknown}. {cure}; if these rows "
                "are new, say so with --all-new."
            )
        return found
