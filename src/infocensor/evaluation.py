"""Running an encoder over a dataset, and measuring how useful and how fair its predictions are."""

from typing import Literal

import torch
from torch import Tensor

from infocensor.attacks.releases import Releases
from infocensor.data.dataset import Labels
from infocensor.fairness import average_spd, prediction_information
from infocensor.models.censor import Censor
from infocensor.models.layers import Head
from infocensor.seeding import seeded

Status = Literal["ok", "collapsed", "diverged"]

# A model that gives this share of rows one class has collapsed, unless it beats that guess.
COLLAPSED_SHARE = 0.99


@torch.no_grad()
def encode_all(censor: Censor, inputs: Tensor) -> Releases:
    """What the encoder would release for each row, as a distribution, on the CPU."""
    device = censor.eval().mean.weight.device
    batches = (batch.to(device) for batch in inputs.split(256))
    if not censor.stochastic:
        return Releases(torch.cat([censor(batch).cpu() for batch in batches]))
    gaussians = (censor.distribution(batch) for batch in batches)
    means, scales = zip(*((g.mean.cpu(), g.scale.cpu()) for g in gaussians), strict=True)
    return Releases(torch.cat(means), torch.cat(scales))


@torch.no_grad()
def predict_rows(head: Head, releases: Releases, rows: Tensor, seed: int) -> Tensor:
    """The predicted class of one release of each row."""
    with seeded("prediction", seed):
        released = releases.draw(rows)
    predictions: Tensor = head.eval()(released.to(head.linear.weight.device)).argmax(1).cpu()
    return predictions


def majority_rate(codes: Tensor) -> float:
    return int(codes.unique(return_counts=True)[1].max()) / len(codes)


def hit_rate(predictions: Tensor, codes: Tensor) -> float:
    return int((predictions == codes).sum()) / len(codes)


def model_status(releases: Releases, predictions: Tensor, target: Tensor) -> Status:
    if not (
        releases.mean.isfinite().all()
        and (releases.scale is None or releases.scale.isfinite().all())
    ):
        return "diverged"
    # Measured against the errors of the constant guess, so that rare classes are judged fairly.
    useless = 1 - hit_rate(predictions, target) > 0.95 * (1 - majority_rate(target))
    return "collapsed" if useless and majority_rate(predictions) >= COLLAPSED_SHARE else "ok"


def fairness_figures(
    predictions: Tensor, sensitive: Labels, rows: Tensor, classes: int
) -> dict[str, float]:
    codes = sensitive.codes[rows]
    return {
        "mi_prediction": prediction_information(predictions, codes),
        "avg_spd": average_spd(predictions, codes, classes),
    }
