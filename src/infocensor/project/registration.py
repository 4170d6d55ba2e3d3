"""Adding a dataset's source to a project: check it, copy it, tell DVC, switch its tasks on."""

import io
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Sequence
from pathlib import Path

from infocensor.data.preprocess import prepared_file
from infocensor.data.sources import source_files
from infocensor.data.storage import DatasetRecord, read_record
from infocensor.models.methods import methods_only_for
from infocensor.project.folder import Project
from infocensor.project.params import parse_params
from infocensor.support.errors import InputError
from infocensor.support.settings import read_yaml, set_key, write_yaml
from infocensor.support.spec import suggest


def _pack(sources: Sequence[Path], archive: Path) -> None:
    """One plain archive, which DVC hashes far faster than thousands of files."""
    with tarfile.open(archive, "w") as packed:
        for source in sources:
            for file in source_files(source):
                member = tarfile.TarInfo(str(file.path))
                member.size = file.size
                packed.addfile(member, io.BytesIO(file.read()))


def _stage_copy(name: str, sources: Sequence[Path], folder: Path) -> Path:
    if len(sources) > 1 or sources[0].is_dir():
        _pack(sources, folder / f"{name}.tar")
        return folder / f"{name}.tar"
    endings = sources[0].suffixes[-2:]
    if endings[:1] not in ([".tar"], [".csv"], [".tsv"]):
        endings = endings[-1:]
    suffix = "".join(ending.lower() for ending in endings if ending[1:].isalnum())
    return Path(shutil.copyfile(sources[0], folder / f"{name}{suffix}"))


def add_dataset(
    project: Project, name: str, sources: Sequence[Path]
) -> tuple[DatasetRecord, list[str]]:
    """Returns what the source holds, and its tasks. One that fails its check changes nothing."""
    for source in sources:
        if not source.exists():
            raise InputError(f"{source} does not exist.")
        if project.root.is_relative_to(source.resolve()):
            raise InputError(f"{source} contains the project itself. Give the data's own folder.")
    # The user may have switched tasks on already, which is invalid until their data is here.
    plain = read_yaml(project.params_file)
    declared = plain.get("preprocess", {}) if isinstance(plain, dict) else {}
    if name not in declared:
        raise InputError(
            f"params.yaml declares no dataset '{name}' under `preprocess`. "
            f"{suggest(name, declared)}"
        )
    set_key(
        plain,
        "run.datasets",
        dict.fromkeys([name, *(n for n in declared if n in plain.get("train", {}))], ""),
    )
    params = parse_params(plain, "params.yaml", project.root)

    raw = project.root / "data" / "raw"
    raw.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=raw) as scratch:
        copy = _stage_copy(name, sources, Path(scratch))
        try:
            record = read_record(prepared_file(params.preprocess[name], copy, project.state))
        except InputError as error:
            raise InputError(str(error).replace(str(copy), ", ".join(map(str, sources)))) from None
        stored = copy.replace(raw / copy.name).relative_to(project.root).as_posix()
    dvc = subprocess.run(
        [sys.executable, "-m", "dvc", "add", stored],
        cwd=project.root,
        capture_output=True,
        text=True,
    )
    if dvc.returncode:
        raise InputError(f"`dvc add {stored}` failed: {dvc.stderr.strip()}")

    tasks = [task for task, (dataset, _) in params.known_tasks().items() if dataset == name]
    document = read_yaml(project.params_file, editable=True)
    set_key(document, f"run.datasets.{name}", stored)
    set_key(document, "run.tasks", list(dict.fromkeys([*params.run.tasks, *tasks])))
    if record.target is None:
        wanted = [name for name in methods_only_for(record.keeps) if name not in params.run.methods]
        set_key(document, "run.baselines", list(dict.fromkeys([*params.run.baselines, *wanted])))
    write_yaml(project.params_file, document)
    return record, tasks
