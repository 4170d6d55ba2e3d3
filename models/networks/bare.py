"""No network of ours: the last layers of a user's own `Censor`."""

from typing import Literal

from torch import nn

from infocensor.models.networks.base import Architecture
from infocensor.models.networks.mlp import Mlp


class Bare(Architecture):
    kind: Literal["bare"] = "bare"

    def backbone(self, size: int) -> nn.Module:
        return nn.Identity()

    def single(self) -> Architecture:
        return Mlp()
