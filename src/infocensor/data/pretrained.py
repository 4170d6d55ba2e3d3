"""Pretrained networks from Hugging Face, and the cache of what they have embedded."""

import inspect
import math
import os
import re
import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache
from importlib.util import find_spec
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from platformdirs import user_cache_path
from torch import Tensor, nn
from torch.nn.functional import normalize

from infocensor.support.errors import InputError
from infocensor.support.files import sha256
from infocensor.support.fingerprints import content_hash, library_version
from infocensor.support.runtime import on_device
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

            self.model: Any = SentenceTransformer(
                name, device="cpu", **_pinned(name, revision)
            ).float()

    def prompts(self, document: str | None, query: str | None) -> tuple[str, str]:
        """Each is given by its name in the model, as its text, or not at all."""
        known = {name: text for name, text in self.model.prompts.items() if text}
        own = next((known[n] for n in ("document", "passage", "corpus") if n in known), "")
        usual = "" if own or "query" in known else known.get(self.model.default_prompt_name, "")

        def text(given: str | None, otherwise: str) -> str:
            if given and given not in self.model.prompts and re.fullmatch(r"[\w.-]+", given):
                raise InputError(
                    f"The backbone has no prompt named '{given}'. It has: "
                    f"{', '.join(known) or 'none'}. Give the text itself, such as '{given}: '."
                )
            return otherwise if given is None else self.model.prompts.get(given, given)

        return text(document, own or usual), text(query, known.get("query", usual))

    def prompt_text(self, prompt: str | None) -> str:
        usual = self.model.prompts.get(self.model.default_prompt_name) or ""
        return usual if prompt is None else prompt

    def parts(self, text: str, prompt: str | None) -> list[str]:
        """The text, in as few equal parts as the model reads to their ends."""
        tokenizer, start = self.model.tokenizer, self.prompt_text(prompt)
        longest = self.model.max_seq_length or math.inf
        # No token is shorter than a byte.
        if len((start + text).encode(errors="replace")) + 8 <= longest:
            return [text]
        count = len(tokenizer(start + text, verbose=False)["input_ids"])
        if count <= longest:
            return [text]
        words = tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        places = [begin for begin, _ in words["offset_mapping"]]
        # A word that is parted may take a few more tokens.
        number = math.ceil(len(places) / max(1, longest - (count - len(places)) - 4))
        cuts = [0, *(places[len(places) * at // number] for at in range(1, number)), len(text)]
        return [text[begin:end] for begin, end in pairwise(cuts)]

    def embed(self, texts: Sequence[str], prompt: str | None, task: str | None) -> Tensor:
        options = {"prompt": prompt, "task": task} if task else {}
        with on_device() as device:
            options["device"] = str(device)
            vectors = self.model.encode(list(texts), show_progress_bar=False, **options)
        return torch.from_numpy(vectors)

    def embed_in_parts(self, texts: Sequence[str], prompt: str | None, task: str | None) -> Tensor:
        """The mean of each text's parts, as long as they are."""
        parts = [self.parts(text, prompt) for text in texts]
        each = self.embed(list(chain(*parts)), prompt, task).split(list(map(len, parts)))

        def mean(rows: Tensor) -> Tensor:
            return normalize(rows.mean(0), dim=0).mul(rows.norm(dim=1).mean())

        return torch.stack([rows[0] if len(rows) == 1 else mean(rows) for rows in each])

    def forward(self, tokens: Tensor) -> Tensor:
        batch = {
            "input_ids": tokens.clamp_min(0).long(),
            "attention_mask": (tokens != NO_TOKEN).long(),
        }
        embedded: Tensor = self.model(batch)["sentence_embedding"]
        return embedded


class ImageNetwork(nn.Module):
    """Takes (rows, side, side, 3) RGB bytes. Models before version 3 are not `processed`."""

    def __init__(self, name: str, revision: str, processed: bool) -> None:
        super().__init__()
        with _opening(name):
            from transformers import AutoImageProcessor, AutoModel
            from transformers.image_processing_base import ImageProcessingMixin

            pinned = _pinned(name, revision)
            self.model, found = AutoModel.from_pretrained(name, output_loading_info=True, **pinned)
            if self.model.main_input_name != "pixel_values":
                raise InputError(f"The backbone '{name}' is not an image encoder alone.")
            if processed:
                # Always Pillow's, so that the pixels do not depend on what else is installed.
                self.processor = AutoImageProcessor.from_pretrained(name, backend="pil", **pinned)
                centre, spread = self._probe(name)
            else:
                settings = ImageProcessingMixin.get_image_processor_dict(name, **pinned)[0]
                keys = "image_mean", "image_std"
                centre, spread = (255 * torch.tensor(settings.get(key, 0.5)) for key in keys)
        self.model.float()
        self.centre, self.spread = nn.Buffer(centre), nn.Buffer(spread)
        # A classifier's checkpoint has no pooler, and gets a random one.
        self.pooled = not any("pooler" in key for key in found["missing_keys"])
        any_size = {"interpolate_pos_encoding"} & set(
            inspect.signature(self.model.forward).parameters
        )
        self.options = dict.fromkeys(any_size, True)

    def _probe(self, name: str) -> tuple[Tensor, Tensor]:
        """The processor's scaling, which then runs inside the network and so inside an export."""
        plain = Image.new("RGB", (90, 60), "black"), Image.new("RGB", (60, 90), "white")
        black, white = (torch.tensor(self.processor(i)["pixel_values"][0]) for i in plain)
        self.usual_side: int = black.shape[-1]
        if not black.shape == white.shape == (3, self.usual_side, self.usual_side):
            raise InputError(f"The backbone '{name}' does not take square images of one size.")
        black, white = (v[:, self.usual_side // 2, self.usual_side // 2] for v in (black, white))
        return -255 * black / (white - black), 255 / (white - black)

    def frame(self, image: Image.Image, side: int) -> NDArray[np.uint8]:
        """The processor's own resizing and cropping, with its sizes in proportion to `side`."""
        sizes = {
            name: {key: round(value * side / self.usual_side) for key, value in dict(size).items()}
            for name in ("size", "crop_size")
            if (size := getattr(self.processor, name, None))
        }
        found = self.processor(image, do_rescale=False, do_normalize=False, **sizes)
        return np.asarray(found["pixel_values"][0], np.uint8).transpose(1, 2, 0)

    def forward(self, pixels: Tensor) -> Tensor:
        scaled = ((pixels.float() - self.centre) / self.spread).permute(0, 3, 1, 2)
        outputs = self.model(scaled, **self.options)
        pooled = outputs.get("pooler_output") if self.pooled else None
        embedded: Tensor = outputs.last_hidden_state[:, 0] if pooled is None else pooled.flatten(1)
        return embedded


@lru_cache(maxsize=2)
def pretrained(kind: str, name: str, revision: str, processed: bool) -> TextNetwork | ImageNetwork:
    if kind == "text":
        return TextNetwork(name, revision).eval()
    return ImageNetwork(name, revision, processed).eval()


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
