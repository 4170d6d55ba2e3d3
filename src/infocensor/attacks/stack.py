"""Several MLPs of one shape, run and updated together under different settings.

Activations are laid out (members, units, rows): a layer is one batched product, batch norm is a
group norm along the last axis, and nothing is copied in between. All members start from the same
weights and see the same batches and masks, so a member's result does not depend on its company.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from infocensor.attacks.config import Setting
from infocensor.models.layers import mask_pool, mask_window

EPSILON = 1e-5
AVERAGE_EVERY = 4
# A weight and a bias per layer, with batch norm folded in.
Layers = list[tuple[Tensor, Tensor]]


def run_layers(layers: Layers, inputs: Tensor) -> Tensor:
    """(members or 1, rows, features) to (members, outputs, rows), in eval mode."""
    hidden = inputs.mT.expand(len(layers[0][0]), -1, -1)
    for weight, bias in layers[:-1]:
        hidden = torch.baddbmm(bias, weight, hidden).relu_()
    return torch.baddbmm(layers[-1][1], layers[-1][0], hidden)


def _initial_parameters(widths: Sequence[int]) -> list[Tensor]:
    """Torch's defaults: weight, gain and shift per hidden layer, then a weight and a bias.

    Hidden layers have no bias, which batch norm would cancel.
    """

    def uniform(fan_in: int, *shape: int) -> Tensor:
        return torch.empty(shape).uniform_(-1, 1) / math.sqrt(fan_in)

    parameters = []
    for fan_in, width in pairwise(widths[:-1]):
        parameters += [uniform(fan_in, width, fan_in), torch.ones(width), torch.zeros(width)]
    fan_in, outputs = widths[-2:]
    return [*parameters, uniform(fan_in, outputs, fan_in), uniform(fan_in, outputs, 1)]


def _hidden_layers(parameters: list[Tensor]) -> list[list[Tensor]]:
    return [parameters[at : at + 3] for at in range(0, len(parameters) - 2, 3)]


class Stack:
    """`members` lists the settings still being trained, by their position in `settings`.

    With `average_steps`, `freeze` gives a moving average of the weights over about that many steps.
    """

    def __init__(
        self,
        widths: Sequence[int],
        settings: Sequence[Setting],
        device: torch.device,
        average_steps: int = 0,
    ) -> None:
        initial = _initial_parameters(widths)
        self.settings = settings
        self._shapes = [parameter.shape for parameter in initial]
        flat = torch.cat([parameter.flatten() for parameter in initial]).to(device)
        # Adam sees one flat vector per member, so each group takes one fused update.
        self._vectors = [flat.clone() for _ in settings]
        self._average_steps, self._steps = average_steps, 0
        self._averages = [flat.clone() for _ in settings] if average_steps else self._vectors
        groups: dict[tuple[float, float], list[Tensor]] = {}
        for setting, vector in zip(settings, self._vectors, strict=True):
            groups.setdefault((setting.lr, setting.weight_decay), []).append(vector)
        self._optimiser = torch.optim.Adam(
            [
                {"params": vectors, "lr": lr, "initial_lr": lr, "weight_decay": decay}
                for (lr, decay), vectors in groups.items()
            ],
            fused=True,
        )
        self.keep(list(range(len(settings))))

    def keep(self, members: list[int]) -> None:
        """Packs these members side by side. The others cost nothing from here on."""
        self.members = members
        flat = torch.stack([self._vectors[member] for member in members])
        self._gradient = torch.zeros_like(flat)
        for vector in self._vectors:
            vector.grad = None
        for position, member in enumerate(members):
            self._vectors[member].data = flat[position]
            self._vectors[member].grad = self._gradient[position]
        self.parameters = [part.detach().requires_grad_() for part in self._unflatten(flat)]
        self._rates = [self.settings[member].dropout for member in members]
        self._mask_pools: dict[int, Tensor] = {}

    def scale_rates(self, factor: float) -> None:
        for group in self._optimiser.param_groups:
            group["lr"] = group["initial_lr"] * factor

    def step(self, inputs: Tensor, loss: Callable[[Tensor], Tensor]) -> None:
        """One update of every member. `loss` sums the members' losses from their outputs."""
        count = len(self.members)
        hidden = inputs.mT.expand(count, -1, -1)
        for weight, gain, shift in _hidden_layers(self.parameters):
            hidden = torch.bmm(weight, hidden)
            units = hidden.view(1, -1, hidden.shape[-1])
            normalised = torch.group_norm(units, units.shape[1], gain.flatten(), shift.flatten())
            hidden = normalised.relu_().view_as(hidden)
            # Drawn even when no member drops out, to keep the random stream the same.
            mask = self._mask(hidden)
            if any(self._rates):
                hidden = hidden * mask
        outputs = torch.baddbmm(self.parameters[-1], self.parameters[-2], hidden)
        gradients = torch.autograd.grad(loss(outputs), self.parameters)
        torch.cat([gradient.reshape(count, -1) for gradient in gradients], 1, out=self._gradient)
        self._optimiser.step()
        self._steps += 1
        if self._average_steps and self._steps % AVERAGE_EVERY == 0:
            # Early on the window is short, so that the untrained weights are soon forgotten.
            window = max(AVERAGE_EVERY, min(self._average_steps, self._steps / 4))
            for member in self.members:
                self._averages[member].lerp_(self._vectors[member], AVERAGE_EVERY / window)

    @torch.no_grad()
    def freeze(self, sample: Tensor) -> Layers:
        """The members in eval mode, with batch norm's statistics measured on `sample`."""
        layers: Layers = []
        parameters = self._unflatten(torch.stack([self._averages[m] for m in self.members]))
        hidden = sample.mT.expand(len(self.members), -1, -1)
        for weight, gain, shift in _hidden_layers(parameters):
            hidden = torch.bmm(weight, hidden)
            mean = hidden.mean(2, keepdim=True)
            variance = hidden.sub_(mean).square().mean(2, keepdim=True)
            factor = gain[:, :, None] * torch.rsqrt(variance + EPSILON)
            layers.append((weight * factor, shift[:, :, None] - mean * factor))
            hidden = hidden.mul_(factor).add_(shift[:, :, None]).relu_()
        return [*layers, (parameters[-2].clone(), parameters[-1].clone())]

    def _unflatten(self, flat: Tensor) -> list[Tensor]:
        parts = flat.split([shape.numel() for shape in self._shapes], 1)
        return [
            part.view(len(flat), *shape) for part, shape in zip(parts, self._shapes, strict=True)
        ]

    def _mask(self, hidden: Tensor) -> Tensor:
        size = hidden.shape[1] * hidden.shape[2]
        if size not in self._mask_pools:
            pools = torch.stack([mask_pool(size, rate) for rate in self._rates])
            self._mask_pools[size] = pools.to(hidden.device)
        return mask_window(self._mask_pools[size]).view_as(hidden)
