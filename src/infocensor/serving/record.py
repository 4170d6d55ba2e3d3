"""Saving and loading a model: safetensors for the weights, JSON for the rest, and no pickles."""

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
    checksum_holds,
    checksum_of,
    read_verified,
)
from infocensor.support.errors import InputError
from infocensor.support.files import json_bytes, parse_versioned
from infocensor.support.spec import explained
from infocensor.tables.labels import sort_classes
from infocensor.training.trainer import dump_tensors


class ModelRecord(ClientRecord):
    """The content of model.json. Its `sensitive` are the attributes that training hid."""

    format_version: int = FORMAT_VERSION
    method: str
    config: dict[str, Any]
    network: StoredNetwork
    release: ReleaseKind
    classes: tuple[str, ...]
    # The mean and standard deviation of a regression target.
    target_units: tuple[float, float] | None = None

    @classmethod
    def of(cls, name: str, method: Method[Any], data: Dataset, schema: Schema) -> Self:
        """Builds the record of a method that was trained on this dataset."""
        held_out = data.roles["split"] != "train"
        # Variety is measured on held-out rows, because the training rows hold only categories that
        # the model knows.
        variety_inputs = data.inputs[held_out if held_out.any() else ~held_out]
        values = {key: getattr(schema, key) for key in Schema.model_fields} | {
            "sensitive": tuple(data.sensitive),
            "method": name,
            "config": method.config.model_dump(mode="json"),
            "network": method.problem.network.model_copy(update={"dim": method.censor.dim}),
            "release": method.censor.release,
            "keeps": data.keeps,
            "classes": getattr(method.task, "classes", ()),
            "target_units": astuple(method.task) if isinstance(method.task, Regression) else None,
            "variety": column_variety(schema.inputs, variety_inputs),
        }
        return cls.model_validate(values)

    def typed(self, predictions: pd.Series) -> pd.Series:
        """Converts predicted class names back to numbers or booleans, if the target held those.

        A target that was stored as text stays text.
        """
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
        """The task that the releases serve: classification, regression or retrieval."""
        if self.target_units is not None:
            return Regression(*self.target_units)
        if self.classes:
            return Classification(self.classes)
        return OwnRetrieval() if self.personal else Retrieval()


def dump_model(
    record: ModelRecord, censor: Censor, head: Head, training_hashes: Mapping[str, Tensor | None]
) -> dict[str, bytes]:
    """Returns the content of a model's files, by name.

    model.json holds the hashes of the other files, and the head's file holds the checksum of
    model.json.
    """
    files = {ENCODER: dump_tensors(censor.state_dict())}
    if present := {name: hashes for name, hashes in training_hashes.items() if hashes is not None}:
        files[TRAINING_ROWS] = dump_tensors(present)
    if (backbone := record.inputs.backbone) and backbone.kind == "module":
        files[BACKBONE] = dump_tensors(backbone.network().state_dict())
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    document = record.model_dump(mode="json")
    document |= {"format_version": FORMAT_VERSION, "sha256": digests}
    files[HEAD] = dump_tensors(head.state_dict(), {RECORD: checksum_of(document)})
    digests[HEAD] = hashlib.sha256(files[HEAD]).hexdigest()
    return files | {RECORD: json_bytes(document)}


def load_record(read: ReadFile, source: object) -> ModelRecord:
    """Reads and validates model.json. `source` names the model in messages."""
    name = f"{source}/{RECORD}"
    with explained(f"{name} is damaged"):
        return ModelRecord.model_validate(parse_versioned(read(RECORD), FORMAT_VERSION, name))


def _load_tensors(
    read: ReadFile, name: str, record: ModelRecord, source: object
) -> dict[str, Tensor]:
    return safetensors.torch.load(read_verified(read, name, record, source))


def _is_unedited(read: ReadFile, record: ModelRecord) -> bool:
    """Returns whether model.json is unchanged since it was saved, as far as can be checked."""
    if (holds := checksum_holds(read)) is not None:
        return holds
    # Version 1 has no checksum, so we check only what held for every model of that version.
    columns = record.inputs.table.columns if record.inputs.table else ()
    lists = [record.classes, *(c.categories for c in columns if c.kind == "categorical")]
    release = {"infocensor": "sample", "noise": "sample", "prediction": "label"}
    return (
        record.format_version == 1
        and record.release == release.get(record.method, "mean")
        and all(names == sort_classes(names) for names in lists)
    )


def _load_weights(network: nn.Module, tensors: dict[str, Tensor], source: object) -> None:
    """Loads the tensors into the network, and puts it in evaluation mode."""
    try:
        network.load_state_dict(tensors)
    except RuntimeError:
        raise InputError(f"{source}/{RECORD} is damaged: it does not match the weights.") from None
    network.eval()


def load_head(read: ReadFile, record: ModelRecord, source: object) -> Head:
    """Loads the head, and checks that model.json was not edited after it was saved."""
    with torch.random.fork_rng(devices=[]):
        head = record.task.head(record.network)
    _load_weights(head, _load_tensors(read, HEAD, record, source), source)
    if not _is_unedited(read, record):
        raise InputError(
            f"{source}/{RECORD} was changed after the model was saved, so its audit and "
            "certificate no longer apply. Restore the file, or train the model again."
        )
    return head


def _load_backbone(
    read: ReadFile, record: ModelRecord, source: object, module: nn.Module | None
) -> None:
    """Loads the stored weights of a backbone that is the user's own module, if there is one."""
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
    """Loads the encoder. A plug-in network runs a user's code, and so needs `trust_code`."""
    _load_backbone(read, record, source, backbone)
    if isinstance(network := record.network.single(), PluginNetwork) and not trust_code:
        raise InputError(
            f"{source} would run the code of {network.plugin.reference!r}. If you trust "
            "whoever made this model, pass --trust-code, or trust_code=True in Python."
        )
    with torch.random.fork_rng(devices=[]):
        censor = record.network.censor(record.inputs.size, record.release)
    _load_weights(censor, _load_tensors(read, ENCODER, record, source), source)
    return censor


def load_training_rows(read: ReadFile, record: ModelRecord) -> dict[str, Tensor]:
    """Returns the hashes of the training rows and people, or {} if they cannot be read.

    Only an audit needs them, and it reports if they are missing, damaged or another user's.
    """
    with suppress(InputError, PermissionError):
        if TRAINING_ROWS in record.sha256:
            return _load_tensors(read, TRAINING_ROWS, record, "")
    return {}
