"""An attacker that combines the others (stacking).

A small validation set often picks a weak winner. It can still weight all attackers well, since that
takes only one number for each.
"""

from collections.abc import Collection

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from infocensor.attacks.attacker import Attacker, Case, Logits
from infocensor.models.layers import minimise

# One attacker that is sure and wrong must not outvote the rest.
LEAST_EVIDENCE = -6.0
# The L2 penalty on the weights, against the summed loss of the validation rows.
PENALTY = 4.0
# The weights are fitted on no more validation logits than this of each attacker.
MAX_CELLS = 20_000


def combine(attackers: Collection[Logits], prior: Tensor, truth: Tensor, weights: Tensor) -> Logits:
    """Returns the sum of the attackers' log likelihoods, with weights fitted on validation rows.

    Args:
        prior: The class shares that the attackers were trained on.
        truth, weights: Each validation row's class, and how much that row counts.
    """
    log_prior = prior.clamp_min(1e-9).log().float()

    def evidence(scores: Tensor) -> Tensor:
        return (scores.log_softmax(1).nan_to_num() - log_prior).clamp_min(LEAST_EVIDENCE)

    step = 1 + len(truth) // max(MAX_CELLS // len(prior), 500)
    known = torch.stack([evidence(logits.validation[::step]) for logits in attackers], 2)
    # The weights are squares, since a negative one could only fit the validation rows' noise.
    roots = torch.full((len(attackers),), len(attackers) ** -0.5, requires_grad=True)

    def loss() -> Tensor:
        losses = cross_entropy(known @ roots.square() + log_prior, truth[::step], reduction="none")
        return (losses @ weights[::step].float() + PENALTY * roots.pow(4).sum()) / len(known)

    minimise(loss, [roots])
    validation, test = log_prior, log_prior
    for weight, logits in zip(roots.detach().square(), attackers, strict=True):
        validation = validation + weight * evidence(logits.validation)
        test = test + weight * evidence(logits.test)
    return Logits(validation.log_softmax(1), test.log_softmax(1))


class Combined(Attacker):
    """Combines the attackers that ran before it in the same task."""

    def attack(self, case: Case) -> list[Logits]:
        truth = case.labels.codes[case.rows.validation]
        if len(case.earlier) < 2 or len(truth.unique()) < 2:
            return []
        counts = case.labels.codes[case.rows.train].bincount(minlength=len(case.labels.classes))
        return [combine(case.earlier, counts / counts.sum(), truth, torch.ones(len(truth)))]
