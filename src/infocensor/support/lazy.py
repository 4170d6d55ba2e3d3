"""Torch, imported on first use. That takes longer than all the rest of a small `encode`."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeGuard


class _OnFirstUse:
    def __getattr__(self, name: str) -> Any:
        return getattr(import_module("torch"), name)


if TYPE_CHECKING:
    import torch as torch
else:
    # Not importlib's LazyLoader: libraries that look into sys.modules would set it off.
    torch = _OnFirstUse()


def is_tensor(value: object) -> "TypeGuard[torch.Tensor]":
    return "torch" in sys.modules and isinstance(value, torch.Tensor)
