"""A quadratic discriminant. It reads the classes' covariances, which linear erasers leave."""

import torch
from torch import Tensor

from infocensor.attacks.attacker import MAX_FIT_ROWS, Attacker, Case
from infocensor.attacks.grid import Guesses
from infocensor.attacks.whitening import attacker_view
from infocensor.support.randomness import seeded

# How far each class's covariance is drawn towards that of all rows. The validation rows choose.
SHRINKAGES = (0.01, 0.3, 0.6, 0.85)
# Each class costs the cube of the width. Past this in all, only the leading classes get their own.
MAX_WORK = 1e11


def _log_densities(own: Tensor, asked: Tensor, curved: bool) -> Tensor:
    """(shrinkages, asked rows), for whitened rows of one class."""
    centre = own.mean(0)
    offsets, variances = asked - centre, torch.ones(own.shape[1])
    if curved:
        centred = (own - centre).double()
        found, axes = torch.linalg.eigh(centred.T @ centred / len(own))
        offsets, variances = offsets @ axes.float(), found.clamp_min(0).float()
    shrunk = torch.lerp(variances, torch.ones(()), torch.tensor(SHRINKAGES)[:, None])
    return -(shrunk.reciprocal() @ offsets.square().T + shrunk.log().sum(1, keepdim=True)) / 2


class Quadratic(Attacker):
    def attack(self, case: Case) -> list[Guesses]:
        known, classes = case.known(MAX_FIT_ROWS), len(case.labels.classes)
        with seeded("quadratic", case.seed):
            draw = attacker_view(case.releases.pin(case.asked), case.rows.fit, whiten=True)
            fitted, asked = draw(known), draw(case.asked)
        codes, width = case.labels.codes[known], fitted.shape[1]
        counts = codes.bincount(minlength=classes)
        curved = counts.argsort(descending=True)[: max(2, int(MAX_WORK / width**3))].tolist()
        scores = torch.full((len(SHRINKAGES), len(asked), classes), -torch.inf)
        for code in counts.nonzero()[:, 0].tolist():
            density = _log_densities(fitted[codes == code], asked, code in curved)
            scores[:, :, code] = density + counts[code].log()
        stop = case.rows.stop
        hits = (scores[:, : len(stop)].argmax(2) == case.labels.codes[stop]).sum(1)
        return [case.guesses(scores[hits.argmax()].softmax(1))]
