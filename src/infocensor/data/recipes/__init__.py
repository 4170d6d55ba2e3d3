"""One module per dataset. Nothing outside this package branches on a dataset's name."""

from typing import Annotated

from pydantic import Field

from infocensor.data.recipes.declared import DeclaredImages, DeclaredTable, DeclaredText
from infocensor.data.recipes.health import Health
from infocensor.data.recipes.twitter import Twitter
from infocensor.data.recipes.utkface import UtkFace

AnyRecipe = Annotated[
    Health | UtkFace | Twitter | DeclaredTable | DeclaredText | DeclaredImages,
    Field(discriminator="kind"),
]
