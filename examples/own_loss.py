"""A variation of InfoCensor's own loss. It stops pushing I(z;s) down once that is small enough.

Name it in params.yaml or in `fit --method` as path/to/own_loss.py:WithAllowance.
"""

from infocensor.models.methods.base import Batch, Losses
from infocensor.models.methods.infocensor import InfoCensor, InfoCensorConfig


class AllowanceConfig(InfoCensorConfig):
    # The information about the attribute, in nats, that goes unpunished.
    allowance: float = 0.02


class WithAllowance(InfoCensor):
    Config = AllowanceConfig
    config: AllowanceConfig
    # The floor below changes during the warm-up, which a recorded CUDA graph would not follow.
    capturable = False

    def step(self, batch: Batch) -> Losses:
        gaussian = self.censor.distribution(batch.inputs)
        released = gaussian.sample()
        logits = self.head(released)
        task = self.task.loss(logits, batch.target)
        # Each term is weighted already: the first by λ, and the second by κ.
        terms = self.penalty.terms(gaussian, released, logits, batch.sensitive)
        floor = self.penalty.lambda_ * self.config.allowance
        if "representation_penalty" in terms:
            terms["representation_penalty"] = terms["representation_penalty"].clamp_min(floor)
        self.descend(sum(terms.values(), task))
        return {"task_loss": task, **terms}
