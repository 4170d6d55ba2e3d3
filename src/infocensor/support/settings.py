"""Settings: reading and editing YAML files, and the package's defaults."""

import io
from collections.abc import Mapping, MutableMapping
from functools import cache
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from infocensor.support.errors import InputError
from infocensor.support.files import write_text

TEMPLATES = Path(__file__).parents[1] / "templates"
# Every client gets a copy of the model, so each value in it must come from at least so many people.
MIN_PEOPLE = 10


def _editor() -> YAML:
    """Returns a YAML reader and writer that preserves comments and layout."""
    editor = YAML()
    editor.width = 200
    editor.indent(mapping=2, sequence=4, offset=2)
    editor.representer.add_representer(
        type(None), lambda dumper, _: dumper.represent_scalar("tag:yaml.org,2002:null", "null")
    )
    return editor


def read_yaml(path: Path, *, editable: bool = False) -> Any:
    """Returns a YAML file's contents as plain data.

    With `editable`, it returns a document that `write_yaml` can save with its comments.
    """
    if not path.is_file():
        raise InputError(f"{path} does not exist.")
    try:
        return (_editor() if editable else YAML(typ="safe", pure=True)).load(path.read_bytes())
    except YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None


def editable_mapping(path: Path) -> Any:
    """Returns a YAML file as an editable document, which must be a mapping."""
    document = read_yaml(path, editable=True)
    if not isinstance(document, dict):
        raise InputError(f"{path} must be a YAML mapping of keys to values. Restore or correct it.")
    return document


def yaml_text(document: Any) -> str:
    """Returns the document as YAML, with any comments that it was read with."""
    text = io.StringIO()
    _editor().dump(document, text)
    return text.getvalue()


def write_yaml(path: Path, document: Any) -> None:
    """Writes the document atomically, with any comments that it was read with."""
    write_text(path, yaml_text(document))


def get_key(document: Mapping[str, Any], dotted: str) -> Any:
    """Returns the value at a dotted key, such as "attack.epochs"."""
    value: Any = document
    for part in dotted.split("."):
        value = value[part]
    return value


def set_key(document: MutableMapping[str, Any], dotted: str, value: Any) -> None:
    """Sets the value at a dotted key, and creates any mappings that are missing above it."""
    *parents, last = dotted.split(".")
    for part in parents:
        if document.get(part) is None:
            document[part] = {}
        document = document[part]
        if not isinstance(document, MutableMapping):
            raise InputError(f"'{dotted}' is not a key: '{part}' holds a value, not more keys.")
    if isinstance(value, list) and isinstance(document.get(last), list):
        # The list is edited in place, so that it keeps its style and the comment after it.
        document[last].clear()
        document[last].extend(value)
    else:
        document[last] = value


@cache
def shipped(name: str = "params") -> Any:
    """Returns the contents of one of the package's YAML templates, by default its params."""
    return read_yaml(TEMPLATES / f"{name}.yaml")


def means_off(setting: str) -> bool:
    """Returns whether this value of an environment variable switches a feature off."""
    return setting.strip().casefold() in ("off", "0", "false", "no", "none")
