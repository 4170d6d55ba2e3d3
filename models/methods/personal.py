"""For a search within one person's records: each person's releases get a secret rotation.

The rotation is the client's, from its key. All that is trained is an eraser to put before it, which
shrinks the directions in which the classes differ. At strength 0 there is none.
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
from infocensor.models.task import Task
from infocensor.support.randomness import seeded
from infocensor.support.spec import Spec

# The weight of a difference in the classes' covariances, beside one in their means.
COVARIANCES = 1 / 30
WEAKEST, STRONGEST = 0.01, 3000


class PersonalConfig(Spec):
    lambda_: NonNegativeFloat = Field(default=0.0, alias="lambda")


def _differences(units: Tensor, codes: Tensor) -> Tensor:
    """(size, size): how far the classes differ along each direction, at most about one."""
    centred, classes = units - units.mean(0), codes.unique()
    overall = centred.T @ centred / len(units)
    means, covariances = torch.zeros_like(overall), torch.zeros_like(overall)
    for members in (centred[codes == code] for code in classes):
        means += len(members) * torch.outer(members.mean(0), members.mean(0))
        if len(classes) <= MAX_COVARIANCES:
            gap = members.T.cov(correction=0) - overall
            covariances += len(members) * gap @ gap
    means, covariances = (
        m / torch.linalg.eigvalsh(m)[-1].clamp_min(1e-30) for m in (means, covariances)
    )
    return torch.add(means, covariances, alpha=COVARIANCES)


class Personal(Method[PersonalConfig]):
    Config = PersonalConfig
    release = "turned"
    serves = ("own_geometry",)
    usual_strength = 10.0

    @classmethod
    def has_steps(cls, task: Task | type[Task]) -> bool:
        return False

    @classmethod
    def propose(cls, search: Search) -> None:
        goal = search.goal
        if goal.budget is None:
            search.attempt(0 if goal.is_knee else cls.strength_keeping(search, search.aim))
        elif not goal.safely_met_by(search.attempt(0)):
            super().propose(search)

    @classmethod
    def strength_keeping(cls, search: Search, score: float) -> float:
        strength = bisect(lambda tried: search.score(tried) >= score, WEAKEST, STRONGEST, 9)
        return 0 if strength == WEAKEST else strength

    def __init__(self, config: PersonalConfig, problem: Problem) -> None:
        network = Bare(dim=problem.input_size, hidden=(problem.input_size,))
        super().__init__(config, problem._replace(network=network))

    @torch.no_grad()
    def finish(self, training: Batch) -> None:
        # Nothing reads this layer. It gives each model a hash, and so rotations, of its own.
        with seeded("salt", float(torch.rand(())), int(row_hashes(training.inputs).sum())):
            self.censor.log_variance.bias.normal_()
        if self.config.lambda_:
            units = normalize(training.inputs.double(), dim=1)
            penalty = torch.stack([_differences(units, s) for s in training.sensitive]).sum(0)
            shrinking = torch.eye(len(penalty)) + self.config.lambda_ * penalty
            self.censor.mean.weight.copy_(shrinking.inverse())
