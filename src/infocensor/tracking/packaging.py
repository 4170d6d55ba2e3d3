"""Packaging a model, or its head alone, as an MLflow model. Nothing is pickled."""

import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import mlflow.pyfunc
import numpy as np
import pandas as pd
import torch
from mlflow.models import Model as Metadata
from mlflow.models import ModelSignature, infer_signature
from mlflow.types.schema import AnyType, ColSpec, Schema

from infocensor.data.schema import raw_columns
from infocensor.serving.folder import HEAD
from infocensor.serving.model import Model
from infocensor.serving.record import ModelRecord, load_record
from infocensor.support import VERSION
from infocensor.support.files import json_bytes, write_files, write_folder
from infocensor.support.settings import TEMPLATES
from infocensor.tracking import pyfunc
from infocensor.training.trainer import dump_tensors

LOADER = "infocensor_head"


@contextmanager
def _without_hints() -> Iterator[None]:
    """Hides the warnings of MLflow that a user could not act on."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*An input example was not provided")
        # This hint on missing integers is for inputs, and a prediction is never missing.
        warnings.filterwarnings("ignore", "Hint: Inferred schema contains integer")
        yield


def _example_prediction(record: ModelRecord) -> pd.DataFrame:
    """Returns a row with the columns and types of the head's output."""
    answers = record.task.answers(torch.zeros(1, len(record.classes) or 1))
    answers["prediction"] = record.typed(answers["prediction"])
    return answers


def _signature(record: ModelRecord) -> ModelSignature:
    """Returns the signature of a whole model.

    The inputs may have any type, because MLflow would otherwise refuse whole numbers for a float.
    """
    vectors = (record.inputs.table.vectors or ()) if record.inputs.table else ()
    scalars = [n for n in raw_columns(record.inputs) if n.rpartition("_")[0] not in vectors]
    outputs = pd.DataFrame(np.zeros((1, record.network.dim), np.float32)).add_prefix("z_")
    if record.task.predicts:
        outputs = pd.concat([_example_prediction(record), outputs], axis=1)
    inputs = Schema([ColSpec(AnyType(), name) for name in (*scalars, *vectors)])
    return ModelSignature(inputs, infer_signature(outputs).inputs)


def save_model(files: dict[str, bytes], folder: Path, description: Metadata) -> None:
    """Saves a model's files into a new folder that both MLflow and `infocensor.load` can load."""
    with _without_hints():
        mlflow.pyfunc.save_model(
            str(folder),
            loader_module=pyfunc.__name__,
            signature=_signature(load_record(files.__getitem__, "the model")),
            mlflow_model=description,
            model_config={"trust_code": False},
            pip_requirements=[f"infocensor=={VERSION}", f"mlflow=={mlflow.__version__}"],
        )
    write_files(folder, files)


def save_head(model: Model, folder: Path) -> None:
    """Saves the model's head into `folder` as an MLflow pyfunc model.

    The signature describes only the outputs. MLflow enforces an input signature, and would then
    refuse float64 rows, or an id column.
    """
    record = model.record
    contents = {
        HEAD: dump_tensors(model.head.state_dict()),
        "classes.json": json_bytes(record.classes),
        "predictions.json": json_bytes(record.typed(pd.Series(record.classes)).tolist()),
        "units.json": json_bytes(record.target_units),
    }
    with tempfile.TemporaryDirectory() as scratch, _without_hints():
        write_folder(Path(scratch, "head"), contents)
        mlflow.pyfunc.save_model(
            str(folder),
            loader_module=LOADER,
            signature=ModelSignature(None, infer_signature(_example_prediction(record)).inputs),
            data_path=str(Path(scratch, "head")),
            code_paths=[str(TEMPLATES / f"{LOADER}.py")],
            pip_requirements=[
                f"{name}=={version(name)}" for name in ("mlflow", "numpy", "pandas", "safetensors")
            ],
        )
