"""One architecture per kind of input. `size` is the feature count, image side or vocabulary."""

from typing import Annotated

from pydantic import Field

from infocensor.models.networks.bag import Bag
from infocensor.models.networks.bare import Bare
from infocensor.models.networks.centroids import Centroids
from infocensor.models.networks.cnn import Cnn
from infocensor.models.networks.committee import Committee
from infocensor.models.networks.lstm import Lstm
from infocensor.models.networks.mlp import Mlp
from infocensor.models.networks.own import OwnNetwork
from infocensor.models.networks.residual import Residual
from infocensor.models.networks.veiled import Veiled

Network = Annotated[Mlp | Cnn | Lstm | Bag | Residual | OwnNetwork, Field(discriminator="kind")]
# What a stored model may hold. Methods make a committee; params.yaml names none.
StoredNetwork = Annotated[
    Mlp | Cnn | Lstm | Bag | Residual | OwnNetwork | Committee | Centroids | Veiled | Bare,
    Field(discriminator="kind"),
]

__all__ = ["Bag", "Cnn", "Lstm", "Mlp", "Network", "OwnNetwork", "Residual", "StoredNetwork"]
