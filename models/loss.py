"""InfoCensor's loss, and its estimates from one batch of what z and the prediction tell of s.

Nothing here loops over classes, needs their number or reads a value back from the device.
Classes are weighted equally among those present in the batch: the paper's uniform prior.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Literal, get_args

import torch
from torch import Tensor, nn

from infocensor.models.censor import Gaussian

Estimator = Literal["released", "exact", "sampled"]

_TINY = 1e-30


def _scaled_distances(gaussian: Gaussian, offset: Tensor, points: Tensor | None = None) -> Tensor:
    """[i, n] = ½ Σ (pointᵢ − μₙ)² / vₙ + offsetₙ, as one matrix product.

    With no `points`, it is the expectation over each row's own Gaussian.
    """
    # Centring limits the cancellation in the expanded square.
    centre = gaussian.mean.detach().mean(0)
    mean, variance = gaussian.mean - centre, gaussian.log_variance.exp()
    if points is None:
        points, squares = mean, torch.addcmul(variance, mean, mean)
    else:
        points = points - centre
        squares = points * points
    precision = variance.reciprocal()
    weighted = mean * precision
    itself = torch.add(offset, (mean * weighted).sum(1), alpha=0.5)
    return torch.addmm(
        torch.addmm(itself, squares, precision.T, alpha=0.5), points, weighted.T, alpha=-1
    )


def pairwise_kl(gaussian: Gaussian, *, log_determinants: bool = True) -> Tensor:
    """[i, n] = KL(p(z|xᵢ) ‖ p(z|xₙ)).

    Without the log-determinants it is the authors' term, which is not a KL divergence.
    """
    offset = gaussian.mean.new_full((), -gaussian.mean.shape[1] / 2)
    if log_determinants:
        halves = gaussian.log_variance.sum(1) / 2
        divergence = _scaled_distances(gaussian, offset + halves) - halves[:, None]
    else:
        divergence = _scaled_distances(gaussian, offset)
    with torch.no_grad():
        divergence.fill_diagonal_(0)
    return divergence.relu_()


def _class_structure(sensitive: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Which rows share a class, each row's class size, and row weights that balance classes."""
    same = (sensitive[:, None] == sensitive).to(dtype)
    size = same.sum(1)
    share = size.reciprocal()
    return same, size, share / share.sum()


def variational_information(
    divergence: Tensor, sensitive: Tensor, alternations: int = 10
) -> Tensor:
    """The paper's Eq. 23 for a matrix of pairwise divergences, α and β held constant.

    Use it as a penalty, not as a measurement of I(z;s): it saturates at log |S|.
    """
    same, size, weight = _class_structure(sensitive, divergence.dtype)
    with torch.no_grad():
        kernel, tiny = divergence.neg().exp_(), divergence.new_full((), _TINY)
        # A class is named by its first row, so one N×N matrix holds α for every class.
        first, totals, spread = same.argmax(1), same, torch.empty_like(same)
        alpha = kernel / size[:, None]
        for _ in range(alternations - 1):
            alpha /= alpha.sum(1, keepdim=True).add_(tiny)
            totals.fill_(_TINY).index_add_(0, first, alpha)
            alpha.div_(torch.index_select(totals, 0, first, out=spread)).mul_(kernel)
        # With the last α substituted, Eq. 23 is this log-sum, and its gradient is Σ α ∇KL.
        sums = alpha.sum(1).add_(tiny)
        value = -torch.dot(weight, (sums * size / len(sensitive)).log_())
        alpha *= (weight / sums)[:, None]
    moving = torch.dot(alpha.flatten(), divergence.flatten())
    return value + (moving - moving.detach())


def sampled_information(gaussian: Gaussian, released: Tensor, sensitive: Tensor) -> Tensor:
    """log p(z|s) − log p(z) at each row's own sample, both as mixtures over the batch."""
    same, size, weight = _class_structure(sensitive, released.dtype)
    halves = gaussian.log_variance.sum(1) / 2
    costs = _scaled_distances(gaussian, halves, released)
    with torch.no_grad():
        # The expanded square rounds badly where σ is tiny, most of all at a row's own Gaussian.
        distances = (
            (released - gaussian.mean).square_().mul_(gaussian.log_variance.neg().exp_()).sum(1)
        )
        costs.clamp_min_(halves).diagonal().copy_(halves.add(distances, alpha=0.5))
    within = (costs.neg().softmax(1) * same).sum(1)
    return torch.dot(weight, (within * (len(sensitive) / size) + _TINY).log())


def prediction_information(predictions: Tensor, sensitive: Tensor) -> Tensor:
    """I(ŷ;s) of Eq. 26, from one-hot predictions or a relaxation of them."""
    same, size, weight = _class_structure(sensitive, predictions.dtype)
    conditional = (same / size[:, None]) @ predictions + 1e-12
    return (weight @ (conditional * (conditional / (predictions.mean(0) + 1e-12)).log())).sum()


def input_information(gaussian: Gaussian) -> Tensor:
    """The bound on I(x;z) of Moyer et al.: the mean pairwise KL, which needs no pairs."""
    variance = gaussian.log_variance.exp()
    squares = (gaussian.mean - gaussian.mean.mean(0)).square()
    ratios = ((variance + squares).mean(0) + squares) / variance
    return (ratios.mean(0) - 1).sum() / 2


class InfoCensorLoss(nn.Module):
    """λ · I(z;s) + κ · I(ŷ;s) + compression · I(x;z), to add to your own task loss.

    `s` holds integer class codes. Pass a list of such tensors to hide several attributes.

    Args:
        lambda_, kappa, compression: The three weights.
        estimator: Of I(z;s): "sampled", the paper's "exact", or the authors' "released".
        alternations: The steps of the variational bound, in those last two.
        temperature: Of the softmax that stands for the prediction.
        single_output: Whether a head with one output gives a "logit" or a "value". By default the
            κ term is the larger of the two readings.

    Example:
        gaussian = censor.distribution(x)
        logits = head(z := gaussian.sample())
        loss = cross_entropy(logits, y) + infocensor.InfoCensorLoss()(gaussian, z, logits, s)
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
                reduce(torch.maximum, [prediction_information(r, s) for r in readings])
                for s in attributes
            ]
            terms["prediction_penalty"] = reduce(torch.add, disparities) * (
                self.kappa / len(attributes)
            )
        if self.compression:
            terms["input_penalty"] = self.compression * input_information(gaussian)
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
            return [sampled_information(gaussian, released, s) for s in attributes]
        divergence = pairwise_kl(gaussian, log_determinants=self.estimator == "exact")
        return [variational_information(divergence, s, self.alternations) for s in attributes]
