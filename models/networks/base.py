"""What an architecture provides to the training methods."""

from abc import abstractmethod
from typing import ClassVar

from pydantic import Field, PositiveInt
from torch import nn

from infocensor.data.dataset import Dataset
from infocensor.models.censor import Censor, ReleaseKind
from infocensor.models.layers import Head
from infocensor.support.cuda_graphs import is_capturable
from infocensor.support.errors import InputError
from infocensor.support.spec import Spec


class Architecture(Spec):
    """A kind of network. A subclass writes `backbone`, and its fields are keys of params.yaml.

    Args:
        dim: The dimension of the release.
        hidden: The sizes of the backbone's hidden layers.
        dropout: The dropout rate of the backbone and the head.

    Example:
        class Shallow(infocensor.Architecture):
            def backbone(self, size):
                return nn.Sequential(nn.Linear(size, self.hidden[-1]), nn.ReLU())
    """

    # The dimension of the release.
    dim: PositiveInt = 128
    # The sizes of the hidden dense layers.
    hidden: tuple[PositiveInt, ...] = Field(default=(256, 128), min_length=1)
    # The dropout rate of those layers.
    dropout: float = Field(default=0.1, ge=0, lt=1)
    # As for a `Method`: whether a GPU may replay its forward pass as part of a CUDA graph.
    capturable: ClassVar[bool] = False

    @abstractmethod
    def backbone(self, size: int) -> nn.Module:
        """Builds the module that maps inputs to `hidden[-1]` features."""

    def decoder(self, size: int, code: int) -> nn.Module:
        """Builds the VAE's decoder, a module that maps (code, inputs) to the reconstruction loss.

        That loss is summed within a row, and averaged over the rows.
        """
        raise InputError(f"`vae` needs {type(self).__name__} to define `decoder`.")

    def critic_view(self, size: int) -> tuple[nn.Module, int]:
        """Returns the part of TIPRDC's critic that takes the raw input, and its output size."""
        raise InputError(f"`tiprdc` needs {type(self).__name__} to define `critic_view`.")

    def can_capture(self) -> bool:
        """Returns whether a training step of this network may run as a CUDA graph."""
        return is_capturable(self)

    def suited(self, data: Dataset) -> "Architecture":
        """Returns this architecture, with any settings that depend on the data filled in."""
        return self

    def single(self) -> "Architecture":
        """Returns the plain network that stands for this one, such as an ensemble's member."""
        return self

    def censor(self, size: int, release: ReleaseKind) -> Censor:
        """Builds the encoder around a new backbone."""
        return Censor(self.backbone(size), self.hidden[-1], self.dim, release=release)

    def start(self, censor: Censor, data: Dataset) -> None:
        """Initialises a new encoder to preserve the inputs' geometry, for data with no target."""
        raise InputError("A dataset with no target needs `network: {kind: residual}`.")

    def head(self, classes: int) -> Head:
        """Builds a linear head with this many outputs."""
        return Head(self.dim, classes, self.dropout)
