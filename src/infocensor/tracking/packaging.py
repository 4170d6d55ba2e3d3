"""Packaging the head as an MLflow model. A plain source file loads it, so nothing is pickled."""

import tempfile
import warnings
from importlib.metadata import version
from pathlib import Path

import mlflow.pyfunc
import pandas as pd
import torch
from mlflow.models import ModelSignature, infer_signature

from infocensor.serving.folder import HEAD
from infocensor.serving.model import Model
from infocensor.support.files import json_bytes, write_folder
from infocensor.support.settings import TEMPLATES
from infocensor.training.trainer import dump_tensors

LOADER = "infocensor_head"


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
    answers = record.task.answers(torch.zeros(1, len(record.classes) or 1))
    answers["prediction"] = record.typed(answers["prediction"])
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
        # MLflow asks for an example to check the signature by, which a user cannot act on.
        warnings.filterwarnings("ignore", ".*An input example was not provided")
        # Its hint on missing integers is for inputs, and a prediction is never missing.
        warnings.filterwarnings("ignore", "Hint: Inferred schema contains integer")
        write_folder(Path(scratch, "head"), contents)
        mlflow.pyfunc.save_model(
            str(folder),
            loader_module=LOADER,
            signature=ModelSignature(None, infer_signature(answers).inputs),
            data_path=str(Path(scratch, "head")),
            code_paths=[str(TEMPLATES / f"{LOADER}.py")],
            pip_requirements=[
                f"{name}=={version(name)}" for name in ("mlflow", "numpy", "pandas", "safetensors")
            ],
        )
