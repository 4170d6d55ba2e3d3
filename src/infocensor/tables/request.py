"""The options of the table reader."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from infocensor.tables.frames import Use, every_column
from infocensor.tables.values import DecimalMark


class Request(NamedTuple):
    """Which columns to read, and how."""

    # The columns whose texts stay as they were typed.
    text: Sequence[str] = ()
    decimal: DecimalMark | None = None
    # The columns to read from a file. The others cost no memory, and are filled with False.
    use: Use = every_column
    # The columns in use that may be skipped if their type is not supported.
    optional: Use = lambda name: False
    # Whether to refuse a row that may not be a record, such as a total, instead of leaving it out.
    every_row: bool = False
    # Whether each record has an id, so that empty rows at a file's end can only be padding.
    has_ids: bool = False
    # The decimal mark that a model stores for each numeric column, by the column's folded name.
    marks: Mapping[str, DecimalMark | None] = {}
    # The largest allowed size of the uncompressed text, in bytes.
    limit: float = math.inf

    def needed(self, name: str) -> bool:
        """Returns whether it is an error if this column cannot be read."""
        return self.use(name) and not self.optional(name)
