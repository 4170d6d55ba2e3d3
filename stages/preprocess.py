"""Turns one dataset's source into Parquet, with a record of what was kept and dropped."""

from infocensor.data.preprocess import describe, prepared_file
from infocensor.data.storage import read_record
from infocensor.project.folder import Project
from infocensor.support.errors import InputError
from infocensor.support.files import write_bytes


def run(project: Project, dataset: str) -> str:
    params = project.params
    if dataset not in params.run.datasets:
        raise InputError(
            f"'{dataset}' is not switched on. Run `infocensor data add {dataset} PATH`."
        )
    source = project.root / params.run.datasets[dataset]
    prepared = prepared_file(
        params.preprocess[dataset], source, project.state, params.compute.device
    )
    for suffix in (".json", ".parquet"):
        content = prepared.with_suffix(suffix).read_bytes()
        write_bytes(project.processed(dataset).with_suffix(suffix), content)
    return describe(dataset, read_record(prepared))
