"""`python -m docs.tools.reference`: writes the reference pages from the code."""

import inspect
import json
import re
import textwrap
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import click
from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

import infocensor
from infocensor import split_learning
from infocensor.cli import main as cli
from infocensor.models.methods import METHODS
from infocensor.models.methods.base import Batch
from infocensor.pipelines.sweep import SweepSpec
from infocensor.project.params import Overrides, Params
from infocensor.support.plugins import Plugin

_NOTICE = (
    "<!-- `make docs` generates this page from the code. Edit the code, and not this page. -->"
)
# The classes whose methods users call, and those methods.
_METHODS = {
    "Model": ("encode", "predict", "predict_proba", "save"),
    "Audit": ("passed", "to_frame", "plot", "to_html", "to_dict"),
    "Censor": ("distribution",),
}


def _text(text: str) -> str:
    """Returns the text on one line, with anything that looks like an HTML tag escaped."""
    parts = " ".join(text.split()).split("`")
    parts[::2] = [re.sub(r"([<*])", r"\\\1", part) for part in parts[::2]]
    return "`".join(parts)


def _page(title: str, introduction: str, blocks: Iterator[str]) -> str:
    return "\n\n".join([f"# {title}", _NOTICE, introduction, *filter(None, blocks)]) + "\n"


def _commands(group: click.Group, parent: click.Context) -> Iterator[str]:
    for name, command in sorted(group.commands.items()):
        context = click.Context(command, parent, name)
        if command.hidden:
            continue
        if isinstance(command, click.Group):
            yield from _commands(command, context)
            continue
        yield f"## {context.command_path}"
        usage = " ".join([context.command_path, *command.collect_usage_pieces(context)])
        yield f"```text\n{usage}\n```"
        yield from map(_text, inspect.cleandoc(command.help or "").split("\n\n"))
        records = filter(None, (option.get_help_record(context) for option in command.params))
        yield "\n".join(f"- `{flag}`: {_text(text)}" for flag, text in records)


def _docstring(thing: Any) -> Iterator[str]:
    """Yields a docstring as Markdown. Its sections become lists, and its example a code block."""
    description, *sections = re.split(r"(?m)^(\w+):\n", inspect.getdoc(thing) or "")
    for paragraph in description.strip().split("\n\n"):
        yield "\n".join(map(_text, re.split(r"\n(?=- )", paragraph)))
    for title, body in zip(sections[::2], map(textwrap.dedent, sections[1::2]), strict=True):
        yield f"**{'Arguments' if title == 'Args' else title}**"
        if title == "Example":
            yield f"```python\n{body.strip()}\n```"
        elif title == "Returns":
            yield _text(body)
        else:
            entries = (entry.partition(": ") for entry in re.split(r"\n(?=\S)", body.strip()))
            yield "\n".join(f"- `{name}`: {_text(text)}" for name, _, text in entries)


def _signature(name: str, thing: Any) -> str:
    """Returns how a function is called, without its annotations."""
    given = [p for p in inspect.signature(thing).parameters.values() if p.name != "self"]
    call = name + str(inspect.Signature([p.replace(annotation=p.empty) for p in given]))
    return f"```text\n{textwrap.fill(call, 90, subsequent_indent='    ')}\n```"


def _python() -> Iterator[str]:
    public = {
        f"infocensor.{n}": getattr(infocensor, n)
        for n in sorted(vars(infocensor)["__all__"], key=str.swapcase)
    }
    public["infocensor.models.methods.base.Batch"] = Batch
    for name in ("Session", "serve_head", "train_client"):
        public[f"infocensor.split_learning.{name}"] = getattr(split_learning, name)
    for path, thing in public.items():
        name = path.rpartition(".")[2]
        yield f"## {path}"
        if inspect.isfunction(thing) or name in ("Censor", "CensorTransformer", "InfoCensorLoss"):
            yield _signature(name, thing)
        yield from _docstring(thing)
        for method in _METHODS.get(name, ()):
            yield f"### {name}.{method}"
            if callable(member := getattr(thing, method)):
                yield _signature(method, member)
            yield from _docstring(member)


