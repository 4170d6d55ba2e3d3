"""A frozen network that turns each raw record into a vector, before anything is censored.

Every model's record names this class, so what runs a network is imported only where it is used.
"""

from __future__ import annotations

import copy
import hashlib
import math
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, cast

import numpy as np
from pydantic import PositiveInt, PrivateAttr

from infocensor.data.membership import stack_hashes
from infocensor.support.errors import InputError
from infocensor.support.lazy import torch
from infocensor.support.spec import Spec
from infocensor.tables.frames import as_array

# Records are embedded and cached this many at a time, which bounds the memory and a crash's loss.
CHUNK = 1024


class Inputs(NamedTuple):
    values: torch.Tensor
    # What tells one record from another, for keyed noise and for knowing a training row again.
    # After a backbone it is a hash of the record: an embedding's last bits vary with its batch.
    contents: torch.Tensor


def weights_hash(module: torch.nn.Module) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(module.state_dict().items()):
        digest.update(name.encode() + as_array(tensor).tobytes())
    return digest.hexdigest()


def _record_hash(record: str | torch.Tensor) -> bytes:
    # Adding zero drops the sign of a zero.
    content = (
        record.encode(errors="replace")
        if isinstance(record, str)
        else (record + 0).numpy().tobytes()
    )
    return hashlib.sha256(content).digest()


def as_tensor(data: Any) -> torch.Tensor:
    array = data if isinstance(data, torch.Tensor) else as_array(data)
    if (
        array.ndim < 2
        or not len(array)
        or (isinstance(array, np.ndarray) and array.dtype.kind not in "biuf")
    ):
        raise InputError("Your own module takes its rows as one tensor or array of numbers.")
    return array.detach().cpu() if isinstance(array, torch.Tensor) else torch.tensor(array)


class Backbone(Spec):
    kind: Literal["text", "image", "module"]
    # A Hugging Face name, a folder, or the class of a user's module.
    name: str
    # The hub's commit, or the hash of the folder or of the module's weights.
    revision: str
    # Of one record, unless that is a text.
    shape: tuple[PositiveInt, ...] = ()
    dtype: Literal["float32", "uint8", "int64"] | None = None
    _module: Any = PrivateAttr(None)

    @classmethod
    def named(
        cls,
        kind: Literal["text", "image"],
        name: str,
        side: int | None = None,
        revision: str | None = None,
    ) -> Self:
        from infocensor.data.pretrained import ImageNetwork, revision_of

        name = str(Path(name).resolve()) if Path(name).is_dir() else name
        backbone = cls(kind=kind, name=name, revision=revision_of(name, revision))
        if isinstance(network := backbone.network(), ImageNetwork):
            side = side or network.usual_side
            return backbone.model_copy(update={"shape": (side, side, 3), "dtype": "uint8"})
        return backbone

    @classmethod
    def of(cls, module: torch.nn.Module, example: Any) -> Self:
        """Holds a copy, so that training the module further does not change a model."""
        rows = as_tensor(example)
        whole: Any = "uint8" if rows.dtype == torch.uint8 else "int64"
        backbone = cls(
            kind="module",
            name=type(module).__name__,
            revision=weights_hash(module),
            shape=tuple(rows.shape[1:]),
            dtype="float32" if rows.is_floating_point() else whole,
        )
        backbone.attach(module)
        return backbone

    def attach(self, module: torch.nn.Module) -> None:
        self._module = copy.deepcopy(module).cpu().float().eval().requires_grad_(False)

    def network(self) -> torch.nn.Module:
        from infocensor.data.pretrained import pretrained

        if self.kind != "module":
            return pretrained(self.kind, self.name, self.revision)
        if self._module is None:
            raise InputError(
                f"This model starts with your own {self.name}, whose code is not stored. Open it "
                f"in Python, with infocensor.load(folder, backbone={self.name}(…))."
            )
        return cast(torch.nn.Module, self._module)

    def describe(self) -> str:
        return f"embedded by {self.name}, revision {self.revision[:12]}"

    def rows_of(self, data: Any) -> torch.Tensor:
        rows = as_tensor(data)
        if rows.shape[1:] != self.shape or rows.is_floating_point() != (self.dtype == "float32"):
            raise InputError(
                f"This model takes rows of shape {self.shape} in {self.dtype}, and these are "
                f"{tuple(rows.shape[1:])} in {rows.dtype}."
            )
        return rows.to(getattr(torch, str(self.dtype)))

    def _vectors(self, records: Sequence[Any]) -> torch.Tensor:
        from infocensor.data.pretrained import TextNetwork
        from infocensor.support.runtime import default_device

        if isinstance(network := self.network(), TextNetwork):
            return network.embed(records)
        device, size = default_device(), min(256, 1 + (1 << 20) // math.prod(self.shape))
        parts = [
            network.to(device)(rows.to(device)) for rows in torch.stack(list(records)).split(size)
        ]
        if not isinstance(parts[0], torch.Tensor) or parts[0].ndim != 2:
            raise InputError(
                f"{self.name} must return one (rows, features) tensor. Pool its output."
            )
        return torch.cat(parts).float().cpu()

    def hashes(self, records: Iterable[str | torch.Tensor]) -> torch.Tensor:
        return stack_hashes(map(_record_hash, records))

    def embed(self, records: Iterable[str | torch.Tensor], count: int) -> Inputs:
        from infocensor.data.pretrained import EmbeddingCache
        from infocensor.support.text import progress_bar

        # A module's code is not in its hash, so its results cannot be kept.
        cache = EmbeddingCache(None if self.kind == "module" else self.model_dump())
        pending, hashes, known = iter(records), list[bytes](), dict[bytes, bytes]()
        shown = count > CHUNK and self.kind != "module"
        with progress_bar("embedding", count, "row", shown=shown) as bar:
            while chunk := list(islice(pending, CHUNK)):
                hashes += (digests := list(map(_record_hash, chunk)))
                known |= cache.find(digests)
                if new := {h: r for h, r in zip(digests, chunk, strict=True) if h not in known}:
                    with torch.no_grad():
                        vectors = self._vectors(list(new.values()))
                    if not vectors.isfinite().all():
                        raise InputError(
                            f"{self.name} gives values that are not finite for some rows."
                        )
                    cache.add(
                        fresh := {h: v.tobytes() for h, v in zip(new, vectors.numpy(), strict=True)}
                    )
                    known |= fresh
                bar.update(len(chunk))
        values = torch.frombuffer(
            bytearray().join(map(known.__getitem__, hashes)), dtype=torch.float32
        )
        return Inputs(values.view(len(hashes), -1), stack_hashes(hashes))
