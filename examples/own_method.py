"""A method of your own. It pulls the groups' mean representations together.

Name it in params.yaml or in `fit --method` as path/to/own_method.py:OwnMethod.
"""

from pydantic import Field

from infocensor.models.methods.base import Batch, Losses, Method
from infocensor.support.spec import Spec


class OwnConfig(Spec):
    # `fit` searches over the key named lambda.
    lambda_: float = Field(default=1.0, ge=0, alias="lambda")


class OwnMethod(Method[OwnConfig]):
    Config = OwnConfig
    # Where a sweep's `search` looks.
    ranges = {"lambda": (0.1, 30.0)}

    def step(self, batch: Batch) -> Losses:
        released = self.censor(batch.inputs)
        # Standardised, so that shrinking the representation does not pass for hiding.
        scaled = (released - released.mean(0)) / (released.std(0) + 1e-6)
        groups = self.one_hot_sensitive(batch)
        means = groups.T @ scaled / groups.sum(0).clamp_min(1)[:, None]
        task, gap = self.task_loss(released, batch), means.square().mean()
        self.descend(task + self.config.lambda_ * gap)
        return {"task_loss": task, "gap": gap}
