"""Editing params.yaml: its profile (quick, cpu or paper), and the studies that are switched on."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ruamel.yaml.comments import CommentedMap

from infocensor.support.errors import InputError
from infocensor.support.settings import (
    TEMPLATES,
    editable_mapping,
    get_key,
    read_yaml,
    set_key,
    shipped,
    write_yaml,
)

USUAL_STUDIES = TEMPLATES / "studies.yaml"
STUDY_SEEDS = 3

PROFILES = ("quick", "cpu", "paper")


def _studies(document: Any) -> Iterator[tuple[Any, str, Any]]:
    """Each study's group in `document`, its name, and its usual settings."""
    for group, usual in read_yaml(USUAL_STUDIES, editable=True).items():
        parent = document
        for key in ("studies", group):
            if parent.get(key) is None:
                parent[key] = CommentedMap()
            if not isinstance(parent := parent[key], CommentedMap):
                raise InputError(f"params.yaml: `{key}` must hold keys. Set it to {{}}.")
        for name, settings in usual.items():
            # A method that the user has deleted gets no curve.
            for label, curve in [*settings.get("curves", {}).items()]:
                if curve["method"] not in {*(document.get("methods") or ()), "noise"}:
                    del settings["curves"][label]
            yield parent, name, settings


def list_studies(document: Any, names: Sequence[str]) -> None:
    for group, name, settings in _studies(document):
        if name not in group and (name in names or not names):
            group[name] = settings
            group.fa.set_block_style()


def unlist_unedited_studies(document: Any) -> None:
    for group, name, settings in _studies(document):
        if group.get(name) == settings:
            del group[name]


def switch_on_studies(params_file: Path, names: Sequence[str]) -> list[str]:
    """With no names: all studies, and enough seeds for an interval. Returns those now listed."""
    document = editable_mapping(params_file)
    known = [name for _, name, _ in _studies(document)]
    for name in names:
        if name not in known:
            raise InputError(f"Unknown study '{name}'. Choose from: {', '.join(known)}.")
    list_studies(document, names)
    run = document.get("run")
    if not names and isinstance(run, dict) and isinstance(seeds := run.get("seeds", [0]), list):
        fresh = [seed for seed in range(STUDY_SEEDS) if seed not in seeds]
        set_key(document, "run.seeds", [*seeds, *fresh][: max(STUDY_SEEDS, len(seeds))])
    write_yaml(params_file, document)
    return [name for group, name, _ in _studies(document) if name in group]


def _deleted(document: Any, key: str) -> bool:
    """Whether the key belongs to a dataset or method that the user has deleted."""
    section, block, *rest = key.split(".")
    if rest[:1] == ["per_task"] and rest[1].split("_")[0] not in document.get("preprocess", {}):
        return True
    return block not in document.get(section, {})


def apply_profile(params_file: Path, profile: str) -> dict[str, Any]:
    """Sets every key that any profile touches. `cpu` is the template as it stands.

    Returns the values that it replaced and that belong to no profile, and so were the user's own.
    Tasks and methods that the user has chosen are kept.
    """
    changes, template = shipped("profiles"), shipped()
    values = {key: get_key(template, key) for touched in changes.values() for key in touched}
    document = editable_mapping(params_file)
    before, replaced = read_yaml(params_file), dict[str, Any]()
    current = values | changes.get(str(before.get("profile")), {})

    def still_defined(key: str, value: Any) -> Any:
        """Leaves out the methods that the user has deleted."""
        if key == "run.methods":
            return [name for name in value if name in document.get("methods", {})]
        return value

    for key, value in (values | changes.get(profile, {})).items():
        if _deleted(document, key):
            continue
        usual = [settings.get(key, values[key]) for settings in (values, *changes.values())]
        with suppress(KeyError, TypeError):
            own = get_key(before, key)
            if key.startswith("run.") and own != still_defined(key, current[key]):
                continue
            if not key.startswith("run.") and own not in usual:
                replaced[key] = own
        set_key(document, key, still_defined(key, value))
    if profile == "paper":
        list_studies(document, ())
    elif document.get("profile") == "paper":
        # The studies came with that profile and leave with it, unless the user has edited them.
        unlist_unedited_studies(document)
    document["profile"] = profile
    write_yaml(params_file, document)
    return replaced
