"""A trained model: the client's encoder and the server's head, with their preprocessing."""

import copy
import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from html import escape
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from infocensor.data.backbone import Backbone
from infocensor.data.dataset import Dataset
from infocensor.data.membership import row_hashes
from infocensor.data.raw import TENSOR_ROW, read_inputs, tabled
from infocensor.data.schema import InputFormat, Schema
from infocensor.models.censor import Censor
from infocensor.models.dense import BATCH_ROWS, DenseEncoder, Floats, is_dense
from infocensor.models.layers import Head, NoHead, are_dense_blocks
from infocensor.models.methods.base import Method
from infocensor.models.networks.centroids import CentroidFeatures, SelectiveQuantiser
from infocensor.models.networks.embeddings import ResidualMlp
from infocensor.models.networks.mlp import Bare
from infocensor.models.release import RELEASES, Release, encode_all
from infocensor.models.task import Task
from infocensor.serving.client import Client
from infocensor.serving.encoding import reader_options
from infocensor.serving.folder import (
    MODEL_FILES,
    REPORT,
    REPORT_FILES,
    REPORT_VERSION,
    TRAINING_ROWS,
    ReadFile,
    folder_reader,
    leak_from_other_files,
    model_folder,
)
from infocensor.serving.noise import Ids, NoiseSource
from infocensor.serving.record import (
    ModelRecord,
    dump_model,
    load_censor,
    load_head,
    load_record,
    load_training_rows,
)
from infocensor.support.errors import InputError
from infocensor.support.files import check_replaceable, parse_versioned, write_folder
from infocensor.tables.frames import ENCODER_HASH
from infocensor.tables.reader import as_table
from infocensor.tables.shards import source_name
from infocensor.tables.values import numeric_matrix
from infocensor.training.trainer import dump_tensors


def _is_built_as(network: Any, backbone: nn.Module) -> bool:
    """Returns whether this backbone has the layers that `DenseEncoder` expects of the network."""
    if network.kind == "mlp":
        return are_dense_blocks(backbone, len(network.hidden))
    classes = {
        "bare": nn.Identity,
        "residual": ResidualMlp,
        "centroids": CentroidFeatures,
        "veiled": SelectiveQuantiser,
    }
    return type(backbone) is classes.get(network.kind)


@torch.no_grad()
def predict_releases(
    record: ModelRecord, head: Head, encoder_hash: str, frame: pd.DataFrame, source: str
) -> pd.DataFrame:
    """Runs the server's head on the columns z_0, z_1, … that `encode` writes.

    Returns a table with each row's prediction and, for a classifier, its class probabilities.
    """
    # Only a Parquet file, or a frame read from one, records which model encoded its rows.
    if (made_by := frame.attrs.get(ENCODER_HASH, encoder_hash)) != encoder_hash:
        raise InputError(
            f"{source} was encoded by another model ({str(made_by)[:12]}, not "
            f"{encoder_hash[:12]}), so this model's predictions would be meaningless. Encode "
            "the rows again with this model."
        )
    names = [f"z_{index}" for index in range(record.network.dim)]
    missing = [name for name in names if name not in frame]
    if missing or f"z_{len(names)}" in frame:
        problem = f"has no column '{missing[0]}'" if missing else "has too many columns"
        raise InputError(
            f"{source} {problem}. Give what `encode` wrote with this model: z_0 to {names[-1]}."
        )
    # The release of a blank text is NaN throughout, and gets no prediction.
    present = np.flatnonzero(~np.isnan(numeric_matrix(frame[names], source, missing=True)).all(1))
    released = numeric_matrix(frame[names].iloc[present], source, missing=False)
    table = record.task.answers(head.eval()(torch.from_numpy(released.astype("f4", order="C"))))
    return table.set_axis(present).reindex(range(len(frame)))


