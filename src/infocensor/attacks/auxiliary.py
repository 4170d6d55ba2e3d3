"""De-censoring's auxiliary model: an encoder that the attacker trains to reveal the attribute."""

import copy
import math
from dataclasses import replace

import torch
from torch import Tensor

from infocensor.attacks.fitting import still_improving
from infocensor.attacks.grid import Guesses
from infocensor.data.dataset import AttackRows, Dataset
from infocensor.models.methods.standard import StandardConfig
from infocensor.models.networks.base import Architecture
from infocensor.training.trainer import Schedule, build_method, train_epochs


def train_auxiliary(
    data: Dataset,
    attribute: str,
    rows: AttackRows,
    network: Architecture,
    schedule: Schedule,
    *,
    patience: int | None,
    seed: int,
) -> tuple[Tensor, Guesses]:
    """Its features, and its own guesses, which are an attack on the raw input.

    The features are zero on the scored rows, whose inputs a de-censoring attacker never sees.
    """
    revealing = replace(data, target=data.sensitive[attribute], sensitive={}, keeps="classes")
    method = build_method("standard", StandardConfig(), network.single(), schedule, revealing, seed)
    best, curve = None, list[float]()
    for metrics in train_epochs(
        method, revealing, schedule, rows=rows.fit, validation=rows.stop, seed=seed
    ):
        if patience is None or not len(rows.stop):
            continue
        if metrics["validation_loss"] < min(curve, default=math.inf):
            best = copy.deepcopy(method.state_dict())
        curve.append(metrics["validation_loss"])
        if not still_improving(curve, patience, 0.0):
            break
    if best is not None:
        method.load_state_dict(best)
    method.eval()
    with torch.no_grad():
        batches = data.batches(torch.arange(len(data)).split(256))
        features = torch.cat([method.censor(inputs) for inputs, _ in batches])
        scores = method.head(features).cpu()
    features[rows.score] = 0
    return features, Guesses(
        scores[rows.stop], scores[rows.score], len(curve) or schedule.epochs, curve
    )
