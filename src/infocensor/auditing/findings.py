"""The results of an audit.

The classes are its JSON, field by field. A `limit` is a pass threshold: chance plus the budget.
`exposure` is TPR − FPR at 1% FPR.
"""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NoReturn

import pandas as pd
from pydantic import ValidationError

from infocensor.auditing.verdicts import Gate, overall, weakest
from infocensor.checks.issue import Issue
from infocensor.evaluation.results import (
    PASSES,
    Attack,
    BudgetMetric,
    ClassRecall,
    Exposure,
    ValidationScore,
    Verdict,
    chance_level,
    exposure_attack,
    most_exposed,
)
from infocensor.leakage.certificate import ASSUMPTIONS
from infocensor.leakage.neighbours import Neighbours
from infocensor.risks.results import RiskName, RiskResult
from infocensor.support.errors import InputError
from infocensor.support.files import parse_versioned, write_text
from infocensor.support.spec import Spec

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT_VERSION = 4

# No share is stated for a class with fewer scored people than this.
MIN_SCORED_PEOPLE = 20


class Repeated(Spec):
    """The attack and the certificate for one record that is released several times."""

    releases: int
    attack: Attack
    certified: float | None


class Pooled(Spec):
    """The attack and the certificate for several different records of one person.

    Of a person with fewer than `records`, all are used.
    """

    records: int
    attack: Attack
    balanced: Attack
    certified: float | None


class People(Spec):
    """The people in a person-level audit, and how many of their records the server holds."""

    count: int
    records: int
    median_records: int
    # The number of people whose records differ in the attribute.
    varying: int
    # How many people were scored, and the most records that enough of them have for a verdict to
    # cover that number. Before version 4 neither was recorded.
    scored: int | None = None
    covered_records: int | None = None


class CutAudit(Spec):
    """The audit of one cut between ordered classes, such as "40 or more", as a binary attribute."""

    name: str
    majority: float
    attack: Attack
    balanced: Attack
    exposure: Attack
    certified: float | None = None
    certified_balanced: float | None = None
    gates: tuple[Gate, ...] = ()
    verdict: Verdict | None = None

    def attack_in(self, metric: BudgetMetric) -> Attack:
        """Returns the best attack in this metric."""
        return {"accuracy": self.attack, "balanced": self.balanced, "exposure": self.exposure}[
            metric
        ]


