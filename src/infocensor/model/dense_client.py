"""The client's half of a model for tables, opened without torch."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy

from infocensor.model.folder import (
    ENCODER,
    FORMAT_VERSION,
    RECORD,
    ClientRecord,
    checked,
    folder_reader,
    model_folder,
    seal_holds,
)
from infocensor.model.noise import Ids, Noise
from infocensor.models.dense import Floats, dense_distribution, is_dense


@dataclass(frozen=True)
class DenseClient:
    """It sends the very bytes that the `Model` of the same folder would."""

    record: ClientRecord
    weights: Mapping[str, Floats]
    stochastic: bool

    @property
    def encoder_hash(self) -> str:
        return self.record.sha256[ENCODER]

    def release(self, inputs: Floats, noise: Noise, ids: Ids | None) -> Floats:
        mean, scale = dense_distribution(self.weights, inputs)
        if not self.stochastic:
            return mean
        # As `add_noise` has it: the float64 noise makes this a float64 sum.
        return np.asarray(mean + scale * noise.normal(inputs, mean.shape[1], ids), np.float32)


def dense_client(path: Path) -> DenseClient | None:
    """None unless the folder holds such a model, whole and sealed. `load` says what is wrong."""
    read = folder_reader(model_folder(path))
    with suppress(ValueError, KeyError, TypeError):
        document = json.loads(read(RECORD))
        record = ClientRecord(**{name: document[name] for name in ClientRecord.model_fields})
        files = {name: checked(read, name, record, path) for name in record.sha256}
        if (
            document["format_version"] == FORMAT_VERSION
            and seal_holds(read)
            and is_dense(document["network"]["kind"], document["release"])
            and record.inputs.table
            and record.private_columns is not None
        ):
            weights = safetensors.numpy.load(files[ENCODER])
            return DenseClient(record, weights, document["release"] == "sample")
    return None
