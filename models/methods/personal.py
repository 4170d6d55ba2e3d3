"""For a search within one person's records: each person's releases get a secret rotation.

The client derives the rotation from its key. The only trained part is a linear eraser before it,
which shrinks the directions in which the classes differ. At strength 0 there is no eraser.
"""

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor
from torch.nn.functional import normalize

from infocensor.data.membership import row_hashes
from infocensor.models.methods.base import Batch, Method, Problem
from infocensor.models.methods.no_target import MAX_COVARIANCES
from infocensor.models.networks.mlp import Bare
from infocensor.models.search import Search, bisect
from infocensor.models.strategy import SearchStrategy
from infocensor.models.task import Task
from infocensor.support.randomness import seeded
from infocensor.support.spec import Spec

# The weight of a difference in the classes' covariances, relative to one in their means.
COVARIANCE_WEIGHT = 1 / 30
# The range in which the strength is searched.
WEAKEST, STRONGEST = 0.01, 3000


class PersonalConfig(Spec):
    # The strength of the linear eraser that comes before the rotation. With 0, there is none.
    lambda_: NonNegativeFloat = Field(default=0.0, alias="lambda")


def _class_differences(units: Tensor, codes: Tensor) -> Tensor:
    """Returns a square matrix that measures how far the classes differ along each direction.

    It combines the differences in their means and covariances. Its largest eigenvalue is about one.
    """
    centred, classes = units - units.mean(0), codes.unique()
    overall = centred.T @ centred / len(units)
    means, covariances = torch.zeros_like(overall), torch.zeros_like(overall)
    for members in (centred[codes == code] for code in classes):
        means += len(members) * torch.outer(members.mean(0), members.mean(0))
        if len(classes) <= MAX_COVARIANCES:
            difference = members.T.cov(correction=0) - overall
            covariances += len(members) * difference @ difference
    means, covariances = (
        matrix / torch.linalg.eigvalsh(matrix)[-1].clamp_min(1e-30)
        for matrix in (means, covariances)
    )
    return torch.add(means, covariances, alpha=COVARIANCE_WEIGHT)


class EraserSearch(SearchStrategy):
    """Uses no eraser unless a goal calls for one."""

    usual_strength = 10.0

    def propose(self, search: Search) -> None:
        goal = search.goal
        if goal.budget is None:
            search.attempt(0 if goal.is_knee else self.strength_keeping(search, search.aim))
        elif not goal.safely_met_by(search.attempt(0)):
            super().propose(search)

    def strength_keeping(self, search: Search, score: float) -> float:
        strength = bisect(lambda tried: search.score(tried) >= score, WEAKEST, STRONGEST, 9)
        return 0 if strength == WEAKEST else strength


class Personal(Method[PersonalConfig]):
    """Fits the linear eraser in closed form. `encode` applies the rotation."""

    Strategy = EraserSearch
    Config = PersonalConfig
    release = "turned"
    serves = ("own_geometry",)

    @classmethod
    def has_steps(cls, task: Task | type[Task]) -> bool:
        return False

    def __init__(self, config: PersonalConfig, problem: Problem) -> None:
        network = Bare(dim=problem.input_size, hidden=(problem.input_size,))
        super().__init__(config, problem._replace(network=network))

    @torch.no_grad()
    def finish(self, training: Batch) -> None:
        # This layer is unused. Random values in it give each model its own hash, and therefore its
        # own rotations.
        with seeded("salt", float(torch.rand(())), int(row_hashes(training.inputs).sum())):
            self.censor.log_variance.bias.normal_()
        if self.config.lambda_:
            units = normalize(training.inputs.double(), dim=1)
            penalty = torch.stack([_class_differences(units, s) for s in training.sensitive]).sum(0)
            shrinking = torch.eye(len(penalty)) + self.config.lambda_ * penalty
            self.censor.mean.weight.copy_(shrinking.inverse())
