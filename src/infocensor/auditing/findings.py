"""What an audit finds. These objects are its JSON, field for field."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from infocensor.attacks.scoring import Attack, Candidate, GroupRecall
from infocensor.leakage.certificate import ASSUMPTIONS, VACUOUS, Metric
from infocensor.leakage.neighbours import Neighbours
from infocensor.support.errors import InputError
from infocensor.support.files import parse_versioned
from infocensor.support.spec import Spec

FORMAT_VERSION = 2

Verdict = Literal["leaks", "certified", "no_leak_found", "inconclusive"]
PASSES = ("certified", "no_leak_found")


class Repeated(Spec):
    releases: int
    attack: Attack
    certified: float | None


class Gate(Spec):
    """The budget in one metric. A limit of 100% cannot be exceeded, and so gets no verdict."""

    metric: Metric
    limit: float
    verdict: Verdict | None


class AttributeAudit(Spec):
    classes: int
    majority: float
    label_only: float | None
    raw_input: float | None
    best_attack: Attack
    # The next six are of the attacker that does best when all classes count alike.
    balanced_attack: str
    balanced_accuracy: float
    balanced_low: float = 0.0
    balanced_high: float = 1.0
    auc: float | None
    groups: tuple[GroupRecall, ...]
    certified: float | None
    certified_balanced: float | None = None
    certified_rows: int | None
    vacuous: bool | None
    # Why there is no certificate, if there is none.
    certificate_note: str | None
    repeated: tuple[Repeated, ...]
    mean_attack: Attack | None
    # That of the first gate.
    limit: float | None
    verdict: Verdict | None
    gates: tuple[Gate, ...] = ()
    # What the table could not settle, each with its cure.
    doubts: tuple[str, ...] = ()
    attackers: tuple[Candidate, ...]

    def attack(self, metric: Metric) -> Attack:
        if metric == "accuracy":
            return self.best_attack
        interval = {"low": self.balanced_low, "high": self.balanced_high}
        return Attack(name=self.balanced_attack, accuracy=self.balanced_accuracy, **interval)

    def bound(self, metric: Metric) -> float | None:
        return self.certified if metric == "accuracy" else self.certified_balanced

    def baseline(self, metric: Metric) -> float:
        """What a guess gets with no representation at all."""
        return self.majority if metric == "accuracy" else 1 / self.classes

    def doubted(self, doubt: str, *, any_verdict: bool = False) -> "AttributeAudit":
        """A doubt overturns a pass. A leak stands, unless it is the very thing in doubt."""
        overturned = self.verdict in PASSES or (any_verdict and self.verdict is not None)
        changes = {"doubts": (*self.doubts, doubt)}
        return self.model_copy(update=changes | ({"verdict": "inconclusive"} if overturned else {}))


class Utility(Spec):
    """The task's accuracy on held-out rows, against the least that was asked for."""

    accuracy: Attack
    minimum: float
    verdict: Literal["useful", "too_inaccurate", "inconclusive"]


class Audit(Spec):
    """What `audit` found. `to_dict` gives its JSON.

    Attributes:
        attributes: By name: the best attack, the certificate, the baselines and any verdict.
        joint: The same for all attributes at once, if there are several.
        warnings: What to read before trusting the figures.
        exit_code: As the command's: 1 if a gate fails, 3 if that cannot be told, else 0.

    Example:
        found = infocensor.audit(embeddings, {"gender": gender}, budget=5)
        print(found.attributes["gender"].verdict)
    """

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
    # Version 1 had none of the following, and their defaults say what it did.
    metrics: tuple[Metric, ...] = ("accuracy",)
    releases: int = 1
    keyed: bool = False
    utility: Utility | None = None
    neighbours: Neighbours | None = None
    # Each is an attack that beat its certificate.
    errors: tuple[str, ...] = ()
    model_sha256: str | None = None
    columns: tuple[str, ...] = ()
    version: str | None = None
    date: str | None = None

    def sections(self) -> list[tuple[str, AttributeAudit]]:
        joint = [(" and ".join(self.attributes) + ", jointly", self.joint)] if self.joint else []
        return [*self.attributes.items(), *joint]

    @property
    def exit_code(self) -> int:
        """For a CI gate: 1 if anything fails, else 3 if anything cannot be told, else 0."""
        verdicts = {self.utility and self.utility.verdict, *(s.verdict for _, s in self.sections())}
        if verdicts & {"leaks", "too_inaccurate"}:
            return 1
        return 3 if "inconclusive" in verdicts or self.errors else 0

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json")


def verdict(attack: Attack, certified: float | None, limit: float) -> Verdict:
    if attack.low > limit:
        return "leaks"
    if certified is not None and attack.low <= certified <= limit and certified < VACUOUS:
        return "certified"
    return "no_leak_found" if attack.high < limit < 1 else "inconclusive"


def weakest(verdicts: Sequence[Verdict | None]) -> Verdict:
    """What holds of all these verdicts together. With none, nothing was shown."""
    order: tuple[Verdict, ...] = ("leaks", "inconclusive", "no_leak_found", "certified")
    return next((found for found in order if found in verdicts), "inconclusive")


def read_audit(path: Path) -> Audit:
    try:
        return Audit.model_validate(parse_versioned(path.read_bytes(), FORMAT_VERSION, path))
    except ValidationError:
        raise InputError(f"{path} is not what `infocensor audit --json` prints.") from None
