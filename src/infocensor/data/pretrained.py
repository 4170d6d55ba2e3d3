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

# The padding id, for the rows of a batch that are shorter than the longest.
NO_TOKEN = -1

VARIABLE = "INFOCENSOR_CACHE"
_LIBRARIES = ("torch", "transformers", "sentence_transformers", "tokenizers")
_announce: ContextVar[Callable[[str], None] | None] = ContextVar("announce", default=None)


@contextmanager
def _opening(name: str) -> Iterator[None]:
    """Turns a failure to load the backbone `name` into an InputError."""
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
    """Returns a backbone's revision: its commit on the hub, or the hash of its folder's files."""
    if (folder := Path(name)).is_dir():
        files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*")}
        visible = {n: p for n, p in files.items() if p.is_file() and "/." not in f"/{n}"}
        return content_hash({n: sha256(path) for n, path in visible.items()})
    with _opening(name):
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError

        try:
            return Path(hf_hub_download(name, "config.json", revision=wanted)).parent.name
        except EntryNotFoundError:
            # Static and routed sentence-transformers models list only their modules.
            return Path(hf_hub_download(name, "modules.json", revision=wanted)).parent.name


def _pinned(name: str, revision: str) -> dict[str, Any]:
    """Returns the options that load exactly this revision. A folder is checked against its hash."""
    if not Path(name).is_absolute():
        return {"revision": revision, "trust_remote_code": False}
    if not Path(name).is_dir() or revision_of(name) != revision:
        raise InputError(
            f"The backbone's folder {name} is gone or has changed since the model was trained. "
            "Restore it, or train the model again."
        )
    return {"trust_remote_code": False}


