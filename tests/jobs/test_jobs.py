"""Jobs, their store and their reports, in one process."""

import multiprocessing
import os
import shutil
import sys
import threading
import time
from types import SimpleNamespace
from unittest import mock

import pytest
from harness import edit_params, free_port, run, small_project

import infocensor
from infocensor import InputError
from infocensor.attacks import inversion
from infocensor.data.storage import read_dataset
from infocensor.jobs.attacks import _learnt_from_raw
from infocensor.jobs.base import cached_results, run_job, with_needs
from infocensor.jobs.ledger import parse_ledger
from infocensor.jobs.store import Store
from infocensor.jobs.wire import parse_job
from infocensor.pipelines.plan import project_plan
from infocensor.pipelines.slots import Slots
from infocensor.pipelines.warm_process import code_changed_since
from infocensor.project.folder import Project
from infocensor.project.scaffold import upgrade_project
from infocensor.report.paper_tables import table_files, table_frame
from infocensor.report.summary import attacks_frame, summary_frame
from infocensor.stages import attack, preprocess, train
from infocensor.support.errors import CrashError
from infocensor.support.resources import Worker
from infocensor.support.settings import shipped
from infocensor.tracking.mirror import Mirror
from infocensor.tracking.runs import headline
from infocensor.training import trainer

ONE_MODEL = {
    "run.methods": ["infocensor"],
    "run.baselines": [],
    "run.splits": ["whole"],
    "attack.classical": [],
}


def planned(tmp_path, changes=()):
    project = Project(small_project(tmp_path, ONE_MODEL | dict(changes)))
    preprocess.run(project, "health")
    return project, project_plan(project)


def computed(project, plan):
    return plan.ledger({key: run_job(job, project.store) for key, job in plan.jobs.items()})


def markdown(summary):
    return table_files(table_frame(summary, 1), 1)["table1.md"].decode()


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    project, plan = planned(tmp_path_factory.mktemp("jobs"))
    return project, plan, computed(project, plan)


def test_jobs_and_ledgers_survive_json(finished):
    _, plan, ledger = finished
    assert all(parse_job(job.model_dump(mode="json")).key == key for key, job in plan.jobs.items())
    assert parse_ledger(ledger.dump(), "test") == ledger
    with pytest.raises(InputError, match="format version 3"):
        parse_ledger(ledger.model_copy(update={"format_version": 3}).dump(), "test")


def test_a_missing_job_or_attack_result_is_an_error(finished):
    ledger = finished[2]
    key = ledger.entries[0].splits["whole"].attacks[0]
    short, lacking = ledger.model_copy(deep=True), ledger.model_copy(deep=True)
    short.results[key].summary["cells"].pop()
    del lacking.results[key]
    for damaged in (short, lacking):
        with pytest.raises(InputError, match="Results are missing for health_gender-infocensor"):
            summary_frame(damaged)


def test_the_papers_results_stand_beside_published_data_only(finished):
    summary = summary_frame(finished[2])
    assert "(82.8)" not in markdown(summary)
    assert "(82.8)" in markdown(summary.assign(published_data=True))


@pytest.mark.parametrize(
    ("changes", "status"),
    [
        ({"train.health.schedule.lr": 1e30}, "diverged"),
        (
            {
                "train.health.schedule.lr": 0.03,
                "train.health.schedule.weight_decay": 1e4,
                "methods.infocensor.kappa": 0,
            },
            "collapsed",
        ),
    ],
)
def test_a_broken_model_is_never_shown_as_private(tmp_path, changes, status):
    method = "standard" if status == "collapsed" else "infocensor"
    ledger = computed(*planned(tmp_path, changes | {"run.methods": [method]}))
    summary = summary_frame(ledger)
    assert summary["status"].tolist() == [status]
    row = next(line for line in markdown(summary).splitlines() if line.startswith(f"| {method}"))
    assert [cell.strip() for cell in row.split("|")[3:7]] == [status.upper(), "–", "–", "–"]
    assert headline(ledger, ledger.entries[0])[1].keys() <= {"accuracy"}


def test_interrupted_training_resumes_to_the_same_model(finished, tmp_path, monkeypatch):
    project, plan = planned(tmp_path)
    job, train_epochs, starts = plan.jobs[plan.entries[0].model], trainer.train_epochs, []

    def dying(*arguments, start, **options):
        starts.append(start)
        for done, metrics in enumerate(train_epochs(*arguments, start=start, **options)):
            if done == 4:
                raise KeyboardInterrupt
            yield metrics

    monkeypatch.setattr(trainer, "train_epochs", dying)
    with pytest.raises(KeyboardInterrupt):
        run_job(job, project.store)
    assert run_job(job, project.store).digest == finished[2].results[job.key].digest
    assert starts == [0, 4]
    assert project.store.checkpoint(job.key) == (None, 0)


