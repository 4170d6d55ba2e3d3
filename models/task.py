"""What a representation must keep. A task owns its head, its loss, its score and its answers."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from infocensor.models.layers import Head
from infocensor.models.networks.base import Architecture


class Task(ABC):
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
