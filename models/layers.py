"""Building blocks that the networks share, and their optimiser."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from inspect import unwrap
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

MASK_OFFSETS = 1 << 16

_STATE = ("exp_avg", "exp_avg_sq", "step")


@cache
def mask_pool(size: int, rate: float, dtype: torch.dtype = torch.float32) -> Tensor:
    """Returns a long dropout mask, already scaled by 1 / (1 − rate).

    Any window of `size` entries can serve as a mask of its own.
    """
    uniform = torch.rand(size + MASK_OFFSETS, generator=torch.Generator().manual_seed(size))
    return ((uniform >= rate) / (1 - rate)).to(dtype)


def mask_offset() -> int:
    """Draws the offset of a window in a mask pool."""
    return int(torch.randint(MASK_OFFSETS, (), device="cpu"))


def mask_window(pool: Tensor) -> Tensor:
    """Returns a window at a random offset along the last axis of one or more mask pools."""
    return pool.narrow(-1, mask_offset(), pool.shape[-1] - MASK_OFFSETS)


class Dropout(nn.Dropout):
    """Dropout that takes its CPU masks from a precomputed pool.

    Drawing a fresh mask took a fifth of a CNN's training step.
    """

    def forward(self, input: Tensor) -> Tensor:
        dense = input.is_contiguous() or input.is_contiguous(memory_format=torch.channels_last)
        if not (self.training and self.p and input.is_cpu and dense):
            return super().forward(input)
        # Sizes are rounded up so that batches of many shapes share a few pools.
        pool = mask_pool(1 << input.numel().bit_length(), self.p, input.dtype)
        return input * mask_window(pool).as_strided(input.shape, input.stride())


def dense_blocks(widths: Sequence[int], dropout: float, *, normalise: bool = True) -> nn.Sequential:
    """Builds a block of linear, batch norm, ReLU and dropout between each pair of `widths`."""
    layers: list[nn.Module] = []
    for fan_in, fan_out in pairwise(widths):
        layers.append(nn.Linear(fan_in, fan_out))
        if normalise:
            layers.append(nn.BatchNorm1d(fan_out))
        layers += [nn.ReLU(inplace=True), Dropout(dropout)]
    return nn.Sequential(*layers)


def are_dense_blocks(module: nn.Module, count: int) -> bool:
    """Returns whether the module consists of `count` blocks, as `dense_blocks` builds them."""
    kinds, block = list(map(type, module.children())), [nn.Linear, nn.BatchNorm1d, nn.ReLU, Dropout]
    return type(module) is nn.Sequential and kinds == block * count


def mlp(inputs: int, hidden: Sequence[int], outputs: int, dropout: float = 0.0) -> nn.Sequential:
    """Builds an MLP: a dense block for each hidden layer, and then a linear output layer."""
    widths = [inputs, *hidden]
    return nn.Sequential(dense_blocks(widths, dropout), nn.Linear(widths[-1], outputs))


class _Uncompiled(torch.optim.Optimizer):
    """An optimiser base class without the wrappers that torch adds for its compiler.

    Those wrappers import the compiler, which takes as long as a tenth of an audit.
    """

    add_param_group = unwrap(torch.optim.Optimizer.add_param_group)
    state_dict = unwrap(torch.optim.Optimizer.state_dict)
    zero_grad = unwrap(torch.optim.Optimizer.zero_grad)


class _Lbfgs(torch.optim.LBFGS, _Uncompiled):
    pass


def minimise(loss: Callable[[], Tensor], parameters: Iterable[Tensor]) -> None:
    """Minimises a convex, full-batch loss with L-BFGS, and updates `parameters` in place."""
    optimiser = _Lbfgs(parameters, max_iter=100, line_search_fn="strong_wolfe")

    def evaluate() -> Tensor:
        optimiser.zero_grad()
        value = loss()
        torch.autograd.backward(value)
        return value

    optimiser.step(evaluate)  # type: ignore[no-untyped-call]


@torch.no_grad()
def update_moving_average(average: nn.Module, learner: nn.Module, rate: float | Tensor) -> None:
    """Moves the weights of `average` towards those of `learner`: one step of a moving average."""
    for slow, fast in zip(average.parameters(), learner.parameters(), strict=True):
        slow.lerp_(fast, rate)


class Head(nn.Module):
    """The server-side head: one linear layer from the representation to logits."""

    def __init__(self, dim: int, classes: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.dropout = Dropout(dropout)
        self.linear = nn.Linear(dim, classes)

    def forward(self, released: Tensor) -> Tensor:
        logits: Tensor = self.linear(self.dropout(released))
        return logits


class NoHead(Head):
    """The identity head. With no target, the server uses the release as it is."""

    def __init__(self) -> None:
        nn.Module.__init__(self)

    def forward(self, released: Tensor) -> Tensor:
        return released


class Discriminator(nn.Module):
    """An MLP that predicts the sensitive attributes from a release.

    Calling it returns its cross-entropy, averaged over the attributes.
    """

    def __init__(self, dim: int, classes: Sequence[int], hidden: Sequence[int]) -> None:
        super().__init__()
        self.classes = list(classes)
        self.layers = mlp(dim, hidden, sum(self.classes))

    def forward(self, released: Tensor, sensitive: tuple[Tensor, ...]) -> Tensor:
        pairs = zip(self.layers(released).split(self.classes, 1), sensitive, strict=True)
        return torch.stack([cross_entropy(logits, codes) for logits, codes in pairs]).mean()


def adam_update(
    tensors: Sequence[Sequence[Tensor]],
    lr: float,
    weight_decay: float,
    betas: tuple[float, float] = (0.9, 0.999),
    decoupled: bool = False,
) -> None:
    """Applies one fused Adam update in place, or with `decoupled` an AdamW update.

    `tensors` holds five lists: the weights, their gradients, the two moments and the step counts.
    """
    weights, gradients, first, second, counts = map(list, tensors)
    options: dict[str, Any] = {"lr": lr, "beta1": betas[0], "beta2": betas[1], "eps": 1e-8}
    options |= {"weight_decay": weight_decay, "amsgrad": False, "maximize": False}
    with torch.no_grad():
        torch._foreach_add_(counts, [torch.ones_like(counts[0])] * len(counts))
        update = torch._fused_adamw_ if decoupled else torch._fused_adam_
        update(weights, gradients, first, second, [], counts, **options)


class Adam(torch.optim.Adam, _Uncompiled):
    """Torch's fused Adam, with the same state, and `descend` as a faster way to take a step."""

    def __init__(self, parameters: Iterable[Tensor], **options: Any) -> None:
        super().__init__(parameters, fused=True, **options)

    def descend(self, loss: Tensor) -> None:
        """Computes the gradients of `loss` and updates the weights, without touching `.grad`."""
        (group,) = self.param_groups
        per_weight = []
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
            per_weight.append((weight, gradient, *(state[name] for name in _STATE)))
        if per_weight:
            adam_update(
                list(zip(*per_weight, strict=True)),
                group["lr"],
                group["weight_decay"],
                group["betas"],
                group["decoupled_weight_decay"],
            )
