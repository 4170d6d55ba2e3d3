"""Adding a dataset to a project: check it, copy it, add it to DVC and switch its tasks on."""

import io
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path, PurePosixPath

from infocensor.data.preprocess import prepared_files
from infocensor.data.sources import SourceFile, source_files
from infocensor.data.storage import DatasetRecord, read_record
from infocensor.models.methods import methods_only_for
from infocensor.project.folder import Project
from infocensor.project.params import parse_params
from infocensor.support.errors import InputError
from infocensor.support.settings import read_yaml, set_key, write_yaml
from infocensor.support.spec import suggest
from infocensor.tables.shards import locate, shards_of, source_name


def _files(source: str) -> Iterator[SourceFile]:
    """Yields the files of a local path, a glob or a URL."""
    if Path(source).exists():
        yield from source_files(Path(source))
        return
    for shard in shards_of(source):
        with shard.open() as file:
            yield SourceFile(PurePosixPath(shard.relative), shard.size, file.read)


def _stage_copy(name: str, sources: Sequence[str], folder: Path) -> Path:
    """Copies the sources into `folder` as one file that is named after the dataset.

    A single file keeps its format's suffix. Anything else is packed into a tar archive.
    """
    system, path = locate(sources[0])
    if len(sources) > 1 or not system.isfile(path):
        # DVC hashes one uncompressed archive far faster than thousands of files.
        with tarfile.open(folder / f"{name}.tar", "w") as packed:
            for file in chain.from_iterable(map(_files, sources)):
                member = tarfile.TarInfo(str(file.path))
                member.size = file.size
                packed.addfile(member, io.BytesIO(file.read()))
        return folder / f"{name}.tar"
    suffixes = PurePosixPath(source_name(sources[0])).suffixes[-2:]
    if suffixes[:1] not in ([".tar"], [".csv"], [".tsv"], [".jsonl"], [".ndjson"], [".json"]):
        suffixes = suffixes[-1:]
    copy = folder / (name + "".join(suffix.lower() for suffix in suffixes if suffix[1:].isalnum()))
    with system.open(path) as original, copy.open("wb") as written:
        shutil.copyfileobj(original, written)
    return copy


def add_dataset(
    project: Project, name: str, sources: Sequence[str]
) -> tuple[DatasetRecord, list[str]]:
    """Checks a dataset's sources, copies them to data/raw/ and switches its tasks on.

    Returns the dataset's description and its tasks. A source that fails the check changes nothing.
    """
    for source in sources:
        if not (Path(source).exists() or re.search(r"://|[*?\[]", source)):
            raise InputError(f"{source} does not exist.")
        if project.root.is_relative_to(Path(source).resolve()):
            raise InputError(f"{source} contains the project itself. Give the data's own folder.")
    unvalidated = read_yaml(project.params_file)
    declared = unvalidated.get("preprocess", {}) if isinstance(unvalidated, dict) else {}
    if name not in declared:
        raise InputError(
            f"params.yaml declares no dataset '{name}' under `preprocess`. "
            f"{suggest(name, declared)}"
        )
    # Tasks may be switched on before their data is added, so validate as if all data were here.
    trainable = [dataset for dataset in declared if dataset in unvalidated.get("train", {})]
    set_key(unvalidated, "run.datasets", dict.fromkeys([name, *trainable], ""))
    params = parse_params(unvalidated, "params.yaml", project.root)

    raw = project.root / "data" / "raw"
    raw.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=raw) as scratch:
        copy = _stage_copy(name, sources, Path(scratch))
        try:
            recipe, device = params.preprocess[name], params.compute.device
            record = read_record(prepared_files(recipe, copy, project.state, device)[0])
        except InputError as error:
            raise InputError(
                str(error).replace(str(copy), ", ".join(map(source_name, sources)))
            ) from None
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
        baselines = [
            name for name in methods_only_for(record.keeps) if name not in params.run.methods
        ]
        set_key(document, "run.baselines", list(dict.fromkeys([*params.run.baselines, *baselines])))
    write_yaml(project.params_file, document)
    return record, tasks
