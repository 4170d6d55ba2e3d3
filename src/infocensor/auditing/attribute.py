"""The audit of one attribute: attack and certify, score, and give a verdict."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from infocensor.attacks.counts import label_only
from infocensor.auditing.attacks import Outcome, attack_and_certify
from infocensor.auditing.caveats import MIN_SHARE_WITH_RECORDS, caveats
from infocensor.auditing.certificates import refutation, why_no_certificate
from infocensor.auditing.findings import AttributeAudit, People, Pooled, Repeated
from infocensor.auditing.gates import with_cuts, with_verdict
from infocensor.auditing.sample import AuditSample
from infocensor.checks.issue import Issue, warning
from infocensor.data.dataset import encode_labels
from infocensor.data.splits import missing_class
from infocensor.evaluation.exposure import exposures
from infocensor.evaluation.results import Attack
from infocensor.evaluation.threat_model import ThreatModel
from infocensor.leakage.certificate import Metric, exposure_bound

# A verdict covers a number of records if this many scored people have so many.
ENOUGH_PEOPLE = 30


class AuditedAttribute(NamedTuple):
    """An attribute's audit, with the messages that go to the audit as a whole."""

    audit: AttributeAudit
    warnings: list[Issue]
    # Each is an attack that beat a certificate.
    errors: list[str]


def audit_attribute(name: str, sample: AuditSample) -> AuditedAttribute:
    """Audits one attribute. `name` heads its errors."""
    sample.options.progress(f"{name}: attacking")
    adversary, warnings = sample.evaluator.adversary, list[Issue]()
    outcome = attack_and_certify(sample)

    note = why_no_certificate(sample, adversary)
    if refuted := refutation(sample, outcome.certificates, outcome.predictions):
        # One refuted bound casts doubt on what they all assume.
        outcome = outcome._replace(certificates={})
        note = note or "an attack beat it, so it is withdrawn"

    audit = _scored(sample, outcome, note)
    if audit.majority != sample.aggregator.scorer.shares(torch.arange(len(sample.people))).max():
        warnings.append(
            warning(
                "class_shift",
                "The unseen rows have another mix of classes than the rest, which misleads the "
                "attackers.",
                "Audit them in a file of their own.",
            )
        )
    audit = with_verdict(audit, sample, outcome.on_records, warnings)
    audit = with_cuts(audit, sample, outcome.predictions[adversary])
    for caveat in list(caveats(audit, sample, is_refuted=refuted is not None)):
        audit = audit.with_caveat(caveat)
    errors = [f"{name}: {refuted}"] if refuted else []
    return AuditedAttribute(audit, warnings, errors)


def _scored(sample: AuditSample, outcome: Outcome, certificate_note: str | None) -> AttributeAudit:
    """Returns the audit's metrics, with no verdict yet."""
    adversary, aggregator = sample.evaluator.adversary, sample.aggregator
    scorer, classes = aggregator.scorer, len(sample.labels.classes)
    predictions, on_raw_input = outcome.predictions[adversary], outcome.on_raw_input

    def headline(threat_model: ThreatModel, metric: Metric = "accuracy") -> Attack:
        its_scorer = aggregator.holding(threat_model.records).scorer
        return its_scorer.headline(outcome.predictions[threat_model], metric)

    def bound(threat_model: ThreatModel, metric: Metric = "accuracy") -> float | None:
        certificate = outcome.certificates.get((threat_model, metric))
        return certificate.upper_bound if certificate else None

    def attack_and_bound(threat_model: ThreatModel) -> dict[str, Any]:
        return {"attack": headline(threat_model), "certified": bound(threat_model)}

    pooled, repeated, mean_attack = [], [], None
    if aggregator.pools:
        pooled = [
            Pooled(
                records=each.records or 1,
                balanced=headline(each, "balanced"),
                **attack_and_bound(each),
            )
            for each in outcome.by_records
        ]
    if sample.releases.noisy:
        repeated = [
            Repeated(releases=each.releases, **attack_and_bound(each))
            for each in outcome.by_releases
        ]
    if outcome.on_noiseless_mean:
        one_record = aggregator.holding(outcome.by_releases[0].records)
        mean_attack = one_record.scorer.headline(outcome.on_noiseless_mean)
    certificate = outcome.certificates.get((adversary, "accuracy"))
    balanced_bound = bound(adversary, "balanced")
    exposure_ceiling = None if balanced_bound is None else exposure_bound(balanced_bound, classes)
    return AttributeAudit(
        classes=classes,
        people=_people(sample),
        majority=aggregator.majority,
        label_only=_label_only(sample),
        raw_input=scorer.headline(on_raw_input).accuracy if on_raw_input else None,
        raw_balanced=scorer.headline(on_raw_input, "balanced").accuracy if on_raw_input else None,
        best_attack=headline(adversary),
        exposure=exposures(scorer, predictions),
        certified=bound(adversary),
        certified_balanced=balanced_bound,
        certified_exposure=exposure_ceiling,
        certified_rows=certificate.rows if certificate else None,
        vacuous=certificate.vacuous if certificate else None,
        certificate_note=certificate_note,
        pooled=tuple(pooled),
        repeated=tuple(repeated),
        mean_attack=mean_attack,
        limit=None,
        verdict=None,
        too_few_people=missing_class(sample.labels, sample.rows, sample.people),
        attackers=scorer.ranking(predictions),
        **scorer.balanced(predictions),
    )


def _people(sample: AuditSample) -> People | None:
    """Describes the people whose records the server links, if it links any."""
    aggregator = sample.aggregator
    if aggregator.records is None:
        return None
    records_held = aggregator.sizes.clamp_max(aggregator.records)
    people = sample.people[sample.rows.test.numpy()]
    scored = np.sort(np.unique(people, return_counts=True)[1])[::-1]
    enough = max(min(ENOUGH_PEOPLE, len(scored) / 2), MIN_SHARE_WITH_RECORDS * len(scored))
    return People(
        count=len(records_held),
        records=aggregator.records,
        median_records=int(records_held.median()),
        varying=aggregator.varying,
        scored=len(scored),
        covered_records=min(aggregator.records, int(scored[math.ceil(enough) - 1])),
    )


def _label_only(sample: AuditSample) -> float | None:
    """Returns the accuracy of an attacker who knows each row's true task label and nothing else."""
    if sample.table.target is None:
        return None
    target = encode_labels(sample.table.target.fillna(""))
    logits = label_only(target, sample.labels, sample.rows)
    return sample.evaluator.headline(sample.aggregator.pooled({"label": logits})).accuracy
