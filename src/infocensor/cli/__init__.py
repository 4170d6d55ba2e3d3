"""The `infocensor` command. Each command imports what it needs when it runs, so help is instant."""

import atexit
import errno
import gc
import io
import sys
import traceback
from collections import Counter
from typing import Any

import click

import infocensor
from infocensor.cli import doctor, own_data, pipeline, project, serving

# Exit statuses. click and Python would use 1 for all of these, which means a failed audit.
BAD_INPUT, CRASH, INTERRUPTED, CLOSED_PIPE = 2, 70, 130, 141


# How each command ends the sentence "Free some space and run again".
_FULL_DISK_ADVICE = {
    **dict.fromkeys(("stage", "sweep"), ": finished jobs are kept"),
    "fit": ": it trains from the start, and an earlier model is intact",
    "audit": ": it attacks from the start",
    **dict.fromkeys(
        ("encode", "predict", "export"), ": it starts anew, and an earlier output is intact"
    ),
    "init": " in an empty folder",
}


class _Failure(click.ClickException):
    """An error that click prints as one message, and that sets the exit status."""

    def __init__(self, message: str, exit_code: int) -> None:
        super().__init__(message)
        self.exit_code = exit_code  # type: ignore[misc]


def _refuse_repeated_options(command: click.Command, arguments: list[str]) -> None:
    """Refuses a second value for an option that takes one. click would keep only the last."""
    context = click.Context(command, resilient_parsing=True)
    _, rest, options_given = command.make_parser(context).parse_args(list(arguments))
    for option, count in Counter(options_given).items():
        if (
            count > 1
            and isinstance(option, click.Option)
            and not (option.multiple or option.is_flag)
        ):
            raise click.UsageError(f"{option.opts[0]} takes one value, and was given {count}.")
    if isinstance(command, click.Group) and rest and rest[0] in command.commands:
        _refuse_repeated_options(command.commands[rest[0]], rest[1:])


class _Commands(click.Group):
    """A command group that shows a user's errors as one message, without a traceback."""

    def main(self, *arguments: Any, **options: Any) -> Any:
        # A column's name may have characters that the console's encoding lacks.
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        return super().main(*arguments, **options)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        if command is not None:
            _refuse_repeated_options(command, rest)
        return name, command, rest

    def invoke(self, ctx: click.Context) -> Any:
        from infocensor.support.errors import InputError, JobsFailedError

        try:
            return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit):
            raise
        except InputError as error:
            raise _Failure(str(error), BAD_INPUT) from None
        except JobsFailedError as error:
            raise _Failure(str(error), 1) from None
        except KeyboardInterrupt:
            raise _Failure("Interrupted.", INTERRUPTED) from None
        except BrokenPipeError:
            # Python flushes standard output once more as it exits.
            sys.stdout = io.StringIO()
            sys.exit(CLOSED_PIPE)
        except OSError as error:
            where = f"{error.filename}: " if error.filename else ""
            full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            advice = _FULL_DISK_ADVICE.get(str(ctx.invoked_subcommand), "")
            hint = f" Free some space and run again{advice}." if full else ""
            raise _Failure(f"{where}{error.strerror or error}.{hint}", BAD_INPUT) from None
        except Exception as error:
            from infocensor.support.plugins import plugin_location

            traceback.print_exc()
            message = "infocensor crashed, so there is no result or verdict."
            if location := plugin_location(error):
                message = f"Your class raised {type(error).__name__}: {error}{location}"
            raise _Failure(message, CRASH) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(infocensor.__version__, message="%(version)s")
def main() -> None:
    """Train encoders that hide sensitive attributes, attack them, and bound what still leaks."""
    # Imports create a million objects and no garbage. With the default threshold, the garbage
    # collector spends a fifth of a short command's time on scanning them.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)


for _module in (project, pipeline, own_data, serving, doctor):
    for _command in _module.COMMANDS:
        main.add_command(_command)
