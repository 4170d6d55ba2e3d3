"""From attacks and certificates to a verdict: the budget in each metric, and at each cut."""

from collections.abc import Iterator
from functools import partial
from typing import get_args

from infocensor.auditing.certificates import certify
from infocensor.auditing.findings import AttributeAudit, CutAudit
from infocensor.auditing.sample import AuditSample
from infocensor.auditing.verdicts import Gate, overall, verdict, weakest
from infocensor.checks.issue import Issue, warning
from infocensor.evaluation.cuts import Cut, cuts_of
from infocensor.evaluation.evaluator import score
from infocensor.evaluation.results import METRIC_NAMES, PASSES, Attack, BudgetMetric, chance_level
from infocensor.evaluation.scoring import Predictions
from infocensor.leakage.certificate import Metric, exposure_bound
from infocensor.support.processes import parallel_map


def _gate(
    sample: AuditSample,
    metric: BudgetMetric,
    baseline: float,
    attack: Attack,
    bound: float | None,
    warnings: list[Issue],
) -> Gate:
    """Compares an attack and its bound with the pass threshold, which is baseline plus budget."""
    options = sample.options
    assert options.budget is not None
    threshold = baseline + options.budget / 100
    if threshold > 1 - 1e-9:
        warnings.append(
            warning(
                "vacuous_budget",
                f"No attack can exceed a threshold of 100% {METRIC_NAMES[metric]}, so that "
                "metric decides nothing.",
                f"It needs a budget under {100 - 100 * baseline:.1f}.",
            )
        )
        return Gate(metric=metric, limit=1.0, verdict=None)
    if metric == "exposure" and not (options.metric and options.certified):
        bound = None
    # A certificate counts people. If the majority class is smaller among people than among rows,
    # the bound is a larger gain than it seems, so it is shifted up by the difference.
    if metric == "accuracy" and bound is not None:
        by_person = sample.aggregator.holding(1).majority
        if by_person < baseline - 1e-9:
            bound += baseline - by_person
            warnings.append(
                warning(
                    "baseline_by_person",
                    "The certificate counts each person once, and by that count the "
                    f"majority class is {by_person:.1%}. The budget is applied from there.",
                )
            )
    return Gate(metric=metric, limit=threshold, verdict=verdict(attack, bound, threshold))


def _leaks_by_record(sample: AuditSample, on_records: Predictions, budget: float) -> Iterator[Gate]:
    """Yields the gates that fail when records are counted and not people.

    A server that can link records can also do all that one which cannot link them does.
    """
    if sample.aggregator.scorer.weights is None:
        return
    unlinked, classes = sample.aggregator.holding(None), len(sample.labels.classes)
    for metric in sample.options.metrics:
        threshold = chance_level(metric, unlinked.majority, classes) + budget / 100
        attack = score(unlinked.scorer, on_records, metric)
        if attack.low > threshold:
            yield Gate(metric=metric, limit=threshold, verdict="leaks", by_record=attack)


def with_verdict(
    audit: AttributeAudit, sample: AuditSample, on_records: Predictions, warnings: list[Issue]
) -> AttributeAudit:
    """Adds a gate for each metric and their joint verdict, if there is a budget."""
    if (budget := sample.options.budget) is None:
        return audit
    gates = tuple(
        _gate(sample, m, audit.baseline(m), audit.attack(m), audit.bound(m), warnings)
        for m in sample.options.metrics
    )
    if overall(gates) != "leaks":
        gates += tuple(_leaks_by_record(sample, on_records, budget))
    return audit.model_copy(
        update={"gates": gates, "limit": gates[0].limit, "verdict": overall(gates)}
    )


def _unrefuted_bounds(
    sample: AuditSample, attacks: dict[BudgetMetric, Attack]
) -> dict[BudgetMetric, float] | None:
    """Returns a cut's certified bounds, or None if an attack exceeds one of them."""
    bounds: dict[BudgetMetric, float] = {}
    for metric in get_args(Metric):
        certificate = certify(sample, sample.evaluator.adversary, metric)
        if certificate and attacks[metric].low > certificate.upper_bound:
            return None
        if certificate:
            bounds[metric] = certificate.upper_bound
    if "balanced" in bounds:
        bounds["exposure"] = exposure_bound(bounds["balanced"], 2)
    return bounds


def _audit_cut(
    whole: AuditSample, cut: Cut, predictions: Predictions, *, certifiable: bool, train: bool
) -> CutAudit:
    """Audits a cut from the predictions of all classes, and if `train`, by attackers of its own."""
    sample = whole.with_labels(cut.labels(whole.labels))
    evaluator, majority = sample.evaluator, sample.aggregator.majority
    predictions = {name: cut.logits(logits) for name, logits in predictions.items()}
    if train:
        own = evaluator.attack("cut", sample.releases)
        predictions |= sample.aggregator.pooled({f"{name} at the cut": own[name] for name in own})
    attacks = {metric: evaluator.headline(predictions, metric) for metric in get_args(BudgetMetric)}
    bounds: dict[BudgetMetric, float] = {}
    gates = []
    if sample.options.budget is not None:
        unrefuted = _unrefuted_bounds(sample, attacks) if certifiable else {}
        bounds = unrefuted or {}
        gates = [
            _gate(sample, m, chance_level(m, majority, 2), attacks[m], bounds.get(m), warnings=[])
            for m in sample.options.metrics
        ]
        if unrefuted is None:
            # A refuted bound casts doubt on what the audit assumes.
            undecided = {"verdict": "inconclusive"}
            gates = [g.model_copy(update=undecided) if g.verdict in PASSES else g for g in gates]
    # At an uneven cut the threshold may be 100%, which decides nothing.
    is_decided = bool(gates) and overall(gates) in {gate.verdict for gate in gates}
    return CutAudit(
        name=cut.name,
        majority=majority,
        attack=attacks["accuracy"],
        balanced=attacks["balanced"],
        exposure=attacks["exposure"],
        certified=bounds.get("accuracy"),
        certified_balanced=bounds.get("balanced"),
        gates=tuple(gates),
        verdict=overall(gates) if is_decided else None,
    )


def with_cuts(
    audit: AttributeAudit, sample: AuditSample, predictions: Predictions
) -> AttributeAudit:
    """Adds the cuts between ordered classes, at each of which the budget must hold too."""
    certifiable = audit.certified is not None and not audit.vacuous
    cuts = parallel_map(
        [
            # The first cut is the most even one.
            partial(_audit_cut, sample, cut, predictions, certifiable=certifiable, train=place == 0)
            for place, cut in enumerate(cuts_of(sample.labels))
        ]
    )
    joint_verdict = None
    if audit.verdict is not None:
        joint_verdict = weakest([audit.verdict, *(cut.verdict for cut in cuts)])
    return audit.model_copy(update={"cuts": tuple(cuts), "verdict": joint_verdict})
