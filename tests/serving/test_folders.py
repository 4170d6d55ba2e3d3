"""A folder is read whole or not at all, and one run at a time writes one."""

import shutil
import threading
import uuid
from contextlib import suppress

import fsspec
import pandas as pd
import pytest
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem
from harness import cli

from infocensor import InputError
from infocensor.data.sources import read_source_table
from infocensor.serving import folder_lock
from infocensor.tables.reader import read_table
from tests.serving.test_batch import KEY, sharded

TABLE = pd.DataFrame({"x": [1.5, 2.5]})


def write(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        TABLE.to_parquet(folder / name)
    return folder


def failing_listing(monkeypatch, system, name):
    listing = system.ls

    def ls(self, path, *arguments, **options):
        if path.endswith(name):
            raise PermissionError(f"{name} is closed")
        return listing(self, path, *arguments, **options)

    monkeypatch.setattr(system, "ls", ls)


def test_a_subfolder_that_cannot_be_listed_is_an_error_if_it_could_hold_a_shard(
    tmp_path, monkeypatch
):
    folder = write(tmp_path / "t", "a.parquet", "open/b.parquet", "shut/c.parquet")
    fsspec.filesystem("memory").put(
        str(folder), store := f"memory://{uuid.uuid4()}", recursive=True
    )
    for system in (LocalFileSystem, MemoryFileSystem):
        failing_listing(monkeypatch, system, "shut")
    for source in (folder, folder / "*/*.parquet", folder / "**/*.parquet", store):
        with pytest.raises(InputError, match="cannot be listed whole"):
            read_table(source)
    with pytest.raises(InputError, match="cannot be listed whole"):
        read_source_table(folder, ())
    assert len(read_table(folder / "*.parquet")) == len(read_table(folder / "o*/*.parquet")) == 2
    (folder / "shut").rename(folder / ".shut")
    assert len(read_table(folder)) == 4


def test_a_link_to_a_missing_shard_is_an_error(tmp_path):
    (write(tmp_path, "a.parquet") / "b.parquet").symlink_to(tmp_path / "gone")
    with pytest.raises(InputError, match=r"b\.parquet is a link to a file that is missing"):
        read_table(tmp_path)
    assert len(read_table(tmp_path / "a*")) == 2


class CachingStore(MemoryFileSystem):
    """Keeps its listings until it is told not to, as S3's client does."""

    protocol = "caching"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.replace("caching://", "memory://"))

    def ls(self, path, detail=True, **options):
        if (key := f"{path} {detail}") not in self.dircache:
            self.dircache[key] = super().ls(path, detail, **options)
        return self.dircache[key]

    def invalidate_cache(self, path=None):
        self.dircache.clear()


def test_a_listing_is_never_stale():
    fsspec.register_implementation("caching", CachingStore, clobber=True)
    folder = uuid.uuid4().hex
    for count in (1, 2):
        TABLE.to_parquet(f"memory://{folder}/{count}.parquet")
        assert len(read_table(f"caching://{folder}")) == 2 * count


@pytest.mark.parametrize(
    ("log", "name"),
    [
        ("_delta_log/00000000000000000000.json", "Delta"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("metadata/v2.metadata.json", "Iceberg"),
        ("metadata/00001-5f1c.gz.metadata.json", "Iceberg"),
        ("snapshot/snapshot-1", "Paimon"),
        ("_versions/1.manifest", "Lance"),
        ("_spark_metadata/0", "Spark stream"),
    ],
)
def test_a_lake_table_is_refused_from_above_from_inside_and_through_a_glob(tmp_path, log, name):
    lake = write(tmp_path / "lakes/t", "data/day=1/a.parquet", log)
    inside = (lake / "data", lake / "data/day=1", lake / "data/*/*.parquet")
    for source in (lake, lake.parent, lake / "**/*.parquet", tmp_path / "*/*/data/*/*", *inside):
        with pytest.raises(InputError, match=name):
            read_table(source)
    for source in (lake, lake / "data", shutil.make_archive(tmp_path / "packed", "zip", lake)):
        with pytest.raises(InputError, match=name):
            read_source_table(tmp_path / source, ())


@pytest.mark.parametrize(
    ("file", "name"),
    [
        (f"ducklake-{uuid.UUID(int=1)}.parquet", "DuckLake"),
        ("delta_0000001_0000001_0000/bucket_00000", "Hive"),
    ],
)
def test_a_lake_whose_log_is_elsewhere_is_known_by_its_files(tmp_path, file, name):
    with pytest.raises(InputError, match=name):
        read_table(write(tmp_path, file))


def test_folders_that_only_have_such_a_name_are_read(tmp_path):
    assert len(read_table(write(tmp_path, "metadata/a.parquet", "snapshot/b.parquet"))) == 4


@pytest.fixture
def quick_leases(monkeypatch):
    monkeypatch.setattr(folder_lock, "RENEW_SECONDS", 0.02)


@pytest.mark.usefixtures("quick_leases")
@pytest.mark.parametrize("place", ["{}/out", "memory://{}/out"])
def test_a_folder_that_another_run_holds_is_refused_and_left_alone(tmp_path, place):
    sharded(tmp_path)
    out = place.format(tmp_path)
    options = ["--id", "id", "--noise-key", KEY, "--force", "--out", out]
    with folder_lock.lock_output_folder(out, print):
        result = cli("encode", tmp_path / "model", tmp_path / "in", *options)
        assert (result.exit_code, "Another run of encode" in result.stderr) == (2, True)
        assert not fsspec.open_files(f"{out}/**/*.parquet")
    with folder_lock.lock_output_folder(out, pytest.fail) as check:
        assert check() is None


@pytest.mark.usefixtures("quick_leases")
def test_of_runs_that_start_together_on_a_store_no_two_hold_it_at_once(tmp_path):
    holders, most, start = [], [], threading.Barrier(6)

    def attempt():
        start.wait()
        with suppress(InputError), folder_lock.lock_output_folder(f"memory://{tmp_path}", print):
            holders.append(1)
            threading.Event().wait(0.1)
            most.append(len(holders))
            holders.pop()

    for _ in range(5):
        threads = [threading.Thread(target=attempt) for _ in range(6)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert set(most) == {1}


def test_a_killed_runs_lease_expires_and_a_run_that_lost_its_own_stops(tmp_path, monkeypatch):
    monkeypatch.setattr(folder_lock, "EXPIRY_SECONDS", 0.1)
    store, out = fsspec.filesystem("memory"), f"memory://{tmp_path}"
    store.pipe_file(f"{out}/_shards/runs/killed", b"never renewed")
    with folder_lock.lock_output_folder(out, print) as check:
        (own,) = store.ls(f"{out}/_shards/runs", detail=False)
        store.rm_file(own)
        with pytest.raises(InputError, match="Another run of encode"):
            check()


@pytest.mark.parametrize("name", ["b.txt", "part-00000", "more.json"])
def test_a_file_that_may_hold_records_is_not_left_out(tmp_path, name):
    for file in ("a.csv", name, "README.md", "dataset_info.json"):
        TABLE.to_csv(tmp_path / file, index=False)
    with pytest.raises(InputError, match=f"also holds {name}, which may be records"):
        read_table(tmp_path)
    (tmp_path / name).unlink()
    assert len(read_table(tmp_path)) == len(TABLE)
