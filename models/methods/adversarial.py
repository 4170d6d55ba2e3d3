"""Adversarial training: the encoder works against a discriminator that predicts s from z."""

from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import nn

from infocensor.models.layers import Discriminator
from infocensor.models.methods.base import Batch, Losses, Method, Problem
from infocensor.support.spec import Spec


class AdversarialConfig(Spec):
    # The weight of the adversary's loss.
    lambda_: NonNegativeFloat = Field(default=0.1, alias="lambda")
    # The sizes of the adversary's hidden layers.
    hidden: tuple[PositiveInt, ...] = (256, 256)


class Adversarial(Method[AdversarialConfig]):
    """Minimises the task loss − λ · the cross-entropy of a discriminator that trains in turn."""

    Config = AdversarialConfig
    capturable = True
    ranges = {"lambda": (0.03, 10.0)}

    def __init__(self, config: AdversarialConfig, problem: Problem) -> None:
        super().__init__(config, problem)
        self.discriminator = Discriminator(
            problem.network.dim, problem.sensitive_classes, config.hidden
        )

    def players(self) -> dict[str, list[nn.Module]]:
        return {"model": [self.censor, self.head], "adversary": [self.discriminator]}

    def step(self, batch: Batch) -> Losses:
        released = self.censor(batch.inputs)
        self.descend(self.discriminator(released.detach(), batch.sensitive), "adversary")
        task = self.task_loss(released, batch)
        discriminator_loss = self.discriminator(released, batch.sensitive)
        self.descend(task - self.config.lambda_ * discriminator_loss)
        return {"task_loss": task, "discriminator_loss": discriminator_loss}
