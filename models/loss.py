"""InfoCensor's loss, and its mini-batch estimates of I(z;s), I(ŷ;s) and I(x;z).

Nothing here loops over classes, needs their number or reads a value back from the device. The
classes that are present in the batch have equal weight, which is the paper's uniform prior.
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
    """Returns the matrix [i, n] = ½ Σ (pointᵢ − μₙ)² / vₙ + offsetₙ, by matrix products.

    With no `points`, it returns the expectation of that over each row's own Gaussian.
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
    constant = torch.add(offset, (mean * weighted).sum(1), alpha=0.5)
    return torch.addmm(
        torch.addmm(constant, squares, precision.T, alpha=0.5), points, weighted.T, alpha=-1
    )


def pairwise_kl(gaussian: Gaussian, *, log_determinants: bool = True) -> Tensor:
    """Returns the matrix [i, n] = KL(p(z|xᵢ) ‖ p(z|xₙ)).

    Without the log-determinants it is the term in the authors' code, which is not a KL divergence.
    """
    offset = gaussian.mean.new_full((), -gaussian.mean.shape[1] / 2)
    if log_determinants:
        half_log_determinants = gaussian.log_variance.sum(1) / 2
        divergence = (
            _scaled_distances(gaussian, offset + half_log_determinants)
            - half_log_determinants[:, None]
        )
    else:
        divergence = _scaled_distances(gaussian, offset)
    with torch.no_grad():
        divergence.fill_diagonal_(0)
    return divergence.relu_()