def test_a_damaged_or_replaced_model_is_not_trusted(tmp_path):
    project, plan = planned(tmp_path)
    ledger, store = computed(project, plan), project.store
    model = ledger.results[plan.entries[0].model]
    assert cached_results(plan.jobs.values(), store).keys() == plan.jobs.keys()

    store.put_result(
        model.model_copy(update={"files": model.files | {"other": store.put_blob(b"x")}})
    )
    assert sorted(r.job["kind"] for r in cached_results(plan.jobs.values(), store).values()) == [
        "auxiliary",
        "train",
    ]
    store.write(f"blobs/{model.files['head.safetensors']}", b"altered")
    with pytest.raises(InputError, match="fails its hash"):
        computed(project, plan)
    assert summary_frame(computed(project, plan)).equals(summary_frame(ledger))


def test_a_store_at_a_url_holds_the_same_results(finished):
    project, plan, ledger = finished
    store, job = Store("memory://bucket/prefix"), plan.jobs[plan.entries[0].encoding]
    store.put_blob(project.processed("health").read_bytes())
    run_job(job.model, store)
    assert run_job(job, store).digest == ledger.results[job.key].digest


def test_a_slot_survives_the_death_of_its_process(finished):
    project, plan, _ = finished
    job = plan.jobs[plan.entries[0].model]
    with Slots(project.params.compute, project.store) as slots:
        project.store.remove(f"results/{job.key}.json")
        slots.run(job)
        (worker,) = multiprocessing.active_children()
        worker.kill()
        project.store.remove(f"results/{job.key}.json")
        with pytest.raises(CrashError):
            slots.run(job)
        assert slots.run(job).key == job.key


def test_each_job_gets_a_worker_of_its_kind_once_its_needs_have_run(tmp_path, monkeypatch):
    project, plan = planned(tmp_path, {"run.seeds": [0, 1]})
    workers = [Worker("0", ("small-gpu", "gpu")), Worker("0", ("small-gpu",)), Worker("", ("cpu",))]
    monkeypatch.setattr("infocensor.pipelines.slots.plan_workers", lambda *_: workers)
    trainings = {entry.model for entry in plan.entries}
    ran, both_training, certified = {}, threading.Barrier(2, timeout=60), threading.Event()

    def compute(slot, request):
        job = request.job
        assert job.key not in ran
        assert all(need.key in ran for need in job.needs())
        if job.key in trainings:
            both_training.wait()
        # The GPU's workers stay busy until the cores have come to a later job.
        if job.kind == "grid":
            assert certified.wait(60)
        if job.kind == "certify":
            certified.set()
        ran[job.key] = slot.worker
        return job.key

    with Slots(project.params.compute, project.store) as slots:
        monkeypatch.setattr(slots, "_compute", compute)
        for _ in range(2):
            slots.work_ahead(plan.jobs.values())
        assert [slots.run(job) for job in plan.jobs.values()] == list(plan.jobs)
    assert all(job.resource() in ran[key].resources for key, job in plan.jobs.items())
    assert set(ran.values()) == set(workers)


@pytest.mark.usefixtures("shared_prefect")
@pytest.mark.slow
def test_a_job_that_keeps_failing_is_named_and_stops_no_other(tmp_path, monkeypatch):
    root = small_project(tmp_path, ONE_MODEL)
    # No machine can allocate a layer this wide.
    (root / "spec.yaml").write_text("grid: {train.health.network.dim: [4, 1000000000000000]}")
    output = run("infocensor", "sweep", "spec.yaml", cwd=root, status=1)
    assert "2 failed, and 4 more could not start" in output
    assert "health_gender-infocensor lambda=0.5 seed 0: RuntimeError" in output
    assert "6 cached, 6 to run" in run("infocensor", "sweep", "spec.yaml", "--dry-run", cwd=root)
    assert not (root / "reports").exists()
    edit_params(root, {"compute.pool": "gpus"})
    monkeypatch.delenv("PREFECT_API_URL", raising=False)
    assert "Set PREFECT_API_URL" in run("infocensor", "sweep", "spec.yaml", cwd=root, status=2)


def test_a_dead_mlflow_is_a_warning_without_secrets(finished, capsys):
    project, _, ledger = finished
    Mirror(f"http://me:hunter2@127.0.0.1:{free_port()}", project.home, project.store).try_update(
        ledger
    )
    warning = capsys.readouterr().err
    assert "run `infocensor sync`" in warning
    assert "hunter2" not in warning


def test_an_audit_and_the_attack_jobs_give_one_result_for_the_same_releases_and_rows(tmp_path):
    # Another test in this process may have left classifiers from its own, smaller attackers.
    _learnt_from_raw.cache_clear()
    changes = {"attack": shipped()["attack"], "train.health.auxiliary": {"weight_decay": 0}}
    changes |= {"methods.infocensor.per_task.health_gender.lambda": 0.01}
    changes |= {"certificate": shipped()["certificate"]}
    project, plan = planned(tmp_path, changes | {"train.health.network.dim": 8})
    ledger, (entry,) = computed(project, plan), plan.entries
    project.store.export(ledger.results[entry.model], tmp_path / "model")
    model, path = infocensor.load(tmp_path / "model"), project.processed("health")
    rows = read_dataset(path).attack_rows("whole")
    with mock.patch("infocensor.auditing.sample.audit_rows", return_value=rows):
        found = infocensor.audit(path, "gender", model=model).attributes["gender"]

    (row,) = summary_frame(ledger).to_dict("records")
    attack = found.best_attack
    assert (attack.accuracy, attack.low, attack.high) == (
        row["attack"],
        row["chosen_low"],
        row["chosen_high"],
    )
    assert attack.accuracy > found.majority + 0.1
    assert found.certified == row["certified"]
    by_jobs = attacks_frame(ledger)["stop_accuracy"]
    assert sorted(a.validation_accuracy for a in found.attackers) == sorted(by_jobs)