class AttributeAudit(Spec):
    """The audit of one attribute, or of several jointly.

    With `people`, its results are for a person. Otherwise they are for one record.
    """

    classes: int
    people: People | None = None
    # The baselines: the majority class, and attacks on the task label and on the raw input.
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
    groups: tuple[ClassRecall, ...]
    exposure: tuple[Exposure, ...] = ()
    certified: float | None
    certified_balanced: float | None = None
    # The exposure that the balanced bound still allows.
    certified_exposure: float | None = None
    certified_rows: int | None
    vacuous: bool | None
    # Why there is no certificate, if there is none.
    certificate_note: str | None
    pooled: tuple[Pooled, ...] = ()
    # For a noisy release, by how often one record is sent. It is empty for any other.
    repeated: tuple[Repeated, ...]
    # The attack on the release without its noise.
    mean_attack: Attack | None
    # The pass threshold of the first gate.
    limit: float | None
    verdict: Verdict | None
    gates: tuple[Gate, ...] = ()
    # If the classes are ordered. The verdict is the weakest of these and that of the gates.
    cuts: tuple[CutAudit, ...] = ()
    # What rules out a pass. `doubts` has the same as plain text, which is all that version 3 has.
    caveats: tuple[Issue, ...] = ()
    doubts: tuple[str, ...] = ()
    # Why there are too few people to report the attack, if there are.
    too_few_people: str | None = None
    attackers: tuple[ValidationScore, ...]

    @property
    def resends(self) -> tuple[Repeated, ...]:
        """Returns `repeated`, if more than a single release of a record was measured."""
        return self.repeated if len(self.repeated) > 1 else ()

    def scored_people(self, label: str) -> int:
        """Returns how many people of this class were scored."""
        group = next(group for group in self.groups if group.label == label)
        return group.scored_rows if group.scored_people is None else group.scored_people

    def is_too_small(self, label: str) -> bool:
        """Returns whether too few people of this class were scored to state a share of them."""
        return self.scored_people(label) < MIN_SCORED_PEOPLE

    def deciding_exposure(self) -> Exposure:
        """Returns the class whose interval decides the gate on exposure."""
        if self.verdict == "leaks":
            return max(self.exposure, key=lambda exposure: exposure.low)
        return max(self.exposure, key=lambda exposure: exposure.high)

    def most_exposed(self) -> Exposure | None:
        """Returns the most exposed of the classes with enough scored people, if there is one."""
        large = [exposure for exposure in self.exposure if not self.is_too_small(exposure.label)]
        return most_exposed(large) if large else None

    def __repr__(self) -> str:
        return (
            f"AttributeAudit(verdict={self.verdict!r}, best_attack={self.best_attack!r}, "
            f"majority={self.majority:.3f}, certified={self.certified!r}, …)"
        )

    def attack(self, metric: BudgetMetric) -> Attack:
        """Returns the best attack in this metric."""
        if metric == "accuracy":
            return self.best_attack
        if metric == "exposure":
            return exposure_attack(self.exposure)
        interval = {"low": self.balanced_low, "high": self.balanced_high}
        return Attack(name=self.balanced_attack, accuracy=self.balanced_accuracy, **interval)

    def bound(self, metric: BudgetMetric) -> float | None:
        """Returns the certified upper bound in this metric, if there is one."""
        if metric == "accuracy":
            return self.certified
        if metric == "balanced":
            return self.certified_balanced
        return self.certified_exposure

    def baseline(self, metric: BudgetMetric) -> float:
        """Returns what chance gives in this metric."""
        return chance_level(metric, self.majority, self.classes)

    def easiest_cut(self) -> CutAudit | None:
        """Returns the cut that decided the verdict, or else the one that is inferred best."""
        deciding = [cut for cut in self.cuts if cut.verdict == self.verdict] or self.cuts
        return max(deciding, key=lambda cut: cut.balanced.low, default=None)

    @property
    def is_decided_by_a_cut(self) -> bool:
        """Whether a cut has a weaker verdict than the classes themselves, and so decides."""
        if not (self.cuts and self.gates):
            return False
        by_cuts = weakest([cut.verdict for cut in self.cuts])
        return self.verdict == by_cuts and self.verdict != overall(self.gates)

    @property
    def pools(self) -> bool:
        """Whether the attacker combines several records of a person."""
        return self.people is not None and self.people.records > 1

    def with_caveat(self, caveat: Issue, *, any_verdict: bool = False) -> "AttributeAudit":
        """Returns a copy with this caveat, which turns a pass into "inconclusive".

        A leak stands, unless `any_verdict` says that the caveat puts it in question too.
        """
        overturned = self.verdict in PASSES or (any_verdict and self.verdict is not None)
        changes: dict[str, Any] = {
            "caveats": (*self.caveats, caveat),
            "doubts": (*self.doubts, str(caveat)),
        }
        if overturned:
            changes["verdict"] = "inconclusive"
        return self.model_copy(update=changes)


class Utility(Spec):
    """The task's accuracy on held-out rows, against the least that was asked for."""

    accuracy: Attack
    minimum: float
    verdict: Literal["useful", "too_inaccurate", "inconclusive"]


