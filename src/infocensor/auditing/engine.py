"""Auditing a representation against each attribute, and against all of them at once."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from infocensor.attacks.classical import label_only
from infocensor.attacks.releases import Releases
from infocensor.auditing.attackers import Attackers
from infocensor.auditing.findings import Attack, AttributeAudit, Audit, Repeated, verdict
from infocensor.auditing.holdout import audit_rows
from infocensor.auditing.scoring import Judge, auditable_joint, joint_labels, majority_for
from infocensor.certificate import Certificate, certify
from infocensor.data.dataset import AttackRows, Labels
from infocensor.data.splits import one_per_group
from infocensor.errors import InputError
from infocensor.evaluation import majority_rate
from infocensor.model_files import ModelRecord
from infocensor.tables.labels import encode_labels
from infocensor.tables.selection import Selection

REPEATS = (4, 16, 64)
SMALL_CLASS = 30
HIDDEN_LEAK = 0.05


@dataclass(frozen=True)
class Options:
    budget: float | None = None
    confidence: float = 0.95
    seed: int = 0
    repeated: bool = True
    progress: Callable[[str], None] = lambda _: None

    def __post_init__(self) -> None:
        if self.budget is not None and not 0 <= self.budget <= 100:
            raise InputError(
                f"The budget is in points of accuracy, from 0 to 100, not {self.budget}."
            )
        if not 0 < self.confidence < 1 or self.seed < 0:
            raise InputError(
                "The confidence must lie between 0 and 1, and the seed not be negative."
            )


@dataclass(frozen=True)
class Encoder:
    """What is known when the audit has the model and its raw inputs."""

    record: ModelRecord
    inputs: Tensor
    # None if the model does not list the rows that it has seen.
    seen: NDArray[np.bool_] | None
    # The share of rows that may be new, but were taken for seen ones.
    doubt: float = 0.0


@dataclass(frozen=True)
class _Auditor:
    releases: Releases
    encoder: Encoder | None
    target: Labels | None
    rows: AttackRows
    groups: NDArray[np.intp]
    # One unseen row of each unseen group.
    fresh: Tensor
    # The rows that the scored ones were drawn from.
    pool: Tensor
    options: Options
    warnings: list[str]

    def certificate(self, labels: Labels, releases: int = 1) -> Certificate | str:
        """The certificate, or why there is none."""
        if self.encoder is None:
            return "it needs the encoder's noise, so give --model and raw inputs"
        if self.releases.scale is None:
            return "it cannot apply to a deterministic encoder"
        if self.encoder.seen is None:
            return "this copy of the model does not list its training rows"
        if len(labels.codes[self.fresh].unique()) < 2:
            return "the model has seen these rows, so give rows that it has not"
        mean, scale = self.releases.mean[self.fresh], self.releases.scale[self.fresh]
        confidence, seed = self.options.confidence, self.options.seed
        found = certify(
            mean,
            scale,
            labels.codes[self.fresh],
            confidence=confidence,
            releases=releases,
            seed=seed,
        )
        # New records like those that were left out are given up as revealed.
        doubt = self.encoder.doubt
        return replace(found, upper_bound=doubt + (1 - doubt) * found.upper_bound)

    def attribute(self, name: str, labels: Labels) -> AttributeAudit:
        attackers = Attackers(labels, self.rows, self.options.seed)
        judge = Judge(labels, self.rows, self.groups, self.options.confidence)
        self.options.progress(f"{name}: attacking")
        attempts, raw = attackers.everything(self.releases), None
        if self.encoder is not None:
            self.options.progress(f"{name}: de-censoring")
            decensored, raw = attackers.with_inputs(
                self.releases, self.encoder.inputs, self.encoder.record
            )
            attempts |= decensored
        best, certificate = judge.best(attempts), self.certificate(labels)
        proven = certificate if isinstance(certificate, Certificate) else None
        bound = proven.upper_bound if proven else None
        majority = majority_for(labels, self.pool)
        limit = None if self.options.budget is None else majority + self.options.budget / 100
        if majority != majority_rate(labels.codes):
            self.warnings.append(
                f"{name}: the unseen rows have another mix of classes than the rest, which "
                "misleads the attackers. Audit them in a file of their own."
            )
        # Per person the classes may be more even than per row, and the same bound a larger leak.
        surplus = max(0.0, majority - majority_for(labels, self.fresh)) if proven else 0.0
        if surplus:
            self.warnings.append(
                f"{name}: the certificate counts each person once, and by that count the majority "
                f"class is {majority - surplus:.1%}. A budget is applied from there."
            )
        floor = self.target and judge.best({"label": label_only(self.target, labels, self.rows)})
        return AttributeAudit(
            classes=len(labels.classes),
            majority=majority,
            label_only=floor.accuracy if floor else None,
            raw_input=judge.best(raw).accuracy if raw else None,
            best_attack=best,
            certified=bound,
            certified_rows=proven.rows if proven else None,
            vacuous=proven.vacuous if proven else None,
            certificate_note=None if proven else str(certificate),
            limit=limit,
            verdict=None if limit is None else verdict(best, bound and bound + surplus, limit),
            attackers=judge.candidates(attempts),
            **judge.balanced(attempts),
            **self._repeated(name, attackers, judge, best, bound),
        )

    def _repeated(
        self, name: str, attackers: Attackers, judge: Judge, single: Attack, bound: float | None
    ) -> dict[str, Any]:
        mean, scale = self.releases.mean, self.releases.scale
        if scale is None or not self.options.repeated:
            return {"repeated": (), "mean_attack": None}
        found = [Repeated(releases=1, attack=single, certified=bound)]
        for count in REPEATS:
            self.options.progress(f"{name}: {count} releases of one record")
            certificate = self.certificate(judge.labels, count)
            attack = judge.best(attackers.repeated(mean, scale, count))
            certified = certificate.upper_bound if isinstance(certificate, Certificate) else None
            found.append(Repeated(releases=count, attack=attack, certified=certified))
        return {
            "repeated": tuple(found),
            "mean_attack": judge.best(attackers.quick(Releases(mean))),
        }


def _warnings(name: str, found: AttributeAudit) -> list[str]:
    warnings = []
    if small := [group for group in found.groups if group.rows < SMALL_CLASS]:
        listed = ", ".join(f"'{group.label}' ({group.rows})" for group in small[:5])
        more = f" and {len(small) - 5} more" if len(small) > 5 else ""
        warnings.append(
            f"{name}: too few rows to judge the class {listed}{more}; see its wide interval."
        )
    scored = [group for group in found.groups if group.scored_rows]
    clearly_found = sum(group.low for group in scored) - 1 > HIDDEN_LEAK * len(scored)
    if clearly_found and found.best_attack.low < found.majority + HIDDEN_LEAK:
        warnings.append(
            f"{name}: plain accuracy understates this leak. Balanced accuracy is "
            f"{found.balanced_accuracy:.1%}, where chance gives {1 / len(scored):.1%}."
        )
    return warnings


def run_audit(
    chosen: Selection,
    releases: Releases,
    encoder: Encoder | None,
    options: Options,
    warnings: list[str],
) -> Audit:
    attributes = {name: encode_labels(column) for name, column in chosen.sensitive.items()}
    joint, groups = joint_labels(list(attributes.values())), chosen.group_numbers()
    rng, warnings = np.random.default_rng(options.seed), list(warnings)
    known = encoder.seen if encoder and encoder.seen is not None else np.zeros(len(groups), bool)
    # The model knows something of a person once it has seen any of their rows.
    seen = pd.Series(known).groupby(groups).transform("any").to_numpy(bool)
    rows = audit_rows(joint.codes.numpy(), groups, seen, rng)
    pool = torch.from_numpy(np.flatnonzero(~seen))
    fresh = one_per_group(pool, groups, rng)
    if seen[rows.score.numpy()].any():
        pool = torch.arange(len(groups))
        warnings.append(
            "The attacks are scored on rows that the model has seen, for lack of others."
        )
    target = None if chosen.target is None else encode_labels(chosen.target)
    auditor = _Auditor(releases, encoder, target, rows, groups, fresh, pool, options, warnings)

    found = {name: auditor.attribute(name, labels) for name, labels in attributes.items()}
    together = None
    if auditable_joint(list(attributes.values())):
        together = auditor.attribute("jointly", joint)
    elif len(attributes) > 1:
        warnings.append(f"No joint audit: the attributes form {len(joint.classes):,} combinations.")
    return Audit(
        source=chosen.source,
        rows=len(groups),
        dropped_rows=chosen.unlabelled,
        scored_rows=len(rows.score),
        seen_rows=int(seen.sum()) if encoder else None,
        features=releases.mean.shape[1],
        confidence=options.confidence,
        budget=options.budget,
        seed=options.seed,
        attributes=found,
        joint=together,
        warnings=(*warnings, *(w for name, own in found.items() for w in _warnings(name, own))),
    )
