"""What a check finds, in the one form that commands, pages and JSON all show."""

from collections.abc import Iterable
from typing import Literal

from infocensor.support.errors import InputError, warn
from infocensor.support.spec import Spec

# A warning leaves the result standing, a caveat rules out a pass, and an error stops the command.
Severity = Literal["warning", "caveat", "error"]


class Issue(Spec):
    """Something that a check found in the input, and what to do about it.

    Attributes:
        code: The check's name, for programs.
        attribute: The attribute that it concerns, unless it concerns the whole table.
    """

    code: str
    severity: Severity
    message: str
    fix: str = ""
    attribute: str | None = None

    def __str__(self) -> str:
        text = f"{self.message} {self.fix}".rstrip()
        return text if self.attribute is None else f"{self.attribute}: {text}"

    def about(self, attribute: str) -> "Issue":
        """Returns the same issue, as one of this attribute."""
        return self.model_copy(update={"attribute": attribute})


def warning(code: str, message: str, fix: str = "") -> Issue:
    """Returns an issue that the user should read, and that changes no result."""
    return Issue(code=code, severity="warning", message=message, fix=fix)


def caveat(code: str, message: str, fix: str = "") -> Issue:
    """Returns an issue that turns a pass into "inconclusive"."""
    return Issue(code=code, severity="caveat", message=message, fix=fix)


def error(code: str, message: str, fix: str = "") -> Issue:
    """Returns an issue for which the input is refused."""
    return Issue(code=code, severity="error", message=message, fix=fix)


def enforce(issues: Iterable[Issue]) -> None:
    """Raises an InputError at the first error, and gives a Python warning for any other issue."""
    for issue in issues:
        if issue.severity == "error":
            raise InputError(str(issue))
        warn(str(issue))
