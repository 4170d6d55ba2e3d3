"""Runs a page's commands as they are written, and checks the output that the page shows.

A `text` block shows lines from the output of the block before it, with … for those left out. A
comment before a block changes how it is run: `<!-- run: skip -->`, `<!-- run: exit 1 -->`, or
`<!-- run: file NAME -->` to save it.

`python -m docs.tools.examples PAGE...` writes today's numbers into the pages.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
_BLOCK = re.compile(r"(?:^<!-- run: (.*?) -->\n)?^```(\w+)\n((?:.*\n)*?)```$", re.MULTILINE)
_NUMBER = re.compile(r"-?\d[\d,]*(?:\.\d+)?(?:e-\d+)?")
# Another processor rounds differently, which acts about as another seed would.
TOLERANCE, RELATIVE_TOLERANCE = 4.0, 0.1
_KEEP_STATE = """trap 'export -p > "$STATE"; printf "cd %q\\n" "$PWD" >> "$STATE"' EXIT"""


class ShownLine(NamedTuple):
    """A line of output on a page, and the matching line of the real output if there is one."""

    shown: str
    real: str | None

    @property
    def agrees(self) -> bool:
        if self.real is None:
            return False
        shown, real = (_NUMBER.findall(line) for line in (self.shown, self.real))
        pairs = (
            [float(n.replace(",", "")) for n in pair] for pair in zip(shown, real, strict=True)
        )
        is_percent = "%" in self.shown or "±" in self.shown
        allowed = TOLERANCE if is_percent else TOLERANCE / 100
        return all(abs(a - b) <= max(allowed, RELATIVE_TOLERANCE * abs(a)) for a, b in pairs)


def _form(line: str) -> str:
    """Returns a line without its numbers and its padding."""
    return " ".join(re.sub("--+", "--", _NUMBER.sub("0", line)).split())


def match_output(shown: str, output: str) -> Iterator[ShownLine]:
    """Finds each shown line in the output, in order."""
    remaining = output.splitlines()
    for line in shown.splitlines():
        if line.strip() not in ("", "…"):
            at = next((n for n, real in enumerate(remaining) if _form(real) == _form(line)), None)
            yield ShownLine(line, None if at is None else remaining[at].rstrip())
            remaining = remaining if at is None else remaining[at + 1 :]


def _run(language: str, code: str, status: int, state: Path) -> str:
    """Runs a block where the last one left off, and returns all that it printed."""
    if language == "python":
        code = f"python - <<'PYTHON'\n{code}PYTHON"
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-c", f'source "$STATE"\n{_KEEP_STATE}\nset -e\n{code}'],
        env=os.environ | {"STATE": str(state), "PATH": path, "CHECKOUT": str(ROOT)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if done.returncode != status:
        raise RuntimeError(f"This exited with {done.returncode}:\n{code}\n{done.stdout}")
    return done.stdout


def run_page(page: Path, folder: Path) -> list[ShownLine]:
    """Runs a page's blocks in an empty folder, and returns each line of output that it shows."""
    state, output, lines = folder / ".state", None, list[ShownLine]()
    state.write_text(f"cd '{folder}'\n")
    for how, language, code in _BLOCK.findall(page.read_text("utf-8")):
        action, _, argument = how.partition(" ")
        if action == "file":
            _run("sh", f"cat > {argument} <<'FILE'\n{code}FILE", 0, state)
        elif action == "skip":
            output = None
        elif language in ("sh", "python"):
            output = _run(language, code, int(argument or 0), state)
        elif language == "text" and output is not None:
            lines += match_output(code, output)
            if any(line.real is None for line in lines):
                missing = "\n".join(line.shown for line in lines if line.real is None)
                raise RuntimeError(f"{page} shows:\n{missing}\nThe real output is:\n{output}")
    return lines


def refresh(page: Path, folder: Path) -> None:
    """Runs a page in this folder, and replaces the output that it shows with the real lines."""
    started, text, done = time.monotonic(), page.read_text("utf-8"), 0
    for shown, real in run_page(page, folder):
        at = text.index(f"\n{shown}\n", done) + 1
        text, done = f"{text[:at]}{real}{text[at + len(shown) :]}", at
    page.write_text(text, "utf-8")
    print(f"{page} ran in {time.monotonic() - started:.0f} s.")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as scratch:
            refresh(Path(name), Path(scratch))
