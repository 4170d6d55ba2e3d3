"""The InfoCensor objective (Eq. 4, and Eq. 27 for several attributes) as a plain module."""

from collections.abc import Sequence
from functools import reduce
from typing import Literal, get_args

import torch
from torch import Tensor, nn

from infocensor.models import estimators
from infocensor.models.censor import Gaussian
from infocensor.models.estimators import Estimator


class InfoCensorLoss(nn.Module):
    """λ · I(z;s) + κ · I(ŷ;s) + compression · I(x;z). Add it to your own task loss.

        gaussian = censor.distribution(x)
        z = gaussian.sample()
        logits = head(z)
        loss = cross_entropy(logits, y) + penalty(gaussian, z, logits, s)

    `s` holds integer class codes; pass a list of such tensors to hide several attributes.

    A head with one output gives a binary "logit" or a regression's "value". Unless
    `single_output` says which, the κ term is the larger of the two readings.
    """

    def __init__(
        self,
        lambda_: float = 0.5,
        kappa: float = 0.5,
        *,
        estimator: Estimator = "sampled",
        compression: float = 0.0,
        alternations: int = 10,
        temperature: float = 0.1,
        single_output: Literal["logit", "value"] | None = None,
    ) -> None:
        super().__init__()
        if estimator not in get_args(Estimator):
            raise ValueError(f"estimator must be one of {get_args(Estimator)}, not {estimator!r}.")
        if single_output not in ("logit", "value", None):
            raise ValueError(f"single_output must be 'logit' or 'value', not {single_output!r}.")
        self.single_output = single_output
        self.lambda_, self.kappa, self.compression = lambda_, kappa, compression
        self.estimator, self.alternations, self.temperature = estimator, alternations, temperature

    def forward(
        self,
        gaussian: Gaussian,
        released: Tensor,
        logits: Tensor,
        sensitive: Tensor | Sequence[Tensor],
    ) -> Tensor:
        terms = self.terms(gaussian, released, logits, sensitive)
        return sum(terms.values(), released.new_zeros(()))

    def terms(
        self,
        gaussian: Gaussian,
        released: Tensor,
        logits: Tensor,
        sensitive: Tensor | Sequence[Tensor],
    ) -> dict[str, Tensor]:
        """Each term that has a weight, already multiplied by it."""
        attributes = [sensitive] if isinstance(sensitive, Tensor) else list(sensitive)
        if not attributes or any(codes.shape != released.shape[:1] for codes in attributes):
            raise ValueError("Each sensitive attribute must hold one class code per row.")
        terms = {}
        if self.lambda_:
            leaks = self._representation_terms(gaussian, released, attributes)
            terms["representation_penalty"] = reduce(torch.add, leaks) * (self.lambda_ / len(leaks))
        if self.kappa:
            readings = self._predictions(logits)
            disparities = [
                reduce(torch.maximum, [estimators.prediction_information(r, s) for r in readings])
                for s in attributes
            ]
            terms["prediction_penalty"] = reduce(torch.add, disparities) * (
                self.kappa / len(attributes)
            )
        if self.compression:
            terms["input_penalty"] = self.compression * estimators.input_information(gaussian)
        return terms

    def _predictions(self, logits: Tensor) -> list[Tensor]:
        """Relaxed one-hot predictions, for each way to read the head's output."""
        logits = logits.reshape(len(logits), -1)
        if logits.shape[1] > 1:
            return [nn.functional.gumbel_softmax(logits, tau=self.temperature)]
        # A softmax over one column is constant, and would hide whatever that column reveals.
        readings = []
        if self.single_output != "value":
            readings += self._predictions(nn.functional.pad(logits, (1, 0)))
        if self.single_output != "logit":
            scores = (logits - logits.mean()) * (logits.var(correction=0) + 1e-12).rsqrt()
            centres = torch.linspace(-1.5, 1.5, 4, device=logits.device, dtype=logits.dtype)
            readings.append((-2 * (scores - centres).square()).softmax(1))
        return readings

    def _representation_terms(
        self, gaussian: Gaussian, released: Tensor, attributes: list[Tensor]
    ) -> list[Tensor]:
        if self.estimator == "sampled":
            return [estimators.sampled_information(gaussian, released, s) for s in attributes]
        divergence = estimators.pairwise_kl(gaussian, log_determinants=self.estimator == "exact")
        return [
            estimators.variational_information(divergence, s, self.alternations) for s in attributes
        ]
