"""Writes an export's Python and JavaScript clients, and their lists of dependencies."""

import ast
import inspect
import runpy
import shutil
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from infocensor.data.schema import InputFormat
from infocensor.support.errors import InputError
from infocensor.support.files import write_text
from infocensor.support.settings import TEMPLATES

PYTHON, REQUIREMENTS = "client.py", "requirements.txt"
JAVASCRIPT = ("client.mjs", "package.json", "check.html")


def _python_source() -> str:
    """Returns the source of client.py: the template, with the infocensor modules inlined."""
    template = (TEMPLATES / "infocensor_client.py").read_text("utf-8")
    lines = template.splitlines(keepends=True)
    for node in reversed(ast.parse(template).body):
        if (module := getattr(node, "module", "")).startswith("infocensor"):
            # This drops the module's docstring.
            body = inspect.getsource(import_module(module)).partition('"""\n\n')[2]
            lines[node.lineno - 1 : node.end_lineno] = [body, "\n"]
    return "".join(lines).replace(
        "from infocensor.support.errors import InputError", "InputError = ValueError"
    )


def write_clients(folder: Path, layout: InputFormat) -> None:
    """Writes the clients into an otherwise complete export, and runs the Python port check.

    requirements.txt pins the versions with which that check passed.
    """
    kind = layout.backbone.kind if layout.backbone else layout.kind
    needed = ["numpy", "onnxruntime", *{"text": ["tokenizers"], "image": ["pillow"]}.get(kind, ())]
    write_text(folder / REQUIREMENTS, "".join(f"{name}=={version(name)}\n" for name in needed))
    write_text(folder / PYTHON, _python_source())
    for name in JAVASCRIPT:
        shutil.copyfile(TEMPLATES / name, folder / name)
    try:
        runpy.run_path(str(folder / PYTHON))["check"]()
    except AssertionError as error:
        # A third-party network may be traced wrongly, and then no audit would apply to the export.
        raise InputError(
            "This model gives different releases in ONNX than in Python, so nothing was exported. "
            "Use `encode` on the client, or another backbone."
        ) from error
