"""Errors that a user can fix. Commands show them as one message, without a traceback."""

import sys
import traceback
import warnings
from itertools import takewhile


class InputError(ValueError):
    """Bad input, for which a command exits with 2.

    Attributes:
        args: The message, which names the file, row or key, and says how to fix it.

    Example:
        with pytest.raises(infocensor.InputError, match="no column 'sex'"):
            infocensor.audit(table, "sex")
    """


class JobsFailedError(RuntimeError):
    """Some jobs did not finish. The message names them, and the others' results are kept."""


class CrashError(RuntimeError):
    """A job's process died. Unlike an error that the job raises, this is worth a retry."""


def reject_unused_options(*flags: tuple[str, object, str]) -> None:
    """Raises an InputError for the first option that was given but would have no effect.

    Each argument holds a flag, whether it was given in vain, and what it must be used with.
    """
    for flag, is_unused, goes_with in flags:
        if is_unused:
            raise InputError(f"{flag} would have no effect here: it goes with {goes_with}.")


def warn(message: str) -> None:
    """Gives a warning that points at the user's call, however deep in the package it arises."""
    modules = (
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe())
    )
    # Decorators put frames of contextlib between ours.
    ours = takewhile(lambda name: name.startswith(("infocensor", "contextlib")), modules)
    warnings.warn(message, stacklevel=len(list(ours)) + 1)


def explain_error(error: BaseException) -> str:
    """Returns an error's message, with its type unless it is one of ours, which need none."""
    if isinstance(error, InputError | CrashError | JobsFailedError):
        return str(error)
    return f"{type(error).__name__}: {error}"
