"""Membership inference: was this person among those whom the model was trained on?

Every client gets the weights, so the adversary computes the model's loss on a person's records. It
corrects that by the loss of a reference model, since some records are easy for any model.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import cross_entropy

from infocensor.attacks.attacker import Case
from infocensor.attacks.linear import Linear
from infocensor.data.dataset import AttackRows, Labels
from infocensor.evaluation.exposure import FALSE_POSITIVE_RATE
from infocensor.models.release import Release
from infocensor.risks.results import NotTested, Risk, RiskResult
from infocensor.support.statistics import wilson_interval

MIN_PEOPLE_ON_EACH_SIDE = 50
# The reference models are cross-fitted, and each validates on one fold and is tested on another.
FOLDS = 4


def reference_losses(inputs: Tensor, labels: Labels, people: NDArray[np.intp], seed: int) -> Tensor:
    """Returns each row's loss under a linear model that has not seen that row's person."""
    folds = torch.from_numpy(
        np.random.default_rng(seed).permutation(people.max() + 1)[people] % FOLDS
    )
    losses = torch.zeros(len(inputs))
    for fold in range(FOLDS):
        turn = (folds - fold) % FOLDS
        rows = AttackRows(*(mask.nonzero()[:, 0] for mask in (turn > 1, turn == 1, turn == 0)))
        for logits in Linear().attack(Case(Release(inputs), labels, rows, seed)):
            losses[rows.test] = cross_entropy(
                logits.test, labels.codes[rows.test], reduction="none"
            )
    return losses


def _calibrated(loss: pd.Series, reference: pd.Series) -> pd.Series:
    """Returns how far each loss ranks above those of the rows that are about as hard."""
    ranks = loss.rank(pct=True)
    difficulty = pd.qcut(reference.rank(method="first"), min(20, len(loss) // 20), labels=False)
    return ranks - ranks.groupby(difficulty).transform("mean")


def _auc(loss: pd.Series, is_member: pd.Series) -> tuple[float, float]:
    """Returns the chance that a member has the lower loss, and DeLong's variance of that."""
    ranks, sides = loss.rank(), (is_member, ~is_member)
    # For each person, the share of the other side that has a lower loss.
    members, others = ((ranks[side] - loss[side].rank()) / (~side).sum() for side in sides)
    return float(others.mean()), float(members.var() / len(members) + others.var() / len(others))


def membership(
    losses: Sequence[Tensor],
    reference: Tensor | None,
    is_member: NDArray[np.bool_],
    people: NDArray[np.intp],
    *,
    confidence: float,
) -> RiskResult:
    """Returns the AUC with which a person's mean loss separates training people from new ones.

    Each of the `losses` has a value for each row, and is tried with and without the `reference`.
    """
    members = pd.Series(is_member).groupby(people).any()
    fewer = int(min(members.sum(), (~members).sum()))
    if fewer < MIN_PEOPLE_ON_EACH_SIDE:
        side = (
            "whom the model was trained on"
            if members.sum() == fewer
            else "who are new to the model"
        )
        return NotTested(
            not_tested=f"the table has fewer than {MIN_PEOPLE_ON_EACH_SIDE} people {side}"
        )
    by_row = [pd.Series(loss.double().nan_to_num().numpy()) for loss in losses]
    if reference is not None:
        by_row += [_calibrated(loss, pd.Series(reference.numpy())) for loss in by_row]
    scores = [loss.groupby(people).mean() for loss in by_row]
    best = max(scores, key=lambda score: _auc(score, members)[0])
    auc, variance = _auc(best, members)
    effective = auc * (1 - auc) / variance if variance > 1e-12 else fewer
    # The best of several scores is reported, so its lower bound allows for that choice.
    low, _ = wilson_interval(auc, effective, 1 - (1 - confidence) / len(scores))
    threshold = best[~members].quantile(FALSE_POSITIVE_RATE)
    return Risk(
        value=auc,
        low=low,
        high=wilson_interval(auc, effective, confidence)[1],
        baseline=0.5,
        people=len(members),
        true_positive_rate=float((best[members] < threshold).mean()),
    )
