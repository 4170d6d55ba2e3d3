"""A training run's whole state as safetensors bytes, so that resuming unpickles nothing."""

import json
from collections import defaultdict
from collections.abc import Mapping

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

History = list[dict[str, float]]


def dump_tensors(tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    # The copy also separates a GPU LSTM's weights, which share one buffer.
    return safetensors.torch.save(
        {name: value.detach().to("cpu", copy=True).contiguous() for name, value in tensors.items()},
        metadata,
    )


def dump_state(
    network: nn.Module, optimisers: Mapping[str, Optimizer], history: History | None = None
) -> bytes:
    tensors = {f"weights/{name}": value for name, value in network.state_dict().items()}
    for player, optimiser in optimisers.items():
        for index, state in optimiser.state_dict()["state"].items():
            tensors |= {f"{player}/{index}/{name}": value for name, value in state.items()}
    tensors["history"] = torch.tensor(list(json.dumps(history or []).encode()), dtype=torch.uint8)
    return dump_tensors(tensors)


def restore_state(
    network: nn.Module, optimisers: Mapping[str, Optimizer], content: bytes
) -> History:
    """Loads the weights and optimiser states, and returns the epochs already done."""
    tensors = safetensors.torch.load(content)
    history: History = json.loads(bytes(tensors.pop("history").tolist()))
    groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, value in tensors.items():
        owner, name = key.split("/", 1)
        groups[owner][name] = value.clone()
    network.load_state_dict(groups["weights"])
    for player, optimiser in optimisers.items():
        state: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for key, value in groups[player].items():
            index, name = key.split("/")
            state[int(index)][name] = value
        optimiser.load_state_dict({**optimiser.state_dict(), "state": dict(state)})
    return history
