"""No defence: the task loss alone."""

from infocensor.models.methods.base import Batch, Losses, Method
from infocensor.models.task import Task
from infocensor.support.spec import Spec


class StandardConfig(Spec):
    """The standard method has no settings."""


class Standard(Method[StandardConfig]):
    """Trains the encoder and the head on the task loss only."""

    Config = StandardConfig
    capturable = True
    serves = ("classes", "number", "geometry")
    uses_sensitive = False

    @classmethod
    def has_steps(cls, task: Task | type[Task]) -> bool:
        # With no target, the encoder preserves the neighbours as it is initialised.
        return task.predicts

    def step(self, batch: Batch) -> Losses:
        task = self.task_loss(self.censor(batch.inputs), batch)
        self.descend(task)
        return {"task_loss": task}
