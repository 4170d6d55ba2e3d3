"""The client runs the head too, and sends only the predicted class."""

from torch import Tensor, nn

from infocensor.models.layers import Head
from infocensor.models.methods.base import Batch
from infocensor.models.methods.edit import Edit
from infocensor.support.spec import Spec


class Prediction(Edit[Spec]):
    release = "label"

    def edit(self, released: Tensor, training: Batch) -> None:
        self.append_affine(self.head.linear.weight, self.head.linear.bias)

    def refit_head(self, training: Batch) -> None:
        self.head = Head(self.censor.dim, self.censor.dim)
        nn.init.eye_(self.head.linear.weight)
        nn.init.zeros_(self.head.linear.bias)
