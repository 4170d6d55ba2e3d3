"""No defence: the task loss alone."""

from infocensor.models.methods.base import Batch, Losses, Method
from infocensor.models.task import Task
from infocensor.support.spec import Spec


class StandardConfig(Spec):
    pass


class Standard(Method[StandardConfig]):
    Config = StandardConfig
    capturable = True
    serves = ("classes", "number", "geometry")
    uses_sensitive = False

    @classmethod
    def has_steps(cls, task: Task | type[Task]) -> bool:
        # With no target, the encoder starts out right.
        return task.predicts

    def step(self, batch: Batch) -> Losses:
        task = self.task_loss(self.censor(batch.inputs), batch)
        self.descend(task)
        return {"task_loss": task}
