"""Switching studies on and off, by listing them in params.yaml."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml.comments import CommentedMap

from infocensor.support.defaults import TEMPLATES
from infocensor.support.errors import InputError
from infocensor.support.yaml_files import editable_mapping, read_yaml, set_key, write_yaml

USUAL_STUDIES = TEMPLATES / "studies.yaml"
STUDY_SEEDS = 3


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
