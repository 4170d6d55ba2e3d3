"""Editing params.yaml: its profile (quick, cpu or paper), and the studies that are switched on."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ruamel.yaml.comments import CommentedMap

from infocensor.project.migration import migrate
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

DEFAULT_STUDIES = TEMPLATES / "studies.yaml"
STUDY_SEEDS = 3

PROFILES = ("quick", "cpu", "paper")


def _studies(document: Any) -> Iterator[tuple[Any, str, Any]]:
    """Yields each known study's group in `document`, its name and its default settings.

    Groups that the document lacks are added to it.
    """
    for group, defaults in read_yaml(DEFAULT_STUDIES, editable=True).items():
        parent = document
        for key in ("studies", group):
            if parent.get(key) is None:
                parent[key] = CommentedMap()
            parent = parent[key]
            if not isinstance(parent, CommentedMap):
                raise InputError(f"params.yaml: `{key}` must be a mapping. Set it to {{}}.")
        for name, settings in defaults.items():
            # A method that the user has deleted gets no curve.
            for label, curve in [*settings.get("curves", {}).items()]:
                if curve["method"] not in {*(document.get("methods") or ()), "noise"}:
                    del settings["curves"][label]
            yield parent, name, settings


def add_studies(document: Any, names: Sequence[str]) -> None:
    """Adds the named studies, or with no names all, unless the document has them already."""
    for group, name, settings in _studies(document):
        if name not in group and (name in names or not names):
            group[name] = settings
            group.fa.set_block_style()


def remove_unedited_studies(document: Any) -> None:
    """Removes the studies that still have their default settings."""
    for group, name, settings in _studies(document):
        if group.get(name) == settings:
            del group[name]


def switch_on_studies(params_file: Path, names: Sequence[str]) -> list[str]:
    """Adds the named studies to params.yaml, and returns all that are now listed.

    With no names it adds all studies, and enough seeds for a confidence interval.
    """
    document = editable_mapping(params_file)
    known = [name for _, name, _ in _studies(document)]
    for name in names:
        if name not in known:
            raise InputError(f"Unknown study '{name}'. Choose from: {', '.join(known)}.")
    add_studies(document, names)
    run = document.get("run")
    seeds = run.get("seeds", [0]) if isinstance(run, dict) else None
    if not names and isinstance(seeds, list):
        new_seeds = [seed for seed in range(STUDY_SEEDS) if seed not in seeds]
        set_key(document, "run.seeds", [*seeds, *new_seeds][: max(STUDY_SEEDS, len(seeds))])
    write_yaml(params_file, document)
    return [name for group, name, _ in _studies(document) if name in group]


def _deleted(document: Any, key: str) -> bool:
    """Returns whether the key belongs to a dataset or method that the user has deleted."""
    section, block, *rest = key.split(".")
    if rest[:2] == ["defaults", "per_task"]:
        dataset = rest[2].split("_")[0]
        if dataset not in document.get("preprocess", {}):
            return True
    return block not in document.get(section, {})


def apply_profile(params_file: Path, profile: str) -> dict[str, Any]:
    """Rewrites params.yaml for a profile, and returns the user's own values that this replaced.

    It sets every key that any profile changes, and `cpu` is the template unchanged. A value counts
    as the user's own if it belongs to no profile. Tasks and methods that the user has chosen are
    kept.
    """
    changes, template = shipped("profiles"), shipped()
    values = {key: get_key(template, key) for touched in changes.values() for key in touched}
    document = editable_mapping(params_file)
    before, replaced = read_yaml(params_file), dict[str, Any]()
    migrate(document)
    migrate(before)
    current = values | changes.get(str(before.get("profile")), {})

    def still_defined(key: str, value: Any) -> Any:
        """Leaves out the methods that the user has deleted."""
        if key == "run.methods":
            return [name for name in value if name in document.get("methods", {})]
        return value

    for key, value in (values | changes.get(profile, {})).items():
        if _deleted(document, key):
            continue
        profile_values = [
            settings.get(key, values[key]) for settings in (values, *changes.values())
        ]
        with suppress(KeyError, TypeError):
            old_value = get_key(before, key)
            if key.startswith("run.") and old_value != still_defined(key, current[key]):
                continue
            if not key.startswith("run.") and old_value not in profile_values:
                replaced[key] = old_value
        set_key(document, key, still_defined(key, value))
    if profile == "paper":
        add_studies(document, ())
    elif document.get("profile") == "paper":
        # The studies came with that profile and leave with it, unless the user has edited them.
        remove_unedited_studies(document)
    document["profile"] = profile
    write_yaml(params_file, document)
    return replaced