def _class_structure(sensitive: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Returns which rows share a class, each row's class size, and class-balancing row weights."""
    same = (sensitive[:, None] == sensitive).to(dtype)
    size = same.sum(1)
    share = size.reciprocal()
    return same, size, share / share.sum()


def variational_information(
    divergence: Tensor, sensitive: Tensor, alternations: int = 10
) -> Tensor:
    """Returns the variational estimate of I(z;s) in Eq. 23, from a matrix of pairwise divergences.

    The gradient treats α and β as constants. Use it as a penalty, not as a measurement of I(z;s):
    it saturates at log |S|.
    """
    same, size, weight = _class_structure(sensitive, divergence.dtype)
    with torch.no_grad():
        kernel, tiny = divergence.neg().exp_(), divergence.new_full((), _TINY)
        # A class is indexed by its first row, so one N×N matrix holds α for every class.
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
    surrogate = torch.dot(alpha.flatten(), divergence.flatten())
    # The second term is zero, and only carries the gradient.
    return value + (surrogate - surrogate.detach())


def sampled_information(gaussian: Gaussian, released: Tensor, sensitive: Tensor) -> Tensor:
    """Returns a Monte Carlo estimate of I(z;s) in Eq. 22, from one sample for each row.

    It is the class-balanced mean of log p(z|s) − log p(z), where both densities are mixtures over
    the batch.
    """
    same, size, weight = _class_structure(sensitive, released.dtype)
    half_log_determinants = gaussian.log_variance.sum(1) / 2
    costs = _scaled_distances(gaussian, half_log_determinants, released)
    with torch.no_grad():
        # The expanded square rounds badly where σ is tiny, most of all at a row's own Gaussian.
        distances = (
            (released - gaussian.mean).square_().mul_(gaussian.log_variance.neg().exp_()).sum(1)
        )
        costs.clamp_min_(half_log_determinants).diagonal().copy_(
            half_log_determinants.add(distances, alpha=0.5)
        )
    own_class_mass = (costs.neg().softmax(1) * same).sum(1)
    return torch.dot(weight, (own_class_mass * (len(sensitive) / size) + _TINY).log())


def prediction_information(predictions: Tensor, sensitive: Tensor) -> Tensor:
    """Returns the estimate of I(ŷ;s) in Eq. 26, from one-hot predictions or their relaxation."""
    same, size, weight = _class_structure(sensitive, predictions.dtype)
    conditional = (same / size[:, None]) @ predictions + 1e-12
    return (weight @ (conditional * (conditional / (predictions.mean(0) + 1e-12)).log())).sum()


def input_information(gaussian: Gaussian) -> Tensor:
    """Returns the upper bound on I(x;z) of Moyer et al.: the mean pairwise KL divergence.

    It is computed from the batch's moments, without forming the pairs.
    """
    variance = gaussian.log_variance.exp()
    squares = (gaussian.mean - gaussian.mean.mean(0)).square()
    ratios = ((variance + squares).mean(0) + squares) / variance
    return (ratios.mean(0) - 1).sum() / 2


class InfoCensorLoss(nn.Module):
    """The penalty λ · I(z;s) + κ · I(ŷ;s) + compression · I(x;z), to add to your own task loss.

    The task loss and the first two terms make up the paper's objective, Eq. 4. `s` holds integer
    class codes. Pass a list of such tensors to hide several attributes.

    Args:
        lambda_, kappa, compression: The three weights.
        estimator: How I(z;s) is estimated. "sampled" is a Monte Carlo estimate, "exact" is the
            paper's Eq. 23, and "released" is the variant in the authors' code.
        alternations: The number of updates of α and β, for "exact" and "released".
        temperature: The temperature of the Gumbel-softmax that relaxes the prediction (Eq. 25).
        single_output: Whether a head with one output gives a "logit" or a "value". By default the
            κ term is computed under both interpretations, and the larger one counts.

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
        """Returns each penalty with a non-zero weight, by name and multiplied by that weight."""
        attributes = [sensitive] if isinstance(sensitive, Tensor) else list(sensitive)
        if not attributes or any(codes.shape != released.shape[:1] for codes in attributes):
            raise ValueError("Each sensitive attribute must hold one class code per row.")
        terms = {}
        if self.lambda_:
            leaks = self._representation_terms(gaussian, released, attributes)
            terms["representation_penalty"] = reduce(torch.add, leaks) * (self.lambda_ / len(leaks))
        if self.kappa:
            relaxations = self._predictions(logits)
            disparities = [
                reduce(
                    torch.maximum, [prediction_information(relaxed, s) for relaxed in relaxations]
                )
                for s in attributes
            ]
            terms["prediction_penalty"] = reduce(torch.add, disparities) * (
                self.kappa / len(attributes)
            )
        if self.compression:
            terms["input_penalty"] = self.compression * input_information(gaussian)
        return terms

    def _predictions(self, logits: Tensor) -> list[Tensor]:
        """Returns relaxed one-hot predictions, for each interpretation of the head's output.

        A single output is taken as a binary logit, or as a continuous value in four soft bins.
        """
        logits = logits.reshape(len(logits), -1)
        if logits.shape[1] > 1:
            return [nn.functional.gumbel_softmax(logits, tau=self.temperature)]
        # A softmax over one column is constant, and would hide whatever that column reveals.
        relaxations = []
        if self.single_output != "value":
            relaxations += self._predictions(nn.functional.pad(logits, (1, 0)))
        if self.single_output != "logit":
            standardised = (logits - logits.mean()) * (logits.var(correction=0) + 1e-12).rsqrt()
            centres = torch.linspace(-1.5, 1.5, 4, device=logits.device, dtype=logits.dtype)
            relaxations.append((-2 * (standardised - centres).square()).softmax(1))
        return relaxations

    def _representation_terms(
        self, gaussian: Gaussian, released: Tensor, attributes: list[Tensor]
    ) -> list[Tensor]:
        """Returns the estimate of I(z;s) for each attribute."""
        if self.estimator == "sampled":
            return [sampled_information(gaussian, released, s) for s in attributes]
        divergence = pairwise_kl(gaussian, log_determinants=self.estimator == "exact")
        return [variational_information(divergence, s, self.alternations) for s in attributes]
