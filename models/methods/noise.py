"""The same Gaussian noise on every element of a standard model's representation."""

import math

import torch
from pydantic import PositiveFloat
from torch import Tensor

from infocensor.models.methods.base import Batch
from infocensor.models.methods.edit import Edit
from infocensor.models.strategy import SearchStrategy
from infocensor.support.spec import Spec


class NoiseConfig(Spec):
    # The noise's standard deviation, as a multiple of the representation's own.
    scale: PositiveFloat = 2.0


class NoiseSearch(SearchStrategy):
    """Starts with as much noise as the representation has spread."""

    usual_strength = 1.0


class Noise(Edit[NoiseConfig]):
    """Adds isotropic Gaussian noise to a standard model's release."""

    Strategy = NoiseSearch
    Config = NoiseConfig
    capturable = True
    release = "sample"
    strength_key = "scale"

    @torch.no_grad()
    def edit(self, released: Tensor, training: Batch) -> None:
        variance = max(float(released.var(0).mean()), 1e-12) * self.config.scale**2
        self.censor.log_variance.weight.zero_()
        self.censor.log_variance.bias.fill_(math.log(variance))
