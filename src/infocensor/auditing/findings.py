"""What an audit finds. These objects are its JSON, field for field."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from infocensor.evaluation.scoring import (
    Attack,
    BudgetMetric,
    Exposure,
    GroupRecall,
    ValidationScore,
    exposure_attack,
)
from infocensor.leakage.certificate import ASSUMPTIONS, VACUOUS
from infocensor.leakage.neighbours import Neighbours
from infocensor.support.errors import InputError
from infocensor.support.files import parse_versioned
from infocensor.support.spec import Spec

FORMAT_VERSION = 4

Verdict = Literal["leaks", "certified", "no_leak_found", "inconclusive"]
PASSES = ("certified", "no_leak_found")


class Repeated(Spec):
    """One record, sent several times."""

    releases: int
    attack: Attack
    certified: float | None


class Pooled(Spec):
    """Several different records of one person, or all of them for those who have fewer."""

    records: int
    attack: Attack
    balanced: Attack
    certified: float | None


class People(Spec):
    """Those whom a linking server was judged on, with their records that it holds."""

    count: int
    records: int
    median_records: int
    # Those whose records differ in the attribute.
    varying: int


class Gate(Spec):
    """The budget in one metric. A limit of 100% cannot be exceeded, and so gets no verdict."""

    metric: BudgetMetric
    limit: float
    verdict: Verdict | None
    # An attack that counts records and not people, where only that one exceeds its limit.
    by_record: Attack | None = None


class CutAudit(Spec):
    """One cut between ordered classes, such as "40 or more", as an attribute with two classes."""

    name: str
    majority: float
    attack: Attack
    balanced: Attack
    exposure: Attack
    certified: float | None = None
    certified_balanced: float | None = None
    gates: tuple[Gate, ...] = ()
    verdict: Verdict | None = None


class AttributeAudit(Spec):
    """With `people`, its figures are for a person. Otherwise they are for one record."""

    classes: int
    people: People | None = None
    majority: float
    label_only: float | None
    raw_input: float | None
    raw_balanced: float | None = None
    best_attack: Attack
    # The next six are of the attacker that does best when all classes count alike.
    balanced_attack: str
    balanced_accuracy: float
    balanced_low: float = 0.0
    balanced_high: float = 1.0
    auc: float | None
    groups: tuple[GroupRecall, ...]
    exposure: tuple[Exposure, ...] = ()
    certified: float | None
    certified_balanced: float | None = None
    # What the balanced bound still allows.
    certified_exposure: float | None = None
    certified_rows: int | None
    vacuous: bool | None
    # Why there is no certificate, if there is none.
    certificate_note: str | None
    pooled: tuple[Pooled, ...] = ()
    # For a noisy release, by how often one record is sent. It is empty for any other.
    repeated: tuple[Repeated, ...]
    mean_attack: Attack | None
    # That of the first gate.
    limit: float | None
    verdict: Verdict | None
    gates: tuple[Gate, ...] = ()
    # If the classes are ordered. The verdict is the weakest of these and that of the gates.
    cuts: tuple[CutAudit, ...] = ()
    # What the table could not settle, each with its cure.
    doubts: tuple[str, ...] = ()
    # Why the attack is no headline figure, if it is none.
    too_few_people: str | None = None
    attackers: tuple[ValidationScore, ...]

    @property
    def resends(self) -> tuple[Repeated, ...]:
        """Returns `repeated`, if more than a single release of a record was measured."""
        return self.repeated if len(self.repeated) > 1 else ()

    def attack(self, metric: BudgetMetric) -> Attack:
        if metric == "accuracy":
            return self.best_attack
        if metric == "exposure":
            return exposure_attack(self.exposure)
        interval = {"low": self.balanced_low, "high": self.balanced_high}
        return Attack(name=self.balanced_attack, accuracy=self.balanced_accuracy, **interval)

    def bound(self, metric: BudgetMetric) -> float | None:
        accuracies = {"accuracy": self.certified, "balanced": self.certified_balanced}
        return accuracies.get(metric, self.certified_exposure)

    def baseline(self, metric: BudgetMetric) -> float:
        return chance_level(metric, self.majority, self.classes)

    def easiest_cut(self) -> CutAudit | None:
        """Returns the cut that decided the verdict, or else the one that is read best."""
        deciding = [cut for cut in self.cuts if cut.verdict == self.verdict] or self.cuts
        return max(deciding, key=lambda cut: cut.balanced.low, default=None)

    @property
    def is_decided_by_a_cut(self) -> bool:
        by_cuts = weakest([cut.verdict for cut in self.cuts])
        if not (self.cuts and self.gates):
            return False
        return self.verdict == by_cuts and self.verdict != overall(self.gates)

    @property
    def pools(self) -> bool:
        return self.people is not None and self.people.records > 1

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
        summary: Who can be read, from how many records, and what was assumed.
        attributes: By name: the best attack, the certificate, the baselines and any verdict.
        joint: The same for all attributes at once, if there are several.
        warnings: What to read before trusting the figures.
        exit_code: As the command's: 1 if a gate fails, 3 if that cannot be told, else 0.

    Example:
        found = infocensor.audit(embeddings, {"gender": gender}, budget=5)
        print(found.attributes["gender"].verdict)
    """

    summary: str = ""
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
    metrics: tuple[BudgetMetric, ...] = ("accuracy",)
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
    # The column of people's ids. Before version 3 it was not recorded, and nothing was pooled.
    group: str | None = None
    # Whether each person's releases are turned, and how many texts of every account are known.
    personal: bool = False
    known: int = 0
    # What embedded the table's texts or images, with no model.
    backbone: str | None = None
    # Rows with no text, or a failed embedding. `rows` does not count them.
    failed_rows: int = 0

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


def chance_level(metric: BudgetMetric, majority: float, classes: int) -> float:
    """What an attacker gets with no representation at all."""
    return {"accuracy": majority, "balanced": 1 / classes, "exposure": 0.0}[metric]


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


def overall(gates: Sequence[Gate]) -> Verdict:
    """Beside the accuracies, exposure can only hold a pass back: it has no say in which it is."""
    decided = [
        gate.verdict for gate in gates if gate.metric != "exposure" or gate.verdict not in PASSES
    ]
    return weakest(decided or [gate.verdict for gate in gates])


def read_audit(path: Path) -> Audit:
    try:
        return Audit.model_validate(parse_versioned(path.read_bytes(), FORMAT_VERSION, path))
    except ValidationError:
        raise InputError(f"{path} is not what `infocensor audit --json` prints.") from None
