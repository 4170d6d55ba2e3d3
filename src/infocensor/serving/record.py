"""A model on disk: safetensors for the weights, JSON for the rest. Nothing is pickled."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import astuple
from typing import Any, Self

import pandas as pd
import safetensors.torch
import torch
from torch import Tensor, nn

from infocensor.data.dataset import Dataset
from infocensor.data.schema import Schema, column_variety
from infocensor.models.censor import Censor, ReleaseKind
from infocensor.models.layers import Head
from infocensor.models.methods.base import Method
from infocensor.models.networks import StoredNetwork
from infocensor.models.networks.plugin import PluginNetwork
from infocensor.models.task import Classification, OwnRetrieval, Regression, Retrieval, Task
from infocensor.serving.folder import (
    BACKBONE,
    ENCODER,
    FORMAT_VERSION,
    HEAD,
    RECORD,
    TRAINING_ROWS,
    ClientRecord,
    ReadFile,
    checked,
    checksum_holds,
    checksum_of,
)
from infocensor.support.errors import InputError
from infocensor.support.files import json_bytes, parse_versioned
from infocensor.support.spec import explained
from infocensor.tables.labels import sort_classes
from infocensor.training.trainer import dump_tensors


class ModelRecord(ClientRecord):
    """Its `sensitive` are the attributes that training hid."""

    format_version: int = FORMAT_VERSION
    method: str
    config: dict[str, Any]
    network: StoredNetwork
    release: ReleaseKind
    classes: tuple[str, ...]
    # The mean and standard deviation of a target that is a number.
    target_units: tuple[float, float] | None = None

    @classmethod
    def of(cls, name: str, method: Method[Any], data: Dataset, schema: Schema) -> Self:
        others = data.roles["split"] != "train"
        # Not on the training rows, whose own categories are the ones that the model knows.
        varied = data.inputs[others if others.any() else ~others]
        keys = {key: getattr(schema, key) for key in Schema.model_fields} | {
            "sensitive": tuple(data.sensitive),
            "method": name,
            "config": method.config.model_dump(mode="json"),
            "network": method.problem.network.model_copy(update={"dim": method.censor.dim}),
            "release": method.censor.release,
            "keeps": data.keeps,
            "classes": getattr(method.task, "classes", ()),
            "target_units": astuple(method.task) if isinstance(method.task, Regression) else None,
            "variety": column_variety(schema.inputs, varied),
        }
        return cls.model_validate(keys)

    def typed(self, predictions: pd.Series) -> pd.Series:
        """Class names as the target held them: as numbers or booleans, unless that was as text."""
        with suppress(ValueError):
            values = {name: json.loads(name.lower()) for name in self.classes}
            kinds = set(map(type, values.values()))
            if values and not self.text_target and (kinds == {bool} or kinds <= {int, float}):
                typed = pd.Series(values)
                # A missing prediction would turn whole numbers into floats.
                return predictions.map(typed.convert_dtypes() if predictions.hasnans else typed)
        return predictions

    @property
    def task(self) -> Task:
        if self.target_units is not None:
            return Regression(*self.target_units)
        if self.classes:
            return Classification(self.classes)
        return OwnRetrieval() if self.personal else Retrieval()


def dump_model(
    record: ModelRecord, censor: Censor, head: Head, seen: Mapping[str, Tensor | None]
) -> dict[str, bytes]:
    files = {ENCODER: dump_tensors(censor.state_dict())}
    if known := {name: hashes for name, hashes in seen.items() if hashes is not None}:
        files[TRAINING_ROWS] = dump_tensors(known)
    if (backbone := record.inputs.backbone) and backbone.kind == "module":
        files[BACKBONE] = dump_tensors(backbone.network().state_dict())
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    document = record.model_dump(mode="json")
    document |= {"format_version": FORMAT_VERSION, "sha256": digests}
    files[HEAD] = dump_tensors(head.state_dict(), {RECORD: checksum_of(document)})
    digests[HEAD] = hashlib.sha256(files[HEAD]).hexdigest()
    return files | {RECORD: json_bytes(document)}


def load_record(read: ReadFile, source: object) -> ModelRecord:
    name = f"{source}/{RECORD}"
    with explained(f"{name} is damaged"):
        return ModelRecord.model_validate(parse_versioned(read(RECORD), FORMAT_VERSION, name))


def _load_tensors(
    read: ReadFile, name: str, record: ModelRecord, source: object
) -> dict[str, Tensor]:
    return safetensors.torch.load(checked(read, name, record, source))


def _unedited(read: ReadFile, record: ModelRecord) -> bool:
    if (holds := checksum_holds(read)) is not None:
        return holds
    # Version 1 has no seal, so all that can be checked is what its writer always did.
    columns = record.inputs.table.columns if record.inputs.table else ()
    lists = [record.classes, *(c.categories for c in columns if c.kind == "categorical")]
    release = {"infocensor": "sample", "noise": "sample", "prediction": "label"}
    return (
        record.format_version == 1
        and record.release == release.get(record.method, "mean")
        and all(names == sort_classes(names) for names in lists)
    )


def _fill(network: nn.Module, tensors: dict[str, Tensor], source: object) -> None:
    try:
        network.load_state_dict(tensors)
    except RuntimeError:
        raise InputError(f"{source}/{RECORD} is damaged: it does not match the weights.") from None
    network.eval()


def load_head(read: ReadFile, record: ModelRecord, source: object) -> Head:
    with torch.random.fork_rng(devices=[]):
        head = record.task.head(record.network)
    _fill(head, _load_tensors(read, HEAD, record, source), source)
    if not _unedited(read, record):
        raise InputError(
            f"{source}/{RECORD} was changed after the model was saved, so its audit and "
            "certificate no longer apply. Restore the file, or train the model again."
        )
    return head


def _attach(read: ReadFile, record: ModelRecord, source: object, module: nn.Module | None) -> None:
    if not (backbone := record.inputs.backbone) or backbone.kind != "module":
        if module is not None:
            raise InputError(f"{source} was not made with a module of your own. Pass no backbone.")
        return
    if module is not None:
        backbone.attach(module)
    try:
        backbone.network().load_state_dict(_load_tensors(read, BACKBONE, record, source))
    except RuntimeError as error:
        raise InputError(
            f"That module is not built as {source}'s {backbone.name} was: {error}"
        ) from None


def load_censor(
    read: ReadFile,
    record: ModelRecord,
    source: object,
    *,
    trust_code: bool,
    backbone: nn.Module | None,
) -> Censor:
    _attach(read, record, source, backbone)
    if isinstance(network := record.network.single(), PluginNetwork) and not trust_code:
        raise InputError(
            f"{source} would run the code of {network.plugin.reference!r}. If you trust "
            "whoever made this model, pass --trust-code, or trust_code=True in Python."
        )
    with torch.random.fork_rng(devices=[]):
        censor = record.network.censor(record.inputs.size, record.release)
    _fill(censor, _load_tensors(read, ENCODER, record, source), source)
    return censor


def load_training_rows(read: ReadFile, record: ModelRecord) -> dict[str, Tensor]:
    """Only an audit needs them, and says so if they are missing, damaged or another user's."""
    with suppress(InputError, PermissionError):
        if TRAINING_ROWS in record.sha256:
            return _load_tensors(read, TRAINING_ROWS, record, "")
    return {}
