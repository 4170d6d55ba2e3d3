"""A training run's whole state as safetensors bytes, so that resuming unpickles nothing."""

import json
from typing import Any

import safetensors.torch
import torch

from infocensor.models.methods.base import Method

History = list[dict[str, float]]


def dump_checkpoint(method: Method[Any], history: History) -> bytes:
    tensors = {f"weights/{name}": value for name, value in method.state_dict().items()}
    for player, optimiser in method.optimisers.items():
        for index, state in optimiser.state_dict()["state"].items():
            tensors |= {f"{player}/{index}/{name}": value for name, value in state.items()}
    tensors["history"] = torch.tensor(list(json.dumps(history).encode()), dtype=torch.uint8)
    # The copy also separates a GPU LSTM's weights, which share one buffer.
    return safetensors.torch.save({k: v.to("cpu", copy=True) for k, v in tensors.items()})


def restore_checkpoint(method: Method[Any], content: bytes) -> History:
    """Loads the weights and optimiser states, and returns the epochs already done."""
    tensors = safetensors.torch.load(content)
    history: History = json.loads(bytes(tensors.pop("history").tolist()))
    groups: dict[str, dict[str, torch.Tensor]] = {}
    for key, value in tensors.items():
        owner, name = key.split("/", 1)
        groups.setdefault(owner, {})[name] = value.clone()
    method.load_state_dict(groups["weights"])
    for player, optimiser in method.optimisers.items():
        state: dict[int, dict[str, torch.Tensor]] = {}
        for key, value in groups[player].items():
            index, name = key.split("/")
            state.setdefault(int(index), {})[name] = value
        optimiser.load_state_dict({**optimiser.state_dict(), "state": state})
    return history
