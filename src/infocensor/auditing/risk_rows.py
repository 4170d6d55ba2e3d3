"""One row for each risk of an audit, from which its first screen, frame and plot are made."""

from typing import NamedTuple

import pandas as pd

from infocensor.auditing.findings import AttributeAudit, Audit
from infocensor.evaluation.results import METRIC_NAMES, BudgetMetric, Verdict, chance_level
from infocensor.leakage.certificate import VACUOUS
from infocensor.risks.results import NotTested, RiskName, RiskResult
from infocensor.support.statistics import Rate

# Plain accuracy understates a leak if balanced accuracy gains this much more over its baseline.
UNDERSTATED = 0.02

RISK_NAMES: dict[RiskName, str] = {
    "text": "Recover words",
    "matching": "Match a record",
    "linking": "Link a person",
    "membership": "Detect training people",
}
RISK_FLAGS: dict[RiskName, str] = {
    "text": "--max-text-recovery",
    "matching": "--max-matching",
    "linking": "--max-linking",
    "membership": "--max-membership",
}


class RiskRow(NamedTuple):
    """One risk's attack in one metric. With no `attack`, the `note` says why there is none."""

    name: str
    verdict: Verdict | None
    metric: str = ""
    attack: Rate | None = None
    baseline: float | None = None
    unprotected: float | None = None
    threshold: float | None = None
    certified: float | None = None
    people: int | None = None
    note: str | None = None

    @property
    def is_above_chance(self) -> bool:
        return self.attack is not None and self.attack.low > (self.baseline or 0)


def has_result(section: AttributeAudit) -> bool:
    """Returns whether the attack's result is worth reporting.

    With too few people an attack may fail for that reason alone. If it succeeds, that stands.
    """
    succeeded = section.verdict == "leaks" or section.best_attack.low > section.majority
    return succeeded or not section.too_few_people


def deciding_metric(section: AttributeAudit) -> BudgetMetric:
    """Returns a metric that has the attribute's verdict.

    Balanced accuracy is preferred if plain accuracy would understate the leak. With no budget it is
    accuracy, unless only balanced accuracy shows a leak.
    """
    if section.gates:
        deciding = [gate for gate in section.gates if gate.verdict == section.verdict]
        metrics = [gate.metric for gate in deciding or section.gates]
        if metrics[:2] == ["accuracy", "balanced"]:
            plain, balanced = (
                section.attack(m).accuracy - section.baseline(m) for m in metrics[:2]
            )
            return "balanced" if balanced > max(plain, 0) + UNDERSTATED else "accuracy"
        return metrics[0]
    is_hidden = section.best_attack.low <= section.majority
    return "balanced" if is_hidden and section.balanced_low > 1 / section.classes else "accuracy"


def scored_people(section: AttributeAudit) -> int:
    """Returns how many people the attacks on this attribute were scored on."""
    if section.people and section.people.scored is not None:
        return section.people.scored
    return sum(section.scored_people(group.label) for group in section.groups)


def _unless_vacuous(bound: float | None) -> float | None:
    return bound if bound is not None and bound < VACUOUS else None


def attribute_row(name: str, section: AttributeAudit) -> RiskRow:
    """Returns an attribute's row, in the metric or at the cut that decided its verdict."""
    row = RiskRow(f"Infer {name}", section.verdict, people=scored_people(section))
    if not has_result(section):
        return row._replace(note=section.too_few_people)
    if section.is_decided_by_a_cut and (cut := section.easiest_cut()):
        gate = next(gate for gate in cut.gates if gate.verdict == cut.verdict)
        attack = cut.attack_in(gate.metric)
        return row._replace(
            name=f"Infer {name}: {cut.name}",
            metric=METRIC_NAMES[gate.metric],
            attack=Rate(attack.accuracy, attack.low, attack.high),
            baseline=chance_level(gate.metric, cut.majority, 2),
            threshold=gate.limit,
        )
    metric = deciding_metric(section)
    gates = [gate for gate in section.gates if gate.metric == metric]
    row = row._replace(metric=METRIC_NAMES[metric], threshold=gates[-1].limit if gates else None)
    if gates and (attack_by_record := gates[-1].by_record):
        # Both thresholds lie one budget above their baselines.
        baseline = gates[-1].limit - gates[0].limit + section.baseline(metric)
        rate = Rate(attack_by_record.accuracy, attack_by_record.low, attack_by_record.high)
        return row._replace(metric=f"{row.metric} by record", attack=rate, baseline=baseline)
    attack = section.attack(metric)
    rate = Rate(attack.accuracy, attack.low, attack.high)
    if metric == "exposure":
        worst = section.deciding_exposure()
        if section.is_too_small(worst.label):
            count = section.scored_people(worst.label)
            return row._replace(
                note=f"only {count} people of the class '{worst.label}' were scored"
            )
        rate = Rate(worst.advantage, worst.low, worst.high)
        row = row._replace(metric=f"exposure of '{worst.label}'")
    raw = {"accuracy": section.raw_input, "balanced": section.raw_balanced}
    return row._replace(
        attack=rate,
        baseline=section.baseline(metric),
        unprotected=raw.get(metric),
        certified=None if metric == "exposure" else _unless_vacuous(section.bound(metric)),
    )


def _other_row(name: RiskName, result: RiskResult) -> RiskRow:
    if isinstance(result, NotTested):
        return RiskRow(RISK_NAMES[name], result.verdict, note=result.not_tested)
    among = f"top 1 of {result.candidates or 0:,}"
    return RiskRow(
        RISK_NAMES[name],
        result.verdict,
        {"text": "F1", "membership": "AUC"}.get(name, among),
        Rate(result.value, result.low, result.high),
        result.baseline,
        result.unprotected,
        result.limit,
        _unless_vacuous(result.certified),
        result.people,
        result.caveat,
    )


def risk_rows(audit: Audit) -> dict[str, RiskRow]:
    """Returns the rows of the attributes, and then those of the other risks, by their keys."""
    rows = {f"infer {name}": attribute_row(name, section) for name, section in audit.sections()}
    earlier = NotTested(not_tested="the version that made this audit did not measure it")
    return rows | {name: _other_row(name, audit.risks.get(name, earlier)) for name in RISK_NAMES}


def risk_frame(audit: Audit) -> pd.DataFrame:
    """Returns the rows as a data frame."""
    fields = ["metric", *Rate._fields, "baseline", "unprotected", "threshold", "certified"]
    records = {
        key: row._asdict() | (row.attack._asdict() if row.attack else {})
        for key, row in risk_rows(audit).items()
    }
    frame = pd.DataFrame.from_dict(records, orient="index").rename_axis("risk")
    frame = frame.reindex(columns=[*fields, "verdict", "people", "note"])
    return frame.astype(dict.fromkeys(fields[1:], float) | {"people": "Int64"})
