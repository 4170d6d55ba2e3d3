"""The client runs the whole classifier, and sends only the predicted class."""

from typing import Generic, TypeVar

import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor
from torch.nn.functional import cross_entropy

from infocensor.data.dataset import Dataset
from infocensor.models.methods.base import Batch, Losses, Method, Problem
from infocensor.models.networks.ensemble import CrossFittedEnsemble, Member, Posteriors
from infocensor.models.tilt import Tilts
from infocensor.support.errors import InputError
from infocensor.support.spec import Spec

ConfigT = TypeVar("ConfigT", bound=Spec)


class PredictionConfig(Spec):
    folds: int = Field(default=3, ge=2, le=20)
    # The most rounds of boosting beside an `mlp`.
    trees: NonNegativeInt = 100
    # For images whose class stays the same in a mirror.
    mirror: bool = False


class ClassMethod(Method[ConfigT], Generic[ConfigT]):
    """Trains a committee. It learns the attributes too, which the tilt and the limit need."""

    release = "label"
    serves = ("classes",)
    # Each member learns from two thirds of a batch.
    batch_factor = 1.5

    def __init__(self, config: ConfigT, problem: Problem) -> None:
        keys = config if isinstance(config, PredictionConfig) else PredictionConfig()
        outputs, member = (problem.target_classes, *problem.sensitive_classes), problem.network
        width = sum(outputs) + outputs[0]
        committee = CrossFittedEnsemble.model_validate(
            keys.model_dump()
            | {"member": member, "outputs": outputs, "hidden": (width,), "dim": outputs[0]}
            | {"trees": keys.trees * (getattr(member, "kind", None) == "mlp"), "dropout": 0}
        )
        super().__init__(config, problem._replace(network=committee))
        self._release_by(torch.eye(outputs[0], width), torch.zeros(outputs[0], outputs[0]))

    @property
    def classifier(self) -> Posteriors:
        assert isinstance(self.censor.backbone, Posteriors)
        return self.censor.backbone

    def players(self) -> dict[str, list[torch.nn.Module]]:
        return {"model": [self.classifier]}

    def prepare(self, data: Dataset, seed: int) -> None:
        if self.classifier.committee.mirror and data.kind != "image":
            raise InputError("`mirror` is for images, and this dataset has none.")
        self.folds = self.classifier.committee.draw_folds(data, seed).to(data.inputs.device)

    def step(self, batch: Batch) -> Losses:
        labels, folds = (batch.target, *batch.sensitive), self.folds[self.rows]
        losses = batch.target.new_zeros(len(labels), dtype=torch.float32)
        size = max(2, len(folds) - len(folds) // len(self.classifier.members))
        for fold, member in enumerate(self.classifier.members):
            assert isinstance(member, Member)
            # As many rows as it may learn from on average: a count would wait for the device.
            known = (folds == fold).byte().argsort(stable=True)[:size]
            scores = member.network(batch.inputs[known]).split(member.outputs, 1)
            pairs = zip(scores, labels, strict=True)
            each = torch.stack([cross_entropy(s, c[known], reduction="none") for s, c in pairs])
            losses = losses + (each * (folds[known] != fold)).mean(1)
        self.descend(losses.sum())
        losses = losses / len(self.classifier.members)
        return {"task_loss": losses[0], "attribute_loss": losses[1:].sum()}

    def complete(self, training: Batch) -> None:
        labels = [training.target, *training.sensitive]
        self.classifier.complete(training.inputs, labels, self.folds.cpu()[self.rows])

    def rule(self, tilts: Tilts) -> Tensor:
        return tilts.rule(0, ["accuracy"])

    def finish(self, training: Batch) -> None:
        self.complete(training)
        posteriors = self.classifier.unseen(training.inputs, self.folds.cpu()[self.rows])
        rule = self.rule(Tilts(posteriors, self.classifier.outputs))
        cells = training.target * len(rule) + (posteriors @ rule.T).argmax(1)
        self._release_by(rule, cells.bincount(minlength=len(rule) ** 2).view(len(rule), -1))

    @torch.no_grad()
    def _release_by(self, rule: Tensor, counts: Tensor) -> None:
        """The head answers with the class that was sent, and how often that was each true one."""
        self.censor.mean.weight.copy_(rule)
        self.censor.mean.bias.zero_()
        smoothed = (counts + 0.5).diagonal_scatter(counts.amax(0) + 1.0)
        self.head.linear.weight.copy_((smoothed / smoothed.sum(0)).log())
        self.head.linear.bias.zero_()


class Prediction(ClassMethod[PredictionConfig]):
    Config = PredictionConfig
    capturable = True
