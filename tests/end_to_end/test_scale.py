"""Five million generated embeddings in 100 shards: here and on a pool, with kills."""

import shutil

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from cluster import Cluster
from harness import BIN, run, wait_for

from benchmarks.embeddings import WIDTH, generated
from benchmarks.watching import watched
from infocensor.support.files import sha256
from infocensor.support.runtime import cpu_cores
from tests.serving.test_batch import KEY

pytestmark = pytest.mark.drill

SHARDS, ROWS = 100, 50_000


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setenv("INFOCENSOR_NOISE_KEY", KEY)
    table, rng = generated(ROWS, "secret"), np.random.default_rng(0)
    table[:6000].to_parquet("table.parquet")
    run("infocensor", "fit", "table.parquet", "--sensitive=secret", "--strength=1", "--out=model")
    vectors = np.stack(table["embedding"])
    (tmp_path / "in").mkdir()
    for shard in range(SHARDS):
        moved = (vectors + rng.normal(0, 0.01, WIDTH).astype("f4")).ravel()
        columns = {"id": shard * ROWS + np.arange(ROWS)}
        columns["embedding"] = pa.FixedSizeListArray.from_arrays(moved, WIDTH)
        pq.write_table(pa.table(columns), f"in/{shard:02}.parquet", use_dictionary=False)
    with Cluster(tmp_path) as cluster:
        yield cluster
    shutil.rmtree(tmp_path / "in")


def test_shards_get_the_same_bytes_here_and_on_a_pool_whatever_is_killed(cluster):
    def encode(out, *more, source="in"):
        options = ["--id", "id", "--out", f"{out}/", *more]
        return [str(BIN / "infocensor"), "encode", "model", source, *options]

    def written(out):
        return sorted((cluster.folder / out).glob("[0-9]*.parquet"))

    def reach(out, count):
        wait_for(lambda: len(written(out)) >= count, f"{count} shards", seconds=1200)

    few = watched(encode("few", source="in/0*.parquet"))
    for count in (4, 10):
        driver = cluster.start("driver", *encode("here"), cwd=cluster.folder)
        reach("here", count)
        cluster.kill(driver)
    left, many = SHARDS - len(written("here")), watched(encode("here"))
    assert (few.status, many.status) == (0, 0)
    assert many.peak_mb < 1.15 * few.peak_mb

    cluster.start_prefect()
    run("infocensor", "init", "project")
    cluster.run("infocensor", "deploy", cwd=cluster.folder / "project")
    cluster.start_worker(), cluster.start_worker()
    on_pool = encode("there", "--pool", "infocensor", "--store", str(cluster.folder / "store"))
    driver = cluster.start("driver", *on_pool, cwd=cluster.folder)
    for count in (10, 20):
        reach("there", count)
        ours = {
            str(p.pid): p for w in cluster.workers for p in psutil.Process(w.pid).children(True)
        }
        running = wait_for(lambda: cluster.flow_runs(state="RUNNING"), "a job")
        ours[running[0]["infrastructure_pid"]].kill()
    reach("there", 30)
    cluster.kill(cluster.workers[0])
    cluster.start_worker()
    reach("there", 50)
    cluster.kill(driver)
    assert "of 100 shards were done" in cluster.run(*on_pool, cwd=cluster.folder)

    undisturbed, here, there = (list(map(sha256, written(out))) for out in ("few", "here", "there"))
    assert len(set(here)) == SHARDS
    assert (undisturbed, there) == (here[:10], here)
    rate = left * ROWS / many.seconds / cpu_cores()
    print(f"{rate:,.0f} rows a second for a core.")
    print(f"Peak memory: {few.peak_mb:,.0f} MB for 10 shards, and {many.peak_mb:,.0f} for {left}.")
