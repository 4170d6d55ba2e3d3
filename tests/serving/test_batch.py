"""A file for each shard, on this machine. The pool's test is among the cluster's."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from generated import embeddings, jpeg, table_model, untrained
from harness import cli, read_by_id

import infocensor
from infocensor.data.schema import InputFormat
from infocensor.models.networks import Cnn
from infocensor.serving import shard_processes, shard_task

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
    run_locally = shard_processes.run_locally

    def quick(tasks, client, arguments, device, jobs):
        here = (shard_task.run_shard(task, *arguments) for task in tasks)
        return run_locally(tasks, client, arguments, device, jobs) if jobs else here

    monkeypatch.setattr(shard_processes, "run_locally", quick)
    shard_task._client.cache_clear()
    return lambda *more, source="in", out="out", key=KEY: cli(
        "encode", "model", source, "--id", "id", "--noise-key", key, "--out", out, *more
    )


def test_the_output_is_the_same_however_the_work_is_divided(encode, tmp_path):
    assert "Wrote 120 rows" in encode("--jobs", 2).stderr
    encode(out="one"), encode(out="all.parquet")
    found = outputs(tmp_path / "out")
    assert found == outputs(tmp_path / "one")
    assert sorted(found) == ["a.parquet", "b.parquet", "c.parquet", "more/a.parquet"]
    joined, whole = (read_by_id(path, range(120)) for path in ("out", "all.parquet"))
    pd.testing.assert_frame_equal(joined, whole, check_exact=True)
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
    before = outputs(tmp_path / "out")
    assert "more/a.parquet is the output of no shard of this input" in (
        encode("--force", source="in/*.parquet", key=OTHER).stderr
    )
    assert "another key. Choose another folder, or pass --force" in encode(key=OTHER).stderr
    assert "4 of 4 shards were done" in encode("--accept-leak").stderr
    assert outputs(tmp_path / "out") == before
    assert "Wrote 120 rows" in encode("--force", key=OTHER).stderr
    assert outputs(tmp_path / "out")["a.parquet"] != whole["a.parquet"]
    table_model(embeddings(120)[["e"]]).save("model", force=True)
    shard_task._client.cache_clear()
    assert "made with another model" in encode(key=OTHER).stderr
    assert "Wrote 120 rows" in encode("--force", key=OTHER).stderr


def test_the_output_of_a_shard_that_is_gone_is_refused_and_then_removed_by_force(encode, tmp_path):
    encode()
    (tmp_path / "in/a.parquet").rename(tmp_path / "in/renamed.parquet")
    (tmp_path / "in/more/a.parquet").unlink()
    before = outputs(tmp_path / "out")
    assert "out/a.parquet is the output of a shard that is gone" in encode().stderr
    assert outputs(tmp_path / "out") == before
    assert "Removed the outputs of 2 shards" in encode("--force").stderr
    assert sorted(outputs(tmp_path / "out")) == ["b.parquet", "c.parquet", "renamed.parquet"]
    assert sorted(pd.read_parquet("out")["id"]) == list(range(90))
    assert "3 of 3 shards were done" in encode().stderr


def test_force_removes_no_table_of_another_input_or_of_the_user(encode, tmp_path):
    encode()
    before = outputs(tmp_path / "out")
    shutil.copytree("in", "next_day")
    assert "not the output of this shard" in encode(source="next_day").stderr
    assert "mirrors one input" in encode("--force", source="in/a*.parquet").stderr
    assert outputs(tmp_path / "out") == before
    (tmp_path / "out/mine.parquet").write_text("my own")
    assert "out/mine.parquet is the output of no shard" in encode("--force").stderr
    assert outputs(tmp_path / "out") == before | {"mine.parquet": b"my own"}


def test_equal_weights_or_an_equal_time_do_not_make_a_shard_done(encode, tmp_path):
    encode()
    before, path = (tmp_path / "in/a.parquet").stat(), tmp_path / "in/a.parquet"
    # The same size and time, and other bytes.
    path.write_bytes(path.read_bytes().replace(b"parquet-cpp-arrow", b"parquet-cpp-other"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "3 of 4 shards were done" in encode().stderr
    model = infocensor.load("model")
    layout = table_model(embeddings(120, seed=1)[["e"]]).record.inputs
    replace(model, record=model.record.model_copy(update={"inputs": layout})).save(
        "model", force=True
    )
    shard_task._client.cache_clear()
    assert "Wrote 120 rows" in (told := encode("--force").stderr)
    assert "were done" not in told


def test_a_users_files_are_not_overwritten_and_partition_names_are_not_passed_on(encode, tmp_path):
    assert "read as input" in encode(out="in/z").stderr
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/a.parquet").write_text("my own")
    assert "is not the output of this shard" in encode(out="mine").stderr
    embeddings(120).to_parquet("by_s", partition_cols=["s"])
    assert "is partitioned by 's'" in encode(source="by_s").stderr
    embeddings(120).to_parquet("by_topic", partition_cols=["topic"])
    assert encode(source="by_topic").exit_code == 0
    assert not any("topic" in name for name in outputs(tmp_path / "out"))


def write_shards(folder, table, count, suffix="csv"):
    Path(folder).mkdir()
    for number, rows in enumerate(np.array_split(range(len(table)), count)):
        part, path = table.iloc[rows], f"{folder}/{number}.{suffix}"
        if suffix == "csv":
            part.assign(e=part["e"].map(np.ndarray.tolist)).to_csv(path, index=False)
        else:
            part.to_parquet(path)


@pytest.mark.parametrize(("count", "suffix"), [(2, "csv"), (20, "parquet")])
@pytest.mark.parametrize("attribute", ["classes", "numbers"])
def test_shards_that_are_sorted_by_an_attribute_are_refused(encode, count, suffix, attribute):
    table = embeddings(200)
    table["s"] += (attribute == "numbers") * np.random.default_rng(0).random(200)
    write_shards("sorted", table.sort_values("s"), count, suffix)
    write_shards("mixed", table, count, suffix)
    assert "is partitioned by 's'" in encode(source="sorted").stderr
    assert not Path("out").exists()
    assert encode(source="mixed").exit_code == 0
    assert encode("--accept-leak", source="sorted", out="accepted").exit_code == 0


def test_one_shard_of_one_class_is_refused_among_many_or_alone(encode):
    table = embeddings(2000)
    table.loc[:39, "s"] = 1
    write_shards("many", table, 50, "parquet")
    assert "is partitioned by 's'" in encode(source="many").stderr
    assert "is partitioned by 's'" in encode(source="many/0.parquet").stderr
    assert encode(source="many/1.parquet").exit_code == 0


def test_an_input_may_grow_from_one_file_to_its_folder(encode, tmp_path):
    encode(source="in/a.parquet")
    assert "1 of 4 shards were done" in encode(source="in/more/..").stderr
    (tmp_path / "in/a.parquet").unlink()
    assert "Removed the outputs of 1 shards" in encode("--force").stderr


def test_force_gives_nothing_up_for_a_model_that_cannot_read_the_input(encode, tmp_path):
    write_shards("large", embeddings(2000), 2, "parquet")
    encode(source="large")
    before = outputs(tmp_path / "out")
    table_model(embeddings(120)[["e"]].add_prefix("other_")).save("model", force=True)
    shard_task._client.cache_clear()
    assert "has no column" in encode("--force", source="large").stderr
    assert outputs(tmp_path / "out") == before
    Path("large/0.parquet").unlink()
    assert "has no column" in encode("--force", source="large").stderr
    assert outputs(tmp_path / "out") == before


def test_a_file_for_each_person_is_refused_unless_the_group_is_sent_anyway(encode):
    table = embeddings(400).assign(user=np.arange(400) // 20, s=np.arange(400) // 20 % 2)
    write_shards("people", table, 20, "parquet")
    assert "is partitioned by 's'" in encode(source="people").stderr
    assert encode("--group", "user", source="people").exit_code == 0


@pytest.mark.parametrize(("path", "source"), [("n/s=1.parquet", "n"), ("s=1/a.parquet", "s=1")])
def test_a_path_that_reveals_an_attribute_is_refused(encode, path, source):
    Path(source).mkdir()
    embeddings(30).drop(columns="s").to_parquet(path)
    assert "is partitioned by 's'" in encode(source=source).stderr


def test_ids_have_one_type_in_all_shards_and_empty_shards_give_no_file(encode, tmp_path):
    table = embeddings(60).astype({"id": str})
    table.loc[59, "id"] = "007"
    write_shards("ids", table, 3)
    table[:0].to_csv("ids/3.csv", index=False)
    encode(source="ids"), encode(source="ids", out="all.parquet")
    pd.testing.assert_frame_equal(*(read_by_id(p, table["id"]) for p in ("out", "all.parquet")))
    table[:0].to_csv("ids/0.csv", index=False)
    assert encode(source="ids").exit_code == 0
    assert sorted(outputs(tmp_path / "out")) == ["1.parquet", "2.parquet"]
    table[:0].to_csv("ids/2.csv", index=False)
    assert "ids of another type" in encode(source="ids").stderr


def test_a_column_that_is_lost_in_many_small_shards_is_refused(encode):
    table = embeddings(150)
    table_model(table[["e", "topic"]]).save("model", force=True)
    write_shards("small", table.assign(topic=np.nan), 10)
    assert "'topic' is blank or unknown to the model in all 150" in encode(source="small").stderr
    assert encode("--constant", "topic", source="small").exit_code == 0


def test_a_run_that_stops_leaves_no_mixture_and_cannot_be_read(encode, tmp_path, monkeypatch):
    encode()
    run_shard = shard_task.run_shard

    def stopping(task, *arguments):
        if task.name == "c.parquet":
            raise KeyboardInterrupt
        return run_shard(task, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(shard_task, "run_shard", stopping)
        encode("--force", key=OTHER)
    assert sorted(outputs(tmp_path / "out")) == ["a.parquet", "b.parquet"]
    assert "`encode` did not finish" in cli("predict", "model", "out").stderr
    for source in ("out/*.parquet", "ou*/*.parquet", "out/more", "out/more/*.parquet"):
        assert "`encode` did not finish" in cli("predict", "model", source).stderr
    shutil.copytree("out", "days/first")
    assert "`encode` did not finish" in cli("predict", "model", "days").stderr
    assert "2 of 4 shards were done" in encode(key=OTHER).stderr
    assert cli("predict", "model", "out").exit_code == 0


def test_a_run_goes_on_from_manifests_that_a_kill_left_empty(encode, tmp_path):
    encode()
    whole = outputs(tmp_path / "out")
    for name in ("b.parquet", "_shards/b.parquet.json", "_shards/unfinished"):
        (tmp_path / "out" / name).write_bytes(b"")
    assert "`encode` did not finish" in cli("predict", "model", "out").stderr
    assert "3 of 4 shards were done" in encode().stderr
    assert outputs(tmp_path / "out") == whole
    assert cli("predict", "model", "out").exit_code == 0


def test_a_shard_is_not_done_once_one_of_its_images_changes(encode, tmp_path):
    layout = InputFormat(kind="image", size=24, column="file")
    untrained(layout, Cnn(dim=8)).save("model", force=True)
    Path("faces").mkdir()
    for name in "ab":
        (tmp_path / f"faces/{name}.jpg").write_bytes(jpeg(0, 0))
        (tmp_path / f"faces/{name}.csv").write_text(f"id,file\n{name},{name}.jpg\n")
    encode(source="faces")
    before = outputs(tmp_path / "out")
    (tmp_path / "faces/a.jpg").write_bytes(jpeg(200, 0))
    assert "1 of 2 shards were done" in encode(source="faces").stderr
    assert outputs(tmp_path / "out")["a.parquet"] != before["a.parquet"]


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
