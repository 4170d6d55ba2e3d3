"""The variational method of Moyer et al. (2018). It samples in training and releases the mean."""

import torch
from pydantic import Field, NonNegativeFloat

from infocensor.models.loss import input_information
from infocensor.models.methods.base import Batch, Losses, Method, Problem
from infocensor.models.strategy import SearchStrategy
from infocensor.support.spec import Spec


class VaeConfig(Spec):
    # The weight of the reconstruction error. It also adds to the weight of I(x;z).
    lambda_: NonNegativeFloat = Field(default=1e-5, alias="lambda")
    # The weight of I(x;z).
    beta: NonNegativeFloat = 1e-3


class VaeSearch(SearchStrategy):
    """Varies both weights together."""

    usual_strength = 0.01

    def at_strength(self, strength: float) -> Spec:
        # This keeps the paper's ratio between the two weights.
        return VaeConfig.model_validate({"beta": strength, "lambda": strength / 100})


class Vae(Method[VaeConfig]):
    """Minimises the task loss + (β + λ) · I(x;z) + λ · the loss of reconstructing x from (z, s)."""

    Strategy = VaeSearch
    Config = VaeConfig
    capturable = True
    ranges = {"beta": (1e-4, 0.3), "lambda": (1e-6, 1e-2)}

    def __init__(self, config: VaeConfig, problem: Problem) -> None:
        super().__init__(config, problem)
        code = problem.network.dim + sum(problem.sensitive_classes)
        self.decoder = problem.network.decoder(problem.input_size, code)

    def step(self, batch: Batch) -> Losses:
        gaussian = self.censor.distribution(batch.inputs)
        sample = gaussian.sample()
        task = self.task_loss(sample, batch)
        information = input_information(gaussian)
        error = self.decoder(torch.cat([sample, self.one_hot_sensitive(batch)], 1), batch.inputs)
        beta, lambda_ = self.config.beta, self.config.lambda_
        self.descend(task + (beta + lambda_) * information + lambda_ * error)
        return {"task_loss": task, "input_information": information, "reconstruction_loss": error}
