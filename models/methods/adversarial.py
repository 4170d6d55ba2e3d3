"""Adversarial training: the encoder works against a discriminator that reads s from z."""

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from infocensor.models.layers import mlp
from infocensor.models.methods.base import Batch, Losses, Method, Problem
from infocensor.support.spec import Spec


class AdversarialConfig(Spec):
    lambda_: NonNegativeFloat = Field(default=0.1, alias="lambda")
    hidden: tuple[PositiveInt, ...] = (256, 256)


class Discriminator(nn.Module):
    """Returns its cross-entropy, averaged over the attributes."""

    def __init__(self, problem: Problem, hidden: tuple[int, ...]) -> None:
        super().__init__()
        self.classes = list(problem.sensitive_classes)
        self.layers = mlp(problem.network.dim, hidden, sum(self.classes))

    def forward(self, released: Tensor, sensitive: tuple[Tensor, ...]) -> Tensor:
        pairs = zip(self.layers(released).split(self.classes, 1), sensitive, strict=True)
        return torch.stack([cross_entropy(logits, codes) for logits, codes in pairs]).mean()


class Adversarial(Method[AdversarialConfig]):
    Config = AdversarialConfig

    def __init__(self, config: AdversarialConfig, problem: Problem) -> None:
        super().__init__(config, problem)
        self.discriminator = Discriminator(problem, config.hidden)

    def players(self) -> dict[str, list[nn.Module]]:
        return {"model": [self.censor, self.head], "adversary": [self.discriminator]}

    def step(self, batch: Batch) -> Losses:
        released = self.censor(batch.inputs)
        self.descend(self.discriminator(released.detach(), batch.sensitive), "adversary")
        task = self.task_loss(released, batch)
        confusion = self.discriminator(released, batch.sensitive)
        self.descend(task - self.config.lambda_ * confusion)
        return {"task_loss": task, "discriminator_loss": confusion}
