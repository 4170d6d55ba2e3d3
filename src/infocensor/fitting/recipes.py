"""The ways in which `fit` can train InfoCensor."""

from typing import Any

from infocensor.models.methods import METHODS
from infocensor.models.spec import Spec

# A warm-up lets σ shrink until no Gaussians overlap, where the estimator has no gradient. A trace
# of compression, which has one everywhere, brings them back.
RECIPES: dict[str, dict[str, Any]] = {
    "default": {"estimator": "sampled", "warm_up": 0.8, "compression": 2e-4},
    "authors": {},
}


def config_at(method: str, recipe: str, strength: float) -> Spec:
    config = METHODS[method].at_strength(strength)
    return config.model_copy(update=RECIPES[recipe]) if method == "infocensor" else config
