"""Encodes one shard, and keeps the manifest in `_shards/` that records what made its output."""

import hashlib
import json
import os
import posixpath
import re
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Self

from infocensor.data.raw import image_paths
from infocensor.data.storage import is_processed
from infocensor.serving.client import Client
from infocensor.serving.ids import TEXT
from infocensor.serving.streaming import encode_file, open_client
from infocensor.support.errors import InputError
from infocensor.support.files import check_format, json_bytes, sha256, write_bytes
from infocensor.support.fingerprints import content_hash
from infocensor.support.keys import KEY_VARIABLE
from infocensor.support.spec import Spec
from infocensor.tables.frames import find_column
from infocensor.tables.listing import MANIFESTS, is_local, make_folder
from infocensor.tables.reader import read_chunks
from infocensor.tables.shards import Shard, locate, source_name

FORMAT_VERSION = 2
# These options only waive checks, and change no output.
_WAIVERS = ("constant", "unusual", "accept_leak")
# Images are looked up in parallel, since a remote store takes tens of milliseconds for each.
_LOOKUP_THREADS = 32


class RunSettings(Spec):
    """The settings that all shards of a run share."""

    model: str
    # A slow hash of the key, from which the key cannot be recovered. None if no key is used.
    key_check: str | None
    id_types: dict[str, str]
    # The options of `encode_file`.
    options: dict[str, Any]

    def affecting_output(self) -> dict[str, Any]:
        """Returns everything that determines an output, apart from its input."""
        settings = self.model_dump(mode="json")
        options = {n: value for n, value in settings.pop("options").items() if n not in _WAIVERS}
        return settings | options

    def difference(self, stored: dict[str, Any]) -> str | None:
        """Returns the name of the first setting that differs from a manifest's, or None.

        An older manifest lacks some options, which then count as None.
        """
        return next(
            (key for key, value in self.affecting_output().items() if stored.get(key) != value),
            None,
        )


@lru_cache(maxsize=1)
def key_check(key: str | None, model: str) -> str | None:
    """Returns a slow, salted hash by which keys can be compared without being stored."""
    if not key:
        return None
    return hashlib.scrypt(os.fsencode(key), salt=model.encode(), n=2**14, r=8, p=1, dklen=16).hex()


def model_hash(client: Client) -> str:
    """Returns a hash of the encoder's weights and its input format.

    Two models with equal weights may still read their inputs in different ways.
    """
    return content_hash([client.encoder_hash, client.record.inputs.model_dump(mode="json")])


class ShardTask(Spec):
    """The work of encoding one shard. It holds no secret, so it can be sent to a worker."""

    terms: RunSettings
    # The hash of the whole input's path or glob, by which a later run recognises its outputs.
    origin: str
    # The shard's URL, and its path within the input.
    source: str
    relative: str
    # It changes whenever the shard does.
    version: str
    # The output's folder, and its name there.
    out: str
    name: str

    @classmethod
    def of(cls, terms: RunSettings, origin: str, shard: Shard, out: str, client: Client) -> Self:
        """Builds the task for one shard of the input `origin`."""
        if shard.partition():
            # The path holds a column's value, and no column but the ids may be written out.
            stem = hashlib.sha256(shard.relative.encode()).hexdigest()[:16]
        else:
            stem = re.sub(r"(\.\w+)?\.(gz|bz2|xz|zip)$|\.\w+$", "", shard.relative)
        version = _version(*locate(shard.url)) + _images_version(client, shard)
        return cls(
            terms=terms,
            origin=path_hash(origin),
            source=shard.url,
            relative=shard.relative,
            version=version,
            out=out,
            name=f"{stem}.parquet",
        )

    def manifest(self, output_version: str | None) -> dict[str, Any]:
        """Returns the output's manifest. `output_version` is None until the output is written."""
        return {
            "format_version": FORMAT_VERSION,
            "origin": self.origin,
            "source": path_hash(self.source),
            "terms": self.terms.affecting_output(),
            "input": self.version,
            "output": output_version,
        }

    def is_done(self) -> bool:
        """Returns whether the output exists, and is of this input, model, key and options."""
        system, folder = locate(self.out)
        output_version = _version(system, f"{folder}/{self.name}")
        stored, expected = read_manifest(self.out, self.name) or {}, self.manifest(output_version)
        # Version 1 kept the input's order, which may leak an attribute.
        if stored.get("format_version") == 1 and self.terms.options["id_column"]:
            return False
        same_files = all(stored.get(key) == expected[key] for key in ("source", "input", "output"))
        return bool(output_version) and same_files and not self.terms.difference(stored["terms"])

    def claim(self) -> None:
        """Marks a finished output as this input's, if an earlier run named the input otherwise."""
        system, folder = locate(self.out)
        stored = read_manifest(self.out, self.name) or {}
        if stored.get("origin") != self.origin:
            write_file(
                system,
                manifest_path(folder, self.name),
                json_bytes(self.manifest(stored["output"])),
            )

    def run(self, client: Client, key: str | None) -> int:
        """Encodes the shard, writes its output and manifest, and returns the number of rows."""
        options = dict(self.terms.options)
        options["text_ids"] = [name for name, kind in self.terms.id_types.items() if kind == TEXT]
        options["noise_key"] = key if self.terms.key_check else None
        if self.terms.key_check and key_check(key, self.terms.model) != self.terms.key_check:
            raise InputError(
                f"This machine's {KEY_VARIABLE} is not the key of this run, so {self.name} is not "
                "encoded here. Give the same key to `encode` and to every worker."
            )
        if model_hash(client) != self.terms.model:
            raise InputError("The model was replaced during the run. Run again.")
        (system, folder), (store, path) = locate(self.out), locate(self.source)
        name, opened = source_name(self.source), partial(store.open, path)
        shard = Shard(name, self.relative, store.size(path), opened, self.source)
        manifest, target = manifest_path(folder, self.name), f"{folder}/{self.name}"
        local = is_local(system)
        if not local and "/" in self.name:
            for path in (manifest, target):
                make_folder(system, posixpath.dirname(path))
        # The manifest is written first. If the run is killed, an earlier output is then not taken
        # for this one, and this one is not taken for an unrelated file.
        write_file(system, manifest, json_bytes(self.manifest(None)))
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(target if local else f"{scratch}/shard.parquet")
            rows = encode_file(client, shard, file, force=True, **options)
            if not local:
                system.put_file(str(file), target)
        write_file(system, manifest, json_bytes(self.manifest(_version(system, target))))
        return rows


