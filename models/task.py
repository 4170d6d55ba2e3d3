"""What a representation must keep. A task owns its head, its loss, its score and its answers."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import kl_div, normalize

from infocensor.data.dataset import Dataset, Keeps
from infocensor.leakage.fairness import amount_fairness, fairness_figures
from infocensor.leakage.geometry import neighbours_kept
from infocensor.models.layers import Head, NoHead
from infocensor.models.networks.base import Architecture
from infocensor.support.errors import InputError
from infocensor.tables.labels import Labels

# Cosines are divided by this before a row's neighbours in a batch compete.
TEMPERATURE = 0.1


class Task(ABC):
    keeps: ClassVar[Keeps] = "classes"

    @abstractmethod
    def head(self, network: Architecture) -> Head: ...

    @abstractmethod
    def loss(self, outputs: Tensor, target: Tensor) -> Tensor: ...

    @abstractmethod
    def predictions(self, outputs: Tensor) -> Tensor: ...

    @abstractmethod
    def score(self, predictions: Tensor, target: Tensor) -> float:
        """Higher is better."""

    @abstractmethod
    def answers(self, outputs: Tensor) -> pd.DataFrame:
        """What `predict` writes. The first column is `prediction`."""

    def truth(self, inputs: Tensor, target: Tensor) -> Tensor:
        """What the outputs are held against."""
        return target

    def blind_score(self, target: Tensor) -> float:
        """The score with no representation at all."""
        return 0.0

    def collapsed(self, predictions: Tensor, target: Tensor) -> bool:
        return False

    def fairness(self, predictions: Tensor, sensitive: Labels, rows: Tensor) -> dict[str, float]:
        return {}


# A model that gives this share of rows one class has collapsed, unless it beats that guess.
COLLAPSED_SHARE = 0.99


@dataclass(frozen=True)
class Classification(Task):
    classes: tuple[str, ...]

    def head(self, network: Architecture) -> Head:
        return network.head(len(self.classes))

    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        return torch.nn.functional.cross_entropy(outputs, target)

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs.argmax(1)

    def score(self, predictions: Tensor, target: Tensor) -> float:
        return int((predictions == target).sum()) / len(target)

    def answers(self, outputs: Tensor) -> pd.DataFrame:
        columns = [f"p_{name}" for name in self.classes]
        table = pd.DataFrame(outputs.softmax(1).numpy(), columns=columns)
        table.insert(0, "prediction", np.take(self.classes, self.predictions(outputs).numpy()))
        return table

    def blind_score(self, target: Tensor) -> float:
        return int(target.unique(return_counts=True)[1].max()) / len(target)

    def collapsed(self, predictions: Tensor, target: Tensor) -> bool:
        # Measured against the errors of the constant guess, so that rare classes are judged fairly.
        useless = 1 - self.score(predictions, target) > 0.95 * (1 - self.blind_score(target))
        return useless and self.blind_score(predictions) >= COLLAPSED_SHARE

    def fairness(self, predictions: Tensor, sensitive: Labels, rows: Tensor) -> dict[str, float]:
        return fairness_figures(predictions, sensitive, rows, len(self.classes))


@dataclass(frozen=True)
class Regression(Task):
    """The head gives the target in standard units. Its score is R²."""

    offset: float
    scale: float
    keeps = "number"

    def head(self, network: Architecture) -> Head:
        return network.head(1)

    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        standard = ((target - self.offset) / self.scale).to(outputs.dtype)
        return (outputs[:, 0] - standard).square().mean() / 2

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs[:, 0].double() * self.scale + self.offset

    def score(self, predictions: Tensor, target: Tensor) -> float:
        spread = float(target.var(correction=0))
        return 1 - float((predictions - target).square().mean()) / spread if spread else 0.0

    def answers(self, outputs: Tensor) -> pd.DataFrame:
        return pd.DataFrame({"prediction": self.predictions(outputs).numpy()})

    def collapsed(self, predictions: Tensor, target: Tensor) -> bool:
        return self.score(predictions, target) < 0.01

    def fairness(self, predictions: Tensor, sensitive: Labels, rows: Tensor) -> dict[str, float]:
        return amount_fairness(predictions, sensitive.codes[rows])


@dataclass(frozen=True)
class Geometry(Task):
    """The release should have the inputs' neighbours. Its score is the share that is kept."""

    keeps = "geometry"

    def head(self, network: Architecture) -> Head:
        return NoHead()

    def truth(self, inputs: Tensor, target: Tensor) -> Tensor:
        return inputs

    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        """It leaves the release free to bend, as long as each row's neighbours stay near."""
        itself = torch.eye(len(outputs), device=outputs.device) * -1e4
        own, raw = normalize(outputs, dim=1), normalize(target - target.mean(0), dim=1)
        own, raw = (own @ own.T / TEMPERATURE + itself), (raw @ raw.T / TEMPERATURE + itself)
        return kl_div(own.log_softmax(1), raw.softmax(1), reduction="batchmean")

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs

    def score(self, predictions: Tensor, target: Tensor) -> float:
        return neighbours_kept(target.cpu(), predictions.cpu()).kept

    def answers(self, outputs: Tensor) -> pd.DataFrame:
        raise InputError(
            "This model was fitted with no target, so it predicts nothing. What `encode` writes "
            "goes into a cosine index, or into a model of your own."
        )


def task_of(data: Dataset) -> Task:
    if data.keeps == "number":
        known = data.target.codes[data.rows("train")]
        return Regression(float(known.mean()), float(known.std()) or 1.0)
    return Geometry() if data.keeps == "geometry" else Classification(data.target.classes)
