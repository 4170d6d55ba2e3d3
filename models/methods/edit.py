"""Methods that edit the last layer of a trained standard model."""

from abc import abstractmethod

import torch
from torch import Tensor, nn

from infocensor.models.layers import Head, minimise
from infocensor.models.methods.base import Batch, ConfigT, Losses, Method, Problem
from infocensor.models.methods.standard import Standard
from infocensor.models.release import encode_all
from infocensor.models.task import Task
from infocensor.support.spec import Spec


class Edit(Method[ConfigT]):
    """A method that trains as `standard` does, and then edits the encoder's last layer.

    A standard model that is already trained can replace that training.
    """

    serves = Standard.serves
    uses_sensitive = False
    trains_further = False

    @classmethod
    def base(cls, config: Spec) -> str | None:
        return "standard"

    @classmethod
    def has_steps(cls, task: Task | type[Task]) -> bool:
        return Standard.has_steps(task)

    def __init__(self, config: ConfigT, problem: Problem) -> None:
        super().__init__(config, problem)
        self.censor.release = "mean"

    def step(self, batch: Batch) -> Losses:
        return Standard.step(self, batch)  # type: ignore[arg-type]

    @abstractmethod
    def edit(self, released: Tensor, training: Batch) -> None:
        """Changes `self.censor`, whose outputs for the training rows are `released`."""

    @torch.no_grad()
    def append_affine(self, weight: Tensor, bias: Tensor) -> None:
        """Makes the encoder release `weight @ z + bias` where it released z."""
        layer = self.censor.mean
        folded, unused = (nn.Linear(layer.in_features, len(weight)) for _ in range(2))
        folded.weight.copy_(weight.double() @ layer.weight.double())
        folded.bias.copy_(weight.double() @ layer.bias.double() + bias)
        self.censor.mean, self.censor.log_variance = folded, unused

    def finish(self, training: Batch) -> None:
        self.edit(encode_all(self.censor, training.inputs).mean, training)
        self.censor.release = self.release
        if self.task.predicts:
            self.refit_head(training)

    def refit_head(self, training: Batch) -> None:
        """Refits the linear head, so that the edited encoder is scored with a head made for it."""
        weights = self.head.state_dict()
        self.head = Head(self.censor.dim, self.head.linear.out_features)
        self.head.eval().load_state_dict(weights)
        released = encode_all(self.censor, training.inputs).once()
        weight = self.head.linear.weight
        minimise(
            lambda: self.task_loss(released, training) + 1e-5 * weight.square().sum(),
            self.head.parameters(),
        )
