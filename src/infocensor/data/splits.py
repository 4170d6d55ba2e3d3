"""The splits, drawn once per dataset and stored as columns."""

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

from infocensor.data.dataset import INDEPENDENT
from infocensor.errors import InputError
from infocensor.models.spec import Spec

ROLE_COLUMNS = ("split", "aux_whole", "aux_train", INDEPENDENT)


class SplitConfig(Spec):
    seed: int = Field(default=0, ge=0)
    test: float = Field(default=0.2, gt=0, lt=1)
    # A share of the training part, kept for tuning.
    validation: float = Field(default=0.1, ge=0, lt=1)
    # The attacker's share of all rows (`whole`) or of the training part (`train`).
    auxiliary: float = Field(default=0.5, gt=0, lt=1)
    # A share of the attacker's rows, kept for early stopping and for choosing a setting.
    stop: float = Field(default=0.1, ge=0, lt=1)


def _take(units: NDArray[np.intp], share: float) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    count = max(1, round(share * len(units))) if share else 0
    return units[:count], units[count:]


def draw_splits(groups: NDArray[np.intp], config: SplitConfig) -> dict[str, NDArray[np.str_]]:
    """A role for each row under each split. Rows that share a group number stay together."""
    _, unit_of_row = np.unique(groups, return_inverse=True)
    units = int(unit_of_row.max(initial=-1)) + 1
    rng = np.random.default_rng(config.seed)

    def attacker(pool: NDArray[np.intp]) -> dict[str, NDArray[np.intp]]:
        known, rest = _take(rng.permutation(pool), config.auxiliary)
        stop, fit = _take(known, config.stop)
        return {"fit": fit, "stop": stop, "score": rest}

    test, training = _take(rng.permutation(units), config.test)
    validation, train = _take(training, config.validation)
    parts = {
        "split": {"train": train, "validation": validation, "test": test},
        "aux_whole": attacker(np.arange(units)),
        "aux_train": attacker(training) | {"score": test},
    }
    if min(len(train), len(parts["aux_train"]["fit"]), len(parts["aux_whole"]["score"])) < 2:
        raise InputError(f"{units} usable rows or groups are too few to split. Give more data.")
    roles = {}
    for column, members in parts.items():
        role = np.full(units, "unused", dtype="U10")
        for name, chosen in members.items():
            role[chosen] = name
        roles[column] = role[unit_of_row]
    return roles


def one_per_group(rows: Tensor, groups: NDArray[np.intp], rng: np.random.Generator) -> Tensor:
    shuffled = rng.permutation(rows.numpy())
    return torch.from_numpy(shuffled[np.unique(groups[shuffled], return_index=True)[1]])


def mark_one_per_group(groups: NDArray[np.intp], seed: int) -> NDArray[np.str_]:
    chosen = one_per_group(torch.arange(len(groups)), groups, np.random.default_rng(seed))
    return np.where(np.isin(np.arange(len(groups)), chosen), "yes", "no")