@dataclass(frozen=True)
class Model(Client):
    """A trained model, from `fit`, `load` or `wrap`. Its methods take tables.

    Attributes:
        record: What model.json holds: the columns, the classes, the method and its settings.
        censor: The client's encoder, as a torch module. For a personal model, its output has not
            yet been rotated by the person's key.
        head: The server's prediction head, as a torch module.

    Example:
        z = model.encode(new_rows, ids="customer")
        predictions = model.predict(z)
    """

    record: ModelRecord
    censor: Censor
    head: Head
    # Hashes of the rows that took part in training or tuning, so that audits can leave them out.
    training_rows: Tensor | None
    # The report that `fit` wrote about this model: each file's content, by name.
    report_files: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    # Hashes of the ids of the people in `training_rows`, if the data had a group column.
    training_people: Tensor | None = None
    # Those of `training_rows` that the weights were fitted to. The others only tuned the model.
    fitted_rows: Tensor | None = None

    @classmethod
    def of(cls, name: str, method: Method[Any], data: Dataset, schema: Schema) -> Self:
        """Builds a model from a trained method. Both the pipeline and `fit` use this."""
        # Duplicates within one person count once, or they would look like different people with
        # equal inputs.
        rows = pd.DataFrame({"hash": row_hashes(data.row_contents()), "person": data.people()})
        used = data.roles["split"] != "test"
        training_hashes = (
            torch.tensor(rows[used].drop_duplicates()["hash"].to_numpy()).sort().values
        )
        people = None if data.id_hashes is None else data.id_hashes[used].unique()
        record = ModelRecord.of(name, method, data, schema)
        fitted = torch.tensor(rows["hash"][data.roles["split"] == "train"].to_numpy()).unique()
        return cls(
            record,
            method.censor,
            method.head,
            training_hashes,
            training_people=people,
            fitted_rows=fitted,
        )

    @classmethod
    def from_files(
        cls, read: ReadFile, source: object, *, trust_code: bool, backbone: nn.Module | None = None
    ) -> Self:
        """Loads a model through `read`, checking its hashes. `source` names it in messages."""
        record = load_record(read, source)
        censor = load_censor(read, record, source, trust_code=trust_code, backbone=backbone)
        head, hashes = load_head(read, record, source), load_training_rows(read, record)
        return cls(
            record,
            censor,
            head,
            hashes.get("hashes"),
            training_people=hashes.get("people"),
            fitted_rows=hashes.get("fitted"),
        )

    def __getstate__(self) -> dict[str, Any]:
        """Returns the state to pickle, without the hashes of the training rows and people.

        A pickle may be shared, and the hashes would allow membership inference by anyone.
        """
        return vars(self) | {"training_rows": None, "training_people": None, "fitted_rows": None}

    def __copy__(self) -> Self:
        return replace(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return type(self)(*(copy.deepcopy(getattr(self, f.name), memo) for f in fields(self)))

    def _facts(self) -> dict[str, str]:
        """Returns what the model is and how its fit ended, by label."""
        record, report = self.record, self.report or {}
        sends = "a class" if record.release == "label" else f"{self.censor.dim} numbers"
        facts = {
            "method": record.method,
            "sends": sends,
            "predicts": record.target or "nothing",
            "hides": ", ".join(record.sensitive) or "nothing",
        }
        if "goal_met" in report:
            facts["goal of its fit"] = "met" if report["goal_met"] else "MISSED"
        return facts

    def __repr__(self) -> str:
        return f"Model({'; '.join(f'{label}: {text}' for label, text in self._facts().items())})"

    def _repr_html_(self) -> str:
        facts = self._facts()
        if conclusion := (self.report or {}).get("conclusion"):
            facts["conclusion"] = conclusion
        cell = 'style="text-align: left"'
        rows = (
            f"<tr><th {cell}>{label}</th><td {cell}>{escape(text)}</td></tr>"
            for label, text in facts.items()
        )
        return f"<table>{''.join(rows)}</table>"

    @property
    def classes_(self) -> NDArray[Any]:
        """The classes in the order of `predict_proba`'s columns, as `predict` returns them."""
        if not self.record.classes:
            raise AttributeError("This model predicts no classes, so it has no classes_.")
        return np.array(self.record.typed(pd.Series(self.record.classes)).tolist())

    @property
    def report(self) -> dict[str, Any] | None:
        """The accuracy, fairness, search and audit that `fit` measured on held-out rows."""
        content = self.report_files.get(REPORT)
        return None if content is None else parse_versioned(content, REPORT_VERSION, REPORT)

    @property
    def task(self) -> Task:
        """The task that the releases serve: classification, regression or retrieval."""
        return self.record.task

    @property
    def stochastic(self) -> bool:
        return self.censor.stochastic

    @cached_property
    def encoder_hash(self) -> str:
        return hashlib.sha256(dump_tensors(self.censor.state_dict())).hexdigest()

    def prepare(self, data: Any) -> Tensor:
        """Returns the encoder's input for a table of raw rows, given as a path or a data frame."""
        layout = self.record.inputs
        table = tabled(data, layout.backbone)
        frame = as_table(table, **reader_options(self.record, layout, (), None, False))
        return read_inputs(frame, layout, data, source_name(data)).values

    def release(
        self, inputs: Tensor, noise: NoiseSource, ids: Ids | None, contents: Tensor
    ) -> Floats:
        return self.sent(inputs, noise, ids, contents).once().numpy()

    def sent(
        self,
        inputs: Tensor,
        noise: NoiseSource,
        ids: Ids | None = None,
        contents: Tensor | None = None,
    ) -> Release:
        """Returns the rows' release distribution, holding the exact values that the client sends.

        Keyed noise is derived from `contents`, which defaults to `inputs`.
        """
        hashed = inputs if contents is None else contents
        return self.distribution(inputs).send(
            lambda: torch.from_numpy(noise(hashed, self.censor.dim, ids))
        )

    def distribution(self, inputs: Tensor) -> Release:
        """Returns the distribution of each row's release, before any noise is drawn.

        Dense encoders run in NumPy, so that the result equals that of `DenseClient` bit for bit.
        """
        network = self.record.network
        # A caller may have put an encoder of their own in this model.
        as_recorded = _is_built_as(network, self.censor.backbone)
        if not (as_recorded and is_dense(network.kind, self.censor.release)):
            # Rounding depends on the batch size, and must not make a resend differ.
            padding = inputs[:1].expand(-len(inputs) % BATCH_ROWS, *inputs.shape[1:])
            return encode_all(self.censor, torch.cat([inputs, padding])).take(slice(len(inputs)))
        state = {name: values.cpu().numpy() for name, values in self.censor.state_dict().items()}
        encoder = DenseEncoder(state, network.model_dump())
        mean, scale = encoder.distribution(inputs.numpy(force=True))
        parts = (mean, scale) if self.stochastic else (mean,)
        return RELEASES[self.censor.release](*map(torch.from_numpy, parts))

    def _prediction_table(self, released: Any) -> pd.DataFrame:
        """Reads releases from an array, frame or file, and runs the head on them."""
        frame, source = as_table(released, every_row=True), source_name(released)
        return predict_releases(self.record, self.head, self.encoder_hash, frame, source)

    def predict(self, released: Any, *, typed: bool = True) -> NDArray[Any]:
        """Returns each released row's prediction. A blank text gets None, or NaN for a number.

        Args:
            released: The array that `encode` returned, or the file that it wrote.
            typed: Return values of the target's own type, so that they compare equal with the
                target column. If False, return class names as text.

        Example:
            accuracy = (model.predict(model.encode(rows)) == rows["repaid"]).mean()
        """
        names = self._prediction_table(released)["prediction"]
        predictions = self.record.typed(names) if typed else names
        if predictions.hasnans and self.record.classes:
            return np.asarray(predictions.astype(object).where(predictions.notna(), None))
        return np.array(predictions.tolist())

    def predict_proba(self, released: Any) -> NDArray[np.float32]:
        """Returns each released row's class probabilities, in the order of `classes_`.

        Args:
            released: The array that `encode` returned, or the file that it wrote.

        Example:
            confidence = model.predict_proba(z).max(axis=1)
        """
        table = self._prediction_table(released)
        if not self.record.classes:
            raise InputError("This model predicts a number, which has no classes. Use predict.")
        return table.iloc[:, 1:].to_numpy()

    def files(self) -> dict[str, bytes]:
        """Returns the content of the model's files by name, without the report."""
        hashes = {
            "hashes": self.training_rows,
            "people": self.training_people,
            "fitted": self.fitted_rows,
        }
        return dump_model(self.record, self.censor, self.head, hashes)

    def save(self, folder: str | os.PathLike[str], *, force: bool = False) -> None:
        """Writes the model to a folder, atomically.

        Args:
            folder: A new or empty folder.
            force: Replace a model that is there. A folder that holds anything else is refused.

        Example:
            model.save("model")
        """
        check_replaceable(Path(folder), MODEL_FILES, force)
        write_folder(Path(folder), self.files() | dict(self.report_files), private=[TRAINING_ROWS])


def load(
    folder: str | os.PathLike[str], *, trust_code: bool = False, backbone: nn.Module | None = None
) -> Model:
    """Loads a model that `fit` or the pipeline saved, and checks its files' hashes.

    Args:
        folder: The model's folder.
        trust_code: Run the code of a network that is a user's own class.
        backbone: If the model's backbone is your own module, an instance of that module. The
            stored weights are loaded into it.

    Example:
        model = infocensor.load("model")
    """
    path = model_folder(Path(folder))
    model = Model.from_files(folder_reader(path), path, trust_code=trust_code, backbone=backbone)
    leak = model.record.known_leak or leak_from_other_files(path, model.record.model_dump())
    reports = {name: (path / name).read_bytes() for name in REPORT_FILES if (path / name).is_file()}
    record = model.record.model_copy(update={"known_leak": leak})
    return replace(model, record=record, report_files=reports)


def wrap(censor: Censor, rows: Any, *, trained_on: bool = True) -> Model:
    """Copies a `Censor` from your own training loop into a model to audit, save and export.

    Args:
        censor: A plain `Censor`.
        rows: All rows used in training or tuning, so that audits can leave them out of the
            certificate. The model takes tensors of their shape.
        trained_on: If False, `rows` only show the shape of the input.

    Example:
        infocensor.wrap(censor, training_rows).save("model")
    """
    if any(
        getattr(type(censor), n, None) is not getattr(Censor, n)
        for n in ("forward", "distribution")
    ):
        raise InputError(
            f"A {type(censor).__name__} is not a plain infocensor.Censor, so what it releases is "
            "unknown. Audit its outputs instead, with no model."
        )
    backbone, feature_dim = Backbone.of(censor.backbone, rows), censor.mean.in_features
    training_hashes = None
    if trained_on:
        training_hashes = row_hashes(backbone.hashes(backbone.rows_of(rows))).sort().values
    record = ModelRecord(
        method="own",
        config={},
        inputs=InputFormat(kind="vector", size=feature_dim, column=TENSOR_ROW, backbone=backbone),
        network=Bare(dim=censor.dim, hidden=(feature_dim,)),
        release=censor.release,
        target=None,
        keeps="geometry",
        classes=(),
        sensitive=(),
        private_columns=(),
    )
    with torch.random.fork_rng(devices=[]):
        last = Censor(nn.Identity(), feature_dim, censor.dim, release=censor.release)
    last.mean, last.log_variance = copy.deepcopy((censor.mean, censor.log_variance))
    return Model(record, last.cpu().float().eval(), NoHead(), training_hashes)
