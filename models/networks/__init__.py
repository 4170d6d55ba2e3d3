"""The network architectures, for each kind of input.

In all of them, `size` is the number of features, the side of an image or the vocabulary's size.
"""

from typing import Annotated

from pydantic import Field

from infocensor.models.networks.centroids import Centroids, SelectivelyQuantised
from infocensor.models.networks.cnn import Cnn
from infocensor.models.networks.embeddings import Residual
from infocensor.models.networks.ensemble import CrossFittedEnsemble
from infocensor.models.networks.mlp import Bare, Mlp
from infocensor.models.networks.plugin import PluginNetwork
from infocensor.models.networks.series import Conv1d
from infocensor.models.networks.text import Bag, Lstm

__all__ = ["Bag", "Cnn", "Conv1d", "Lstm", "Mlp", "Network", "Residual", "StoredNetwork"]

_Named = Mlp | Conv1d | Cnn | Lstm | Bag | Residual | PluginNetwork
Network = Annotated[_Named, Field(discriminator="kind")]
# A stored model may also hold an architecture that only a method builds, and no user can name.
StoredNetwork = Annotated[
    _Named | CrossFittedEnsemble | Centroids | SelectivelyQuantised | Bare,
    Field(discriminator="kind"),
]