class TextNetwork(nn.Module):
    """A sentence-transformers model, as a backbone for texts."""

    def __init__(self, name: str, revision: str) -> None:
        super().__init__()
        with _opening(name):
            from sentence_transformers import SentenceTransformer

            self.model: Any = SentenceTransformer(
                name, device="cpu", **_pinned(name, revision)
            ).float()

    def prompts(self, document: str | None, query: str | None) -> tuple[str, str]:
        """Returns the texts of the document prompt and the query prompt.

        Each argument is the name of one of the model's prompts, a prompt's text, or None for the
        model's own choice.
        """
        known = {name: text for name, text in self.model.prompts.items() if text}
        document_prompt = next(
            (known[n] for n in ("document", "passage", "corpus") if n in known), ""
        )
        default = (
            ""
            if document_prompt or "query" in known
            else known.get(self.model.default_prompt_name, "")
        )

        def text(option: str | None, otherwise: str) -> str:
            if option and option not in self.model.prompts and re.fullmatch(r"[\w.-]+", option):
                raise InputError(
                    f"The backbone has no prompt named '{option}'. It has: "
                    f"{', '.join(known) or 'none'}. Give the text itself, such as '{option}: '."
                )
            return otherwise if option is None else self.model.prompts.get(option, option)

        return text(document, document_prompt or default), text(query, known.get("query", default))

    def prompt_text(self, prompt: str | None) -> str:
        """Returns `prompt`, or the model's default prompt if that is None."""
        default = self.model.prompts.get(self.model.default_prompt_name) or ""
        return default if prompt is None else prompt

    def parts(self, text: str, prompt: str | None) -> list[str]:
        """Splits a text into the fewest equal parts that each fit the model's token limit."""
        tokenizer, prefix = self.model.tokenizer, self.prompt_text(prompt)
        max_tokens = self.model.max_seq_length or math.inf
        # No token is shorter than a byte.
        if len((prefix + text).encode(errors="replace")) + 8 <= max_tokens:
            return [text]
        count = len(tokenizer(prefix + text, verbose=False)["input_ids"])
        if count <= max_tokens:
            return [text]
        tokens = tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        offsets = [begin for begin, _ in tokens["offset_mapping"]]
        # Four tokens are kept spare, because a word that is cut in two may need more.
        part_count = math.ceil(len(offsets) / max(1, max_tokens - (count - len(offsets)) - 4))
        cuts = [
            0,
            *(offsets[len(offsets) * at // part_count] for at in range(1, part_count)),
            len(text),
        ]
        return [text[begin:end] for begin, end in pairwise(cuts)]

    def embed(self, texts: Sequence[str], prompt: str | None, task: str | None) -> Tensor:
        """Returns an embedding for each text. The model truncates a text that is too long."""
        options = {"prompt": prompt, "task": task} if task else {}
        with on_device() as device:
            options["device"] = str(device)
            vectors = self.model.encode(list(texts), show_progress_bar=False, **options)
        return torch.from_numpy(vectors)

    def embed_in_parts(self, texts: Sequence[str], prompt: str | None, task: str | None) -> Tensor:
        """Returns an embedding for each text, where a long text gets the mean of its parts.

        That mean is rescaled to the parts' mean norm.
        """
        parts = [self.parts(text, prompt) for text in texts]
        embeddings = self.embed(list(chain(*parts)), prompt, task).split(list(map(len, parts)))

        def mean(rows: Tensor) -> Tensor:
            return normalize(rows.mean(0), dim=0).mul(rows.norm(dim=1).mean())

        return torch.stack([rows[0] if len(rows) == 1 else mean(rows) for rows in embeddings])

    def forward(self, tokens: Tensor) -> Tensor:
        """Embeds rows of token ids that are padded with NO_TOKEN."""
        batch = {
            "input_ids": tokens.clamp_min(0).long(),
            "attention_mask": (tokens != NO_TOKEN).long(),
        }
        embedded: Tensor = self.model(batch)["sentence_embedding"]
        return embedded


class ImageNetwork(nn.Module):
    """A Hugging Face vision model, as a backbone for (rows, side, side, 3) RGB bytes.

    With `processed`, it follows the model's image processor. Our models before version 3 do not.
    """

    def __init__(self, name: str, revision: str, processed: bool) -> None:
        super().__init__()
        with _opening(name):
            from transformers import AutoImageProcessor, AutoModel
            from transformers.image_processing_base import ImageProcessingMixin

            pinned = _pinned(name, revision)
            self.model, loading_info = AutoModel.from_pretrained(
                name, output_loading_info=True, **pinned
            )
            if self.model.main_input_name != "pixel_values":
                raise InputError(f"The backbone '{name}' is not an image encoder alone.")
            if processed:
                # With Pillow's backend, the pixels do not depend on what else is installed.
                self.processor = AutoImageProcessor.from_pretrained(name, backend="pil", **pinned)
                centre, spread = self._probe(name)
            else:
                settings = ImageProcessingMixin.get_image_processor_dict(name, **pinned)[0]
                keys = "image_mean", "image_std"
                centre, spread = (255 * torch.tensor(settings.get(key, 0.5)) for key in keys)
        self.model.float()
        self.centre, self.spread = nn.Buffer(centre), nn.Buffer(spread)
        # A classifier's checkpoint has no pooler and gets a random one, which must not be used.
        self.pooled = not any("pooler" in key for key in loading_info["missing_keys"])
        # With this option, a vision transformer accepts images of any size.
        self.options: dict[str, bool] = {}
        if "interpolate_pos_encoding" in inspect.signature(self.model.forward).parameters:
            self.options["interpolate_pos_encoding"] = True

    def _probe(self, name: str) -> tuple[Tensor, Tensor]:
        """Returns the processor's per-channel mean and scale, and sets `default_side`.

        They are measured on a black and a white image, so that the normalisation can run inside the
        network, and so inside an export.
        """
        plain = Image.new("RGB", (90, 60), "black"), Image.new("RGB", (60, 90), "white")
        black, white = (torch.tensor(self.processor(i)["pixel_values"][0]) for i in plain)
        side: int = black.shape[-1]
        self.default_side = side
        if not black.shape == white.shape == (3, side, side):
            raise InputError(f"The backbone '{name}' does not take square images of one size.")
        black, white = black[:, side // 2, side // 2], white[:, side // 2, side // 2]
        return -255 * black / (white - black), 255 / (white - black)

    def frame(self, image: Image.Image, side: int) -> NDArray[np.uint8]:
        """Resizes and crops an image as the processor does, with its sizes scaled to `side`."""
        sizes = {
            name: {
                key: round(value * side / self.default_side) for key, value in dict(size).items()
            }
            for name in ("size", "crop_size")
            if (size := getattr(self.processor, name, None))
        }
        processed = self.processor(image, do_rescale=False, do_normalize=False, **sizes)
        return np.asarray(processed["pixel_values"][0], np.uint8).transpose(1, 2, 0)

    def forward(self, pixels: Tensor) -> Tensor:
        """Returns each image's pooled output, or its first token if no pooler was trained."""
        scaled = ((pixels.float() - self.centre) / self.spread).permute(0, 3, 1, 2)
        outputs = self.model(scaled, **self.options)
        pooled = outputs.get("pooler_output") if self.pooled else None
        embedded: Tensor = outputs.last_hidden_state[:, 0] if pooled is None else pooled.flatten(1)
        return embedded


@lru_cache(maxsize=2)
def pretrained(kind: str, name: str, revision: str, processed: bool) -> TextNetwork | ImageNetwork:
    """Loads a pretrained network in eval mode. The last two stay in memory."""
    if kind == "text":
        return TextNetwork(name, revision).eval()
    return ImageNetwork(name, revision, processed).eval()


def library_versions() -> list[str | None]:
    """Returns the versions of the libraries that can change an embedding."""
    return list(map(library_version, _LIBRARIES))


@contextmanager
def keeping_embeddings(announce: Callable[[str], None]) -> Iterator[None]:
    """Enables the embedding cache on disk inside the block.

    The embeddings are uncensored, so nothing is cached outside such a block, and `announce` is
    called with a message that says where they are kept.
    """
    token = _announce.set(cache(announce))
    try:
        yield
    finally:
        _announce.reset(token)


class EmbeddingCache:
    """One backbone's embeddings by record hash, in a SQLite file that only its owner can read.

    It stores nothing outside `keeping_embeddings`, or if `backbone` is None.
    """

    def __init__(self, backbone: object | None) -> None:
        setting, announce = os.environ.get(VARIABLE, ""), _announce.get()
        self.path: Path | None = None
        if backbone is not None and announce and not means_off(setting):
            base = Path(setting).expanduser() if setting else user_cache_path("infocensor")
            folder = (base / "embeddings").absolute()
            self.path = folder / f"{content_hash([backbone, library_versions()])}.sqlite"
            announce(f"Uncensored embeddings are kept in {folder}. {VARIABLE}=off keeps none.")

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
        """Returns the cached embeddings of those of the hashes that have one."""
        with self._opened() as db:
            query = "SELECT hash, vector FROM known WHERE hash = ?"
            return dict(pair for digest in hashes for pair in db.execute(query, (digest,)))

    def add(self, vectors: Mapping[bytes, bytes]) -> None:
        """Stores embeddings by the hashes of their records."""
        with self._opened() as db:
            db.executemany("INSERT OR IGNORE INTO known VALUES (?, ?)", vectors.items())
