"""The other kinds of input through real DVC, Prefect and MLflow, on generated files."""

import shutil

import pandas as pd
import pytest
from generated import loans, moments, write_faces, write_pan
from harness import cli, edit_params, run, small_project
from mlflow import MlflowClient

import infocensor


@pytest.mark.usefixtures("shared_prefect")
def test_faces_tweets_and_a_declared_table_run_end_to_end(tmp_path, monkeypatch):
    declared = {"kind": "table", "target": "repaid", "drop": ["id"], "bins": {"height": 2}}
    declared["sensitive"] = {"sex": "sex", "size": "height"}
    changes = {
        "run.datasets": {},
        "run.tasks": ["utkface_race"],
        "run.methods": ["infocensor"],
        "run.baselines": [],
        "attack.classical": [],
        "attack.grid": {"lr": [0.001], "dropout": [0.1], "weight_decay": [0.0]},
        "train.utkface.auxiliary.epochs": 2,
        "preprocess.twitter.min_tweets": 30,
        "preprocess.loans": declared,
        "train.loans": {"network": {"kind": "mlp"}},
        "train.twitter.network.recurrent": 16,
        "train.utkface.schedule.epochs": 2,
    }
    root = small_project(tmp_path / "project", changes)
    assert "Run `infocensor data add utkface PATH`" in run("dvc", "repro", cwd=root, status=255)
    assert not (root / "artifacts").exists()

    loans(300).to_csv(tmp_path / "my loans.csv", index=False)
    archive = shutil.make_archive(tmp_path / "pan", "gztar", write_pan(tmp_path / "pan"))
    monkeypatch.chdir(root)
    for name, source in (
        ("utkface", write_faces(tmp_path / "faces")),
        ("twitter", archive),
        ("loans", tmp_path / "my loans.csv"),
    ):
        assert f"Switched on: {name}_" in cli("data", "add", name, source).output
    assert len(list((root / "data/raw").glob("*.dvc"))) == 3
    edit_params(root, {"run.tasks": ["utkface_race", "twitter_identity", "loans_sex"]})
    run("dvc", "repro", cwd=root)
    table = pd.read_csv(root / "reports/summary.csv").set_index("task")
    assert table[["accuracy", "basic", "decensor", "certified"]].notna().all(axis=None)
    assert table["mi_prediction"].isna().tolist() == [False, False, True, True, False, False]

    photo = pd.DataFrame({"file": [next((tmp_path / "faces").iterdir())]})
    for task, rows in (
        ("utkface_race", photo),
        ("twitter_identity", pd.DataFrame({"text": ["old words", "unheard"]})),
    ):
        model = infocensor.load(root / f"artifacts/models/{task}-infocensor")
        assert set(model.predict(model.encode(rows))) <= set(model.record.classes)

    loans_model = root / "artifacts/models/loans_sex-infocensor"
    for model, table, column in (
        *((loans_model, tmp_path / "my loans.csv", c) for c in ("sex", "Height", "repaid")),
        (root / "artifacts/models/utkface_race-infocensor", "utkface.parquet", "row_id"),
    ):
        source = root / "data/processed" / table
        result = cli("encode", model, source, "--id", column, "--out", tmp_path / "z.csv")
        assert (result.exit_code, "never written out" in result.stderr) == (2, True)
    audit = infocensor.audit(loans(200, seed=1), "height", model=loans_model)
    assert audit.attributes["height"].classes == 2


@pytest.mark.usefixtures("shared_prefect")
@pytest.mark.slow
def test_texts_with_a_backbone_and_no_target_are_trained_attacked_swept_and_tracked(tmp_path):
    declared = {"kind": "text", "sensitive": {"gender": "gender"}}
    declared["backbone"] = "sentence-transformers/all-MiniLM-L6-v2"
    changes = {
        "run.methods": ["standard", "tilted"],
        "run.baselines": ["leace"],
        "run.splits": ["train"],
        "attack.grid": {"lr": [0.001], "dropout": [0.0], "weight_decay": [0.0]},
        "preprocess.notes": declared,
        "train.notes": {"network": {"kind": "residual"}, "schedule": {"epochs": 30}},
    }
    root, cache = small_project(tmp_path / "project", changes), {"INFOCENSOR_CACHE": str(tmp_path)}
    moments(500).to_csv(tmp_path / "notes.csv", index=False)
    run("infocensor", "data", "add", "notes", tmp_path / "notes.csv", cwd=root, env=cache)
    edit_params(
        root, {"run.tasks": ["notes_gender"], "run.datasets": {"notes": "data/raw/notes.csv"}}
    )
    run("dvc", "repro", cwd=root, env=cache)
    table = pd.read_csv(root / "reports/summary.csv").set_index("method")
    assert table["certified"].notna().to_dict() == {
        "standard": False,
        "leace": False,
        "geometry": False,
        "selective": False,
        "centroid": True,
    }
    assert table.loc["standard", ["accuracy", "attack"]].min() > 0.95
    assert table.loc["centroid", "attack"] < table.loc["centroid", "certified"] < 0.9
    assert "nearest neighbours" in (root / "reports/table4.md").read_text()
    model = infocensor.load(root / "artifacts/baselines/notes_gender-geometry")
    assert model.encode({"text": ["A new note."]}).shape == (1, model.censor.dim)

    sweep = "methods: [geometry]\ngrid: {baselines.geometry.noise: [0.1, 3.0]}\n"
    (root / "noise.yaml").write_text(sweep)
    run("infocensor", "sweep", "noise.yaml", cwd=root, env=cache)
    faint, loud = pd.read_csv(root / "reports/sweeps/noise/summary.csv")["accuracy"]
    assert faint > loud + 0.1
    client = MlflowClient(f"sqlite:///{root}/mlflow.db")
    runs = client.search_runs(
        [experiment.experiment_id for experiment in client.search_experiments()]
    )
    kept = [r.data.metrics.get("neighbours_kept", -1) for r in runs]
    assert any(value == pytest.approx(faint, abs=1e-4) for value in kept)
