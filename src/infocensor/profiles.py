"""Switching params.yaml between the quick, cpu and paper schedules."""

from pathlib import Path

from infocensor.errors import InputError
from infocensor.yaml_files import get_key, read_yaml, set_key, write_yaml

TEMPLATES = Path(__file__).parent / "templates"
PROFILES = ("quick", "cpu", "paper")


def apply_profile(params_file: Path, profile: str) -> None:
    """Sets every key that any profile touches. `cpu` is the template as it stands."""
    changes, template = read_yaml(TEMPLATES / "profiles.yaml"), read_yaml(TEMPLATES / "params.yaml")
    values = {key: get_key(template, key) for touched in changes.values() for key in touched}
    document = read_yaml(params_file, editable=True)
    if not isinstance(document, dict):
        raise InputError(f"{params_file} holds no keys. Restore it.")
    for key, value in (values | changes.get(profile, {})).items():
        section, block = key.split(".")[:2]
        # A dataset or method that the user has deleted stays deleted.
        if block in document.get(section, {}):
            set_key(document, key, value)
    document["profile"] = profile
    write_yaml(params_file, document)
