"""Training with and without CUDA graphs, for the simulated device and for a real one."""

import os
from unittest import mock

import torch
from generated import planted

from infocensor.attacks.attacker import AttackSchedule, Case, Decensoring, Grid
from infocensor.attacks.grid import Mlps
from infocensor.models.methods import METHODS
from infocensor.models.networks import Bag, Cnn, Conv1d, Lstm, Mlp
from infocensor.models.networks.embeddings import train_attribute_classifiers
from infocensor.models.release import GaussianRelease
from infocensor.support.cuda_graphs import GRAPHS_VARIABLE
from infocensor.support.randomness import seeded
from infocensor.support.runtime import on_device
from infocensor.training.trainer import Schedule, build_method, train_epochs

NETWORKS = {
    "mlp": ("vector", Mlp(dim=8, hidden=(16,))),
    "conv1d": ("vector", Conv1d(dim=8, channels=(4, 4))),
    "cnn": ("image", Cnn(dim=8, channels=(4, 4))),
    "lstm": ("tokens", Lstm(dim=8, recurrent=8, hidden=(16,))),
    "bag": ("tokens", Bag(dim=8)),
}
CAPTURABLE = [name for name, kind in METHODS.items() if kind.capturable]
# A method, its keys, and a network.
TRAININGS = [
    *((name, {}, "mlp") for name in CAPTURABLE),
    *(
        ("infocensor", {"estimator": name, "warm_up": 1, "compression": 0.01}, "mlp")
        for name in ("sampled", "exact")
    ),
    *((name, {}, network) for name in ("vae", "tiprdc") for network in ("conv1d", "cnn", "lstm")),
    ("prediction", {}, "cnn"),
    ("prediction", {}, "bag"),
]


def assert_graphs_change_nothing(compute):
    results = []
    for setting in ("on", "off"):
        with mock.patch.dict(os.environ, {GRAPHS_VARIABLE: setting}):
            results.append(compute())
    torch.testing.assert_close(*results, rtol=0, atol=0)


def trained(method, keys, network):
    """The weights and losses of three epochs, between which the rate and the penalties change."""
    kind, (inputs, network) = METHODS.get(method, method), NETWORKS[network]
    schedule = Schedule(epochs=3, batch_size=32, shift=1, flip=True)
    with on_device() as device:
        data = planted(200, inputs).to(device)
        model = build_method(kind, kind.Config(**keys), network, schedule, data, seed=0)
        rows = {"rows": data.rows("train"), "validation": data.rows("validation")}
        history = list(train_epochs(model, data, schedule, seed=0, **rows))
    return {name: value.cpu() for name, value in model.state_dict().items()}, history


def attacked():
    """The logits of both of the paper's attacks, whose settings stop at different times."""
    data = planted(600)
    releases = GaussianRelease(data.inputs, torch.ones_like(data.inputs))
    schedule = AttackSchedule(
        epochs=6, batch_size=32, hidden=(16, 16), patience=1, patience_steps=0, min_gain=0.03
    )
    case = releases, data.sensitive["s"], data.attack_rows("whole"), 0, Grid().settings(), schedule
    helpers = None, Decensoring(data.inputs, (16,))
    results = [result for helper in helpers for result in Mlps().attack(Case(*case, helper))]
    assert len({result.epochs for result in results}) > 1
    return [result.test for result in results]


def classified():
    """The posteriors of the attribute classifiers that the inversion attack trains."""
    with on_device() as device, seeded("test"):
        data = planted(200).to(device)
        return train_attribute_classifiers(data.inputs, [data.sensitive["s"]], torch.arange(200))[
            1
        ].cpu()