@pytest.mark.usefixtures("narrow_attackers")
def test_a_worker_trains_the_attribute_classifiers_once_for_each_attribute_and_split(tmp_path):
    changes = {"run.tasks": ["health_age", "health_gender"], "run.splits": ["whole", "train"]}
    changes |= {"run.methods": ["standard", "vae"], "attack.classical": ["reading"]}
    project, plan = planned(tmp_path, changes | {"train.health.schedule.epochs": 1})
    jobs = [job for job in plan.jobs.values() if getattr(job, "attack", "") == "inversion"]
    _learnt_from_raw.cache_clear()
    with mock.patch.object(
        inversion, "train_attribute_classifiers", wraps=inversion.train_attribute_classifiers
    ) as trained:
        *_, warm = (run_job(job, project.store) for job in with_needs(jobs))
    assert (len(jobs), trained.call_count) == (8, 4)

    _learnt_from_raw.cache_clear()
    fresh = Store(str(tmp_path / "fresh"))
    fresh.put_blob(project.processed("health").read_bytes())
    *_, cold = (run_job(job, fresh) for job in with_needs([plan.jobs[warm.key]]))
    assert cold.summary == warm.summary


def test_the_table_withdraws_a_certificate_that_an_attack_beats(tmp_path):
    changes = {"run.splits": ["train"], "methods.infocensor.per_task.health_gender.lambda": 0.01}
    project, plan = planned(tmp_path, changes)
    ledger = computed(project, plan)
    assert "REFUTED" not in markdown(summary_frame(ledger))
    ledger.results[ledger.entries[0].certificate].summary["upper_bound"] = 0.4
    summary = summary_frame(ledger)
    assert summary["certified"].isna().all()
    assert "REFUTED" in markdown(summary)
    assert "ERROR: an attack on new records beat" in markdown(summary)

    (entry,) = ledger.entries
    folder = project.model_folder(entry.task, entry.method) / entry.folder
    project.store.export(ledger.results[entry.model], folder)
    assert infocensor.load(folder).record.known_leak is None
    project.ledger_file.write_bytes(ledger.dump())
    project.adopt_results()
    copy = shutil.copytree(folder, tmp_path / "copy")
    assert "refuted its certificate of 40.0%" in infocensor.load(copy).record.known_leak
    project.mirror.update(ledger, None)
    assert len(list(tmp_path.glob("mlartifacts/*/models/**/refuted.json"))) == 1


def test_a_model_within_sampling_error_of_the_majority_class_is_not_ok(finished):
    ledger = finished[2].model_copy(deep=True)
    assert set(summary_frame(ledger)["status"]) == {"ok"}
    scores = ledger.results[ledger.entries[0].encoding].summary
    scores["accuracy"] = scores["task_majority"] + 0.02
    assert set(summary_frame(ledger)["status"]) == {"uninformative"}
    assert "- UNINFORMATIVE: " in markdown(summary_frame(ledger))


def test_a_project_that_would_give_dvc_the_training_rows_trains_nothing(tmp_path):
    project, plan = planned(tmp_path)
    (tmp_path / ".dvcignore").write_text("mine")
    with pytest.raises(InputError, match="Run `infocensor upgrade`"):
        train.run(project, plan, "health_gender", "infocensor", pytest.fail)
    upgrade_project(project)
    assert {"mine", "training_rows.safetensors"} <= set(
        (tmp_path / ".dvcignore").read_text().split()
    )


def test_a_model_from_other_code_is_not_attacked_in_the_stored_ones_name(finished):
    project, plan, ledger = finished
    (entry,) = plan.entries
    stale = ledger.results[entry.model].model_copy(update={"key": "0" * 32})
    project.store.export(stale, project.model_folder(entry.task, entry.method) / "seed-0")
    with pytest.raises(InputError, match="other code or libraries"):
        attack.run(project, plan, project.params.run.splits[0], None)


@pytest.mark.parametrize("change", ["edited", "replaced by an older file", "removed"])
def test_a_warm_process_notices_changed_code(tmp_path, monkeypatch, change):
    source, older = tmp_path / "loaded.py", tmp_path / "older.py"
    source.write_text("x = 1")
    monkeypatch.setitem(sys.modules, "loaded", SimpleNamespace(__file__=str(source)))
    started = source.stat().st_ctime
    assert not code_changed_since(started)
    time.sleep(0.05)
    if change == "edited":
        source.write_text("x = 2")
    elif change == "removed":
        source.unlink()
    else:
        older.write_text("x = 0")
        os.utime(older, (0, 0))
        older.replace(source)
    assert code_changed_since(started)
