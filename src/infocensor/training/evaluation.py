"""How useful an encoder's predictions are."""

from typing import Literal

import torch
from torch import Tensor

from infocensor.models.layers import Head
from infocensor.models.release import Release
from infocensor.models.task import Classification, Task
from infocensor.support.randomness import seeded

Status = Literal["ok", "collapsed", "diverged"]

_CLASSES = Classification(())


def majority_rate(codes: Tensor) -> float:
    return _CLASSES.blind_score(codes)


def hit_rate(predictions: Tensor, codes: Tensor) -> float:
    return _CLASSES.score(predictions, codes)


@torch.no_grad()
def predict_rows(
    head: Head, releases: Release, rows: Tensor, seed: int, task: Task = _CLASSES
) -> Tensor:
    """The prediction from one release of each row."""
    with seeded("prediction", seed):
        released = releases.draw(rows)
    device = next(head.parameters(), released).device
    return task.predictions(head.eval()(released.to(device))).cpu()


def model_status(
    releases: Release, predictions: Tensor, target: Tensor, task: Task = _CLASSES
) -> Status:
    if not all(tensor.isfinite().all() for tensor in releases.tensors().values()):
        return "diverged"
    return "collapsed" if task.collapsed(predictions, target) else "ok"
