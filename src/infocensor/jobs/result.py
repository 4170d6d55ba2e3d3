"""The record of a finished job."""

from typing import Any

from infocensor.support.fingerprints import content_hash
from infocensor.support.spec import Spec

FORMAT_VERSION = 1


class Result(Spec):
    format_version: int = FORMAT_VERSION
    key: str
    job: dict[str, Any]
    summary: dict[str, Any]
    # File names to the hashes of their content.
    files: dict[str, str]
    # The digests of the results that this one was computed from.
    inputs: tuple[str, ...]
    started: float
    seconds: float
    device: str
    # The digest of a result whose files were lost, and which this one was made to replace.
    stands_for: str | None = None

    @property
    def digest(self) -> str:
        return self.stands_for or content_hash([self.key, self.summary, self.files])
