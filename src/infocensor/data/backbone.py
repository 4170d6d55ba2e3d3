"""A frozen network that turns each raw record into a vector, before anything is censored.

Every model's record refers to `Backbone`, so the code that runs a network is imported only inside
the methods that need it.
"""

from __future__ import annotations

import copy
import hashlib
import math
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self, cast

import numpy as np
from pydantic import PositiveInt, PrivateAttr

from infocensor.data.membership import stack_hashes
from infocensor.support.errors import InputError
from infocensor.support.lazy import torch
from infocensor.support.spec import Spec
from infocensor.tables.frames import as_array
from infocensor.tables.magnitudes import Magnitude

if TYPE_CHECKING:
    from infocensor.data.images import Framer

# Records are embedded and cached this many at a time, which bounds the memory and a crash's loss.
CHUNK = 1024

LongTexts = Literal["cut", "parts"]


class Inputs(NamedTuple):
    """A network's inputs, and what identifies the record behind each row."""

    values: torch.Tensor
    # What identifies a record, for keyed noise and for recognising training rows. After a backbone
    # it is a hash of the raw record, because an embedding's last bits vary with its batch.
    contents: torch.Tensor


def weights_hash(module: torch.nn.Module) -> str:
    """Returns the SHA-256 hash of a module's state dict."""
    digest = hashlib.sha256()
    for name, tensor in sorted(module.state_dict().items()):
        digest.update(name.encode() + as_array(tensor).tobytes())
    return digest.hexdigest()


def _record_hash(record: str | torch.Tensor) -> bytes:
    if isinstance(record, str):
        content = record.encode(errors="replace")
    else:
        # Adding zero turns -0.0 into 0.0.
        content = (record + 0).numpy().tobytes()
    return hashlib.sha256(content).digest()


def as_tensor(data: Any) -> torch.Tensor:
    """Returns the input of a user's module as a CPU tensor, after checking its shape and type."""
    array = data if isinstance(data, torch.Tensor) else as_array(data)
    if (
        array.ndim < 2
        or not len(array)
        or (isinstance(array, np.ndarray) and array.dtype.kind not in "biuf")
    ):
        raise InputError("Your own module takes its rows as one tensor or array of numbers.")
    return array.detach().cpu() if isinstance(array, torch.Tensor) else torch.tensor(array)


def row_lengths(rows: torch.Tensor) -> np.ndarray:
    """Returns each row's Euclidean norm, as a matrix of one column. It is zero for token ids."""
    lengths = torch.linalg.vector_norm(rows.flatten(1).float(), dim=1, keepdim=True)
    return np.array(lengths.numpy() * (rows.dtype != torch.int64), float)


class TextOptions(Spec):
    """The user's options for a text backbone."""

    # The prefix of each record: the name of one of the backbone's prompts, or the text itself.
    prompt: str | None = None
    # The same for queries.
    query_prompt: str | None = None
    # Whether a text that is too long is cut, or embedded in parts that are averaged.
    long_texts: LongTexts | None = None


