"""No defence: the task loss alone."""

from torch.nn.functional import cross_entropy

from infocensor.models.methods.base import Batch, Losses, Method
from infocensor.models.spec import Spec


class StandardConfig(Spec):
    pass


class Standard(Method[StandardConfig]):
    Config = StandardConfig
    uses_sensitive = False

    def step(self, batch: Batch) -> Losses:
        task = cross_entropy(self.head(self.censor(batch.inputs)), batch.target)
        self.descend(task)
        return {"task_loss": task}
