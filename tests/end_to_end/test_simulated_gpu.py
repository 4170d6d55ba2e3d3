"""Whole paths on a simulated CUDA device."""

import runpy
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from generated import embeddings, jpeg, planted_for, tweet_table, write_faces
from harness import cli, run, small_project
from simulated_gpu import simulated_gpu

import infocensor
from infocensor.jobs.base import Job, run_job
from infocensor.jobs.shards import ShardJob
from infocensor.models.methods import METHODS
from infocensor.models.networks import Residual
from infocensor.pipelines.plan import project_plan, project_sources
from infocensor.pipelines.study_plan import study_plan
from infocensor.project.folder import Project
from infocensor.stages import preprocess
from infocensor.support.processes import usable_cores
from infocensor.support.runtime import computing
from tests.data.test_backbones import own_module, tensor_of, tiny_bert, tiny_vit
from tests.pipelines.test_studies import studied_project

pytestmark = [
    pytest.mark.usefixtures("narrow_attackers", "quick_readers_everywhere"),
    pytest.mark.filterwarnings("ignore::UserWarning"),
]
TABLE = embeddings(260, width=8).drop(columns="id")


@pytest.fixture
def gpu(monkeypatch):
    """No test here checks a metric, so every loop is cut short."""
    from infocensor.attacks import inversion
    from infocensor.evaluation.suites import SUITES
    from infocensor.models.networks import embeddings as readers

    for name, suite in SUITES.items():
        one_epoch = suite.schedule.model_copy(update={"epochs": 1})
        monkeypatch.setitem(SUITES, name, replace(suite, schedule=one_epoch))
    monkeypatch.setattr(
        inversion, "train_attribute_classifiers", readers.train_attribute_classifiers
    )
    monkeypatch.setattr(readers, "MAX_ROUNDS", 1)
    with simulated_gpu() as device:
        yield device


@pytest.mark.parametrize(
    "mistake",
    [
        lambda there, here: there + here,
        lambda there, here: there.sum() + here,
        lambda there, here: torch.stack([there.sum(), here.sum()]),
        lambda there, here: here[there > 0],
        lambda there, here: there.__setitem__(here > 0, here),
        lambda there, here: torch.nn.Linear(3, 1)(there[None]),
        lambda there, here: np.asarray(there.sqrt()),
        lambda there, here: torch.autograd.grad(there.requires_grad_().sum(), there)[0] + here,
        lambda there, here: torch.randn(3, device=there.device, generator=torch.Generator()),
    ],
)
def test_it_refuses_what_cuda_refuses(gpu, mistake):
    there, here = torch.ones(3, device="cuda"), torch.ones(3)
    assert (there[here > 0] * here.sum()).cpu().add(here).numpy().tolist() == [4] * 3
    with pytest.raises((RuntimeError, TypeError), match=r"same device|cuda"):
        mistake(there, here)


def test_it_catches_a_network_that_starts_before_it_is_moved(gpu):
    data, network = planted_for(METHODS["geometry"], 64).to("cuda"), Residual()
    with pytest.raises(RuntimeError, match="same device"):
        network.start(network.censor(8, "sample"), data)


def fitted(gpu, data, **options):
    """Fit audits its model too."""
    model = infocensor.fit(data, **{"sensitive": "s"} | options)
    assert model.report["audit"]["attributes"]
    assert gpu.operations > 100
    assert np.isfinite(
        model.encode(data, group=options.get("group"), noise_key="k" * 16, ids=range(260))
    ).all()
    return model


@pytest.mark.parametrize("name", METHODS)
def test_every_method_is_fitted(gpu, name):
    kind, table = METHODS[name], TABLE
    options = {"strength": kind.strategy().usual_strength} if kind.strategy().has_strength else {}
    if "classes" in kind.serves:
        options |= {"target": "topic", "epochs": 1}
    elif name == "personal":
        table = pd.concat([TABLE, embeddings(260, 1, 8).assign(s=TABLE["s"])]).assign(
            id=[*range(260)] * 2
        )
        options |= {"personal": True, "group": "id"}
    elif name == "geometry":
        options |= {"epochs": 1}
    model = infocensor.fit(table, sensitive="s", method=name, **options)
    assert model.record.method == name
    assert gpu.operations > 100
    assert not any(weights.is_cuda for weights in model.censor.parameters())


