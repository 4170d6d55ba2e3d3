"""A progress bar for the steps of `audit` and `fit`, when they are called from Python."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

from infocensor.support.text import printable

StepReporter = Callable[[str], None]


@contextmanager
def step_reporter(label: str, given: StepReporter | None) -> Iterator[StepReporter]:
    """Yields the user's function, or else one that shows each step in a terminal or a notebook."""
    if given is not None:
        yield given
        return
    is_watched, owner = sys.stderr.isatty() or "ipykernel" in sys.modules, os.getpid()
    layout = f"{label}, step {{n}} [{{elapsed}}]: {{desc}}"
    with tqdm(bar_format=layout, disable=not is_watched, leave=False, mininterval=0) as bar:

        def report(step: str) -> None:
            # A forked process has its own copy of the bar, with another count.
            if os.getpid() == owner:
                bar.set_description_str(printable(step), refresh=False)
                bar.update()

        yield report
