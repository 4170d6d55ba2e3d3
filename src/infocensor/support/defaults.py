"""The shipped defaults. They stand once, in the params.yaml that `infocensor init` hands out."""

from functools import cache
from pathlib import Path
from typing import Any

from infocensor.support.yaml_files import read_yaml

TEMPLATES = Path(__file__).parents[1] / "templates"
# A model travels to every client, so no value that it stores may stand for fewer people than this.
MIN_PEOPLE = 10


@cache
def shipped(name: str = "params") -> Any:
    return read_yaml(TEMPLATES / f"{name}.yaml")


def means_off(setting: str) -> bool:
    """For the value of an environment variable."""
    return setting.strip().casefold() in ("off", "0", "false", "no", "none")
