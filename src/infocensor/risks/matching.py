"""Record matching: given the encoder and a list of candidate inputs, which one was sent?"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from infocensor.data.membership import row_hashes
from infocensor.models.release import ClassRelease, GaussianRelease, Release
from infocensor.risks.results import NotTested, Risk, RiskResult
from infocensor.support.randomness import seeded
from infocensor.support.statistics import wilson_interval

MAX_CANDIDATES, MIN_CANDIDATES = 1000, 20


def _log_likelihoods(releases: Release) -> Tensor:
    """Returns how well each candidate (a column) explains each release that was sent (a row)."""
    if not isinstance(releases, GaussianRelease):
        # Without noise, the attacker encodes each candidate and compares the bytes.
        hashes = row_hashes(releases.mean)
        return (hashes[:, None] == hashes).double()
    sent, mean, scale = releases.once().double(), releases.mean.double(), releases.scale.double()
    distances = [((part[:, None] - mean) / scale).square().sum(2) for part in sent.split(16)]
    return -torch.cat(distances) / 2 - scale.log().sum(1)


def record_matching(
    releases: Release,
    contents: Tensor,
    rows: Tensor,
    people: NDArray[np.intp],
    *,
    confidence: float,
    seed: int,
) -> RiskResult:
    """Returns how often the likeliest candidate is the record that was sent.

    The candidates are a sample of those `rows` whose `contents` differ. This attack is the best
    possible one, so it needs no training.
    """
    with seeded("matching", seed):
        rows = rows[torch.randperm(len(rows))]
        _, firsts = np.unique(row_hashes(contents[rows]).numpy(), return_index=True)
        rows = rows[np.sort(firsts)[:MAX_CANDIDATES]]
        if len(rows) < MIN_CANDIDATES:
            return NotTested(not_tested=f"it needs {MIN_CANDIDATES} different new records")
        candidates = releases.take(rows)
        scores = _log_likelihoods(candidates)
    # Among candidates that tie, the attacker picks one at random.
    is_best = scores == scores.amax(1, keepdim=True)
    value = float((is_best.diagonal() / is_best.sum(1).double()).mean())
    count = len(np.unique(people[rows.numpy()]))
    low, high = wilson_interval(value, count, confidence)
    bound = None
    if type(releases) is ClassRelease:
        # A release of k classes can single out k candidates at most.
        bound = min(1.0, releases.mean.shape[1] / len(rows))
        high = max(value, min(high, bound))
    return Risk(
        value=value,
        low=low,
        high=high,
        baseline=1 / len(rows),
        people=count,
        candidates=len(rows),
        certified=bound,
    )