class Audit(Spec):
    """The result of `audit`. `to_dict` gives its JSON.

    Attributes:
        summary: What can be inferred, from how many records, and under which threat model.
        attributes: By name: the best attack, the certificate, the baselines and any verdict.
        joint: The same for all attributes at once, if there are several.
        risks: For "text", "matching", "linking" and "membership": the attack with its baseline and
            any verdict, or else `not_tested` and the reason.
        verdict, passed: The weakest verdict of all gates, and whether that is a pass.
        issues: What the checks found, each with a `code`, `severity`, `message` and `fix`.
        warnings: The same as sentences. Read them before you trust the results.
        exit_code: As the command's: 1 if a gate fails, 3 if one is inconclusive, else 0.

    Example:
        result = infocensor.audit(embeddings, {"gender": gender}, budget=5)
        assert result.passed, result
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
    # Whether each person's releases are rotated, and how many texts of every account are known.
    personal: bool = False
    known: int = 0
    # What embedded the table's texts or images, with no model.
    backbone: str | None = None
    # Rows with no text, or a failed embedding. `rows` does not count them.
    failed_rows: int = 0
    issues: tuple[Issue, ...] = ()
    # The accuracy of a model's head on new rows, if the table has its target.
    task_accuracy: Attack | None = None
    risks: dict[RiskName, RiskResult] = {}
    # Whether the user asserted that the model has seen none of the rows.
    all_new: bool = False
    # The table's columns that no attack tried to infer.
    other_columns: tuple[str, ...] = ()

    def sections(self) -> list[tuple[str, AttributeAudit]]:
        """Returns each attribute's audit with its title, and then any joint one."""
        joint = [(" and ".join(self.attributes) + ", jointly", self.joint)] if self.joint else []
        return [*self.attributes.items(), *joint]

    @property
    def verdict(self) -> Verdict | Literal["too_inaccurate"] | None:
        """The weakest verdict of all gates, or None if no gate was set."""
        parts = [*(section for _, section in self.sections()), *self.risks.values()]
        verdicts = [part.verdict for part in parts if part.verdict is not None]
        utility = self.utility.verdict if self.utility else None
        if utility == "too_inaccurate" and "leaks" not in verdicts:
            return "too_inaccurate"
        if utility == "inconclusive" or self.errors:
            verdicts.append("inconclusive")
        return weakest(verdicts) if verdicts else None

    @property
    def passed(self) -> bool:
        """Whether a gate on a leak was set, and every gate passed."""
        return self.verdict in PASSES

    @property
    def exit_code(self) -> int:
        """The status for a CI gate: 1 if anything fails, 3 if anything is inconclusive, else 0."""
        if self.verdict in ("leaks", "too_inaccurate"):
            return 1
        return 3 if self.verdict == "inconclusive" else 0

    def __bool__(self) -> NoReturn:
        raise TypeError("An audit is neither true nor false. Use `.passed`, or `.verdict`.")

    # The modules that present an audit import this one, so these methods import them when called.

    def __repr__(self) -> str:
        from infocensor.auditing.first_screen import first_screen

        return first_screen(self).text()

    __str__ = __repr__

    def _repr_html_(self) -> str:
        from infocensor.auditing.first_screen import first_screen

        return first_screen(self).html()

    def to_frame(self) -> pd.DataFrame:
        """Returns a row for each risk, with its attack, interval, baseline and verdict.

        An attribute's row is in the metric that decided its verdict. The results are fractions.
        """
        from infocensor.auditing.risk_rows import risk_frame

        return risk_frame(self)

    def plot(self) -> "Figure":
        """Returns a Matplotlib figure of each tested risk, beside chance and the raw input."""
        from infocensor.auditing.plots import risks_figure

        return risks_figure(self)

    def to_html(self, path: str | os.PathLike[str]) -> None:
        """Writes the audit as one self-contained page. It replaces only an earlier such page."""
        from infocensor.auditing.render import audit_html, check_page_path

        check_page_path(Path(path))
        write_text(Path(path), audit_html(self))

    def to_dict(self) -> dict[str, Any]:
        """Returns the audit as its JSON document."""
        return self.model_dump(mode="json")


def read_audit(path: Path) -> Audit:
    """Reads the JSON that `infocensor audit --json` prints, of this or an earlier version."""
    try:
        return Audit.model_validate(parse_versioned(path.read_bytes(), FORMAT_VERSION, path))
    except ValidationError:
        raise InputError(f"{path} is not what `infocensor audit --json` prints.") from None
