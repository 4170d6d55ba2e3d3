"""The results for a risk. Their fields are the keys under `risks` in an audit's JSON."""

from typing import Literal

from infocensor.evaluation.results import Verdict
from infocensor.support.spec import Spec

RiskName = Literal["text", "matching", "linking", "membership"]


class RecoveredWords(Spec):
    """The words that the attack guessed for one test row."""

    right: tuple[str, ...]
    wrong: tuple[str, ...]
    missed: tuple[str, ...]


class Risk(Spec):
    """One attack's result, with its interval and its baseline. All are fractions."""

    value: float
    low: float
    high: float
    baseline: float
    # How many people were scored. With no group, each row is a person.
    people: int
    # The same attack on the raw input, if the audit has that.
    unprotected: float | None = None
    # For matching and linking: among how many records or people the attacker must pick.
    candidates: int | None = None
    # For linking: how many records of each candidate the attacker holds, at the median.
    records: int | None = None
    # For linking and membership: the true positive rate at 1% false positives.
    true_positive_rate: float | None = None
    # A proved upper bound, which only a release of a few values has.
    certified: float | None = None
    # Why the attack may be too weak here for a low result to count.
    caveat: str | None = None
    # These hold users' words, so they are kept only on request.
    examples: tuple[RecoveredWords, ...] = ()
    # The pass threshold and the verdict, if a gate was set.
    limit: float | None = None
    verdict: Verdict | None = None


class NotTested(Spec):
    """Why a risk could not be tested. A gate on it is inconclusive."""

    not_tested: str
    verdict: Literal["inconclusive"] | None = None


RiskResult = Risk | NotTested
