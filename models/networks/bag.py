"""A text as the bag of its words, which learns from few rows where an LSTM would not."""

from typing import Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from infocensor.data.dataset import PADDING
from infocensor.models.layers import Dropout
from infocensor.models.networks.base import Architecture


class Words(nn.Module):
    def __init__(self, size: int, width: int, dropout: float) -> None:
        super().__init__()
        self.embedding, self.dropout = nn.Embedding(size, width), Dropout(dropout)
        nn.init.normal_(self.embedding.weight, std=0.01)

    def forward(self, tokens: Tensor) -> Tensor:
        present = (tokens != PADDING).float()
        weights = self.dropout(present) * present.sum(1, keepdim=True).clamp_min(1).rsqrt()
        return torch.bmm(weights[:, None], self.embedding(tokens))[:, 0]


class Bag(Architecture):
    """The sum of the words' vectors, of width `hidden`. `dropout` drops whole words."""

    kind: Literal["bag"] = "bag"
    hidden: tuple[PositiveInt, ...] = Field(default=(32,), min_length=1, max_length=1)

    def backbone(self, size: int) -> nn.Module:
        return Words(size, self.hidden[0], self.dropout)
