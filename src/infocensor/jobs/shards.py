"""The job that encodes one shard of a table on a worker."""

import os
import tempfile
from functools import lru_cache
from pathlib import Path
from typing import Literal

from infocensor.jobs.base import Context, Job, Output
from infocensor.jobs.store import Store
from infocensor.serving.shard_task import ShardTask, run_shard
from infocensor.support.files import write_files
from infocensor.support.keys import KEY_VARIABLE
from infocensor.support.resources import Resource
from infocensor.support.runtime import Arithmetic


@lru_cache(maxsize=1)
def _fetch_model(
    store: str, files: tuple[tuple[str, str], ...]
) -> "tempfile.TemporaryDirectory[str]":
    """Copies a model's files from the store to a temporary folder, which later shards reuse."""
    folder = tempfile.TemporaryDirectory()
    write_files(Path(folder.name), {name: Store(store).blob(digest) for name, digest in files})
    return folder


class ShardJob(Job):
    """Encodes one shard. The noise key comes from the worker's environment, not from the job."""

    kind: Literal["shard"] = "shard"
    task: ShardTask
    # The names of the model's files, with their hashes in the store.
    files: tuple[tuple[str, str], ...]
    trust_code: bool
    has_backbone: bool
    arithmetic: Arithmetic = Arithmetic()

    def label(self) -> str:
        return f"encode {self.task.name}"

    def resource(self) -> Resource:
        return "gpu" if self.has_backbone else "cpu"

    def run(self, context: Context) -> Output:
        folder = Path(_fetch_model(context.store.url, self.files).name)
        rows, warnings = run_shard(self.task, folder, self.trust_code, os.environ.get(KEY_VARIABLE))
        return Output({"rows": rows, "warnings": warnings})
