"""The errors that a user can cure. Commands show them as one message, without a traceback."""


class InputError(ValueError):
    """Bad input, for which a command exits with 2.

    Attributes:
        args: The message, which names the file, row or key, and the cure.

    Example:
        with pytest.raises(infocensor.InputError, match="no column 'sex'"):
            infocensor.audit(table, "sex")
    """


class JobsFailedError(RuntimeError):
    """Some jobs did not finish. The message names them; the rest are kept."""


class CrashError(RuntimeError):
    """A job's process died. Unlike an error raised by the job, this is worth another try."""


def reject_unused_options(*flags: tuple[str, object, str]) -> None:
    """Each is a flag, whether it was given where it can have no effect, and what it goes with."""
    for flag, idle, partner in flags:
        if idle:
            raise InputError(f"{flag} would have no effect here: it goes with {partner}.")
