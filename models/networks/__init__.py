"""One architecture per kind of input. `size` is the feature count, image side or vocabulary."""

from typing import Annotated

from pydantic import Field

from infocensor.models.networks.centroids import Centroids, Veiled
from infocensor.models.networks.cnn import Cnn
from infocensor.models.networks.committee import Committee
from infocensor.models.networks.embeddings import Residual
from infocensor.models.networks.mlp import Bare, Mlp
from infocensor.models.networks.plugin import PluginNetwork
from infocensor.models.networks.series import Conv1d
from infocensor.models.networks.text import Bag, Lstm

Network = Annotated[
    Mlp | Conv1d | Cnn | Lstm | Bag | Residual | PluginNetwork, Field(discriminator="kind")
]
# What a stored model may hold. Methods make a committee; params.yaml names none.
StoredNetwork = Annotated[
    Mlp
    | Conv1d
    | Cnn
    | Lstm
    | Bag
    | Residual
    | PluginNetwork
    | Committee
    | Centroids
    | Veiled
    | Bare,
    Field(discriminator="kind"),
]

__all__ = [
    "Bag",
    "Cnn",
    "Conv1d",
    "Lstm",
    "Mlp",
    "Network",
    "PluginNetwork",
    "Residual",
    "StoredNetwork",
]
