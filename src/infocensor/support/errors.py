"""The errors that a user can cure. Commands show them as one message, without a traceback."""

from pydantic import ValidationError


class InputError(ValueError):
    """Bad input. The message names the file, row or key, and the cure."""


class JobsFailedError(RuntimeError):
    """Some jobs did not finish. The message names them; the rest are kept."""


class CrashError(RuntimeError):
    """A job's process died. Unlike an error raised by the job, this is worth another try."""


def explain(error: ValidationError, source: str) -> InputError:
    """One line per wrong key, with its dotted path."""
    lines = []
    for problem in error.errors():
        key = ".".join(str(part) for part in problem["loc"])
        message = problem["msg"].removeprefix("Value error, ")
        lines.append(f"{source}: {key}: {message}" if key else f"{source}: {message}")
    return InputError("\n".join(lines))


def refuse_idle(*flags: tuple[str, object, str]) -> None:
    """Each is a flag, whether it was given where it can have no effect, and what it goes with."""
    for flag, idle, partner in flags:
        if idle:
            raise InputError(f"{flag} would have no effect here: it goes with {partner}.")
