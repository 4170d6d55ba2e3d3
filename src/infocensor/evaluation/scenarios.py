"""Attacks by an adversary that also knows raw inputs, or holds several releases of a record."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from infocensor.attacks.attacker import CHUNK_ROWS, Decensoring
from infocensor.attacks.classical import Likelihood
from infocensor.data.dataset import Dataset, InputKind
from infocensor.evaluation.auxiliary import (
    AUXILIARY_SCHEDULE,
    TEXT_NETWORK,
    TRANSFORMER,
    train_auxiliary,
)
from infocensor.evaluation.evaluator import Evaluator, is_blank
from infocensor.evaluation.scoring import Predictions
from infocensor.evaluation.suites import SHIPPED
from infocensor.leakage.certificate import observe
from infocensor.models.networks.base import Architecture
from infocensor.models.release import GaussianRelease, Release


class RawInputs(NamedTuple):
    """A model's inputs for every row, and what an auxiliary model needs to know of them."""

    values: Tensor
    kind: InputKind
    size: int
    network: Architecture
    # With no target, the input vector is itself the undefended release.
    is_undefended_release: bool


def attack_with_inputs(
    evaluator: Evaluator, releases: Release, inputs: RawInputs
) -> tuple[Predictions, Predictions]:
    """Returns the de-censoring attacks on the releases, and the attacks on the raw inputs."""
    labels, no_splits = evaluator.labels, np.array([], str)
    data = Dataset(inputs.kind, inputs.values, inputs.size, labels, {"s": labels}, no_splits, {})
    features, logits = train_auxiliary(
        data,
        "s",
        evaluator.rows,
        TEXT_NETWORK if inputs.kind == "tokens" else inputs.network.single(),
        AUXILIARY_SCHEDULE,
        patience=SHIPPED.auxiliary_patience,
        seed=evaluator.seed,
    )
    on_inputs = {"encoder": logits}
    if inputs.kind == "vector":
        on_inputs |= evaluator.attack("classical screening", Release(inputs.values))
        if inputs.is_undefended_release:
            # It must face what the baselines face.
            on_inputs |= evaluator.attack("inversion", Release(inputs.values))
    if is_blank(releases):
        return {}, on_inputs
    return evaluator.attack("grid", releases, Decensoring(features, TRANSFORMER)), on_inputs


def attack_resends(evaluator: Evaluator, releases: GaussianRelease, count: int) -> Predictions:
    """Attacks `count` releases of each record by their likelihood, their average and spread."""
    rng, statistics = np.random.default_rng(evaluator.seed), []
    chunks = zip(releases.mean.split(CHUNK_ROWS), releases.scale.split(CHUNK_ROWS), strict=True)
    for mean, scale in chunks:
        observed = observe(mean, scale, count, rng)
        log_spread = observed.spread.clamp_min(1e-60).log()
        statistics.append(torch.cat([observed.origin + observed.offset, log_spread], 1).float())
    single = GaussianRelease(releases.mean, releases.scale)
    predictions = {"likelihood": Likelihood(repeats=count).attack(evaluator.case(single))[0]}
    views = {
        "mlp on the average": releases.averaged(count, evaluator.seed),
        "mlp on average and spread": Release(torch.cat(statistics)),
    }
    for view, features in views.items():
        for name, logits in evaluator.attack("one mlp", features).items():
            predictions[name.replace("mlp", view, 1)] = logits
    return predictions
