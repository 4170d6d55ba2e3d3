"""A trained model: the client's encoder and the server's head, with their preprocessing."""

import hashlib
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from infocensor.data.raw import read_inputs, tabled
from infocensor.data.schema import text_columns
from infocensor.data.storage import is_processed
from infocensor.model.files import ModelParts, dump_model, load_parts
from infocensor.model.folder import (
    BACKBONE,
    ENCODER,
    HEAD,
    RECORD,
    TRAINING_ROWS,
    folder_reader,
    model_folder,
)
from infocensor.model.gaps import Gaps
from infocensor.model.noise import Ids, NoiseSource, id_texts, noise_source
from infocensor.models.dense import BATCH_ROWS, dense_distribution, is_dense
from infocensor.models.layers import Head, are_dense_blocks
from infocensor.models.release import GaussianRelease, Release, encode_all
from infocensor.models.task import Task
from infocensor.support.errors import InputError
from infocensor.support.files import check_replaceable, parse_versioned, write_folder
from infocensor.tables.frames import ENCODER_HASH, find_column, fold
from infocensor.tables.loading import aligned, as_table, source_name
from infocensor.tables.transform import numeric_values
from infocensor.training.checkpoint import dump_tensors

REPORT, REPORT_VERSION = "report.json", 2
REPORT_FILES = (REPORT, "audit.html", "tradeoff.png")
MODEL_FILES = (RECORD, ENCODER, HEAD, TRAINING_ROWS, BACKBONE, *REPORT_FILES)


def check_origin(frame: pd.DataFrame, encoder_hash: str, source: str) -> None:
    """Only Parquet, and a frame read from it, says which model made its rows."""
    if (made_by := frame.attrs.get(ENCODER_HASH, encoder_hash)) != encoder_hash:
        raise InputError(
            f"{source} was encoded by another model ({str(made_by)[:12]}, not "
            f"{encoder_hash[:12]}), so "
            "this one's answers would mean nothing. Encode the rows again with this model."
        )


def released_matrix(frame: pd.DataFrame, dim: int, source: str) -> Tensor:
    """The columns z_0, z_1, … that `encode` writes."""
    names = [f"z_{index}" for index in range(dim)]
    missing = [name for name in names if name not in frame]
    if missing or f"z_{dim}" in frame:
        problem = f"has no column '{missing[0]}'" if missing else "has too many columns"
        raise InputError(
            f"{source} {problem}. Give what `encode` wrote with this model: z_0 to {names[-1]}."
        )
    columns = [numeric_values(frame[name], source, missing=False) for name in names]
    return torch.from_numpy(np.stack(columns, 1)).float()


@torch.no_grad()
def head_outputs(head: Head, released: Tensor) -> Tensor:
    return head.eval().forward(released)


