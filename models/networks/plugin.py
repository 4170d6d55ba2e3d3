"""A user's network, as data. Only building its backbone or its helpers runs the user's code."""

from typing import Literal, Self

from torch import nn

from infocensor.models.networks.base import Architecture
from infocensor.support.plugins import Plugin


class PluginNetwork(Architecture):
    """An architecture that delegates to the one that a plug-in defines."""

    kind: Literal["own"] = "own"
    # Your class. In params.yaml, write `class: path/to/file.py:Class` and its keys instead.
    plugin: Plugin

    @classmethod
    def of(cls, plugin: Plugin) -> Self:
        """Wraps a plug-in, and copies the settings that every architecture has."""
        sizes = plugin.build(Architecture).model_dump(include=set(Architecture.model_fields))
        return cls(plugin=plugin, **sizes)

    def _built(self) -> Architecture:
        """Runs the plug-in's code, and returns its architecture with this one's `dim`."""
        return self.plugin.build(Architecture).model_copy(update={"dim": self.dim})

    def can_capture(self) -> bool:
        return self._built().can_capture()

    def backbone(self, size: int) -> nn.Module:
        return self._built().backbone(size)

    def decoder(self, size: int, code: int) -> nn.Module:
        return self._built().decoder(size, code)

    def critic_view(self, size: int) -> tuple[nn.Module, int]:
        return self._built().critic_view(size)
