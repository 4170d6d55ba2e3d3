"""The timed pieces of work, on `health_age` under the `whole` split. Each side has its process."""

import os
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from benchmarks import baseline
from infocensor.attacks.attacker import AttackSchedule, Decensoring, Grid, attacker_view
from infocensor.attacks.grid import Objective, attack_grid, fit_stack
from infocensor.data.dataset import Dataset, Labels
from infocensor.data.storage import read_dataset
from infocensor.evaluation.auxiliary import train_auxiliary
from infocensor.models.methods.base import Method
from infocensor.models.methods.infocensor import InfoCensorConfig
from infocensor.models.networks import Mlp
from infocensor.models.release import encode_all
from infocensor.support.runtime import FLOAT32_VARIABLE, matmul_dtype
from infocensor.support.settings import TEMPLATES, read_yaml
from infocensor.training.trainer import Schedule, build_method, train_epochs

SETTINGS = Grid().settings()
ATTACK_SCHEDULE = AttackSchedule(**read_yaml(TEMPLATES / "params.yaml")["attack"]["schedule"])
GRID_EPOCHS = 2
MATMUL_SIDE, MATMUL_REPEATS = 1024, 20


@cache
def health(copies: int = 1) -> Dataset:
    """The real table, or for the scaling check that table repeated."""
    data = read_dataset(Path("data/processed/health.parquet")).hiding(["age"])

    def repeated(labels: Labels) -> Labels:
        return Labels(labels.codes.repeat(copies), labels.classes)

    return replace(
        data,
        inputs=data.inputs.repeat(copies, 1),
        target=repeated(data.target),
        sensitive={"age": repeated(data.sensitive["age"])},
        roles={name: np.tile(roles, copies) for name, roles in data.roles.items()},
    )


def useful_grid_flops() -> float:
    """Of the attackers' products alone: forwards, weight gradients and hidden-layer gradients."""
    data = health()
    first, rest = 128 * 256, 256 * 256 + 256 * len(data.sensitive["age"].classes)
    rows = len(data.attack_rows("whole").train) // 128 * 128
    return 2 * (2 * first + 3 * rest) * rows * len(SETTINGS) * GRID_EPOCHS


def matmul(dtype: torch.dtype = torch.float32) -> None:
    square = torch.ones(MATMUL_SIDE, MATMUL_SIDE, dtype=dtype)
    for _ in range(MATMUL_REPEATS):
        torch.mm(square, square)


def our_matmul() -> None:
    matmul(matmul_dtype(torch.device("cpu")))


def our_training(epochs: int = 1, copies: int = 1) -> Method[Any]:
    data, schedule = health(copies), Schedule(epochs=epochs)
    method = build_method("infocensor", InfoCensorConfig(), Mlp(), schedule, data, seed=0)
    rows = data.rows("train")
    list(train_epochs(method, data, schedule, rows=rows, validation=rows[:0], seed=0))
    return method


@cache
def victim() -> Method[Any]:
    return our_training(epochs=8)


def our_grid(epochs: int = GRID_EPOCHS, copies: int = 1) -> None:
    """Encoding the known rows, whitening and eight basic attacks, with no early stopping."""
    data = health(copies)
    rows, labels = data.attack_rows("whole"), data.sensitive["age"]
    numbered = rows._replace(train=torch.arange(len(rows.train)))
    draw = attacker_view(
        encode_all(victim().censor, data.inputs[rows.train]), numbered.train, whiten=True
    )
    objective = Objective(labels.codes[rows.train], len(labels.classes))
    schedule = ATTACK_SCHEDULE.model_copy(update={"epochs": epochs, "patience": None})
    fit_stack(lambda chosen, _: draw(chosen)[None], objective, numbered, SETTINGS, schedule, seed=0)


def float32_grid() -> None:
    with patch.dict(os.environ, {FLOAT32_VARIABLE: "1"}):
        our_grid()


def our_result() -> None:
    """Both attacks to their scores, as the `cpu` profile runs them, auxiliary model included."""
    data = health()
    rows, releases = data.attack_rows("whole"), encode_all(victim().censor, data.inputs)
    features, _ = train_auxiliary(
        data, "age", rows, Mlp(), Schedule(weight_decay=0), patience=3, seed=0
    )
    for decensoring in (None, Decensoring(features, (256,))):
        attack_grid(
            releases,
            data.sensitive["age"],
            rows,
            SETTINGS,
            ATTACK_SCHEDULE,
            seed=0,
            decensoring=decensoring,
        )


def plain_training() -> None:
    data = health()
    rows = data.rows("train")
    baseline.train_infocensor(
        data.inputs[rows], data.target.codes[rows], data.sensitive["age"].codes[rows], 1
    )


def _plain(attack: Callable[..., None], epochs: int) -> None:
    data = health()
    rows, encoder = data.attack_rows("whole").train, baseline.Encoder(data.input_size).eval()
    for setting in SETTINGS:
        attack(
            lambda x: encoder(x)[0],
            data.inputs[rows],
            data.sensitive["age"].codes[rows],
            setting,
            epochs,
        )


def plain_grid() -> None:
    _plain(baseline.attack, GRID_EPOCHS)


def plain_decensoring() -> None:
    _plain(baseline.decensor, 1)


def timed(work: Callable[..., object], *arguments: int) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start
