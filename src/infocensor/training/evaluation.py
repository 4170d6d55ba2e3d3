"""How useful an encoder's predictions are."""

from typing import Literal

import torch
from torch import Tensor

from infocensor.models.layers import Head
from infocensor.models.release import Release
from infocensor.support.seeding import seeded

Status = Literal["ok", "collapsed", "diverged"]

# A model that gives this share of rows one class has collapsed, unless it beats that guess.
COLLAPSED_SHARE = 0.99


@torch.no_grad()
def predict_rows(head: Head, releases: Release, rows: Tensor, seed: int) -> Tensor:
    """The predicted class of one release of each row."""
    with seeded("prediction", seed):
        released = releases.draw(rows)
    predictions: Tensor = head.eval()(released.to(head.linear.weight.device)).argmax(1).cpu()
    return predictions


def majority_rate(codes: Tensor) -> float:
    return int(codes.unique(return_counts=True)[1].max()) / len(codes)


def hit_rate(predictions: Tensor, codes: Tensor) -> float:
    return int((predictions == codes).sum()) / len(codes)


def model_status(releases: Release, predictions: Tensor, target: Tensor) -> Status:
    if not all(tensor.isfinite().all() for tensor in releases.tensors().values()):
        return "diverged"
    # Measured against the errors of the constant guess, so that rare classes are judged fairly.
    useless = 1 - hit_rate(predictions, target) > 0.95 * (1 - majority_rate(target))
    return "collapsed" if useless and majority_rate(predictions) >= COLLAPSED_SHARE else "ok"
