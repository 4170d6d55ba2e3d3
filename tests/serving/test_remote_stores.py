"""Sharded `encode` on stores that are not a local disk."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import httpx
import pytest
from cluster import Cluster
from fsspec.implementations.memory import MemoryFileSystem
from harness import run
from pyftpdlib.authorizers import DummyAuthorizer
from pyftpdlib.handlers import FTPHandler
from pyftpdlib.servers import FTPServer

from infocensor.tables.shards import shards_of
from tests.serving.test_batch import KEY, encode, outputs, sharded  # noqa: F401


@pytest.fixture
def ftp(tmp_path):
    """The URL of an FTP server for the test's folder."""
    users = DummyAuthorizer()
    users.add_user("user", "secret", str(tmp_path), perm="elradfmw")
    server = FTPServer(("127.0.0.1", 0), type("Handler", (FTPHandler,), {"authorizer": users}))
    stopped = threading.Event()

    def serve():
        while not stopped.is_set():
            server.serve_forever(timeout=0.05, blocking=False, handle_exit=False)
        server.close_all()

    (thread := threading.Thread(target=serve)).start()
    yield f"ftp://user:secret@127.0.0.1:{server.address[1]}"
    stopped.set()
    thread.join()


def test_shards_on_an_ftp_server_keep_its_host(encode, ftp, tmp_path):  # noqa: F811
    encode()
    assert "Wrote 120 rows" in encode(source=f"{ftp}/in", out=f"{ftp}/remote/").stderr
    assert outputs(tmp_path / "remote") == outputs(tmp_path / "out")
    assert "4 of 4 shards were done" in encode(source=f"{ftp}/in", out=f"{ftp}/remote/").stderr


def test_a_chmod_is_no_change(encode, tmp_path):  # noqa: F811
    encode()
    for path in tmp_path.rglob("*.parquet"):
        path.chmod(0o640)
    assert "4 of 4 shards were done" in encode().stderr


@pytest.mark.parametrize("message", ["Forbidden: bucket", "Service unavailable"])
def test_folders_above_the_source_may_be_denied_but_not_broken(message, monkeypatch):
    """gcsfs raises a plain OSError for a 403."""
    fsspec.filesystem("memory").pipe_file("/bucket/mine/a.csv", b"x\n1\n")
    listing = MemoryFileSystem.ls

    def within_prefix(self, path, *arguments, **options):
        if "bucket/mine" not in path:
            raise OSError(message)
        return listing(self, path, *arguments, **options)

    monkeypatch.setattr(MemoryFileSystem, "ls", within_prefix)
    if message.startswith("Forbidden"):
        assert [shard.relative for shard in shards_of("memory://bucket/mine")] == ["a.csv"]
    else:
        with pytest.raises(ValueError, match="cannot be listed whole"):
            shards_of("memory://bucket/mine")


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    """A real S3 server with four shards in the bucket `notes`."""
    with Cluster(folder := tmp_path_factory.mktemp("s3")) as cluster:
        cluster.start_store()
        sharded(folder)
        upload = "import s3fs; s3fs.S3FileSystem().put('in/', 'notes/', recursive=True)"
        cluster.run("python", "-c", upload, cwd=folder)
        yield cluster


def encode_on(s3, source, out, status=0, **changed):
    command = ["infocensor", "encode", "model", source, "--id", "id", "--noise-key", KEY]
    settings = {name: value for name, value in (s3.settings | changed).items() if value}
    return run(*command, "--out", out, cwd=s3.folder, env=settings, status=status)


@pytest.mark.servers
def test_a_new_bucket_gets_what_a_folder_gets_and_a_second_run_resumes(s3):
    assert "Wrote 120 rows" in encode_on(s3, "s3://notes/", "s3://index/")
    assert "4 of 4 shards were done" in encode_on(s3, "s3://notes/", "s3://index/")
    encode_on(s3, "in", "here/")
    download = "import s3fs; s3fs.S3FileSystem().get('index/', 'there/', recursive=True)"
    s3.run("python", "-c", download, cwd=s3.folder)
    assert outputs(s3.folder / "there") == outputs(s3.folder / "here")


@pytest.mark.servers
@pytest.mark.parametrize("secret", [None, "wrong"])
def test_missing_or_wrong_credentials_are_explained(s3, secret):
    changed = {"AWS_SECRET_ACCESS_KEY": secret, "AWS_ACCESS_KEY_ID": secret and "test"}
    assert "AWS_*" in encode_on(s3, "in", "s3://index/", status=2, **changed)


@pytest.mark.servers
@pytest.mark.parametrize("status", [403, 500])
def test_a_listing_that_fails_removes_no_output(s3, status):
    encode_on(s3, "s3://notes/", "kept/")
    before = outputs(s3.folder / "kept")

    class Proxy(BaseHTTPRequestHandler):
        def do_GET(self):
            url, headers = s3.settings["AWS_ENDPOINT_URL"] + self.path, dict(self.headers)
            answer = httpx.request(self.command, url, headers=headers, trust_env=False)
            fails = "prefix=more%2F&" in f"{self.path}&"
            self.send_response(status if fails else answer.status_code)
            for name, value in ({} if fails else answer.headers).items():
                if name in ("content-length", "content-range", "etag", "last-modified"):
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if fails else answer.content)

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        through = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{proxy.server_port}"}
        told = encode_on(s3, "s3://notes/", "kept/", status=2, AWS_MAX_ATTEMPTS="1", **through)
        assert "Wrote 30 rows" in encode_on(s3, "s3://notes/a.parquet", f"one{status}/", **through)
        proxy.shutdown()
    assert "cannot be listed whole" in told
    assert len(before) == 4 and outputs(s3.folder / "kept") == before