def _comment(model: type[BaseModel], name: str) -> str:
    """Returns the comment above a field, in the nearest class that has one."""
    for owner in (base for base in model.__mro__ if base.__module__.startswith("infocensor")):
        if match := re.search(
            rf"((?:^    # .*\n)+)    {name}:", inspect.getsource(owner), re.MULTILINE
        ):
            return _text(match[1].replace("    # ", ""))
    return ""


def _within(annotation: Any) -> Iterator[Any]:
    """Yields a type, and all the types that it is made of."""
    yield annotation
    for argument in get_args(annotation):
        yield from _within(argument)


def _blocks(field: FieldInfo) -> list[type[BaseModel]]:
    """Returns the classes of the blocks of keys that this key can hold."""
    classes = (t for t in _within(field.annotation) if isinstance(t, type) and t is not Plugin)
    return [t for t in dict.fromkeys(classes) if issubclass(t, BaseModel)]


def _titles(model: type[BaseModel], path: str, titles: dict[type[BaseModel], str]) -> None:
    """Names each kind of block under `model` by the first place where it can stand."""
    for name, field in model.model_fields.items():
        place = f"{path}.{name}".lstrip(".") + (
            ".NAME" if get_origin(field.annotation) is dict else ""
        )
        for block in _blocks(field):
            if block not in titles:
                kind = block.model_fields.get("kind")
                titles[block] = f"{place} of kind {kind.default}" if kind else place
                _titles(block, place, titles)


@cache
def _sections() -> dict[type[BaseModel], str]:
    """Returns the title of each kind of block, in the page's order."""
    titles: dict[type[BaseModel], str] = {Params: "The top level"}
    _titles(Params, "", titles)
    titles |= {Overrides: "Overrides under any method", SweepSpec: "A sweep file"}
    _titles(SweepSpec, "", titles)
    return titles


def _link(block: type[BaseModel]) -> str:
    title = _sections()[block]
    return f"[{title}](#{title.lower().replace('.', '').replace(' ', '-')})"


def _key(model: type[BaseModel], name: str, field: FieldInfo) -> str:
    """Returns a key's line: its meaning, its choices or its block, and its default."""
    parts = [_comment(model, name)]
    literals = (t for t in _within(field.annotation) if get_origin(t) is Literal)
    choices = [f"`{choice}`" for literal in literals for choice in get_args(literal)]
    if blocks := _blocks(field):
        parts.append(f"It has the keys of {' or '.join(map(_link, blocks))}.")
    elif name == "kind":
        return f"- `kind`: {choices[0]}."
    elif not parts[0]:
        raise ValueError(f"{model.__module__}: write a comment above {model.__name__}.{name}.")
    else:
        if choices:
            parts.append(f"Choices: {', '.join(choices)}.")
        if field.is_required():
            parts.append("Required.")
        else:
            parts.append(f"If left out: `{json.dumps(to_jsonable_python(field.default))}`.")
    return f"- `{field.alias or name}`: {' '.join(filter(None, parts))}"


def _keys(model: type[BaseModel]) -> str:
    return "\n".join(_key(model, name, field) for name, field in model.model_fields.items())


def _params() -> Iterator[str]:
    for model, title in _sections().items():
        yield f"## {title}"
        yield _text((model.__doc__ or "").split("\n\n")[0])
        yield _keys(model)
    yield "## Methods"
    for name, method in METHODS.items():
        yield f"### {name}"
        yield _text((method.__doc__ or "").split("\n\n")[0])
        yield _keys(method.Config)


def pages() -> dict[str, str]:
    """Returns each reference page by its path under docs/."""
    return {
        "reference/commands.md": _page(
            "Commands",
            "A command exits with 2 on bad input, with 70 if it crashes, and with 130 on Ctrl-C.",
            _commands(cli, click.Context(cli, info_name="infocensor")),
        ),
        "reference/python.md": _page(
            "Python",
            "Bad input raises `infocensor.InputError`. Names that are not listed here may change.",
            _python(),
        ),
        "reference/params.md": _page(
            "Keys of params.yaml",
            "Each section below is one kind of block. The value that a key has if it is left out "
            "can differ from that in [the shipped file](../../params.yaml), so that an older file "
            "keeps its meaning.",
            _params(),
        ),
    }


if __name__ == "__main__":
    for page, content in pages().items():
        (Path("docs") / page).write_text(content, "utf-8")
