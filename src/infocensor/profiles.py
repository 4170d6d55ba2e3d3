"""Editing params.yaml: the quick, cpu and paper schedules, and switching studies on."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml.comments import CommentedMap

from infocensor.errors import InputError
from infocensor.yaml_files import get_key, read_yaml, set_key, write_yaml

TEMPLATES = Path(__file__).parent / "templates"
PROFILES = ("quick", "cpu", "paper")
STUDY_SEEDS = 3


def _editable(params_file: Path) -> Any:
    document = read_yaml(params_file, editable=True)
    if not isinstance(document, dict):
        raise InputError(f"{params_file} holds no keys. Restore it.")
    return document


def _studies(document: Any) -> Iterator[tuple[Any, str, Any]]:
    """Each study's group in `document`, its name, and its usual settings."""
    for group, usual in read_yaml(TEMPLATES / "studies.yaml", editable=True).items():
        parent = document
        for key in ("studies", group):
            if parent.get(key) is None:
                parent[key] = CommentedMap()
            if not isinstance(parent := parent[key], CommentedMap):
                raise InputError(f"params.yaml: `{key}` must hold keys. Set it to {{}}.")
        for name, settings in usual.items():
            yield parent, name, settings


def _list_studies(document: Any, names: Sequence[str]) -> None:
    for group, name, settings in _studies(document):
        if name not in group and (name in names or not names):
            group[name] = settings
            group.fa.set_block_style()


def apply_profile(params_file: Path, profile: str) -> None:
    """Sets every key that any profile touches. `cpu` is the template as it stands."""
    changes, template = read_yaml(TEMPLATES / "profiles.yaml"), read_yaml(TEMPLATES / "params.yaml")
    values = {key: get_key(template, key) for touched in changes.values() for key in touched}
    document = _editable(params_file)
    for key, value in (values | changes.get(profile, {})).items():
        section, block = key.split(".")[:2]
        # A dataset or method that the user has deleted stays deleted.
        if block in document.get(section, {}):
            set_key(document, key, value)
    if profile == "paper":
        _list_studies(document, ())
    elif document.get("profile") == "paper":
        # The studies came with that profile and leave with it, unless the user has edited them.
        for group, name, settings in _studies(document):
            if group.get(name) == settings:
                del group[name]
    document["profile"] = profile
    write_yaml(params_file, document)


def switch_on_studies(params_file: Path, names: Sequence[str]) -> list[str]:
    """With no names: all studies, and enough seeds for an interval. Returns those now listed."""
    document = _editable(params_file)
    known = [name for _, name, _ in _studies(document)]
    for name in names:
        if name not in known:
            raise InputError(f"Unknown study '{name}'. Choose from: {', '.join(known)}.")
    _list_studies(document, names)
    run = document.get("run")
    if not names and isinstance(run, dict) and isinstance(seeds := run.get("seeds", [0]), list):
        fresh = [seed for seed in range(STUDY_SEEDS) if seed not in seeds]
        set_key(document, "run.seeds", [*seeds, *fresh][: max(STUDY_SEEDS, len(seeds))])
    write_yaml(params_file, document)
    return [name for group, name, _ in _studies(document) if name in group]
