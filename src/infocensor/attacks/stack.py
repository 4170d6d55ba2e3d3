"""Several MLPs of one shape, run and updated together under different settings.

Activations are laid out (members, units, rows): a layer is one batched product, batch norm is a
group norm along the last axis, and nothing is copied in between. All members start from the same
weights and see the same batches and masks, so a member's result does not depend on the others.
The backward pass is written out, so that it works in place and puts each gradient where Adam reads.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from infocensor.attacks.attacker import Setting
from infocensor.models.layers import adam_update, mask_offset, mask_pool
from infocensor.support.cuda_graphs import StepGraph
from infocensor.support.runtime import matmul_dtype

EPSILON = 1e-5
AVERAGE_EVERY = 4
# The number of floats in a cache line. Each member's weights start at the beginning of one.
ALIGNMENT = 16
# A weight and a bias per layer, with batch norm folded in.
Layers = list[tuple[Tensor, Tensor]]
# Maps the members' outputs and a batch's targets to the gradient of the loss at those outputs.
LossGradient = Callable[[Tensor, Tensor], Tensor]


def run_layers(layers: Layers, inputs: Tensor) -> Tensor:
    """Runs frozen layers, from (members or 1, rows, features) to (members, outputs, rows)."""
    hidden = inputs.mT.expand(len(layers[0][0]), -1, -1)
    for weight, bias in layers[:-1]:
        hidden = torch.baddbmm(bias, weight, hidden).relu_()
    return torch.baddbmm(layers[-1][1], layers[-1][0], hidden)


def _initial_parameters(widths: Sequence[int]) -> list[Tensor]:
    """Returns one member's parameters, initialised as torch does by default.

    Each hidden layer has a weight, a gain and a shift, but no bias, which batch norm would cancel.
    The output layer has a weight and a bias.
    """

    def uniform(fan_in: int, *shape: int) -> Tensor:
        return torch.empty(shape).uniform_(-1, 1) / math.sqrt(fan_in)

    parameters = []
    for fan_in, width in pairwise(widths[:-1]):
        parameters += [uniform(fan_in, width, fan_in), torch.ones(width), torch.zeros(width)]
    fan_in, outputs = widths[-2:]
    return [*parameters, uniform(fan_in, outputs, fan_in), uniform(fan_in, outputs, 1)]


def _hidden_layers(parameters: list[Tensor]) -> list[list[Tensor]]:
    """Returns the weight, the gain and the shift of each hidden layer."""
    return [parameters[at : at + 3] for at in range(0, len(parameters) - 2, 3)]


def _normalised(product: Tensor, gain: Tensor, shift: Tensor) -> tuple[Tensor, tuple[Any, ...]]:
    """Applies batch norm and ReLU. Also returns the arguments for the norm's backward pass."""
    gains = gain.flatten()
    # Group norm sees one image, with a channel and a group for each unit of each member.
    sizes = 1, len(gains), product.shape[2], len(gains)
    units = product.view(sizes[:3])
    outputs, *statistics = torch.native_group_norm(units, gains, shift.flatten(), *sizes, EPSILON)
    return outputs.relu_().view_as(product), (units, *statistics, gains, *sizes)


def _product_into(out: Tensor, left: Tensor, right: Tensor) -> None:
    """Writes the batched matrix product into `out`, converting it to the dtype of `out`."""
    if out.dtype == left.dtype:
        torch.bmm(left, right, out=out)
    else:
        out.copy_(torch.bmm(left, right))


