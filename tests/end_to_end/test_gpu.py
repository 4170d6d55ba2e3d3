"""A real GPU against the CPU, on generated data."""

import numpy as np
import pandas as pd
import pytest
import torch
from generated import embeddings, health_table, jpeg, loans
from graph_cases import TRAININGS, assert_graphs_change_nothing, attacked, classified, trained
from harness import SMALL, edit_params, run
from torch import nn

import infocensor
from infocensor.data.backbone import Backbone
from infocensor.jobs.ledger import read_ledger
from infocensor.project.folder import Project
from infocensor.project.scaffold import create_project
from infocensor.support.runtime import computing
from tests.data.test_backbones import KEY, tiny_bert, tiny_vit

pytestmark = pytest.mark.gpu

FIGURES = ["accuracy", "attack", "certified"]
# A GPU draws other random numbers, so its metrics differ as other seeds' do: by up to 0.013.
TOLERANCE = 0.03
# The attack on `noise` has a deviation of 0.03 between seeds, on either device.
NOISY_TOLERANCE = 0.08


def quick_run(root, device):
    create_project(root, "quick")
    edit_params(root, {"run.methods": SMALL["run.methods"]})
    health_table(4000).to_csv(root / "health.csv", index=False)
    small = {"run.datasets.health": "health.csv", "run.tasks": ["health_gender"]}
    edit_params(root, small | {"compute.device": device})
    (root / "all.yaml").write_text("seeds: [0, 1, 2]\nsplits: [whole]")
    run("infocensor", "sweep", "all.yaml", cwd=root)
    results = read_ledger(Project(root).sweep_ledgers / "all.json").results.values()
    on_gpu = {result.job["kind"] for result in results if result.device != "cpu"}
    assert on_gpu == (set() if device == "cpu" else {"train", "auxiliary", "grid", "classical"})
    return pd.read_csv(root / "reports/sweeps/all/summary.csv").groupby("method")[FIGURES].mean()


@pytest.fixture(scope="module")
def on_gpu(tmp_path_factory):
    return quick_run(tmp_path_factory.mktemp("gpu"), "cuda")


def test_a_gpu_gives_the_metrics_of_the_cpu(on_gpu, tmp_path):
    on_cpu = quick_run(tmp_path, "cpu")
    print("\n", pd.concat({"GPU": on_gpu, "CPU": on_cpu}, axis=1).round(3).to_string())
    steady = [figures.drop("noise") for figures in (on_gpu, on_cpu)]
    pd.testing.assert_frame_equal(*steady, rtol=0, atol=TOLERANCE)
    pd.testing.assert_frame_equal(on_gpu, on_cpu, rtol=0, atol=NOISY_TOLERANCE)


def test_a_gpu_repeats_itself(on_gpu, tmp_path):
    pd.testing.assert_frame_equal(quick_run(tmp_path, "cuda"), on_gpu, check_exact=True)


@pytest.mark.parametrize(("method", "keys", "network"), TRAININGS)
def test_a_replayed_training_step_equals_the_eager_one(method, keys, network):
    assert_graphs_change_nothing(lambda: trained(method, keys, network))


@pytest.mark.parametrize("attack", [attacked, classified])
def test_a_replayed_attack_step_equals_the_eager_one(attack):
    assert_graphs_change_nothing(attack)


@pytest.mark.parametrize("network", ["mlp", "cnn", "lstm"])
def test_a_callers_tf32_changes_no_model_and_is_left_as_it_was(network, monkeypatch):
    exact = trained("vae", {}, network)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    torch.testing.assert_close(trained("vae", {}, network), exact, rtol=0, atol=0)
    assert torch.backends.cuda.matmul.allow_tf32
    assert torch.backends.cudnn.allow_tf32
    assert torch.backends.cudnn.benchmark
    assert not torch.are_deterministic_algorithms_enabled()


def rows_and_options(kind, folder):
    if kind == "table":
        return loans(900).rename(columns={"sex": "s"}), {"target": "repaid", "drop": "id"}
    table = embeddings(900)
    if kind == "embeddings":
        return table.drop(columns="topic"), {"drop": "id", "method": "geometry"}
    table = table.drop(columns="e")
    if kind == "text":
        tiny_bert(folder)
        table["raw"] = [" ".join(("good", "bad")[int(b)] for b in f"{n:b}") for n in table["id"]]
    else:
        tiny_vit(folder)
        table["raw"] = [str(folder.parent / f"{row}.jpg") for row in table["id"]]
        for row in table["id"]:
            (folder.parent / f"{row}.jpg").write_bytes(jpeg((row % 200, 9, 9), row, side=16))
    return table, {kind: "raw", "backbone": str(folder), "target": "topic"}


@pytest.mark.usefixtures("narrow_attackers")
@pytest.mark.parametrize("kind", ["table", "embeddings", "text", "image"])
def test_a_record_is_the_same_record_on_either_device(kind, tmp_path):
    table, options = rows_and_options(kind, tmp_path / "backbone")
    model = infocensor.fit(table, sensitive="s", strength=1, epochs=2, device="cuda", **options)
    model.save(tmp_path / "model")
    sent = [model.encode(table, ids="id", noise_key=KEY, device=name) for name in ("cuda", "cpu")]
    # Other noise would let a server average the two.
    np.testing.assert_allclose(*sent, atol=1e-3)
    seen = [infocensor.audit(table, "s", model=model, device=name) for name in ("cuda", "cpu")]
    assert seen[0].seen_rows == seen[1].seen_rows > 0


def test_the_cores_can_be_chosen_beside_a_gpu(tmp_path):
    loans(900).to_csv(tmp_path / "loans.csv", index=False)
    words = "fit loans.csv --target repaid --sensitive sex --drop id --strength 1 --epochs 2"
    placed = ["--device", "cpu", "--jobs", 2]
    # Two epochs make a model of no use, which is saved all the same.
    run("infocensor", *words.split(), *placed, "--out", "m", cwd=tmp_path, status=1)
    assert infocensor.load(tmp_path / "m").report["audit"]


def test_a_backbones_convolutions_keep_their_digits():
    layers = nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Conv2d(64, 8, 14), nn.Flatten()
    rows = torch.randn(256, 64, 16, 16)
    backbone = Backbone.of(nn.Sequential(*layers), rows)
    found = []
    for device in ("cuda", "cpu"):
        with computing(device):
            found.append(backbone.embed(rows, len(rows)).values)
    torch.testing.assert_close(*found, atol=1e-5, rtol=0)


def test_shards_are_the_same_however_a_gpu_is_shared(narrow_attackers, tmp_path):
    table, options = rows_and_options("text", tmp_path / "backbone")
    infocensor.fit(table, sensitive="s", strength=1, epochs=2, **options).save(tmp_path / "model")
    (tmp_path / "notes").mkdir()
    for part, rows in table.groupby(table.index // 300):
        rows.to_parquet(tmp_path / f"notes/{part}.parquet")
    for jobs in (1, 3):
        words = f"encode model notes --id id --device cuda --jobs {jobs} --out by{jobs}".split()
        run("infocensor", *words, cwd=tmp_path, env={"INFOCENSOR_NOISE_KEY": KEY})
    one, three = ([f.read_bytes() for f in sorted(tmp_path.glob(f"by{n}/*.parquet"))] for n in "13")
    assert len(one) == 3
    assert one == three