class Backbone(Spec):
    """The stored description of a backbone, from which its network can be loaded again."""

    kind: Literal["text", "image", "module"]
    # A Hugging Face name, a folder, or the class of a user's module.
    name: str
    # The hub's commit, or the hash of the folder or of the module's weights.
    revision: str
    # The shape and type of one record, unless that is a text.
    shape: tuple[PositiveInt, ...] = ()
    dtype: Literal["float32", "uint8", "int64"] | None = None
    # The prefixes of a record's text and of a query's. None means the model's default.
    prompt: str | None = None
    query_prompt: str | None = None
    # Some models send documents and queries through different layers.
    task: Literal["document", "query"] | None = None
    long_texts: LongTexts = "cut"
    # Whether images go through the model's own processor. Before version 3, they were only
    # resized to a square.
    processor: bool = False
    # For a user's module, the range of its training inputs' norms, for the input drift check.
    magnitude: Magnitude | None = None
    _module: Any = PrivateAttr(None)

    @classmethod
    def named(
        cls,
        kind: Literal["text", "image"],
        name: str,
        side: int | None = None,
        revision: str | None = None,
        texts: TextOptions | None = None,
    ) -> Self:
        """Loads a pretrained backbone by Hugging Face name or folder, and pins its revision."""
        from infocensor.data.pretrained import revision_of

        name = str(Path(name).resolve()) if Path(name).is_dir() else name
        texts = texts or TextOptions()
        backbone = cls(
            kind=kind, name=name, revision=revision_of(name, revision), processor=kind == "image"
        )
        network: Any = backbone.network()
        if kind == "image":
            side = side or network.default_side
            return backbone.model_copy(update={"shape": (side, side, 3), "dtype": "uint8"})
        prompt, query = network.prompts(texts.prompt, texts.query_prompt)
        text_options = {"task": "document", "long_texts": texts.long_texts or "cut"}
        return backbone.model_copy(update={"prompt": prompt, "query_prompt": query, **text_options})

    @classmethod
    def of(cls, module: torch.nn.Module, example: Any) -> Self:
        """Returns a backbone for a user's own module, whose inputs are like `example`."""
        rows = as_tensor(example)
        integer_type: Any = "uint8" if rows.dtype == torch.uint8 else "int64"
        backbone = cls(
            kind="module",
            name=type(module).__name__,
            revision=weights_hash(module),
            shape=tuple(rows.shape[1:]),
            dtype="float32" if rows.is_floating_point() else integer_type,
            magnitude=Magnitude.of("the tensor", row_lengths(rows), np.arange(len(rows))),
        )
        backbone.attach(module)
        return backbone

    def attach(self, module: torch.nn.Module) -> None:
        """Keeps a frozen copy of the module, so that training it further cannot change a model."""
        self._module = copy.deepcopy(module).cpu().float().eval().requires_grad_(False)

    def network(self) -> torch.nn.Module:
        """Returns the torch module, and loads it first if it is a pretrained one."""
        from infocensor.data.pretrained import pretrained

        if self.kind != "module":
            return pretrained(self.kind, self.name, self.revision, self.processor)
        if self._module is None:
            raise InputError(
                f"This model starts with your own {self.name}, whose code is not stored. Open it "
                f"in Python, with infocensor.load(folder, backbone={self.name}(…))."
            )
        return cast(torch.nn.Module, self._module)

    def describe(self) -> str:
        """Returns a phrase for reports that says how records are embedded."""
        prompt = f", after '{self.prompt}'" if self.prompt else ""
        parts = ", long ones in parts" if self.long_texts == "parts" else ""
        return f"embedded by {self.name}, revision {self.revision[:12]}{prompt}{parts}"

    def for_queries(self) -> Self:
        """Returns the backbone that embeds queries, with their prompt in place of a document's."""
        if not self.task:
            return self
        return self.model_copy(update={"prompt": self.query_prompt, "task": "query"})

    def are_long(self, texts: Iterable[str]) -> np.ndarray:
        """Returns which texts have more tokens than the model reads."""
        network: Any = self.network()
        return np.array([len(network.parts(text, self.prompt)) > 1 for text in texts], bool)

    def framer(self) -> Framer:
        """Returns the function that resizes and crops an image for this backbone."""
        from infocensor.data.images import squashed

        network, side = cast(Any, self.network()), self.shape[0]
        return partial(network.frame, side=side) if self.processor else squashed(side)

    def rows_of(self, data: Any) -> torch.Tensor:
        """Returns the data as a tensor, after checking that it fits the user's module."""
        rows = as_tensor(data)
        if rows.shape[1:] != self.shape or rows.is_floating_point() != (self.dtype == "float32"):
            raise InputError(
                f"This model takes rows of shape {self.shape} in {self.dtype}, and these are "
                f"{tuple(rows.shape[1:])} in {rows.dtype}."
            )
        if self.dtype == "uint8" and rows.dtype != torch.uint8 and (rows != rows.byte()).any():
            raise InputError("This model takes bytes, and these values are not all from 0 to 255.")
        return rows.to(getattr(torch, str(self.dtype)))

    def _vectors(self, records: Sequence[Any]) -> torch.Tensor:
        """Runs the network on the records, without the cache."""
        from infocensor.data.pretrained import TextNetwork
        from infocensor.support.runtime import on_device

        if isinstance(network := self.network(), TextNetwork):
            embed = network.embed_in_parts if self.long_texts == "parts" else network.embed
            return embed(records, self.prompt, self.task)
        batch_size = min(256, 1 + (1 << 20) // math.prod(self.shape))
        batches = torch.stack(list(records)).split(batch_size)
        with on_device() as device:
            parts = [network.to(device)(rows.to(device)) for rows in batches]
        if not isinstance(parts[0], torch.Tensor) or parts[0].ndim != 2:
            raise InputError(
                f"{self.name} must return one (rows, features) tensor. Pool its output."
            )
        return torch.cat(parts).float().cpu()

    def hashes(self, records: Iterable[str | torch.Tensor]) -> torch.Tensor:
        """Returns the SHA-256 hash of each record, as a row of bytes."""
        return stack_hashes(map(_record_hash, records))

    def embed(self, records: Iterable[str | torch.Tensor], count: int) -> Inputs:
        """Returns the records' embeddings and hashes. `count` is their number, for progress.

        Equal records are embedded once, and cached embeddings are reused.
        """
        from infocensor.data.pretrained import EmbeddingCache
        from infocensor.support.text import progress_bar

        # A module's code is not in its hash, so its embeddings cannot be cached.
        cache = EmbeddingCache(None if self.kind == "module" else self.model_dump())
        pending, hashes, known = iter(records), list[bytes](), dict[bytes, bytes]()
        shown = count > CHUNK and self.kind != "module"
        with progress_bar("embedding", count, "row", shown=shown) as bar:
            while chunk := list(islice(pending, CHUNK)):
                digests = list(map(_record_hash, chunk))
                hashes += digests
                known |= cache.find(digests)
                new = {
                    digest: record
                    for digest, record in zip(digests, chunk, strict=True)
                    if digest not in known
                }
                if new:
                    with torch.no_grad():
                        vectors = self._vectors(list(new.values()))
                    if not vectors.isfinite().all():
                        raise InputError(
                            f"{self.name} gives values that are not finite for some rows."
                        )
                    fresh = {
                        digest: vector.tobytes()
                        for digest, vector in zip(new, vectors.numpy(), strict=True)
                    }
                    cache.add(fresh)
                    known |= fresh
                bar.update(len(chunk))
        values = torch.frombuffer(
            bytearray().join(map(known.__getitem__, hashes)), dtype=torch.float32
        )
        return Inputs(values.view(len(hashes), -1), stack_hashes(hashes))
