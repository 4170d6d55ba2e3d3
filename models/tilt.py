"""The tilted rule: the choice with the best gain − λ · leak, given each row's posteriors.

The leak of a released class is Σ_c maxₛ P(c, s). With that maximum written as one over a
distribution μ_c, the best rule is argmax_c [gain(c, x) − λ · μ_c · p(s|x)], and the μ_c minimise
the mean of that maximum, which is convex in them.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat
from torch import Tensor
from torch.nn.functional import one_hot

from infocensor.data.dataset import Dataset
from infocensor.leakage.certificate import Metric
from infocensor.models.networks.ensemble import Posteriors
from infocensor.models.release import ClassRelease
from infocensor.support.spec import Spec

# The maximum is smoothed by a log-sum-exp, at each of these temperatures in turn.
TEMPERATURES = (0.03, 0.005, 0.001)
# The tie-breakers' weight for each unit of λ. It must outweigh the differences between
# the ensemble's members.
TIE_BREAKER_WEIGHT = 0.02
# The values of λ that trace the estimated privacy-utility frontier. With the true posteriors, no
# encoder could lie beyond it.
LIMIT_STRENGTHS = (0, 0.1, 0.2, 0.35, 0.5, 0.75, 1, 1.25, 1.5, 2, 3, 5, 10, 30)
# Rows are subsampled, so that the matrix of gains has about this many entries at most.
MAX_CELLS = 500_000


class TiltConfig(Spec):
    """The settings of a tilted rule: its strength, and the metric in which the leak is counted."""

    # The points of gain, such as accuracy, that one point of leak is worth.
    lambda_: NonNegativeFloat = Field(default=1.0, alias="lambda")
    # Whether the leak is counted in accuracy, in balanced accuracy, or in both.
    metric: Metric | Literal["both"] = "accuracy"

    @staticmethod
    def keys_for(metrics: Sequence[Metric]) -> dict[str, Any]:
        """Returns the config keys that make the tilt target these metrics."""
        return {"metric": metrics[0] if len(metrics) == 1 else "both"}

    @property
    def metrics(self) -> tuple[Metric, ...]:
        """The metrics that the tilt targets."""
        return get_args(Metric) if self.metric == "both" else (self.metric,)


def solve_tilt(gains: Tensor, posteriors: Sequence[Tensor], lambda_: float) -> list[Tensor]:
    """Solves the convex dual, and returns μ for each attribute, of shape (choices, classes).

    `gains` is (rows, choices), and each of `posteriors` is a p(s|x) of shape (rows, classes). The
    rows must be ones that the posteriors were not learnt from.
    """
    from scipy.optimize import minimize  # Slow to import, and every model's record leads here.

    sizes = [posterior.shape[1] for posterior in posteriors]
    max_rows = max(2000, MAX_CELLS // gains.shape[1])
    stride = math.ceil(len(gains) / max_rows)
    gains, joined = gains[::stride].double(), torch.cat(list(posteriors), 1)[::stride].double()

    def shares(weights: Tensor) -> list[Tensor]:
        return [part / part.sum(1, keepdim=True) for part in weights.split(sizes, 1)]

    def dual(flat: NDArray[np.float64], temperature: float) -> tuple[float, NDArray[np.float64]]:
        weights = torch.tensor(flat, requires_grad=True)
        costs = torch.cat(shares(weights.view(gains.shape[1], -1)), 1)
        # The choices lie along the first axis, which makes a sum over a few of them far quicker.
        tilted = torch.addmm(gains.T, costs, joined.T, alpha=-lambda_) / temperature
        value = 100 * temperature * tilted.logsumexp(0).mean()
        return value.item(), torch.autograd.grad(value, weights)[0].numpy()

    # Bounds keep the weights positive. Under a softmax, one that nears zero could never return.
    flat = np.full(gains.shape[1] * sum(sizes), 0.5)
    if lambda_:
        options = {"method": "L-BFGS-B", "bounds": [(1e-9, 1)] * len(flat), "jac": True}
        for temperature in TEMPERATURES:
            with torch.enable_grad():
                flat = minimize(dual, flat, (temperature,), options={"maxiter": 60}, **options).x
    return [part.float() for part in shares(torch.from_numpy(flat).view(gains.shape[1], -1))]


def tilt_costs(
    gains: Tensor, posteriors: Sequence[Tensor], lambda_: float, metrics: Sequence[Metric]
) -> Tensor:
    """Returns how much each unit of p(s|x) subtracts from each choice's gain.

    The shape is (choices, classes of all attributes). There is a term for each attribute in each
    metric. For balanced accuracy, a class has the weight 1 / (|S| p(s)).
    """
    terms = [(posterior, metric == "balanced") for metric in metrics for posterior in posteriors]
    scales = [
        1 / (posterior.shape[1] * posterior.mean(0).clamp_min(1e-6)) if balanced else 1.0
        for posterior, balanced in terms
    ]
    weighted = [posterior * scale for (posterior, _), scale in zip(terms, scales, strict=True)]
    shares = zip(solve_tilt(gains, weighted, lambda_), scales, strict=True)
    costs = torch.cat([mu * scale for mu, scale in shares], 1)
    return lambda_ * costs.view(len(costs), len(metrics), -1).sum(1)


@dataclass(frozen=True)
class Tilts:
    """The tilted rules that can be built from one cross-fitted ensemble's posteriors."""

    # The out-of-fold posteriors of the training rows, followed by their tie-breakers.
    posteriors: Tensor
    # The number of classes of the target, and then of each attribute.
    outputs: list[int]

    def rule(self, lambda_: float, metrics: Sequence[Metric]) -> Tensor:
        """Returns the rule at this strength, as a matrix from posteriors to class scores."""
        gains, *attributes, tie_breakers = self.posteriors.split(
            [*self.outputs, self.outputs[0]], 1
        )
        weight, identity = TIE_BREAKER_WEIGHT * min(lambda_, 5), torch.eye(self.outputs[0])
        gains = gains + weight * tie_breakers
        costs = [-tilt_costs(gains, attributes, lambda_, metrics)] if attributes else []
        return torch.cat([identity, *costs, weight * identity], 1)


def tilted_releases(
    classifier: torch.nn.Module, data: Dataset, seed: int, metrics: Sequence[Metric]
) -> Callable[[float], ClassRelease]:
    """Returns a function from λ to every row's released class, which needs no retraining.

    `data` and `seed` must be those that the classifier was trained with.
    """
    assert isinstance(classifier, Posteriors)
    rows, folds = data.rows("train"), classifier.committee.draw_folds(data, seed)
    tilts = Tilts(classifier.unseen(data.inputs[rows], folds[rows]), classifier.outputs)
    with torch.no_grad():
        posteriors = torch.cat([classifier(batch) for batch in data.inputs.split(256)])

    def release(lambda_: float) -> ClassRelease:
        classes = (posteriors @ tilts.rule(lambda_, metrics).T).argmax(1)
        return ClassRelease(one_hot(classes, tilts.outputs[0]).float())

    return release
