"""A recipe: the settings that a method is trained with."""

from typing import Any, NamedTuple

from infocensor.models.methods import METHODS
from infocensor.models.methods.base import Method
from infocensor.support.defaults import shipped
from infocensor.support.spec import Spec


class Recipe(NamedTuple):
    config: Spec
    # Replaces the network's `dim`.
    dim: int | None


# The ways in which `fit` can train InfoCensor: as the shipped profile does, or as its authors did.
_OURS = ("estimator", "warm_up", "compression")
RECIPES: dict[str, dict[str, Any]] = {
    "default": {key: shipped()["methods"]["infocensor"][key] for key in _OURS},
    "authors": {},
}


def config_at(method: str | type[Method[Any]], recipe: str, strength: float) -> Spec:
    kind = METHODS[method] if isinstance(method, str) else method
    config = kind.at_strength(strength)
    return config.model_copy(update=RECIPES[recipe]) if kind is METHODS["infocensor"] else config
