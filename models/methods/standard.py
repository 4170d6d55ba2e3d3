"""No defence: the task loss alone."""

from infocensor.models.methods.base import Batch, Losses, Method
from infocensor.support.spec import Spec


class StandardConfig(Spec):
    pass


class Standard(Method[StandardConfig]):
    Config = StandardConfig
    serves = ("classes", "number", "geometry")
    uses_sensitive = False

    @property
    def has_steps(self) -> bool:
        # With no target, the encoder starts out right.
        return self.task.keeps != "geometry"

    def step(self, batch: Batch) -> Losses:
        task = self.task_loss(self.censor(batch.inputs), batch)
        self.descend(task)
        return {"task_loss": task}
