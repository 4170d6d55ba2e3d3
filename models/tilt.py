"""The tilted rule: the choice with the best gain − λ · leak, given each row's posteriors.

The leak of a released class is Σ_c maxₛ P(c, s). With that maximum written as one over a
distribution μ_c, the best rule is argmax_c [gain(c, x) − λ · μ_c · p(s|x)], and the μ_c minimise
the mean of that maximum, which is convex in them.
"""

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

# The maximum is smoothed, less and less.
TEMPERATURES = (0.03, 0.005, 0.001)
# The tie-breakers' weight for each unit of λ. It must outweigh what the members differ by.
NUDGE = 0.02
# The values of λ that trace the limit. With the true posteriors, no encoder could pass it.
LIMIT_STRENGTHS = (0, 0.1, 0.2, 0.35, 0.5, 0.75, 1, 1.25, 1.5, 2, 3, 5, 10, 30)
# No more rows than give this many gains.
MAX_CELLS = 500_000


class TiltConfig(Spec):
    # The points of gain, such as accuracy, that one point of leak is worth.
    lambda_: NonNegativeFloat = Field(default=1.0, alias="lambda")
    metric: Metric | Literal["both"] = "accuracy"

    @staticmethod
    def keys_for(metrics: Sequence[Metric]) -> dict[str, Any]:
        return {"metric": metrics[0] if len(metrics) == 1 else "both"}

    @property
    def metrics(self) -> tuple[Metric, ...]:
        return get_args(Metric) if self.metric == "both" else (self.metric,)


def solve_tilt(gains: Tensor, secrets: Sequence[Tensor], lambda_: float) -> list[Tensor]:
    """Each μ, as (choices, classes), for gains of (rows, choices) and secrets of (rows, classes).

    The rows must be ones that the posteriors were not learnt from.
    """
    from scipy.optimize import minimize  # Slow to import, and every model's record leads here.

    sizes, kept = [secret.shape[1] for secret in secrets], max(2000, MAX_CELLS // gains.shape[1])
    stride = -(-len(gains) // kept)
    gains, joined = gains[::stride].double(), torch.cat(list(secrets), 1)[::stride].double()

    def shares(weights: Tensor) -> list[Tensor]:
        return [part / part.sum(1, keepdim=True) for part in weights.split(sizes, 1)]

    def dual(flat: NDArray[np.float64], temperature: float) -> tuple[float, NDArray[np.float64]]:
        weights = torch.tensor(flat, requires_grad=True)
        costs = torch.cat(shares(weights.view(gains.shape[1], -1)), 1)
        # Choices along the first axis, which makes a sum over a few of them far quicker.
        tilted = torch.addmm(gains.T, costs, joined.T, alpha=-lambda_) / temperature
        value = 100 * temperature * tilted.logsumexp(0).mean()
        return value.item(), torch.autograd.grad(value, weights)[0].numpy()

    # Bounds keep the weights positive. Under a softmax, one that nears zero could never return.
    flat = np.full(gains.shape[1] * sum(sizes), 0.5)
    for temperature in TEMPERATURES if lambda_ else ():
        options = {"method": "L-BFGS-B", "bounds": [(1e-9, 1)] * len(flat), "jac": True}
        with torch.enable_grad():
            flat = minimize(dual, flat, (temperature,), options={"maxiter": 60}, **options).x
    return [part.float() for part in shares(torch.from_numpy(flat).view(gains.shape[1], -1))]


def tilt_costs(
    gains: Tensor, secrets: Sequence[Tensor], lambda_: float, metrics: Sequence[Metric]
) -> Tensor:
    """(choices, classes of all attributes): what each unit of p(s|x) takes from each gain.

    There is a term for each attribute in each metric. Balanced, a class counts 1 / (|S| p(s)).
    """
    terms = [(secret, metric == "balanced") for metric in metrics for secret in secrets]
    scales = [
        1 / (secret.shape[1] * secret.mean(0).clamp_min(1e-6)) if even else 1.0
        for secret, even in terms
    ]
    weighted = [secret * scale for (secret, _), scale in zip(terms, scales, strict=True)]
    shares = zip(solve_tilt(gains, weighted, lambda_), scales, strict=True)
    costs = torch.cat([mu * scale for mu, scale in shares], 1)
    return lambda_ * costs.view(len(costs), len(metrics), -1).sum(1)


@dataclass(frozen=True)
class Tilts:
    """The rules that one committee offers. Each is a matrix from its posteriors to class scores."""

    # Of the training rows, each from the member that did not learn from it.
    posteriors: Tensor
    outputs: list[int]

    def rule(self, lambda_: float, metrics: Sequence[Metric]) -> Tensor:
        gains, *secrets, breakers = self.posteriors.split([*self.outputs, self.outputs[0]], 1)
        nudge, each = NUDGE * min(lambda_, 5), torch.eye(self.outputs[0])
        gains = gains + nudge * breakers
        costs = [-tilt_costs(gains, secrets, lambda_, metrics)] if secrets else []
        return torch.cat([each, *costs, nudge * each], 1)


def tilted_releases(
    classifier: torch.nn.Module, data: Dataset, seed: int, metrics: Sequence[Metric]
) -> Callable[[float], ClassRelease]:
    """What a λ would release for every row. `data` and `seed` are the classifier's own."""
    assert isinstance(classifier, Posteriors)
    rows, folds = data.rows("train"), classifier.committee.draw_folds(data, seed)
    tilts = Tilts(classifier.unseen(data.inputs[rows], folds[rows]), classifier.outputs)
    with torch.no_grad():
        posteriors = torch.cat([classifier(batch) for batch in data.inputs.split(256)])

    def release(lambda_: float) -> ClassRelease:
        chosen = (posteriors @ tilts.rule(lambda_, metrics).T).argmax(1)
        return ClassRelease(one_hot(chosen, tilts.outputs[0]).float())

    return release
