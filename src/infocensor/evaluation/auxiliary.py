"""The auxiliary model of the paper's de-censoring attack.

That attack learns to map a release to this model's features, and reads the attribute from those.
"""

import copy
from dataclasses import replace

import torch
from torch import Tensor

from infocensor.attacks.attacker import Logits
from infocensor.attacks.stopping import Curve
from infocensor.data.dataset import AttackRows, Dataset
from infocensor.models.methods.standard import StandardConfig
from infocensor.models.networks import Bag
from infocensor.models.networks.base import Architecture
from infocensor.support.runtime import default_device, on_device
from infocensor.support.settings import shipped
from infocensor.training.trainer import Schedule, build_method, train_epochs

# These apply where no dataset gives its own.
AUXILIARY_SCHEDULE = Schedule(weight_decay=0)
TEXT_NETWORK = Bag.model_validate(shipped()["train"]["twitter"]["auxiliary_network"])
# The hidden dimensions of the network that maps a release to the features.
TRANSFORMER = (256,)


@on_device()
def train_auxiliary(
    data: Dataset,
    attribute: str,
    rows: AttackRows,
    network: Architecture,
    schedule: Schedule,
    *,
    patience: int | None,
    seed: int,
) -> tuple[Tensor, Logits]:
    """Trains the model that predicts the attribute from the raw input.

    Returns its features for every row, and its logits, which are an attack on the raw input. The
    features are zero on the test rows, whose inputs a de-censoring attacker never sees.
    """
    data = data.to(default_device())
    revealing = replace(data, target=data.sensitive[attribute], sensitive={}, keeps="classes")
    method = build_method("standard", StandardConfig(), network.single(), schedule, revealing, seed)
    best, curve = None, Curve()
    for metrics in train_epochs(
        method, revealing, schedule, rows=rows.train, validation=rows.validation, seed=seed
    ):
        if patience is None or not len(rows.validation):
            continue
        if metrics["validation_loss"] < curve.lowest:
            best = copy.deepcopy(method.state_dict())
        curve.add(len(curve.steps) + 1, metrics["validation_loss"])
        if not curve.is_improving(patience, 0.0):
            break
    if best is not None:
        method.load_state_dict(best)
    method.eval()
    with torch.no_grad():
        batches = data.batches(torch.arange(len(data)).split(256))
        features = torch.cat([method.censor(inputs) for inputs, _ in batches])
        scores = method.head(features).cpu()
    features[rows.test] = 0
    return features, Logits(
        scores[rows.validation],
        scores[rows.test],
        len(curve.steps) or schedule.epochs,
        curve.losses,
    )