def path_hash(source: str) -> str:
    """Returns the hash that stands for a path in a manifest. A folder's name may be private."""
    return content_hash(posixpath.normpath(source_name(locate(source)[1])))


def manifest_path(folder: str, name: str) -> str:
    """Returns the path of the manifest of the output `name`."""
    return f"{folder}/{MANIFESTS}/{name}.json"


def write_file(system: Any, path: str, content: bytes) -> None:
    """Writes a file on a local disk or a remote store."""
    if is_local(system):
        write_bytes(Path(path), content)
    else:
        system.pipe_file(path, content)


def _version(system: Any, path: str) -> str:
    """Returns a text that changes whenever the file does, or "" if the file is missing."""
    system.invalidate_cache(path)
    try:
        # A local file's times will not do: an archive may give every file one modification time,
        # and the other time also moves with a chmod.
        if is_local(system):
            return sha256(Path(path))
        info = system.info(path)
    except FileNotFoundError:
        return ""
    keys = ("size", "ETag", "etag", "mtime", "modify", "created")
    return " ".join(str(info[key]) for key in keys if key in info)


def _images_version(client: Client, shard: Shard) -> str:
    """Returns a text that changes whenever one of the shard's images does, or "" for no images.

    The shard's own version is not enough, because a table holds only the names of its images.
    """
    layout, digest = client.record.inputs, hashlib.sha256()
    if (layout.backbone or layout).kind != "image" or is_processed(shard):
        return ""
    name = str(layout.column)
    for chunk in read_chunks(shard, text=[name], use=client.record.reads()):
        system, paths = image_paths(chunk[find_column(chunk, name, shard.name)], shard)
        with ThreadPoolExecutor(_LOOKUP_THREADS) as threads:
            digest.update(json_bytes(list(threads.map(partial(_version, system), paths))))
    return f" {digest.hexdigest()}"


def read_manifest(out: str, name: str) -> dict[str, Any] | None:
    """Returns an output's manifest, or None if it has none.

    Returns {} if a killed run left it half written, which some stores allow.
    """
    system, folder = locate(out)
    try:
        manifest = dict(json.loads(system.cat_file(manifest_path(folder, name))))
    except FileNotFoundError:
        return None
    except ValueError:
        return {}
    check_format(manifest, FORMAT_VERSION, f"The manifest of {name} in {source_name(out)}")
    return manifest


@lru_cache(maxsize=1)
def _client(folder: Path, trust_code: bool) -> Client:
    return open_client(folder, trust_code=trust_code)


def run_shard(
    task: ShardTask, folder: Path, trust_code: bool, key: str | None
) -> tuple[int, list[str]]:
    """Runs a task with the model in `folder`, and returns its number of rows and its warnings."""
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        rows = task.run(_client(folder, trust_code), key)
    return rows, [f"{task.relative}: {warning.message}" for warning in caught]
