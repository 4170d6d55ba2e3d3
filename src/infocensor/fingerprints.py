"""Hashes that name cached work."""

import hashlib
import json
from functools import cache
from pathlib import Path


def content_hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


@cache
def code_hash(patterns: tuple[str, ...]) -> str:
    """Of the package's source files, so that edited code never meets a stale result."""
    digest = hashlib.sha256()
    for pattern in patterns:
        folder, _, rest = pattern.rpartition("/**/")
        here = Path(__file__).parent
        for path in sorted((here / folder).rglob(rest) if folder else here.glob(rest)):
            digest.update(path.read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()
