"""Results that lack their files, pruning beside a run, and a store in trouble."""

import os
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import pytest
from harness import cli, edit_params, free_port, run, small_project, wait_for

from infocensor.jobs import pruning
from infocensor.jobs.base import run_job
from infocensor.jobs.pruning import DAY, prune
from infocensor.jobs.store import Store
from infocensor.pipelines.execute import reusable_results
from infocensor.pipelines.plan import project_plan
from infocensor.project.folder import Project
from infocensor.stages import preprocess
from infocensor.support.files import write_bytes

ONE_MODEL = {"run.methods": ["vae"], "run.baselines": [], "run.splits": ["whole"]}


@pytest.fixture
def finished(tmp_path):
    project = Project(small_project(tmp_path, ONE_MODEL | {"attack.classical": []}))
    preprocess.run(project, "health")
    plan = project_plan(project)
    return project, plan, {key: run_job(job, project.store) for key, job in plan.jobs.items()}


def pending(plan, store):
    found = reusable_results(plan.jobs.values(), store)
    return [job for key, job in plan.jobs.items() if key not in found]


def test_lost_files_are_made_again_only_for_a_job_that_needs_them(finished):
    project, plan, results = finished
    store, entry = project.store, plan.entries[0]

    def lose(key):
        for digest in results[key].files.values():
            store.remove(f"blobs/{digest}")

    lose(entry.encoding)
    assert pending(plan, store) == []
    store.remove(f"results/{entry.splits['whole'].attacks[0]}.json")
    assert [job.kind for job in pending(plan, store)] == ["encode", "grid"]

    lose(entry.model)
    assert sorted(job.kind for job in pending(plan, store)) == ["encode", "grid", "grid", "train"]


def test_damaged_outputs_do_not_stop_the_run_that_would_replace_them(finished):
    project, plan, results = finished
    folder = project.model_folder("health_gender", "vae") / "seed-0"
    project.store.export(results[plan.entries[0].model], folder)
    for path in (folder / "result.json", project.ledger_file):
        write_bytes(path, b'{"format_version": 1}')
    project.adopt_results()
    assert pending(plan, project.store) == []


def test_features_that_differ_on_another_machine_invalidate_no_attack(finished, monkeypatch):
    project, plan, results = finished
    old = results[plan.entries[0].splits["whole"].auxiliary]
    for digest in old.files.values():
        project.store.remove(f"blobs/{digest}")
    job = plan.jobs[old.key]
    output = type(job).run
    monkeypatch.setattr(
        type(job),
        "run",
        lambda *given: type(first := output(*given))(first.summary, {"other": b"x"}),
    )
    assert run_job(job, project.store).files != old.files
    assert pending(plan, project.store) == []


def test_prune_frees_only_what_no_ledger_names_and_no_run_has_claimed(finished, monkeypatch):
    project, plan, results = finished
    store = project.store
    monkeypatch.chdir(project.root)
    edit_params(project.root, {"methods.vae.beta": 0.07})
    newer = project_plan(Project(project.root))
    ledger = newer.ledger({key: run_job(job, store) for key, job in newer.jobs.items()})
    write_bytes(project.ledger_file, ledger.dump())
    store.put_checkpoint(plan.entries[0].model, b"state", 1.0)
    blobs = store.listing("blobs")
    store.write("results/notes.json", b"mine")

    assert "with 4 results" in cli("store", "prune", "--dry-run").stdout
    assert "with 0 results" in cli("store", "prune", "--keep-days", 1).stdout
    plan.claim(store)
    assert "unfinished" in cli("store", "prune").stdout
    assert store.listing("blobs") == blobs and store.listing("checkpoints")

    later = time.time() + (pruning.CLAIM_DAYS + 1) * DAY
    monkeypatch.setattr(time, "time", lambda: later)
    assert "with 4 results" in cli("store", "prune").stdout
    assert len(store.listing("blobs")) < len(blobs) and not store.listing("checkpoints")
    assert all(store.result(key) for key in newer.jobs) and store.read("results/notes.json")
    assert store.has_blob(newer.entries[0].data_sha256)
    assert [key for key in results if store.record(key)] == [
        plan.entries[0].splits["whole"].auxiliary
    ]


def test_a_job_that_ends_in_the_middle_of_a_pruning_keeps_its_files(finished):
    project, plan, results = finished
    store, key = project.store, plan.entries[0].model
    # Its files stay behind as strays, and the job will write the very same ones.
    store.remove(f"results/{key}.json")
    plan.claim(store)
    worker = threading.Thread(target=run_job, args=(plan.jobs[key], store))

    class Slow(Store):
        def listing(self, folder):
            if folder == "blobs":
                worker.start()
                wait_for(lambda: store.record(key), "the job")
            return super().listing(folder)

    assert prune(Slow(store.url), set, keep_days=0, dry_run=False).freed_bytes > 0
    worker.join()
    assert store.result(key).digest == results[key].digest


def test_an_s3_store_that_is_unavailable_for_a_while_is_waited_for(monkeypatch):
    asked = []

    class Restarting(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            body = b"content" if len(asked) > 8 else b""
            self.send_response(200 if body else 503)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_HEAD = do_GET

    monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *_: 0)
    with ThreadingHTTPServer(("127.0.0.1", 0), Restarting) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with mock.patch.dict(os.environ, s3_environment(server.server_port)):
            assert Store("s3://bucket/cache").read("name") == b"content"
        server.shutdown()


def s3_environment(port):
    keys = dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], "test")
    return keys | {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def test_doctor_names_each_fault_with_its_fix(tmp_path):
    root = small_project(tmp_path / "project")
    assert run("infocensor", "doctor", cwd=root).count("ok     ") == 6
    dead = {"store": "s3://bucket/cache", "pool": "gpus"}
    edit_params(root, {"compute": dead | {"tracking_uri": f"http://127.0.0.1:{free_port()}"}})
    said = run("infocensor", "doctor", cwd=root, env=s3_environment(free_port()), status=1)
    faults = [line for line in said.splitlines() if line.startswith("FAULT")]
    cures = ("AWS_ENDPOINT_URL", "PREFECT_API_URL", "MLFLOW_TRACKING_PASSWORD")
    assert all(hint in line for hint, line in zip(cures, faults, strict=True))
