"""The options that several commands take, and how commands print messages and warnings."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import click

CommandT = TypeVar("CommandT", bound=Callable[..., Any])

FILE = click.Path(dir_okay=False, path_type=Path)
FOLDER = click.Path(file_okay=False, path_type=Path)
force_option = click.option(
    "--force", is_flag=True, help="Replace what an earlier run wrote to --out."
)
trust_option = click.option(
    "--trust-code", is_flag=True, help="Allow a model with a custom network to run its own code."
)
long_texts_option = click.option(
    "--long-texts",
    type=click.Choice(["cut", "parts"]),
    help="For a text that is too long for the backbone: cut it, or embed it in parts and "
    "average them.",
)

decimal_option = click.option(
    "--decimal",
    type=click.Choice([".", ","]),
    help="The decimal mark, for a file whose numbers are ambiguous.",
)


dates_option = click.option(
    "--dates",
    type=click.Choice(["day-first", "month-first"]),
    help="The order of day and month in ambiguous dates, such as 01/02/2024.",
)


def columns_option(name: str, description: str, **options: Any) -> Callable[[CommandT], CommandT]:
    """Returns an option that takes a column's name, and can be repeated."""
    text = f"{description} Repeat it for several."
    return click.option(name, metavar="COL", multiple=True, help=text, **options)


def group_option(description: str) -> Callable[[CommandT], CommandT]:
    """Returns `--group`, whose value is None, one column's name, or a list of several."""

    def names(_: click.Context, __: click.Parameter, columns: tuple[str, ...]) -> Any:
        distinct = list(dict.fromkeys(columns))
        return distinct if len(distinct) > 1 else next(iter(distinct), None)

    text = f"{description} Repeat it if several columns together identify a person."
    return click.option("--group", metavar="COL", multiple=True, callback=names, help=text)


unusual_option = columns_option(
    "--unusual", "Accept that this input's unit, scale or embedding model differs from training."
)


def _hide_gpus_for_cpu(_: click.Context, __: click.Parameter, device: str | None) -> Any:
    """Hides the GPUs from torch if the device is `cpu`.

    Torch refuses to train in a forked process if it sees a GPU, so cores would sit idle.
    """
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    return device


device_option = click.option(
    "--device",
    type=click.Choice(["auto", "cpu", "cuda"]),
    callback=_hide_gpus_for_cpu,
    help="[default: a GPU if there is one]",
)
jobs_option = click.option(
    "--jobs",
    type=click.IntRange(min=1),
    help="The number of cores to use.  [default: torch's threads]",
)


def print_message(message: object, *_: object) -> None:
    """Prints a message to standard error, with its control characters made harmless."""
    from infocensor.support.text import printable

    click.echo(printable(message), err=True)


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Prints each distinct warning once, as one line, whatever Python's warning filters say."""
    print_once = cache(print_message)
    with warnings.catch_warnings():
        warnings.filterwarnings("always", category=UserWarning)
        warnings.showwarning = lambda message, *_, **__: print_once(f"Warning: {message}")
        yield
