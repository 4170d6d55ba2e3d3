"""A network for time series. A row holds its channels one after the other."""

from itertools import pairwise
from typing import Literal, Self

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from infocensor.data.dataset import Dataset
from infocensor.models.layers import dense_blocks, mlp
from infocensor.models.networks.base import Architecture
from infocensor.models.networks.mlp import VectorDecoder
from infocensor.support.errors import InputError


class Convolutions(nn.Module):
    """Strided convolutions over time, averaged into one feature vector for each row.

    They also get each channel standardised, so that the shape of a faint signal counts too. Each
    channel's mean and log-scale are appended to the features.
    """

    def __init__(self, signals: int, channels: tuple[int, ...]) -> None:
        super().__init__()
        self.signals, self.width = signals, channels[-1] + 2 * signals
        self.layers = nn.Sequential()
        for fan_in, fan_out in pairwise([2 * signals, *channels]):
            convolution = nn.Conv1d(fan_in, fan_out, 5, stride=2, padding=2, bias=False)
            self.layers.extend([convolution, nn.BatchNorm1d(fan_out), nn.ReLU(inplace=True)])

    def forward(self, rows: Tensor) -> Tensor:
        series = rows.unflatten(1, (self.signals, -1))
        level = series.mean(2, keepdim=True)
        centred = series - level
        spread = (centred.square().mean(2, keepdim=True) + 1e-6).sqrt()
        pooled = self.layers(torch.cat([series, centred / spread], 1)).mean(2)
        return torch.cat([pooled, level[..., 0], spread[..., 0].log() / 2], 1)


class Conv1d(Architecture):
    """One-dimensional convolutions, followed by dense layers."""

    capturable = True

    kind: Literal["conv1d"] = "conv1d"
    hidden: tuple[PositiveInt, ...] = Field(default=(64,), min_length=1)
    # The output channels of each convolution.
    channels: tuple[PositiveInt, ...] = Field(default=(32, 32, 64), min_length=1)
    # The number of input channels, which `suited` takes from the data.
    signals: PositiveInt = 1

    def suited(self, data: Dataset) -> Self:
        if data.shape is None:
            return self
        if len(data.shape) != 2 or data.shape[0] > data.shape[1]:
            raise InputError(
                f"conv1d takes rows of channels × steps, and these are {data.shape}. If the steps "
                "come first, save x.transpose(0, 2, 1)."
            )
        return self.model_copy(update={"signals": data.shape[0]})

    def backbone(self, size: int) -> nn.Module:
        first = Convolutions(self.signals, self.channels)
        return nn.Sequential(first, dense_blocks([first.width, *self.hidden], self.dropout))

    def decoder(self, size: int, code: int) -> nn.Module:
        return VectorDecoder(mlp(code, self.hidden[::-1], size))

    def critic_view(self, size: int) -> tuple[nn.Module, int]:
        view = Convolutions(self.signals, self.channels[:2])
        return view, view.width
