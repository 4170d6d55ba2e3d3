"""What would settle an inconclusive verdict: more people, or a larger budget."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from infocensor.auditing.findings import AttributeAudit
from infocensor.evaluation.results import chance_level
from infocensor.support.statistics import Rate

# With just enough people a gate would decide half the time, and with three times as many, nine
# times in ten.
SAFETY_FACTOR = 3


class Gated(NamedTuple):
    """One attack, with the baseline and the pass threshold that it is compared with."""

    attack: Rate
    baseline: float
    threshold: float


def attribute_gates(section: AttributeAudit) -> Iterator[Gated]:
    """Yields each comparison on which an attribute's verdict rests."""
    for gate in section.gates:
        if gate.verdict is not None and not gate.by_record:
            attack = section.attack(gate.metric)
            rate = Rate(attack.accuracy, attack.low, attack.high)
            yield Gated(rate, section.baseline(gate.metric), gate.limit)
    for cut in section.cuts:
        for gate in cut.gates:
            if gate.verdict is not None:
                attack = cut.attack_in(gate.metric)
                rate = Rate(attack.accuracy, attack.low, attack.high)
                yield Gated(rate, chance_level(gate.metric, cut.majority, 2), gate.limit)


def passable_budget(gates: list[Gated]) -> float | None:
    """Returns the least budget in points, to a half, under which every attack would stay.

    It is None if a threshold would then reach 100%, which passes nothing.
    """
    needed = max(gate.attack.high - gate.baseline for gate in gates)
    points = math.floor(200 * needed + 1) / 2
    return points if max(gate.baseline for gate in gates) + points / 100 < 1 else None


def growth_needed(gates: list[Gated]) -> float | None:
    """Returns by what factor the table must grow for every interval to miss its threshold.

    An interval narrows with the root of the people. The true leak is taken to be none if the
    interval allows that, and otherwise the measured one. With a budget of zero there is no answer.
    """
    factors = []
    for attack, baseline, threshold in gates:
        if attack.high < threshold:
            continue
        if (budget := threshold - baseline) <= 0:
            return None
        distance = budget if attack.low <= baseline else abs(threshold - attack.value)
        half_width = (attack.high - attack.low) / 2
        factors.append(SAFETY_FACTOR * (half_width / max(distance, budget / 4)) ** 2)
    return max(SAFETY_FACTOR, *factors) if factors else None


def advice(gates: list[Gated], people: int, unit: str, flag: str) -> str:
    """Says how many people or rows would settle the verdict, and which budget this table passes."""
    sentences = []
    if gates and (growth := growth_needed(gates)):
        needed = int(float(f"{growth * people:.2g}"))
        sentences.append(f"About {needed:,} {unit} might settle it, and the table has {people:,}.")
        if (points := passable_budget(gates)) is not None:
            sentences.append(f"As it is, the table passes {flag} {points:g}.")
    elif gates and any(gate.threshold <= gate.baseline for gate in gates):
        sentences.append(f"No number of {unit} can show a leak of exactly zero, so raise {flag}.")
    return " ".join(sentences)
