"""Networks for tokens: an LSTM, and a bag of words, which learns from fewer rows."""

from typing import Literal

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from infocensor.data.dataset import PADDING, UNKNOWN
from infocensor.models.layers import Dropout, dense_blocks
from infocensor.models.networks.base import Architecture
from infocensor.support.runtime import training_autocast


def _pool(states: Tensor, tokens: Tensor, pooling: str) -> Tensor:
    """Returns each row's last state or mean state, ignoring the padding."""
    present = tokens != PADDING
    length = present.sum(1, keepdim=True).clamp_min(1)
    if pooling == "last":
        weights = torch.arange(tokens.shape[1], device=tokens.device) == length - 1
    else:
        weights = present / length
    return (states * weights[:, :, None]).sum(1)


class TextBackbone(nn.Module):
    """Word embeddings, an LSTM, pooling and dense layers.

    The LSTM runs forwards and there is no batch norm, so a row's output depends neither on its
    padding nor on the other rows of its batch.
    """

    def __init__(self, size: int, network: "Lstm") -> None:
        super().__init__()
        self.embedding = nn.Embedding(size, network.embedding)
        nn.init.normal_(self.embedding.weight, std=network.embedding_scale)
        self.lstm = nn.LSTM(network.embedding, network.recurrent, batch_first=True)
        self.pooling = network.pooling
        widths = [network.recurrent, *network.hidden]
        self.top = dense_blocks(widths, network.dropout, normalise=False)

    def forward(self, tokens: Tensor) -> Tensor:
        words = self.embedding(tokens)
        with training_autocast(self.training, tokens.device):
            states = self.lstm(words)[0].to(words.dtype)
        features: Tensor = self.top(_pool(states, tokens, self.pooling))
        return features


class TextDecoder(nn.Module):
    """Predicts each token from the code and the tokens before it, and returns the VAE's loss."""

    WIDTH = 64

    def __init__(self, vocabulary: int, code: int, embedding: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, embedding)
        self.project = nn.Linear(code, embedding)
        self.lstm = nn.LSTM(2 * embedding, self.WIDTH, batch_first=True)
        self.top = nn.Sequential(
            nn.Linear(self.WIDTH, self.WIDTH), nn.ReLU(), nn.Linear(self.WIDTH, vocabulary)
        )

    def forward(self, code: Tensor, tokens: Tensor) -> Tensor:
        # Ids are ordered by frequency, so the cap keeps the commonest words.
        targets = tokens.masked_fill(tokens >= self.embedding.num_embeddings, UNKNOWN).long()
        previous = self.embedding(nn.functional.pad(targets[:, :-1], (1, 0), value=PADDING))
        context = self.project(code)[:, None].expand_as(previous)
        with training_autocast(self.training, tokens.device):
            logits = self.top(self.lstm(torch.cat([previous, context], 2))[0]).to(code.dtype)
        total = nn.functional.cross_entropy(
            logits.flatten(0, 1), targets.flatten(), ignore_index=PADDING, reduction="sum"
        )
        return total / len(tokens)


class BagOfWords(nn.Module):
    """The mean of a row's word embeddings, which is how TIPRDC's critic sees a text."""

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(size, width)

    def forward(self, tokens: Tensor) -> Tensor:
        return _pool(self.embedding(tokens), tokens, "mean")


class Lstm(Architecture):
    """The architecture of an LSTM over word embeddings."""

    capturable = True

    kind: Literal["lstm"] = "lstm"
    # The dimension of the word embeddings.
    embedding: PositiveInt = 32
    # The standard deviation with which they start.
    embedding_scale: PositiveFloat = 0.1
    # The size of the LSTM's state.
    recurrent: PositiveInt = 512
    # Whether a text is its last state, or the mean of its states.
    pooling: Literal["last", "mean"] = "last"
    # The number of words that the decoder of `vae` predicts.
    decoder_vocabulary: PositiveInt = 1000

    def backbone(self, size: int) -> nn.Module:
        return TextBackbone(size, self)

    def decoder(self, size: int, code: int) -> nn.Module:
        vocabulary = max(min(size, self.decoder_vocabulary), UNKNOWN + 1)
        return TextDecoder(vocabulary, code, self.embedding)

    def critic_view(self, size: int) -> tuple[nn.Module, int]:
        return BagOfWords(size, self.embedding), self.embedding


class Words(nn.Module):
    """The sum of a row's word embeddings, divided by the square root of their number."""

    def __init__(self, size: int, width: int, dropout: float) -> None:
        super().__init__()
        self.embedding, self.dropout = nn.Embedding(size, width), Dropout(dropout)
        nn.init.normal_(self.embedding.weight, std=0.01)

    def forward(self, tokens: Tensor) -> Tensor:
        present = (tokens != PADDING).float()
        weights = self.dropout(present) * present.sum(1, keepdim=True).clamp_min(1).rsqrt()
        return torch.bmm(weights[:, None], self.embedding(tokens))[:, 0]


class Bag(Architecture):
    """A bag of word embeddings of dimension `hidden`. `dropout` drops whole words."""

    capturable = True

    kind: Literal["bag"] = "bag"
    hidden: tuple[PositiveInt, ...] = Field(default=(32,), min_length=1, max_length=1)

    def backbone(self, size: int) -> nn.Module:
        return Words(size, self.hidden[0], self.dropout)
