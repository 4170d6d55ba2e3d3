"""A file for each shard, on this machine. The pool's test is among the cluster's."""

import os
import shutil
from dataclasses import replace

import pandas as pd
import pytest
from generated import embeddings, table_model
from harness import cli

import infocensor
from infocensor.serving import batch

KEY, OTHER = "a key that is long enough", "another key, long enough"


def sharded(folder):
    """Writes a model and four shards."""
    table = embeddings(120)
    table_model(table[["e"]]).save(folder / "model")
    (folder / "in/more").mkdir(parents=True)
    for number, name in enumerate(["a", "b", "c", "more/a"]):
        table[30 * number : 30 * number + 30].to_parquet(folder / f"in/{name}.parquet")
    return table


def outputs(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*.parquet")
    }


@pytest.fixture
def encode(tmp_path, monkeypatch):
    """In this process, unless `jobs` are given."""
    monkeypatch.chdir(tmp_path)
    sharded(tmp_path)
    run_here = batch.run_here

    def quick(tasks, client, arguments, device, jobs):
        here = (batch.run_shard(task, *arguments) for task in tasks)
        return run_here(tasks, client, arguments, device, jobs) if jobs else here

    monkeypatch.setattr(batch, "run_here", quick)
    batch._client.cache_clear()
    return lambda *more, source="in", out="out", key=KEY: cli(
        "encode", "model", source, "--id", "id", "--noise-key", key, "--out", out, *more
    )


def test_the_output_is_the_same_however_the_work_is_divided(encode, tmp_path):
    assert "Wrote 120 rows" in encode("--jobs", 2).stderr
    encode(out="one"), encode(out="all.parquet")
    found = outputs(tmp_path / "out")
    assert found == outputs(tmp_path / "one")
    assert sorted(found) == ["a.parquet", "b.parquet", "c.parquet", "more/a.parquet"]
    joined = pd.concat(
        [pd.read_parquet(f"out/{name}") for name in sorted(found)], ignore_index=True
    )
    pd.testing.assert_frame_equal(joined, pd.read_parquet("all.parquet"), check_exact=True)
    assert not any(KEY.encode() in p.read_bytes() for p in (tmp_path / "out").rglob("*.*"))
    assert cli("predict", "model", "out", "--id", "id").stdout.count("\n") == 121


def test_only_a_shard_of_this_input_model_and_key_is_taken_for_done(encode, tmp_path):
    encode()
    whole = outputs(tmp_path / "out")
    assert "4 of 4 shards were done" in encode().stderr
    (tmp_path / "out/a.parquet").unlink()
    (tmp_path / "out/b.parquet").write_bytes(whole["c.parquet"])
    assert "2 of 4 shards were done" in encode().stderr
    assert outputs(tmp_path / "out") == whole
    embeddings(30, seed=1).to_parquet("in/c.parquet")
    assert "3 of 4 shards were done" in encode().stderr
    assert "another model, key or options" in encode(source="in/*.parquet", key=OTHER).stderr
    assert "were done" not in encode(key=OTHER).stderr
    assert outputs(tmp_path / "out")["a.parquet"] != whole["a.parquet"]
    table_model(embeddings(120)[["e"]]).save("model", force=True)
    batch._client.cache_clear()
    assert "were done" not in encode(key=OTHER).stderr


def test_an_output_of_no_shard_is_named_or_refused_and_never_replaced(encode, tmp_path):
    encode()
    shutil.copytree("in", "next_day")
    assert "of another input" in encode(source="next_day").stderr
    (tmp_path / "in/a.parquet").unlink()
    assert "no shard of this input, which stay: a.parquet" in encode().stderr
    (tmp_path / "out/a.parquet").unlink()
    (tmp_path / "in/b.parquet").write_text("damaged")
    assert encode(key=OTHER).exit_code == 2
    (tmp_path / "in/b.parquet").unlink()
    assert "out/b.parquet is of another model, key" in encode(key=OTHER).stderr


def test_equal_weights_or_an_equal_time_do_not_make_a_shard_done(encode, tmp_path):
    encode()
    before, path = (tmp_path / "in/a.parquet").stat(), tmp_path / "in/a.parquet"
    path.write_bytes(path.read_bytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "3 of 4 shards were done" in encode().stderr
    model = infocensor.load("model")
    layout = table_model(embeddings(120, seed=1)[["e"]]).record.inputs
    replace(model, record=model.record.model_copy(update={"inputs": layout})).save(
        "model", force=True
    )
    batch._client.cache_clear()
    assert "Wrote 120 rows" in (told := encode().stderr)
    assert "were done" not in told


def test_nothing_is_lost_or_given_away(encode, tmp_path):
    assert "read as input" in encode(out="in/z").stderr
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/a.parquet").write_text("my own")
    assert "is not ours" in encode(out="mine").stderr
    embeddings(120).to_parquet("by_s", partition_cols=["s"])
    assert "is parted by 's'" in encode(source="by_s").stderr
    embeddings(120).to_parquet("by_topic", partition_cols=["topic"])
    assert encode(source="by_topic").exit_code == 0
    assert not any("topic" in name for name in outputs(tmp_path / "out"))


def test_a_store_is_read_and_written(encode, tmp_path):
    import fsspec

    store, memory = f"memory://{tmp_path.name}", fsspec.filesystem("memory")
    memory.put("in", f"{store}/in", recursive=True)
    encode(), encode(source=f"{store}/in", out=f"{store}/out")
    assert (
        memory.cat_file(f"{store}/out/more/a.parquet")
        == outputs(tmp_path / "out")["more/a.parquet"]
    )
    assert "4 of 4" in encode(source=f"{store}/in", out=f"{store}/out").stderr
