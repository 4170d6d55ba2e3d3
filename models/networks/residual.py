"""A map from embeddings to narrower ones. It starts as their principal components."""

from typing import Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import gelu, normalize

from infocensor.data.dataset import Dataset
from infocensor.models.censor import Censor, ReleaseKind
from infocensor.models.networks.base import Architecture
from infocensor.models.networks.mlp import Mlp
from infocensor.models.networks.readers import Scaled

# The linear part learns at this share of the rate.
GENTLE = 0.3


def on_sphere(vectors: Tensor) -> Tensor:
    """Only their directions, with entries of mean square one."""
    return torch.mul(normalize(vectors, dim=1), vectors.shape[1] ** 0.5)


def principal_axes(directions: Tensor, count: int) -> Tensor:
    """(count, size), the most varied first."""
    _, axes = torch.linalg.eigh((directions.T @ directions).double().cpu())
    return torch.flip(axes.T, [0])[:count].to(directions)


class Bend(nn.Module):
    def __init__(self, size: int, hidden: int, dim: int) -> None:
        super().__init__()
        self.scaled, self.linear = Scaled(size), nn.Linear(size, dim)
        self.hidden, self.change = nn.Linear(size, hidden), nn.Linear(hidden, dim, bias=False)

    def forward(self, inputs: Tensor) -> Tensor:
        directions = on_sphere(self.scaled(inputs))
        # A fixed length, or the map would outgrow its noise.
        change = self.change(gelu(self.hidden(directions)))
        return on_sphere(GENTLE * self.linear(directions) + change)


class Residual(Architecture):
    kind: Literal["residual"] = "residual"
    # It is cut to the inputs' own width.
    dim: PositiveInt = 4096
    hidden: tuple[PositiveInt, ...] = Field(default=(384,), min_length=1, max_length=1)

    def backbone(self, size: int) -> Bend:
        return Bend(size, self.hidden[0], min(self.dim, size))

    def censor(self, size: int, release: ReleaseKind) -> Censor:
        return Censor(self.backbone(size), dim := min(self.dim, size), dim, release=release)

    def single(self) -> Architecture:
        return Mlp()

    @torch.no_grad()
    def start(self, censor: Censor, data: Dataset) -> None:
        bend, inputs = censor.backbone, data.inputs[data.rows("train")]
        assert isinstance(bend, Bend)
        bend.scaled.fit(inputs)
        bend.linear.weight.copy_(
            principal_axes(on_sphere(bend.scaled(inputs)), censor.dim) / GENTLE
        )
        for weights in (
            bend.linear.bias,
            bend.change.weight,
            censor.mean.bias,
            *censor.log_variance.parameters(),
        ):
            weights.zero_()
        nn.init.eye_(censor.mean.weight)
