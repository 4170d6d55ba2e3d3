"""How raw records become a network's input. Stored with each dataset and each model."""

from pydantic import PositiveInt

from infocensor.data.dataset import InputKind
from infocensor.models.spec import Spec
from infocensor.tables.transform import TableTransform


class InputFormat(Spec):
    kind: InputKind
    # The number of features, the image's side or the vocabulary's length.
    size: PositiveInt
    table: TableTransform | None = None
    vocabulary: tuple[str, ...] | None = None
    max_tokens: PositiveInt | None = None
    # The column of a user's table that holds the text or the image's path.
    column: str | None = None
