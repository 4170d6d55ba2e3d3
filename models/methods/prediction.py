"""The client runs the whole classifier, and sends only the predicted class."""

from typing import Generic, TypeVar

import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor
from torch.nn.functional import cross_entropy

from infocensor.data.dataset import Dataset
from infocensor.models.methods.base import Batch, Losses, Method, Problem
from infocensor.models.networks.ensemble import CrossFittedEnsemble, Member, Posteriors
from infocensor.models.strategy import SearchStrategy
from infocensor.models.tilt import Tilts
from infocensor.support.errors import InputError
from infocensor.support.spec import Spec

ConfigT = TypeVar("ConfigT", bound=Spec)


class PredictionConfig(Spec):
    # The number of classifiers. Each learns from the other folds' rows.
    folds: int = Field(default=3, ge=2, le=20)
    # The most rounds of gradient boosting. Trees are blended in only if the network is an `mlp`.
    trees: NonNegativeInt = 100
    # Whether to average the logits of an image and its mirror image, whose class must be the same.
    mirror: bool = False


class EnsembleSearch(SearchStrategy):
    """The search for a method that trains a cross-fitted ensemble."""

    # Each member learns from two thirds of a batch.
    batch_factor = 1.5


class ClassMethod(Method[ConfigT], Generic[ConfigT]):
    """A method that trains a cross-fitted ensemble, and releases a class.

    The ensemble also predicts the attributes, which the tilt and the estimated privacy-utility
    frontier need.
    """

    Strategy = EnsembleSearch
    release = "label"
    serves = ("classes",)

    def __init__(self, config: ConfigT, problem: Problem) -> None:
        keys = config if isinstance(config, PredictionConfig) else PredictionConfig()
        outputs, member = (problem.target_classes, *problem.sensitive_classes), problem.network
        width = sum(outputs) + outputs[0]
        trees = keys.trees if getattr(member, "kind", None) == "mlp" else 0
        ensemble = CrossFittedEnsemble.model_validate(
            keys.model_dump()
            | {"member": member, "outputs": outputs, "hidden": (width,), "dim": outputs[0]}
            | {"trees": trees, "dropout": 0}
        )
        super().__init__(config, problem._replace(network=ensemble))
        self._set_rule(torch.eye(outputs[0], width), torch.zeros(outputs[0], outputs[0]))

    @property
    def classifier(self) -> Posteriors:
        """The ensemble, which is the encoder's backbone."""
        assert isinstance(self.censor.backbone, Posteriors)
        return self.censor.backbone

    def players(self) -> dict[str, list[torch.nn.Module]]:
        return {"model": [self.classifier]}

    def prepare(self, data: Dataset, seed: int) -> None:
        if self.classifier.committee.mirror and data.kind != "image":
            raise InputError("`mirror` is for images, and this dataset has none. Set it to false.")
        self.folds = self.classifier.committee.draw_folds(data, seed).to(data.inputs.device)

    def step(self, batch: Batch) -> Losses:
        labels, folds = (batch.target, *batch.sensitive), self.folds[self.rows]
        losses = batch.target.new_zeros(len(labels), dtype=torch.float32)
        size = max(2, len(folds) - len(folds) // len(self.classifier.members))
        for fold, member in enumerate(self.classifier.members):
            assert isinstance(member, Member)
            # The member takes a fixed number of rows, those outside its fold first, since counting
            # them would wait for the device. Rows of its own fold are masked out of the loss.
            rows = (folds == fold).byte().argsort(stable=True)[:size]
            logits = member.network(batch.inputs[rows]).split(member.outputs, 1)
            pairs = zip(logits, labels, strict=True)
            row_losses = torch.stack(
                [cross_entropy(part, codes[rows], reduction="none") for part, codes in pairs]
            )
            losses = losses + (row_losses * (folds[rows] != fold)).mean(1)
        self.descend(losses.sum())
        losses = losses / len(self.classifier.members)
        return {"task_loss": losses[0], "attribute_loss": losses[1:].sum()}

    def complete(self, training: Batch) -> None:
        """Grows the ensemble's trees and calibrates it, once its networks are trained."""
        labels = [training.target, *training.sensitive]
        self.classifier.complete(training.inputs, labels, self.folds.cpu()[self.rows])

    def rule(self, tilts: Tilts) -> Tensor:
        """Returns the matrix from posteriors to class scores. By default it has no tilt."""
        return tilts.rule(0, ["accuracy"])

    def finish(self, training: Batch) -> None:
        self.complete(training)
        posteriors = self.classifier.unseen(training.inputs, self.folds.cpu()[self.rows])
        rule = self.rule(Tilts(posteriors, self.classifier.outputs))
        cells = training.target * len(rule) + (posteriors @ rule.T).argmax(1)
        self._set_rule(rule, cells.bincount(minlength=len(rule) ** 2).view(len(rule), -1))

    @torch.no_grad()
    def _set_rule(self, rule: Tensor, counts: Tensor) -> None:
        """Writes the decision rule into the encoder, and sets the head from a confusion matrix.

        `counts` is (true class, released class). The head predicts the class that was sent, and its
        probabilities say how often that was each true class.
        """
        self.censor.mean.weight.copy_(rule)
        self.censor.mean.bias.zero_()
        smoothed = (counts + 0.5).diagonal_scatter(counts.amax(0) + 1.0)
        self.head.linear.weight.copy_((smoothed / smoothed.sum(0)).log())
        self.head.linear.bias.zero_()


class Prediction(ClassMethod[PredictionConfig]):
    """Releases the predicted class, with no tilt."""

    Config = PredictionConfig
    capturable = True
