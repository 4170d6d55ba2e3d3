"""One architecture per kind of input. `size` is the feature count, image side or vocabulary."""

from typing import Annotated

from pydantic import Field

from infocensor.models.networks.cnn import Cnn
from infocensor.models.networks.lstm import Lstm
from infocensor.models.networks.mlp import Mlp
from infocensor.models.networks.own import OwnNetwork

Network = Annotated[Mlp | Cnn | Lstm | OwnNetwork, Field(discriminator="kind")]

__all__ = ["Cnn", "Lstm", "Mlp", "Network", "OwnNetwork"]
