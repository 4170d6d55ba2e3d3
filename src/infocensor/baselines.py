"""Defences that need no training: each edits the last layer of a standard model."""

import copy
import math
from abc import abstractmethod
from typing import Annotated, Literal

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from infocensor.data.dataset import Labels
from infocensor.evaluation import encode_all
from infocensor.model_files import ModelParts
from infocensor.models.censor import Censor
from infocensor.models.layers import Head
from infocensor.models.spec import Spec


def _fit_head(head: Head, released: Tensor, target: Tensor) -> None:
    """Logistic regression, so that an edited encoder is judged with a head that suits it."""
    optimiser = torch.optim.LBFGS(
        head.eval().parameters(), max_iter=100, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        optimiser.zero_grad()
        value = torch.nn.functional.cross_entropy(head(released), target)
        value = value + 1e-5 * head.linear.weight.square().sum()
        torch.autograd.backward(value)
        return value

    optimiser.step(loss)


@torch.no_grad()
def _append_affine(censor: Censor, weight: Tensor, bias: Tensor) -> None:
    """Makes the encoder release `weight @ z + bias` where it released z."""
    layer = censor.mean
    folded = torch.nn.Linear(layer.in_features, len(weight))
    folded.weight.copy_(weight.double() @ layer.weight.double())
    folded.bias.copy_(weight.double() @ layer.bias.double() + bias)
    censor.mean, censor.log_variance = folded, torch.nn.Linear(layer.in_features, len(weight))


class Baseline(Spec):
    @abstractmethod
    def edit(self, censor: Censor, head: Head, released: Tensor, sensitive: Labels) -> None: ...

    def derive(
        self, standard: ModelParts, inputs: Tensor, target: Tensor, sensitive: Labels
    ) -> tuple[Censor, Head]:
        """The edited encoder and a head for it, from the training rows given."""
        censor = copy.deepcopy(standard.censor)
        self.edit(censor, standard.head, encode_all(censor, inputs).mean, sensitive)
        head = Head(censor.dim, standard.head.linear.out_features)
        with torch.no_grad():
            if censor.release == "label":
                head.linear.weight.copy_(torch.eye(censor.dim))
                head.linear.bias.zero_()
                return censor, head
        head.load_state_dict(standard.head.state_dict())
        _fit_head(head, encode_all(censor, inputs).draw(torch.arange(len(inputs))), target)
        return censor, head


class Noise(Baseline):
    """The same Gaussian noise on every element."""

    kind: Literal["noise"] = "noise"
    # The noise's standard deviation, as a multiple of the representation's own.
    scale: PositiveFloat = 2.0

    @torch.no_grad()
    def edit(self, censor: Censor, head: Head, released: Tensor, sensitive: Labels) -> None:
        variance = max(float(released.var(0).mean()), 1e-12) * self.scale**2
        censor.log_variance.weight.zero_()
        censor.log_variance.bias.fill_(math.log(variance))
        censor.release = "sample"


class Leace(Baseline):
    """LEACE (Belrose et al., 2023): the least change after which no linear probe finds s."""

    kind: Literal["leace"] = "leace"

    def edit(self, censor: Censor, head: Head, released: Tensor, sensitive: Labels) -> None:
        from concept_erasure import LeaceEraser  # Slow to import, and only this needs it.

        concept = torch.nn.functional.one_hot(sensitive.codes, len(sensitive.classes))
        # The defaults shrink the covariance and skip weak directions, and so erase only roughly.
        eraser = LeaceEraser.fit(
            released.double(),
            concept.double(),
            shrinkage=False,
            constrain_cov_trace=False,
            svd_tol=1e-6,
        )
        _append_affine(censor, eraser.P, eraser.bias - eraser.P @ eraser.bias)


class Prediction(Baseline):
    """The client runs the head too, and sends only the predicted class."""

    kind: Literal["prediction"] = "prediction"

    def edit(self, censor: Censor, head: Head, released: Tensor, sensitive: Labels) -> None:
        _append_affine(censor, head.linear.weight, head.linear.bias)
        censor.release = "label"


AnyBaseline = Annotated[Noise | Leace | Prediction, Field(discriminator="kind")]
