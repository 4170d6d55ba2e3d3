"""A model's folder: the names of its files, and the checks that none was changed."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from infocensor.data.schema import Schema
from infocensor.support.errors import InputError
from infocensor.support.files import recover
from infocensor.support.fingerprints import content_hash

FORMAT_VERSION = 2
RECORD, ENCODER, HEAD = "model.json", "encoder.safetensors", "head.safetensors"
TRAINING_ROWS, BACKBONE = "training_rows.safetensors", "backbone.safetensors"

# A file's name to its content.
ReadFile = Callable[[str], bytes]


class ClientRecord(Schema):
    """The part of model.json that a client needs to read its rows."""

    # By input column, the share of rows that lacked its commonest value.
    variety: dict[str, float] = {}
    sha256: dict[str, str] = {}


def model_folder(path: Path) -> Path:
    """The pipeline keeps a folder per seed; with one seed, their parent will do."""
    recover(path)
    seeds = [] if (path / RECORD).exists() else list(path.glob("seed-*"))
    return seeds[0] if len(seeds) == 1 else path


def folder_reader(folder: Path) -> ReadFile:
    def read(name: str) -> bytes:
        if not (folder / name).is_file():
            raise InputError(f"{folder} has no {name}. Give a model folder with all of its files.")
        return (folder / name).read_bytes()

    return read


def checked(read: ReadFile, name: str, record: ClientRecord, source: object) -> bytes:
    content = read(name)
    if hashlib.sha256(content).hexdigest() != record.sha256.get(name):
        raise InputError(f"{source}/{name} is damaged: its hash is not the one in {RECORD}.")
    return content


def seal_of(document: dict[str, Any]) -> str:
    """A hash of model.json. It lies in the head's file, which no text editor can change."""
    return content_hash(document | {"sha256": {**document["sha256"], HEAD: None}})


def seal_holds(read: ReadFile) -> bool | None:
    """None for a model of version 1, which has no seal."""
    # The library reads a file's metadata only from a path.
    head = read(HEAD)
    header = json.loads(head[8 : 8 + int.from_bytes(head[:8], "little")])
    seal = header.get("__metadata__", {}).get(RECORD)
    return bool(seal == seal_of(json.loads(read(RECORD)))) if seal else None
