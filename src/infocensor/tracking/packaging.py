"""The head as an MLflow model. It is loaded by a module of plain source, so nothing is pickled."""

import tempfile
from importlib.metadata import version
from pathlib import Path

import mlflow.pyfunc

from infocensor.model.files import HEAD, ModelParts
from infocensor.support.defaults import TEMPLATES
from infocensor.support.files import json_bytes, write_folder
from infocensor.training.checkpoint import dump_tensors

LOADER = "infocensor_head"


def save_head(model: ModelParts, folder: Path) -> None:
    contents = {
        HEAD: dump_tensors(model.head.state_dict()),
        "classes.json": json_bytes(model.record.classes),
    }
    with tempfile.TemporaryDirectory() as scratch:
        write_folder(Path(scratch, "head"), contents)
        mlflow.pyfunc.save_model(
            str(folder),
            loader_module=LOADER,
            data_path=str(Path(scratch, "head")),
            code_paths=[str(TEMPLATES / f"{LOADER}.py")],
            pip_requirements=[
                f"{name}=={version(name)}" for name in ("mlflow", "numpy", "pandas", "safetensors")
            ],
        )
