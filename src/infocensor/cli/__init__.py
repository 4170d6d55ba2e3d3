"""The `infocensor` command. Each command imports what it needs when it runs, so help is instant."""

import errno
from typing import Any

import click

import infocensor
from infocensor.cli import cluster, pipeline, project, tables


class _Failure(click.ClickException):
    def __init__(self, message: str, exit_code: int) -> None:
        super().__init__(message)
        self.exit_code = exit_code  # type: ignore[misc]


class _Commands(click.Group):
    """Shows the errors that a user can cure as one message, without a traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        from infocensor.errors import InputError, JobsFailedError

        try:
            return super().invoke(ctx)
        except InputError as error:
            raise _Failure(str(error), 2) from None
        except JobsFailedError as error:
            raise _Failure(str(error), 1) from None
        except BrokenPipeError:
            raise
        except OSError as error:
            where = f"{error.filename}: " if error.filename else ""
            full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            cure = " Free some space and run again: finished work is kept." if full else ""
            raise _Failure(f"{where}{error.strerror or error}.{cure}", 2) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(infocensor.__version__, message="%(version)s")
def main() -> None:
    """Train encoders that hide sensitive attributes, attack them, and bound what still leaks."""


for _module in (project, pipeline, tables, cluster):
    for _command in _module.COMMANDS:
        main.add_command(_command)