class Stack:
    """One MLP for each setting, all trained in the same batched operations.

    `members` lists the settings that are still training, by their position in `settings`. With
    `average_steps`, `freeze` gives a moving average of the weights over about that many steps.
    """

    def __init__(
        self,
        widths: Sequence[int],
        settings: Sequence[Setting],
        device: torch.device,
        average_steps: int = 0,
    ) -> None:
        initial = _initial_parameters(widths)
        self.settings, self._hidden_widths = settings, widths[1:-1]
        self._type = matmul_dtype(device) if len(widths) > 2 else torch.float32
        self._shapes = [parameter.shape for parameter in initial]
        flat = torch.cat([parameter.flatten() for parameter in initial])
        flat = torch.nn.functional.pad(flat, (0, -len(flat) % ALIGNMENT)).to(device)
        # A row for each member: its weights, Adam's two moments, and the averaged weights.
        self._weights = flat.repeat(len(settings), 1)
        self._moments = [torch.zeros_like(self._weights) for _ in range(2)]
        self._averages = self._weights.clone() if average_steps else self._weights
        self._counts = torch.zeros(len(settings), device=device)
        self._average_steps, self._steps, self._factor = average_steps, 0, 1.0
        self._mask_pools: dict[tuple[int, float], Tensor] = {}
        self.members = list(range(len(settings)))
        self.keep(self.members)

    def keep(self, members: list[int]) -> None:
        """Keeps only these members, packed together. The others cost nothing from here on."""
        kept, self.members = [self.members.index(member) for member in members], members
        self._weights, self._counts = self._weights[kept], self._counts[kept]
        self._moments = [moment[kept] for moment in self._moments]
        self._averages = self._averages[kept] if self._average_steps else self._weights
        gradient = torch.zeros_like(self._weights)
        self.parameters, self._gradients = self._unflatten(self._weights), self._unflatten(gradient)
        settings = [self.settings[member] for member in members]
        # Members of one rate and decay take one fused update.
        self._groups = {
            key: [
                [
                    rows[position]
                    for position, s in enumerate(settings)
                    if (s.lr, s.weight_decay) == key
                ]
                for rows in (self._weights, gradient, *self._moments, self._counts)
            ]
            for key in {(s.lr, s.weight_decay) for s in settings}
        }
        # For each dropout rate, the positions of the members that use it.
        self._dropout_positions = {
            rate: [position for position, setting in enumerate(settings) if setting.dropout == rate]
            for rate in sorted({setting.dropout for setting in settings} - {0})
        }
        self._graph = StepGraph[None]()

    def scale_rates(self, factor: float) -> None:
        """Multiplies every member's own learning rate by `factor` from now on."""
        if factor != self._factor:
            self._factor, self._graph = factor, StepGraph()

    def step(self, inputs: Tensor, targets: Tensor, loss_gradient: LossGradient) -> None:
        """Updates every member on one batch of shape (members or 1, rows, features)."""
        if self._type != inputs.dtype:
            # Batch norm cancels a shift. Without it, a small leak on a large mean is rounded off.
            inputs = (inputs - inputs.mean(1, keepdim=True)).to(self._type)
        # What changes from step to step must be an input, or a CUDA graph would repeat it.
        masks = self._draw_masks(len(targets))
        self._graph.run(partial(self._update, loss_gradient), inputs.mT, targets, *masks)
        self._steps += 1
        if self._average_steps and self._steps % AVERAGE_EVERY == 0:
            # Early on the window is short, so that the untrained weights are soon forgotten.
            window = max(AVERAGE_EVERY, min(self._average_steps, self._steps / 4))
            self._averages.lerp_(self._weights, AVERAGE_EVERY / window)

    def _update(
        self, loss_gradient: LossGradient, inputs: Tensor, targets: Tensor, *masks: Tensor
    ) -> None:
        """Runs the forward pass, the backward pass and Adam."""
        hidden, saved = inputs.contiguous().expand(len(self.members), -1, -1), []
        rates = len(self._dropout_positions)
        for layer, (weight, gain, shift) in enumerate(_hidden_layers(self.parameters)):
            weight, layer_masks = weight.to(self._type), masks[layer * rates : (layer + 1) * rates]
            active, norm = _normalised(torch.bmm(weight, hidden), gain, shift)
            saved.append((hidden, weight, layer_masks, norm))
            hidden = self._apply_dropout(active, layer_masks)
        weight, bias = self.parameters[-2].to(self._type), self.parameters[-1]
        gradient = loss_gradient(torch.bmm(weight, hidden) + bias, targets)
        torch.sum(gradient, 2, keepdim=True, out=self._gradients[-1])
        gradient = gradient.to(self._type)
        _product_into(self._gradients[-2], gradient, hidden.mT)
        for at in reversed(range(0, len(self.parameters) - 2, 3)):
            gradient = torch.bmm(weight.mT, gradient)
            torch.ops.aten.threshold_backward.grad_input(gradient, hidden, 0, grad_input=gradient)
            hidden, weight, layer_masks, norm = saved.pop()
            self._apply_dropout(gradient, layer_masks)
            below, of_gain, of_shift = torch.ops.aten.native_group_norm_backward(
                gradient.view(1, -1, gradient.shape[2]), *norm, [True] * 3
            )
            gradient = below.view_as(gradient)
            _product_into(self._gradients[at], gradient, hidden.mT)
            self._gradients[at + 1].copy_(of_gain.view(len(self.members), -1))
            self._gradients[at + 2].copy_(of_shift.view(len(self.members), -1))
        for (lr, decay), tensors in self._groups.items():
            adam_update(tensors, lr * self._factor, decay)

    @torch.no_grad()
    def freeze(self, sample: Tensor) -> Layers:
        """Returns the members' layers in eval mode, with batch norm measured on `sample`."""
        layers: Layers = []
        parameters = self._unflatten(self._averages)
        hidden = sample.mT.expand(len(self.members), -1, -1)
        for weight, gain, shift in _hidden_layers(parameters):
            hidden, (_, mean, inverse, *_) = _normalised(torch.bmm(weight, hidden), gain, shift)
            factor = gain * inverse.view_as(gain)
            bias = shift - mean.view_as(gain) * factor
            layers.append((weight * factor[:, :, None], bias[:, :, None]))
        return [*layers, (parameters[-2].clone(), parameters[-1].clone())]

    def _unflatten(self, flat: Tensor) -> list[Tensor]:
        """Returns a view of each parameter in a matrix with one row for each member."""
        sizes = [shape.numel() for shape in self._shapes]
        parts = flat[:, : sum(sizes)].split(sizes, 1)
        return [
            part.view(len(flat), *shape) for part, shape in zip(parts, self._shapes, strict=True)
        ]

    def _draw_masks(self, rows: int) -> list[Tensor]:
        """Returns a (units, rows) dropout mask for each hidden layer and each rate in use."""
        masks = []
        for width in self._hidden_widths:
            # Drawn even when no member drops out, to keep the random stream the same.
            offset = mask_offset()
            for rate in self._dropout_positions:
                if (key := (width * rows, rate)) not in self._mask_pools:
                    self._mask_pools[key] = mask_pool(*key, self._type).to(self._weights.device)
                masks.append(self._mask_pools[key].as_strided((width, rows), (rows, 1), offset))
        return masks

    def _apply_dropout(self, values: Tensor, masks: Sequence[Tensor]) -> Tensor:
        """Multiplies each member's values by the mask of its dropout rate, in place."""
        for positions, mask in zip(self._dropout_positions.values(), masks, strict=True):
            for position in positions:
                values[position].mul_(mask)
        return values
