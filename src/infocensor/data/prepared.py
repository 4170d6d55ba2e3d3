"""Finding a dataset's source, and processing it once for each content and description."""

from pathlib import Path, PurePosixPath

from infocensor.data.datasets.base import DatasetSpec
from infocensor.data.preprocess import preprocess
from infocensor.support.errors import InputError
from infocensor.support.files import atomic, sha256
from infocensor.support.fingerprints import code_hash, content_hash

DOWNLOADS = PurePosixPath("data/downloads")


def is_download(source: str) -> bool:
    return PurePosixPath(source).parent == DOWNLOADS


def locate_source(name: str, recipe: DatasetSpec, source: str, root: Path, state: Path) -> Path:
    """The source on disk. One that is named under data/downloads is fetched first."""
    path = recipe.download(state / "downloads") if is_download(source) else root / source
    if path is None or not path.exists():
        raise InputError(
            f"The {name} data is not at {source}. Run `infocensor data add {name} PATH`, "
            "or `dvc pull` if it was added on another machine."
        )
    return path


def prepared_file(recipe: DatasetSpec, source: Path, state: Path) -> Path:
    """The processed Parquet file, from the cache under `state` if it was made before."""
    files = sorted(p for p in source.rglob("*") if p.is_file()) if source.is_dir() else [source]
    contents = [(file.relative_to(source).as_posix(), sha256(file)) for file in files]
    code = code_hash((preprocess.__module__, type(recipe).__module__))
    key = content_hash([recipe.model_dump(mode="json"), recipe.fingerprint(), contents, code])
    path = state / "processed" / key[:32] / "dataset.parquet"
    if not path.is_file():
        with atomic(path.parent, folder=True) as scratch:
            preprocess(recipe, source, scratch / path.name)
    return path
