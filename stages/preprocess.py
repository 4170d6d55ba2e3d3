"""Turns one dataset's source into Parquet, with a record of what was kept and dropped."""

from infocensor.data.preprocess import describe, prepared_files
from infocensor.data.storage import read_record
from infocensor.project.folder import Project
from infocensor.support.errors import InputError
from infocensor.support.files import write_bytes, write_folder


def run(project: Project, dataset: str) -> str:
    """Writes the processed dataset and its folds, and returns a description of it."""
    params = project.params
    if dataset not in params.run.datasets:
        raise InputError(
            f"'{dataset}' is not switched on. Run `infocensor data add {dataset} PATH`."
        )
    source = project.root / params.run.datasets[dataset]
    recipe, target = params.preprocess[dataset], project.processed(dataset)
    prepared, *later_folds = prepared_files(recipe, source, project.state, params.compute.device)
    for suffix in (".json", ".parquet"):
        write_bytes(target.with_suffix(suffix), prepared.with_suffix(suffix).read_bytes())
    # DVC needs the folder, and something in it, with or without folds.
    files = {"README.txt": b"With split.folds, the dataset as each later fold has it.\n"}
    files |= {f"{fold}.parquet": path.read_bytes() for fold, path in enumerate(later_folds, 1)}
    write_folder(target.with_suffix(".folds"), files)
    return describe(dataset, read_record(prepared))
