"""A recipe: the settings that a method is trained with."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from infocensor.leakage.certificate import Metric
from infocensor.models.methods import METHODS
from infocensor.models.methods.base import Method
from infocensor.models.tilt import TiltConfig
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


def config_at(
    method: str | type[Method[Any]],
    recipe: str,
    strength: float,
    metrics: Sequence[Metric] = ("accuracy",),
) -> Spec:
    kind = METHODS[method] if isinstance(method, str) else method
    config = kind.at_strength(strength)
    if isinstance(config, TiltConfig):
        return config.model_copy(update={"metric": metrics[0] if len(metrics) == 1 else "both"})
    return config.model_copy(update=RECIPES[recipe]) if kind is METHODS["infocensor"] else config
