"""The rules that give a verdict in one metric, and that combine several verdicts into one."""

from collections.abc import Sequence

from infocensor.evaluation.results import PASSES, Attack, BudgetMetric, Verdict
from infocensor.leakage.certificate import VACUOUS
from infocensor.support.spec import Spec


class Gate(Spec):
    """The pass threshold in one metric, and its verdict.

    A threshold of 100% cannot be exceeded, and so gets no verdict.
    """

    metric: BudgetMetric
    limit: float
    verdict: Verdict | None
    # An attack that counts records and not people, where only that one exceeds its threshold.
    by_record: Attack | None = None


def verdict(attack: Attack, certified: float | None, limit: float) -> Verdict:
    """Returns the verdict in one metric, from the attack's interval and any certified bound.

    `limit` is the pass threshold. A bound that the attack has beaten, or a vacuous one, is ignored.
    """
    if attack.low > limit:
        return "leaks"
    if certified is not None and attack.low <= certified <= limit and certified < VACUOUS:
        return "certified"
    return "no_leak_found" if attack.high < limit < 1 else "inconclusive"


def weakest(verdicts: Sequence[Verdict | None]) -> Verdict:
    """Returns the least favourable of these verdicts, or "inconclusive" if there are none."""
    order: tuple[Verdict, ...] = ("leaks", "inconclusive", "no_leak_found", "certified")
    return next((candidate for candidate in order if candidate in verdicts), "inconclusive")


def overall(gates: Sequence[Gate]) -> Verdict:
    """Returns an attribute's verdict from those of its metrics.

    Exposure can prevent a pass, but it never lowers `certified` to `no_leak_found`.
    """
    decided = [
        gate.verdict for gate in gates if gate.metric != "exposure" or gate.verdict not in PASSES
    ]
    return weakest(decided or [gate.verdict for gate in gates])
