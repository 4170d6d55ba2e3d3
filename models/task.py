"""What a representation must preserve: a class, a continuous target or nearest neighbours.

Everything that differs between these tasks is here, from the head and the score to what `fit`
tries.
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
from infocensor.leakage.information import continuous_fairness, fairness_metrics
from infocensor.leakage.neighbours import MAX_POOL, NEAREST, neighbours_kept, own_neighbours
from infocensor.models.layers import Head, NoHead
from infocensor.models.networks import Mlp, Residual
from infocensor.models.networks.base import Architecture
from infocensor.models.release import Release
from infocensor.support.errors import InputError
from infocensor.support.randomness import seeded
from infocensor.support.settings import shipped

# "unfindable" means that the release's self-retrieval recall@10 is lower than required.
Status = Literal["ok", "collapsed", "diverged", "unfindable"]

# A score is a mean over this many releases, so that their noise does not steer a search.
SCORED_RELEASES = 16
# A model is useless if it keeps less than this share of the undefended gain over the baseline.
USEFUL_SHARE = 1 / 3
# A model that gives this share of rows one class has collapsed, unless it beats the baseline.
COLLAPSED_SHARE = 0.99
# The temperature of the softmax over a row's cosines with the other rows of its batch.
TEMPERATURE = 0.1


def hit_rate(predictions: Tensor, codes: Tensor) -> float:
    """Returns the accuracy of these predictions."""
    return int((predictions == codes).sum()) / len(codes)


def majority_rate(codes: Tensor) -> float:
    """Returns the share of the commonest class: the majority-class baseline."""
    return int(codes.unique(return_counts=True)[1].max()) / len(codes)


class Task(ABC):
    """A kind of downstream task: its head, its loss, its score and the defaults of `fit`."""

    keeps: ClassVar[Keeps]
    # How messages describe this task.
    purpose: ClassVar[str]
    # What its score is called, in a sentence and as a key of report.json.
    score_name: ClassVar[str]
    score_key: ClassVar[str]
    # Whether a server's head predicts it. If not, the raw input is the undefended release.
    predicts: ClassVar[bool] = True
    # Whether its encoders hide their training rows better than new ones, misleading attackers.
    memorises: ClassVar[bool] = False

    # The default method of `fit`, and the baselines that it compares the result with.
    method: ClassVar[str] = "infocensor"
    baselines: ClassVar[Mapping[str, str]] = {}
    # The two methods that `auto` compares, of which the second sends less. It is then the default.
    automatic: ClassVar[tuple[str, ...]] = ()
    undefended_name: ClassVar[str] = "undefended"
    # The method whose curve estimates the privacy-utility frontier.
    limit_method: ClassVar[str | None] = None
    # The points of score that a defence may cost by default. With None, the curve's knee is taken.
    usual_loss: ClassVar[float | None] = 1.25
    most_trials: ClassVar[int] = 7
    # The self-retrieval recall@10 that the default method must reach.
    min_found: ClassVar[float | None] = None

    @classmethod
    @abstractmethod
    def of(cls, data: Dataset) -> Self:
        """Returns the task for this dataset's target."""

    @abstractmethod
    def head(self, network: Architecture) -> Head:
        """Builds the server's head for this network's release."""

    @abstractmethod
    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        """Returns the training loss of the head's outputs."""

    @abstractmethod
    def predictions(self, outputs: Tensor) -> Tensor:
        """Converts the head's outputs to predictions."""

    @abstractmethod
    def score(self, predictions: Tensor, target: Tensor) -> float:
        """Returns the utility of these predictions. Higher is better."""

    @abstractmethod
    def answers(self, outputs: Tensor) -> pd.DataFrame:
        """Returns the table that `predict` writes. Its first column is `prediction`."""

    def truth(self, inputs: Tensor, target: Tensor) -> Tensor:
        """Returns the ground truth that `loss` and `score` compare with."""
        return target

    def baseline_score(self, target: Tensor) -> float:
        """Returns the score that is possible with no representation at all."""
        return 0.0

    def collapsed(self, predictions: Tensor, target: Tensor) -> bool:
        """Returns whether the predictions are about as uninformative as a constant."""
        return False

    def fairness(self, predictions: Tensor, sensitive: Labels, rows: Tensor) -> dict[str, float]:
        """Returns the group fairness metrics of the predictions for these `rows`, by name."""
        return {}

    def network(self, dim: int | None) -> Architecture:
        """Returns the default network of `fit`.

        Its release has few dimensions, since it then learns its noise sooner and gets a tighter
        certificate.
        """
        return Mlp(dim=dim or 16)

    def schedules(self, rows: int) -> list[dict[str, Any]]:
        """Returns the schedules that `fit` tries for this many training rows, the longest first.

        Small tables and those with many columns overfit within a few epochs. With fewer steps than
        the shortest schedule has, no defence would be learnt.
        """
        per_epoch = max(1, rows // 128)
        return [
            {"epochs": min(max(round(steps / per_epoch), 3), 200), "weight_decay": decay}
            for steps, decay in ((2500, 5e-4), (600, 5e-3), (200, 2e-2))
        ]

    def validation(self, outputs: Tensor, truth: Tensor) -> dict[str, float]:
        """Returns the validation metrics that are logged after each epoch."""
        return {
            "validation_accuracy": self.score(self.predictions(outputs), truth),
            "validation_loss": float(self.loss(outputs, truth)),
        }

    @torch.no_grad()
    def predict(self, head: Head, releases: Release, rows: Tensor, seed: int) -> Tensor:
        """Returns the head's predictions from one seeded release of each row."""
        with seeded("prediction", seed):
            released = releases.draw(rows)
        device = next(head.parameters(), released).device
        return self.predictions(head.eval()(released.to(device))).cpu()

    def status(self, releases: Release, predictions: Tensor, truth: Tensor) -> Status:
        """Returns whether training diverged, collapsed or succeeded."""
        if not all(tensor.isfinite().all() for tensor in releases.tensors().values()):
            return "diverged"
        return "collapsed" if self.collapsed(predictions, truth) else "ok"

    def mean_score(self, head: Head, releases: Release, rows: Tensor, truth: Tensor) -> float:
        """Returns the score on `rows`, averaged over several releases if they are noisy.

        `truth` holds the ground truth of those rows only.
        """
        seeds = range(SCORED_RELEASES if releases.noisy else 1)
        return mean(self.score(self.predict(head, releases, rows, seed), truth) for seed in seeds)

    def useless_below(self, undefended: float, truth: Tensor) -> float:
        """Returns the score below which a model counts as useless, given the undefended score."""
        baseline = self.baseline_score(truth)
        return baseline + max(0.0, USEFUL_SHARE * (undefended - baseline))


@dataclass(frozen=True)
class Classification(Task):
    """Predicting a class. The score is accuracy."""

    classes: tuple[str, ...]
    keeps, purpose = "classes", "a target of classes"
    score_name = score_key = "accuracy"
    limit_method = "tilted"
    automatic = ("infocensor", "tilted")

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
        # The error is relative to the baseline's, so that a target with rare classes is not
        # mistaken for a collapse.
        useless = 1 - self.score(predictions, target) > 0.95 * (1 - self.baseline_score(target))
        return useless and self.baseline_score(predictions) >= COLLAPSED_SHARE

    def fairness(self, predictions: Tensor, sensitive: Labels, rows: Tensor) -> dict[str, float]:
        return fairness_metrics(predictions, sensitive, rows, len(self.classes))


@dataclass(frozen=True)
class Regression(Task):
    """Predicting a continuous target, which the head outputs standardised. The score is R²."""

    offset: float
    scale: float
    keeps, purpose = "number", "a regression"
    score_name, score_key = "R²", "r2"

    @classmethod
    def of(cls, data: Dataset) -> Self:
        targets = data.target.codes[data.rows("train")]
        return cls(float(targets.mean()), float(targets.std()) or 1.0)

    def head(self, network: Architecture) -> Head:
        return network.head(1)

    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        standard = ((target - self.offset) / self.scale).to(outputs.dtype)
        return (outputs[:, 0] - standard).square().mean() / 2

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs[:, 0].double() * self.scale + self.offset

    def score(self, predictions: Tensor, target: Tensor) -> float:
        variance = float(target.var(correction=0))
        return 1 - float((predictions - target).square().mean()) / variance if variance else 0.0

    def answers(self, outputs: Tensor) -> pd.DataFrame:
        return pd.DataFrame({"prediction": self.predictions(outputs).numpy()})

    def collapsed(self, predictions: Tensor, target: Tensor) -> bool:
        return self.score(predictions, target) < 0.01

    def fairness(self, predictions: Tensor, sensitive: Labels, rows: Tensor) -> dict[str, float]:
        return continuous_fairness(predictions, sensitive.codes[rows])


@dataclass(frozen=True)
class Retrieval(Task):
    """Preserving the inputs' nearest neighbours, with no target. The score is k-NN recall@10."""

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
        """Returns the residual MLP. `dim` is ignored, since these methods set their own."""
        return Residual()

    def schedules(self, rows: int) -> list[dict[str, Any]]:
        schedule = shipped()["baselines"]["geometry"]["schedule"]
        steps = max(1, rows // schedule["batch_size"])
        # On a small table, training stops improving after fewer steps.
        return [schedule | {"epochs": max(4, round(min(900, 300 + 20 * steps) / steps))}]

    def head(self, network: Architecture) -> Head:
        return NoHead()

    def truth(self, inputs: Tensor, target: Tensor) -> Tensor:
        return inputs

    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        """Returns the KL divergence between the raw and the released neighbour distributions.

        Each is a softmax over a row's cosines with the rest of the batch. So the map may be
        non-linear, as long as each row's neighbours stay near.
        """
        self_mask = torch.eye(len(outputs), device=outputs.device) * -1e4
        units = normalize(outputs, dim=1), normalize(target - target.mean(0), dim=1)
        sent, raw = (unit @ unit.T / TEMPERATURE + self_mask for unit in units)
        return kl_div(sent.log_softmax(1), raw.softmax(1), reduction="batchmean")

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs

    def score(self, predictions: Tensor, target: Tensor) -> float:
        return neighbours_kept(target.cpu(), predictions.cpu()).kept

    def validation(self, outputs: Tensor, truth: Tensor) -> dict[str, float]:
        # The loss would compare all pairs of rows, so only the score is computed.
        return {"validation_accuracy": self.score(outputs, truth)}

    def mean_score(self, head: Head, releases: Release, rows: Tensor, truth: Tensor) -> float:
        """Returns the score of one release, which already averages ten neighbours of each row."""
        return self.score(self.predict(head, releases, rows, 0), truth)

    def useless_below(self, undefended: float, truth: Tensor) -> float:
        """Returns twice the recall that chance would give, and at most 0.5."""
        return min(0.5, 2 * NEAREST / min(len(truth), MAX_POOL))

    def answers(self, outputs: Tensor) -> pd.DataFrame:
        raise InputError(
            "This model was fitted with no target, so it predicts nothing. What `encode` writes "
            "goes into a cosine index, or into a model of your own."
        )


@dataclass(frozen=True)
class OwnRetrieval(Retrieval):
    """Retrieval within one person's records. Only the neighbours among those count."""

    keeps, purpose = "own_geometry", "a personal index"
    method, baselines, min_found = "personal", {}, None

    def truth(self, inputs: Tensor, target: Tensor) -> Tensor:
        """Returns the inputs, with each row's person as an extra last column."""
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
