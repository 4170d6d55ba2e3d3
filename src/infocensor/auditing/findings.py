"""What an audit finds. These objects are its JSON, field for field."""

from typing import Any, Literal

from infocensor.certificate import ASSUMPTIONS
from infocensor.models.spec import Spec

FORMAT_VERSION = 1

Verdict = Literal["leaks", "certified", "no_leak_found", "inconclusive"]


class Attack(Spec):
    """An attacker chosen on the validation rows, and its one score on the held-out rows."""

    name: str
    accuracy: float
    low: float
    high: float


class Candidate(Spec):
    name: str
    validation_accuracy: float


class GroupRecall(Spec):
    label: str
    rows: int
    scored_rows: int
    recall: float | None
    low: float
    high: float


class Repeated(Spec):
    releases: int
    attack: Attack
    certified: float | None


class AttributeAudit(Spec):
    classes: int
    majority: float
    label_only: float | None
    raw_input: float | None
    best_attack: Attack
    # The next four are of the attacker that does best when all classes count alike.
    balanced_attack: str
    balanced_accuracy: float
    auc: float | None
    groups: tuple[GroupRecall, ...]
    certified: float | None
    certified_rows: int | None
    vacuous: bool | None
    # Why there is no certificate, if there is none.
    certificate_note: str | None
    repeated: tuple[Repeated, ...]
    mean_attack: Attack | None
    limit: float | None
    verdict: Verdict | None
    attackers: tuple[Candidate, ...]


class Audit(Spec):
    format_version: int = FORMAT_VERSION
    source: str
    rows: int
    dropped_rows: int
    scored_rows: int
    # Rows that the model was trained or tuned on; null without a model.
    seen_rows: int | None
    features: int
    confidence: float
    budget: float | None
    seed: int
    attributes: dict[str, AttributeAudit]
    # All attributes at once, when there are several.
    joint: AttributeAudit | None
    warnings: tuple[str, ...]
    assumptions: tuple[str, ...] = ASSUMPTIONS

    def sections(self) -> list[tuple[str, AttributeAudit]]:
        joint = [(" and ".join(self.attributes) + ", jointly", self.joint)] if self.joint else []
        return [*self.attributes.items(), *joint]

    @property
    def exit_code(self) -> int:
        """For a CI gate: 1 if anything leaks, else 3 if anything is inconclusive, else 0."""
        verdicts = {found.verdict for _, found in self.sections()}
        return 1 if "leaks" in verdicts else 3 if "inconclusive" in verdicts else 0

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json")


def verdict(attack: Attack, certified: float | None, limit: float) -> Verdict:
    if attack.low > limit:
        return "leaks"
    if certified is not None and certified <= limit:
        return "certified"
    return "no_leak_found" if attack.high < limit else "inconclusive"
