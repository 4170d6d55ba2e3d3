"""One module per dataset. Nothing outside this package branches on a dataset's name."""

from typing import Annotated

from pydantic import Field

from infocensor.data.datasets.declared import DeclaredImages, DeclaredTable, DeclaredText
from infocensor.data.datasets.health import Health
from infocensor.data.datasets.twitter import Twitter
from infocensor.data.datasets.utkface import UtkFace

AnyDataset = Annotated[
    Health | UtkFace | Twitter | DeclaredTable | DeclaredText | DeclaredImages,
    Field(discriminator="kind"),
]