def test_a_search_and_a_regression_are_fitted_and_audited(gpu):
    table = TABLE.assign(topic=np.stack(TABLE["e"])[:, 2:].sum(1))
    assert "r2" in fitted(gpu, table, target="topic", epochs=20, method="standard").report
    assert len(fitted(gpu, TABLE, target="topic", epochs=2, method="tilted").report["trials"]) > 1
    before = gpu.operations
    assert infocensor.audit(TABLE[["e", "s"]], "s", group=TABLE.index // 2).rows == 260
    assert gpu.operations > before


@pytest.mark.parametrize("kind", ["text", "image", "module"])
def test_a_backbone_is_fitted_and_exported_and_keeps_to_the_chosen_device(gpu, tmp_path, kind):
    labels = {"target": TABLE["topic"], "sensitive": TABLE["s"], "strength": 1, "epochs": 1}
    if kind == "text":
        tiny_bert(tmp_path / "bert")
        data = {"raw": [" ".join(("good", "bad")[int(b)] for b in f"{n:b}") for n in range(260)]}
        model = fitted(gpu, data, text="raw", backbone=str(tmp_path / "bert"), **labels)
    elif kind == "image":
        data = {"raw": [tmp_path / f"{row}.jpg" for row in range(260)]}
        for row, path in enumerate(data["raw"]):
            path.write_bytes(jpeg((row % 200, 9, 9), row, side=16))
        model = fitted(gpu, data, image="raw", backbone=str(tiny_vit(tmp_path / "vit")), **labels)
    else:
        model = fitted(gpu, data := tensor_of(embeddings(260)), backbone=own_module(), **labels)
    counts = [gpu.operations]
    for device in ("cuda", "cpu", "cpu", "auto"):
        model.encode(data, device=device)
        counts.append(gpu.operations)
    assert list(np.diff(counts)[[0, 2, 3]] > 0) == [True, False, True]
    if kind == "module":
        infocensor.export_model(model, tmp_path / "out")
        assert "expected releases" in runpy.run_path(str(tmp_path / "out/client.py"))["check"]()


def test_the_cpu_binds_a_whole_fit_and_doctor_steps_on_the_device(gpu, tmp_path, monkeypatch):
    infocensor.fit(TABLE, target="topic", sensitive="s", method="standard", epochs=1, device="cpu")
    assert gpu.operations == 0
    monkeypatch.chdir(tmp_path)
    assert "attack grid ran on cuda" in cli("doctor").stdout
    monkeypatch.setattr(torch, "_fused_adam_", lambda *_, **__: open("/no/compiler"))  # noqa: PTH123, SIM115
    assert "FAULT  steps    A step failed (FileNotFoundError" in cli("doctor").stdout


def test_a_censor_and_rows_that_are_on_the_device_already(gpu):
    rows = tensor_of(embeddings(260)).cuda()
    censor = infocensor.Censor(own_module(), 20, dim=2).cuda()
    secret = torch.tensor(TABLE["s"]).cuda()
    found = infocensor.audit(rows, secret, model=infocensor.wrap(censor, rows[:100]))
    assert found.attributes["sensitive"].certified_rows == 160
    gaussian = censor.eval().distribution(rows)
    assert infocensor.certify(gaussian.mean, gaussian.scale, secret).upper_bound > 0.5


def test_nothing_is_forked_beside_a_gpu_even_if_it_is_unused(gpu):
    with computing("cpu", jobs=2):
        assert usable_cores() == 1


def test_importing_the_package_switches_off_torchs_native_jit(monkeypatch):
    pytest.importorskip("torch._native", reason="This torch compiles nothing by itself.")
    monkeypatch.delenv("TORCH_DISABLE_NATIVE_JIT")
    check = (
        "import infocensor, torch._native.common_utils as u; print(u.check_native_jit_disabled())"
    )
    assert run("python", "-c", check).strip() == "True"


BRIEF = {
    "run.seeds": [0],
    "train.health.schedule.epochs": 1,
    "train.health.auxiliary.epochs": 1,
    "attack.schedule.epochs": 1,
}


def kinds_of(job):
    return {job, *(kind for inner in job.__subclasses__() for kind in kinds_of(inner))}


def assert_runs_where_it_says(job, project, gpu):
    if project.store.result(job.key):
        return
    before, device = gpu.operations, run_job(job, project.store).device
    assert device == ("cpu" if job.resource() == "cpu" else "Simulated")
    assert (gpu.operations > before) == (device != "cpu"), job.label()


def test_every_kind_of_job_runs(gpu, tmp_path):
    changes = {
        "run.methods": ["infocensor", "tilted"],
        "attack.classical": ["likelihood", "reading"],
    }
    project, ran = studied_project(tmp_path, BRIEF | changes), set()
    plans = [
        study_plan(project.params, project_sources(project), f"figure{n}") for n in (3, 4, 5, 6)
    ]
    for job in (job for plan in (project_plan(project), *plans) for job in plan.jobs.values()):
        if (
            job.kind in ("train", "encode")
            or type(job) not in ran
            or job in project_plan(project).jobs.values()
        ):
            assert_runs_where_it_says(job, project, gpu)
            ran.add(type(job))
    # A shard's job is `encode`, which has its own test above.
    assert ran | {ShardJob} == {kind for kind in kinds_of(Job) if "kind" in kind.model_fields}


@pytest.mark.parametrize("dataset", ["utkface", "twitter"])
def test_the_papers_images_and_texts_run(gpu, tmp_path, dataset):
    if dataset == "utkface":
        write_faces(source := tmp_path / "faces")
        own = {"preprocess.utkface.side": 24, "train.utkface.network.channels": [4, 4]}
    else:
        tweet_table().to_csv(source := tmp_path / "tweets.csv", index=False)
        own = {"preprocess.twitter.min_tweets": 10, "train.twitter.network.recurrent": 8}
    own |= {"run.datasets": {dataset: str(source)}, "run.tasks": [f"{dataset}_gender"]}
    own |= {f"train.{dataset}.{name}.epochs": 1 for name in ("schedule", "auxiliary")}
    own |= {
        f"{block}.per_task.{dataset}.schedule.epochs": 1
        for block in ("methods.infocensor", "baselines.prediction")
    }
    own |= {"run.splits": ["train"], "attack.classical": [], "attack.grid.lr": [0.001]}
    project = Project(small_project(tmp_path / "project", BRIEF | own))
    preprocess.run(project, dataset)
    for job in project_plan(project).jobs.values():
        if job.kind != "grid" or job.encoding.model.method == "infocensor":
            assert_runs_where_it_says(job, project, gpu)
