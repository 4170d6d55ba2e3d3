"""Pretrained networks from Hugging Face, and the cache of what they have embedded."""

import inspect
import os
import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from platformdirs import user_cache_path
from torch import Tensor, nn

from infocensor.support.errors import InputError
from infocensor.support.files import sha256
from infocensor.support.fingerprints import content_hash, library_version
from infocensor.support.settings import means_off

# Stands for no token, in the rows of a batch that are shorter than the longest.
NO_TOKEN = -1

VARIABLE = "INFOCENSOR_CACHE"
_LIBRARIES = ("torch", "transformers", "sentence_transformers", "tokenizers")
_announce: ContextVar[Callable[[str], None] | None] = ContextVar("announce", default=None)


@contextmanager
def _opening(name: str) -> Iterator[None]:
    if find_spec("sentence_transformers") is None:
        raise InputError("A pretrained backbone needs infocensor's `backbones` extra. Install it.")
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, KeyError, ImportError) as error:
        if "trust_remote_code" in str(error):
            raise InputError(
                f"The backbone '{name}' needs its own code, which is never run."
            ) from None
        raise InputError(
            f"The backbone '{name}' cannot be opened: {str(error).strip().splitlines()[0]} "
            "Give a Hugging Face name, as owner/model, or a folder that holds such a model."
        ) from None


def revision_of(name: str, wanted: str | None = None) -> str:
    """The hub's commit, or the hash of a folder's files."""
    if (folder := Path(name)).is_dir():
        files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*")}
        shown = {n: p for n, p in files.items() if p.is_file() and "/." not in f"/{n}"}
        return content_hash({n: sha256(path) for n, path in shown.items()})
    with _opening(name):
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(name, "config.json", revision=wanted)).parent.name


def _pinned(name: str, revision: str) -> dict[str, Any]:
    if not Path(name).is_absolute():
        return {"revision": revision, "trust_remote_code": False}
    if not Path(name).is_dir() or revision_of(name) != revision:
        raise InputError(
            f"The backbone's folder {name} is gone or has changed since the model was trained. "
            "Restore it, or train the model again."
        )
    return {"trust_remote_code": False}


class TextNetwork(nn.Module):
    def __init__(self, name: str, revision: str) -> None:
        super().__init__()
        with _opening(name):
            from sentence_transformers import SentenceTransformer

            self.model: Any = SentenceTransformer(name, **_pinned(name, revision)).float()

    def embed(self, texts: Sequence[str]) -> Tensor:
        return torch.from_numpy(self.model.encode(list(texts), show_progress_bar=False))

    def forward(self, tokens: Tensor) -> Tensor:
        batch = {
            "input_ids": tokens.clamp_min(0).long(),
            "attention_mask": (tokens != NO_TOKEN).long(),
        }
        embedded: Tensor = self.model(batch)["sentence_embedding"]
        return embedded


class ImageNetwork(nn.Module):
    """Takes (rows, side, side, 3) RGB bytes."""

    def __init__(self, name: str, revision: str) -> None:
        super().__init__()
        with _opening(name):
            from transformers import AutoModel
            from transformers.image_processing_base import ImageProcessingMixin

            pinned = _pinned(name, revision)
            self.model, found = AutoModel.from_pretrained(name, output_loading_info=True, **pinned)
            if self.model.main_input_name != "pixel_values":
                raise InputError(f"The backbone '{name}' is not an image encoder alone.")
            # The settings only: the processors themselves need torchvision.
            settings = ImageProcessingMixin.get_image_processor_dict(name, **pinned)[0]
        self.model.float()
        # A classifier's checkpoint has no pooler, and gets a random one.
        self.pooled = not any("pooler" in key for key in found["missing_keys"])
        size = settings.get("crop_size") or settings.get("size", 224)
        self.usual_side: int = size if isinstance(size, int) else min(size.values())
        self.centre, self.spread = (
            nn.Buffer(255 * torch.tensor(settings.get(key, 0.5)))
            for key in ("image_mean", "image_std")
        )
        any_size = {"interpolate_pos_encoding"} & set(
            inspect.signature(self.model.forward).parameters
        )
        self.options = dict.fromkeys(any_size, True)

    def forward(self, pixels: Tensor) -> Tensor:
        scaled = ((pixels.float() - self.centre) / self.spread).permute(0, 3, 1, 2)
        outputs = self.model(scaled, **self.options)
        pooled = outputs.get("pooler_output") if self.pooled else None
        embedded: Tensor = outputs.last_hidden_state[:, 0] if pooled is None else pooled.flatten(1)
        return embedded


@lru_cache(maxsize=2)
def pretrained(kind: str, name: str, revision: str) -> TextNetwork | ImageNetwork:
    return (TextNetwork if kind == "text" else ImageNetwork)(name, revision).eval()


def library_versions() -> list[str | None]:
    return list(map(library_version, _LIBRARIES))


@contextmanager
def keeping_embeddings(tell: Callable[[str], None]) -> Iterator[None]:
    """They are uncensored, so they are kept only inside this block, which says where."""
    token = _announce.set(cache(tell))
    try:
        yield
    finally:
        _announce.reset(token)


class EmbeddingCache:
    """Of one backbone, in a folder that is its owner's alone."""

    def __init__(self, backbone: object | None) -> None:
        named, tell = os.environ.get(VARIABLE, ""), _announce.get()
        self.path: Path | None = None
        if backbone is not None and tell and not means_off(named):
            base = Path(named).expanduser() if named else user_cache_path("infocensor")
            folder = (base / "embeddings").absolute()
            self.path = folder / f"{content_hash([backbone, library_versions()])}.sqlite"
            tell(f"Uncensored embeddings are kept in {folder}. {VARIABLE}=off keeps none.")

    @contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        try:
            if self.path:
                self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
                self.path.touch(0o600)
            with closing(sqlite3.connect(self.path or ":memory:", timeout=60)) as db, db:
                db.execute("CREATE TABLE IF NOT EXISTS known (hash BLOB PRIMARY KEY, vector BLOB)")
                yield db
        except (OSError, sqlite3.Error) as error:
            raise InputError(
                f"The embedding cache {self.path} cannot be used ({error}). Delete it, or set "
                f"{VARIABLE} to another folder or to 'off'."
            ) from None

    def find(self, hashes: Sequence[bytes]) -> dict[bytes, bytes]:
        with self._opened() as db:
            query = "SELECT hash, vector FROM known WHERE hash = ?"
            return dict(pair for digest in hashes for pair in db.execute(query, (digest,)))

    def add(self, vectors: Mapping[bytes, bytes]) -> None:
        with self._opened() as db:
            db.executemany("INSERT OR IGNORE INTO known VALUES (?, ?)", vectors.items())
