"""TIPRDC (Li et al., 2020): adversarial training plus a term that keeps the rest of x in z."""

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import softplus

from infocensor.models.layers import Discriminator, mlp
from infocensor.models.methods.base import Batch, Losses, Method, Problem
from infocensor.support.spec import Spec


class TiprdcConfig(Spec):
    # The weight of the privacy terms.
    gamma: NonNegativeFloat = 0.1
    # The discriminator's share of that weight. The rest goes to the Jensen-Shannon term.
    lambda_: float = Field(default=0.9, ge=0, le=1, alias="lambda")
    # The sizes of the discriminator's hidden layers.
    hidden: tuple[PositiveInt, ...] = (256, 256)
    # The sizes of the critic's hidden layers.
    critic_hidden: tuple[PositiveInt, ...] = (128, 128)


class Tiprdc(Method[TiprdcConfig]):
    """Minimises the task loss − γ · (λ · the discriminator's loss + (1 − λ) · `jensen_shannon`)."""

    Config = TiprdcConfig
    capturable = True
    ranges = {"gamma": (0.03, 10.0), "lambda": (0.5, 0.99)}
    strength_key = "gamma"

    def __init__(self, config: TiprdcConfig, problem: Problem) -> None:
        super().__init__(config, problem)
        self.discriminator = Discriminator(
            problem.network.dim, problem.sensitive_classes, config.hidden
        )
        self.view, width = problem.network.critic_view(problem.input_size)
        joint = width + problem.network.dim + sum(problem.sensitive_classes)
        self.critic = mlp(joint, config.critic_hidden, 1)

    def players(self) -> dict[str, list[nn.Module]]:
        adversaries = [self.discriminator, self.view, self.critic]
        return {"model": [self.censor, self.head], "adversary": adversaries}

    def jensen_shannon(self, viewed: Tensor, released: Tensor, one_hot: Tensor) -> Tensor:
        """Returns the Jensen-Shannon estimate of I(x; z, s).

        It measures how well the critic distinguishes a row's own input from that of another row of
        the batch, given (z, s).
        """
        # Both halves take one pass, since batch norm would otherwise treat them differently.
        inputs = torch.cat([viewed, viewed.roll(1, 0)])
        codes = torch.cat([released, one_hot], 1).repeat(2, 1)
        matched, other = self.critic(torch.cat([inputs, codes], 1)).chunk(2)
        return -softplus(-matched).mean() - softplus(other).mean()

    def step(self, batch: Batch) -> Losses:
        released, viewed = self.censor(batch.inputs), self.view(batch.inputs)
        one_hot, detached = self.one_hot_sensitive(batch), released.detach()
        self.descend(
            self.discriminator(detached, batch.sensitive)
            - self.jensen_shannon(viewed, detached, one_hot),
            "adversary",
        )
        task = self.task_loss(released, batch)
        discriminator_loss = self.discriminator(released, batch.sensitive)
        retained = self.jensen_shannon(viewed.detach(), released, one_hot)
        share = self.config.lambda_
        self.descend(
            task - self.config.gamma * (share * discriminator_loss + (1 - share) * retained)
        )
        return {
            "task_loss": task,
            "discriminator_loss": discriminator_loss,
            "jensen_shannon": retained,
        }
