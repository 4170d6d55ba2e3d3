"""What a representation must keep: a target's classes, its number, or the inputs' neighbours.

All that differs between these stands here, from the head and the score to what `fit` tries.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import mean
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import kl_div, normalize

from infocensor.data.dataset import Dataset, Keeps, Labels
from infocensor.leakage.information import amount_fairness, fairness_figures
from infocensor.leakage.neighbours import MAX_POOL, NEAREST, neighbours_kept, own_neighbours
from infocensor.models.layers import Head, NoHead
from infocensor.models.networks import Mlp, Residual
from infocensor.models.networks.base import Architecture
from infocensor.models.release import Release
from infocensor.support.errors import InputError
from infocensor.support.randomness import seeded
from infocensor.support.settings import shipped

# A release is unfindable if a record must be returned for its own content, and is not.
Status = Literal["ok", "collapsed", "diverged", "unfindable"]

# A score is a mean over this many releases, so that their noise does not steer a search.
SCORED_RELEASES = 16
# A model that keeps less than this share of what there is to gain over a blind guess is useless.
USEFUL_SHARE = 1 / 3
# A model that gives this share of rows one class has collapsed, unless it beats that guess.
COLLAPSED_SHARE = 0.99
# Cosines are divided by this before a row's neighbours in a batch compete.
TEMPERATURE = 0.1


def hit_rate(predictions: Tensor, codes: Tensor) -> float:
    return int((predictions == codes).sum()) / len(codes)


def majority_rate(codes: Tensor) -> float:
    return int(codes.unique(return_counts=True)[1].max()) / len(codes)


class Task(ABC):
    keeps: ClassVar[Keeps]
    purpose: ClassVar[str]
    # What its score is called, in a sentence and as a key of report.json.
    score_name: ClassVar[str]
    score_key: ClassVar[str]
    # Whether a server's head predicts it. If not, the raw input is the undefended release.
    predicts: ClassVar[bool] = True
    # Whether its encoders hide their training rows better than new ones, misleading attackers.
    memorises: ClassVar[bool] = False

    # What `fit` tries unless it is told, and the methods that it sets beside the result.
    method: ClassVar[str] = "infocensor"
    baselines: ClassVar[Mapping[str, str]] = {}
    undefended_name: ClassVar[str] = "undefended"
    # The method whose curve estimates the least leak that any could have.
    limit_method: ClassVar[str | None] = None
    # The points of score that a defence may cost. With None, the curve's knee is taken.
    usual_loss: ClassVar[float | None] = 1.5
    most_trials: ClassVar[int] = 7
    # The share of records that its usual method must return for their own content.
    min_found: ClassVar[float | None] = None

    @classmethod
    @abstractmethod
    def of(cls, data: Dataset) -> Self: ...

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

    def baseline_score(self, target: Tensor) -> float:
        """The score with no representation at all."""
        return 0.0

    def collapsed(self, predictions: Tensor, target: Tensor) -> bool:
        return False

    def fairness(self, predictions: Tensor, sensitive: Labels, rows: Tensor) -> dict[str, float]:
        return {}

    def network(self, dim: int | None) -> Architecture:
        """For `fit`. A narrow release learns its noise sooner, and certifies more tightly."""
        return Mlp(dim=dim or 16)

    def schedules(self, rows: int) -> list[dict[str, Any]]:
        """Those that `fit` chooses among for so many training rows, the longest first.

        Small or wide tables overfit within a few epochs, and fewer steps would teach no defence.
        """
        per_epoch = max(1, rows // 128)
        return [
            {"epochs": min(max(round(steps / per_epoch), 3), 200), "weight_decay": decay}
            for steps, decay in ((2500, 5e-4), (600, 5e-3), (200, 2e-2))
        ]

    def validation(self, outputs: Tensor, truth: Tensor) -> dict[str, float]:
        return {
            "validation_accuracy": self.score(self.predictions(outputs), truth),
            "validation_loss": float(self.loss(outputs, truth)),
        }

    @torch.no_grad()
    def predict(self, head: Head, releases: Release, rows: Tensor, seed: int) -> Tensor:
        """From one release of each row."""
        with seeded("prediction", seed):
            released = releases.draw(rows)
        device = next(head.parameters(), released).device
        return self.predictions(head.eval()(released.to(device))).cpu()

    def status(self, releases: Release, predictions: Tensor, truth: Tensor) -> Status:
        if not all(tensor.isfinite().all() for tensor in releases.tensors().values()):
            return "diverged"
        return "collapsed" if self.collapsed(predictions, truth) else "ok"

    def mean_score(self, head: Head, releases: Release, rows: Tensor, truth: Tensor) -> float:
        """`truth` is that of the `rows`."""
        seeds = range(SCORED_RELEASES if releases.noisy else 1)
        return mean(self.score(self.predict(head, releases, rows, seed), truth) for seed in seeds)

    def useless_below(self, undefended: float, truth: Tensor) -> float:
        blind = self.baseline_score(truth)
        return blind + max(0.0, USEFUL_SHARE * (undefended - blind))


@dataclass(frozen=True)
class Classification(Task):
    classes: tuple[str, ...]
    keeps, purpose = "classes", "a target of classes"
    score_name = score_key = "accuracy"
    limit_method = "tilted"

    @classmethod
    def of(cls, data: Dataset) -> Self:
        return cls(data.target.classes)

    def network(self, dim: int | None) -> Architecture:
        return Mlp(dim=dim or min(max(16, 2 * len(self.classes)), 128))

    def head(self, network: Architecture) -> Head:
        return network.head(len(self.classes))

    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        return torch.nn.functional.cross_entropy(outputs, target)

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs.argmax(1)

    def score(self, predictions: Tensor, target: Tensor) -> float:
        return hit_rate(predictions, target)

    def answers(self, outputs: Tensor) -> pd.DataFrame:
        columns = [f"p_{name}" for name in self.classes]
        table = pd.DataFrame(outputs.softmax(1).numpy(), columns=columns)
        table.insert(0, "prediction", np.take(self.classes, self.predictions(outputs).numpy()))
        return table

    def baseline_score(self, target: Tensor) -> float:
        return majority_rate(target)

    def collapsed(self, predictions: Tensor, target: Tensor) -> bool:
        # Measured against the errors of the constant guess, so that rare classes are judged fairly.
        useless = 1 - self.score(predictions, target) > 0.95 * (1 - self.baseline_score(target))
        return useless and self.baseline_score(predictions) >= COLLAPSED_SHARE

    def fairness(self, predictions: Tensor, sensitive: Labels, rows: Tensor) -> dict[str, float]:
        return fairness_figures(predictions, sensitive, rows, len(self.classes))


@dataclass(frozen=True)
class Regression(Task):
    """The head gives the target in standard units. Its score is R²."""

    offset: float
    scale: float
    keeps, purpose = "number", "a regression"
    score_name, score_key = "R²", "r2"

    @classmethod
    def of(cls, data: Dataset) -> Self:
        known = data.target.codes[data.rows("train")]
        return cls(float(known.mean()), float(known.std()) or 1.0)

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
class Retrieval(Task):
    """The release should have the inputs' neighbours. Its score is the share that is kept."""

    keeps: ClassVar[Keeps] = "geometry"
    purpose = "a fit with no target"
    score_name = score_key = "neighbours"
    predicts, memorises = False, True
    method, baselines = "geometry", {"LEACE": "leace", "noise": "noise"}
    undefended_name, usual_loss, most_trials = "raw", None, 5
    min_found: ClassVar[float | None] = 0.99

    @classmethod
    def of(cls, data: Dataset) -> Self:
        return cls()

    def network(self, dim: int | None) -> Architecture:
        """Its methods set their own widths."""
        return Residual()

    def schedules(self, rows: int) -> list[dict[str, Any]]:
        schedule = shipped()["baselines"]["geometry"]["schedule"]
        steps = max(1, rows // schedule["batch_size"])
        # A small table has had all that it can give after fewer steps.
        return [schedule | {"epochs": max(4, round(min(900, 300 + 20 * steps) / steps))}]

    def head(self, network: Architecture) -> Head:
        return NoHead()

    def truth(self, inputs: Tensor, target: Tensor) -> Tensor:
        return inputs

    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        """It leaves the release free to bend, as long as each row's neighbours stay near."""
        itself = torch.eye(len(outputs), device=outputs.device) * -1e4
        units = normalize(outputs, dim=1), normalize(target - target.mean(0), dim=1)
        sent, raw = (unit @ unit.T / TEMPERATURE + itself for unit in units)
        return kl_div(sent.log_softmax(1), raw.softmax(1), reduction="batchmean")

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs

    def score(self, predictions: Tensor, target: Tensor) -> float:
        return neighbours_kept(target.cpu(), predictions.cpu()).kept

    def validation(self, outputs: Tensor, truth: Tensor) -> dict[str, float]:
        # The loss compares all pairs of rows, so the score alone is taken.
        return {"validation_accuracy": self.score(outputs, truth)}

    def mean_score(self, head: Head, releases: Release, rows: Tensor, truth: Tensor) -> float:
        """One release will do: the score is already a mean of ten for each row."""
        return self.score(self.predict(head, releases, rows, 0), truth)

    def useless_below(self, undefended: float, truth: Tensor) -> float:
        """Twice what chance would keep."""
        return min(0.5, 2 * NEAREST / min(len(truth), MAX_POOL))

    def answers(self, outputs: Tensor) -> pd.DataFrame:
        raise InputError(
            "This model was fitted with no target, so it predicts nothing. What `encode` writes "
            "goes into a cosine index, or into a model of your own."
        )


@dataclass(frozen=True)
class OwnRetrieval(Retrieval):
    """A search stays within one person's records, so only the neighbours among those count."""

    keeps, purpose = "own_geometry", "a personal index"
    method, baselines, min_found = "personal", {}, None

    def truth(self, inputs: Tensor, target: Tensor) -> Tensor:
        """The inputs, and in a last column whose they are."""
        return torch.cat([inputs, target[:, None].to(inputs)], 1)

    def score(self, predictions: Tensor, target: Tensor) -> float:
        return own_neighbours(
            target[:, :-1].cpu(), predictions.cpu(), target[:, -1].long().cpu()
        ).kept

    def useless_below(self, undefended: float, truth: Tensor) -> float:
        return USEFUL_SHARE


TASKS: dict[str, type[Task]] = {
    task.keeps: task for task in (Classification, Regression, Retrieval, OwnRetrieval)
}
