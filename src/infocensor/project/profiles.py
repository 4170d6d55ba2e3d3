"""Switching params.yaml between the quick, cpu and paper profiles."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from infocensor.project.study_listing import list_studies, unlist_unedited_studies
from infocensor.support.defaults import shipped
from infocensor.support.yaml_files import editable_mapping, get_key, read_yaml, set_key, write_yaml

PROFILES = ("quick", "cpu", "paper")


def _deleted(document: Any, key: str) -> bool:
    """Whether the key belongs to a dataset or method that the user has deleted."""
    section, block, *rest = key.split(".")
    if rest[:1] == ["per_task"] and rest[1].split("_")[0] not in document.get("preprocess", {}):
        return True
    return block not in document.get(section, {})


def apply_profile(params_file: Path, profile: str) -> dict[str, Any]:
    """Sets every key that any profile touches. `cpu` is the template as it stands.

    Returns the values that it replaced and that belong to no profile, and so were the user's own.
    """
    changes, template = shipped("profiles"), shipped()
    values = {key: get_key(template, key) for touched in changes.values() for key in touched}
    document = editable_mapping(params_file)
    before, replaced = read_yaml(params_file), dict[str, Any]()
    for key, value in (values | changes.get(profile, {})).items():
        if not _deleted(document, key):
            usual = [own.get(key, values[key]) for own in (values, *changes.values())]
            with suppress(KeyError, TypeError):
                replaced |= {} if get_key(before, key) in usual else {key: get_key(before, key)}
            set_key(document, key, value)
    if profile == "paper":
        list_studies(document, ())
    elif document.get("profile") == "paper":
        # The studies came with that profile and leave with it, unless the user has edited them.
        unlist_unedited_studies(document)
    document["profile"] = profile
    write_yaml(params_file, document)
    return replaced
