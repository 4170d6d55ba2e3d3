"""A model on disk: safetensors for the weights, JSON for the rest. Nothing is pickled."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from pydantic import ValidationError
from torch import Tensor, nn

from infocensor.checkpoint import dump_tensors
from infocensor.data.inputs import InputFormat
from infocensor.errors import InputError, explain
from infocensor.files import json_bytes, parse_versioned
from infocensor.models.censor import Censor, Release
from infocensor.models.layers import Head
from infocensor.models.networks import Network
from infocensor.models.spec import Spec

FORMAT_VERSION = 1
RECORD, ENCODER, HEAD = "model.json", "encoder.safetensors", "head.safetensors"
TRAINING_ROWS = "training_rows.safetensors"

# A file's name to its content.
ReadFile = Callable[[str], bytes]


class ModelRecord(Spec):
    format_version: int = FORMAT_VERSION
    method: str
    config: dict[str, Any]
    inputs: InputFormat
    network: Network
    release: Release
    target: str
    classes: tuple[str, ...]
    # The attributes that training hid, and the inner edges of any column that was binned.
    sensitive: tuple[str, ...]
    bin_edges: dict[str, tuple[float, ...]] = {}
    sha256: dict[str, str] = {}


@dataclass(frozen=True)
class ModelParts:
    record: ModelRecord
    censor: Censor
    head: Head
    # Hashes of the rows that took part in training or tuning, so that audits can leave them out.
    training_rows: Tensor | None


def dump_model(parts: ModelParts) -> dict[str, bytes]:
    files = {
        ENCODER: dump_tensors(parts.censor.state_dict()),
        HEAD: dump_tensors(parts.head.state_dict()),
    }
    if parts.training_rows is not None:
        files[TRAINING_ROWS] = dump_tensors({"hashes": parts.training_rows})
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    record = parts.record.model_copy(update={"sha256": digests})
    return files | {RECORD: json_bytes(record.model_dump(mode="json"))}


def model_folder(path: Path) -> Path:
    """The pipeline keeps a folder per seed; with one seed, their parent will do."""
    seeds = [] if (path / RECORD).exists() else list(path.glob("seed-*"))
    return seeds[0] if len(seeds) == 1 else path


def folder_reader(folder: Path) -> ReadFile:
    def read(name: str) -> bytes:
        if not (folder / name).is_file():
            raise InputError(f"{folder} has no {name}. Give a model folder with all of its files.")
        return (folder / name).read_bytes()

    return read


def load_record(read: ReadFile, source: object) -> ModelRecord:
    name = f"{source}/{RECORD}"
    try:
        return ModelRecord.model_validate(parse_versioned(read(RECORD), FORMAT_VERSION, name))
    except ValidationError as error:
        raise explain(error, f"{name} is damaged") from None


def _load_tensors(
    read: ReadFile, name: str, record: ModelRecord, source: object
) -> dict[str, Tensor]:
    content = read(name)
    if hashlib.sha256(content).hexdigest() != record.sha256.get(name):
        raise InputError(f"{source}/{name} is damaged: its hash is not the one in {RECORD}.")
    return safetensors.torch.load(content)


def _fill(network: nn.Module, tensors: dict[str, Tensor], source: object) -> None:
    try:
        network.load_state_dict(tensors)
    except RuntimeError:
        raise InputError(f"{source}/{RECORD} is damaged: it does not match the weights.") from None
    network.eval()


def load_head(read: ReadFile, record: ModelRecord, source: object) -> Head:
    with torch.random.fork_rng(devices=[]):
        head = record.network.head(len(record.classes))
    _fill(head, _load_tensors(read, HEAD, record, source), source)
    return head


def load_parts(read: ReadFile, source: object) -> ModelParts:
    record = load_record(read, source)
    with torch.random.fork_rng(devices=[]):
        censor = record.network.censor(record.inputs.size, record.release)
    _fill(censor, _load_tensors(read, ENCODER, record, source), source)
    rows = None
    if TRAINING_ROWS in record.sha256:
        rows = _load_tensors(read, TRAINING_ROWS, record, source)["hashes"]
    return ModelParts(record, censor, load_head(read, record, source), rows)
