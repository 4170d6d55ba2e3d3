"""A lazy import of torch. Importing it takes longer than all the rest of a small `encode`."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeGuard


class _OnFirstUse:
    """Stands in for the torch module, and imports it when an attribute is first used."""

    def __getattr__(self, name: str) -> Any:
        return getattr(import_module("torch"), name)


if TYPE_CHECKING:
    import torch as torch
else:
    # With importlib's LazyLoader, any library that inspects sys.modules would trigger the import.
    torch = _OnFirstUse()


def is_tensor(value: object) -> "TypeGuard[torch.Tensor]":
    """Returns whether the value is a torch tensor, without importing torch."""
    return "torch" in sys.modules and isinstance(value, torch.Tensor)
