"""Adam's fused kernel, called directly. Torch's wrappers outlast a small model's update."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

_STATE = ("exp_avg", "exp_avg_sq", "step")


def adam_update(
    tensors: Sequence[Sequence[Tensor]],
    lr: float,
    weight_decay: float,
    betas: tuple[float, float] = (0.9, 0.999),
) -> None:
    """`tensors` are the weights, their gradients, the two moments and the counts of steps."""
    weights, gradients, first, second, counts = map(list, tensors)
    rates: dict[str, Any] = {"lr": lr, "beta1": betas[0], "beta2": betas[1], "eps": 1e-8}
    rates |= {"weight_decay": weight_decay, "amsgrad": False, "maximize": False}
    with torch.no_grad():
        torch._foreach_add_(counts, [torch.ones_like(counts[0])] * len(counts))
        torch._fused_adam_(weights, gradients, first, second, [], counts, **rates)


class Adam(torch.optim.Adam):
    """Torch's, with the same state, and a quick way to take a whole step."""

    def __init__(self, parameters: Iterable[Tensor], **options: Any) -> None:
        super().__init__(parameters, fused=True, **options)

    def descend(self, loss: Tensor) -> None:
        (group,), rows = self.param_groups, []
        gradients = torch.autograd.grad(loss, group["params"], allow_unused=True)
        for weight, gradient in zip(group["params"], gradients, strict=True):
            if gradient is None:
                continue
            if not (state := self.state[weight]):
                state.update({name: torch.zeros_like(weight) for name in _STATE[:2]})
                state["step"] = torch.zeros((), device=weight.device)
            if gradient.stride() != weight.stride():
                # The kernel pairs elements by their place in memory.
                gradient = torch.empty_like(weight).copy_(gradient)
            rows.append((weight, gradient, *(state[name] for name in _STATE)))
        if rows:
            columns = list(zip(*rows, strict=True))
            adam_update(columns, group["lr"], group["weight_decay"], group["betas"])
