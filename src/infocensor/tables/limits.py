"""Enforces the size limits on a text file while it is read, before a parser holds it in memory."""

import io
import re
from typing import IO, Any

from infocensor.support.errors import InputError
from infocensor.tables.frames import check_size

MAX_LINE_BYTES = 16 << 20
_BLOCK_BYTES = 1 << 16
# A quote that starts a cell of a delimited file, and does not end one.
_OPENING_QUOTE = re.compile(rb'[,;|\t\r\n]"[^,;|\t\r\n]')


def line_too_long(source: str) -> InputError:
    """Returns the error for a line or a cell that is over the size limit."""
    return InputError(
        f"{source} has a line or a cell of over {MAX_LINE_BYTES >> 20} MiB, which is the limit. "
        "Give each record a line of its own, close every quote, and split very long texts."
    )


class BoundedLines(io.RawIOBase):
    """A file wrapper that raises an error if the file, a line or a quoted cell is too long."""

    def __init__(self, file: IO[bytes], source: str, limit: float) -> None:
        self._file, self._source, self._limit = file, source, limit
        self._line_bytes = 0
        # None unless the last quote so far seems to have opened a cell.
        self._quoted_bytes: int | None = None

    @classmethod
    def around(cls, file: IO[bytes], source: str, limit: float) -> "io.BufferedReader[Any]":
        """Returns a buffered reader of the file that allows at most `limit` bytes in all."""
        return io.BufferedReader(cls(file, source, limit), _BLOCK_BYTES)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._file.tell()

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self._line_bytes, self._quoted_bytes = 0, None
        return self._file.seek(offset, whence)

    def readinto(self, buffer: Any, /) -> int:
        """Reads one block into the buffer, checks the limits, and returns the block's size."""
        block = self._file.read(min(len(buffer), _BLOCK_BYTES))
        buffer[: len(block)] = block
        line_end = max(block.rfind(b"\n"), block.rfind(b"\r"))
        if line_end < 0:
            self._line_bytes += len(block)
        else:
            self._line_bytes = len(block) - line_end
        if (quote := block.rfind(b'"')) >= 0:
            opens = _OPENING_QUOTE.match(block, max(0, quote - 1))
            self._quoted_bytes = len(block) - quote if opens else None
        elif self._quoted_bytes is not None:
            self._quoted_bytes += len(block)
        if max(self._line_bytes, self._quoted_bytes or 0) > MAX_LINE_BYTES:
            raise line_too_long(self._source)
        check_size(self._source, self._file.tell(), self._limit, "bytes or more")
        return len(block)
