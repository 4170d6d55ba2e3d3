"""The InfoCensor objective (Eq. 4, and Eq. 27 for several attributes) as a plain module."""

from collections.abc import Sequence
from typing import get_args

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
    """

    def __init__(
        self,
        lambda_: float = 0.5,
        kappa: float = 0.5,
        *,
        estimator: Estimator = "released",
        compression: float = 0.0,
        alternations: int = 10,
        temperature: float = 0.1,
    ) -> None:
        super().__init__()
        if estimator not in get_args(Estimator):
            raise ValueError(f"estimator must be one of {get_args(Estimator)}, not {estimator!r}.")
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
            terms["representation_penalty"] = self.lambda_ * torch.stack(leaks).mean()
        if self.kappa:
            relaxed = nn.functional.gumbel_softmax(logits, tau=self.temperature)
            disparities = [estimators.prediction_information(relaxed, s) for s in attributes]
            terms["prediction_penalty"] = self.kappa * torch.stack(disparities).mean()
        if self.compression:
            terms["input_penalty"] = self.compression * estimators.input_information(gaussian)
        return terms

    def _representation_terms(
        self, gaussian: Gaussian, released: Tensor, attributes: list[Tensor]
    ) -> list[Tensor]:
        if self.estimator == "sampled":
            return [estimators.sampled_information(gaussian, released, s) for s in attributes]
        divergence = estimators.pairwise_kl(gaussian, log_determinants=self.estimator == "exact")
        return [
            estimators.variational_information(divergence, s, self.alternations) for s in attributes
        ]