@dataclass(frozen=True)
class Model(ModelParts):
    """`censor` and `head` are torch modules; the methods here take tables."""

    # What `fit` found out about this model, as files.
    report_files: Mapping[str, bytes] = field(default_factory=dict, repr=False)

    @property
    def report(self) -> dict[str, Any] | None:
        """The accuracy, fairness, search and audit that `fit` measured on held-out rows."""
        content = self.report_files.get(REPORT)
        return None if content is None else parse_versioned(content, REPORT_VERSION, REPORT)

    @property
    def task(self) -> Task:
        return self.record.task

    @property
    def stochastic(self) -> bool:
        return self.censor.stochastic

    @cached_property
    def encoder_hash(self) -> str:
        """The SHA-256 of encoder.safetensors, by which audits and cards name this model."""
        return hashlib.sha256(dump_tensors(self.censor.state_dict())).hexdigest()

    def prepare(self, data: Any) -> Tensor:
        """The encoder's input for a table of raw rows, given as a path or a data frame."""
        layout = self.record.inputs
        frame = as_table(
            tabled(data, layout.backbone), text_columns(layout), use=self.record.reads()
        )
        return read_inputs(frame, layout, data, source_name(data)).values

    def encode(
        self,
        data: Any,
        *,
        seed: int | None = None,
        noise_key: str | bytes | None = None,
        ids: Any = None,
        constant: str | Sequence[str] = (),
    ) -> NDArray[np.float32]:
        """One release of each row, with fresh noise from the operating system.

        A `seed` is for tests: whoever knows it can subtract the noise. With a secret `noise_key`,
        a person's record always gets the same noise, so sending it again reveals nothing new.
        A key needs `ids`: the name of a column, or each row's person. An input column that is blank
        or unknown throughout is an error, unless it is listed in `constant`.
        """
        noise, source = noise_source(seed, noise_key, self.encoder_hash), source_name(data)
        named = [ids] if isinstance(ids, str) else []
        reads = self.record.reads()
        frame = as_table(
            tabled(data, self.record.inputs.backbone),
            [*text_columns(self.record.inputs), *named],
            use=lambda n: reads(n) or fold(n) in map(fold, named),
        )
        if named:
            ids = id_texts(frame[find_column(frame, ids, source)])
        elif ids is not None:
            ids = id_texts(pd.Series(aligned(ids, "ids", data, len(frame))[0]))
        inputs, contents = read_inputs(frame, self.record.inputs, data, source)
        gaps = Gaps(self.record, source, constant)
        if not is_processed(data):
            gaps.count(frame, inputs)
            gaps.report()
        return self.release(inputs, noise, ids, contents)

    def release(
        self,
        inputs: Tensor,
        noise: NoiseSource,
        ids: Ids | None = None,
        contents: Tensor | None = None,
    ) -> NDArray[np.float32]:
        return self.sent(inputs, noise, ids, contents).once().numpy()

    def sent(
        self,
        inputs: Tensor,
        noise: NoiseSource,
        ids: Ids | None = None,
        contents: Tensor | None = None,
    ) -> Release:
        """The rows' distribution, with the bytes that leave the client."""
        people = () if ids is None else (ids,)
        hashed = inputs if contents is None else contents
        return self._distribution(inputs).send(lambda: noise(hashed, self.censor.dim, *people))

    def _distribution(self, inputs: Tensor) -> Release:
        # A caller may have put an encoder of their own in this model.
        blocks = are_dense_blocks(self.censor.backbone)
        if not (blocks and is_dense(self.record.network.kind, self.censor.release)):
            padding = inputs[:1].expand(-len(inputs) % BATCH_ROWS, *inputs.shape[1:])
            return encode_all(self.censor, torch.cat([inputs, padding])).take(slice(len(inputs)))
        state = {name: own.cpu().numpy() for name, own in self.censor.state_dict().items()}
        mean, scale = map(torch.from_numpy, dense_distribution(state, inputs.numpy(force=True)))
        return GaussianRelease(mean, scale) if self.stochastic else Release(mean)

    def _answers(self, released: Any) -> pd.DataFrame:
        frame, source = as_table(released), source_name(released)
        check_origin(frame, self.encoder_hash, source)
        matrix = released_matrix(frame, self.censor.dim, source)
        return self.task.answers(head_outputs(self.head, matrix))

    def predict_proba(self, released: Any) -> NDArray[np.float32]:
        """Each released row's probability of each class, in the order of `record.classes`."""
        answers = self._answers(released)
        if not self.record.classes:
            raise InputError("This model predicts a number, which has no classes. Use predict.")
        return answers.iloc[:, 1:].to_numpy()

    def predict(self, released: Any, *, typed: bool | None = None) -> NDArray[Any]:
        """The predicted class of each released row: its name, or with `typed` the target's own
        number or boolean, so that it compares equal to the target. A regression gives floats."""
        names, values = self._answers(released)["prediction"], self.record.class_values()
        if not self.record.classes:
            return names.to_numpy()
        if values and typed is None:
            warnings.warn(
                "The predictions are text, but the target was not, so the two never compare equal. "
                "Pass typed=True for the target's own type, or typed=False to keep the text.",
                stacklevel=2,
            )
        return names.map(values).to_numpy() if values and typed else names.to_numpy(str)

    def save(self, folder: str | os.PathLike[str], *, force: bool = False) -> None:
        check_replaceable(Path(folder), MODEL_FILES, force)
        write_folder(Path(folder), dump_model(self) | dict(self.report_files))


def load(
    folder: str | os.PathLike[str], *, trust_code: bool = False, backbone: nn.Module | None = None
) -> Model:
    """Opens a model that `fit` or the pipeline saved, checking its files' hashes.

    One whose network is a user's own class runs that code, and so needs `trust_code`. One
    that starts with a user's own module needs such a module as `backbone`, to take its weights.
    """
    path = model_folder(Path(folder))
    parts = load_parts(folder_reader(path), path, trust_code=trust_code, backbone=backbone)
    reports = {name: (path / name).read_bytes() for name in REPORT_FILES if (path / name).is_file()}
    return Model(**vars(parts), report_files=reports)
