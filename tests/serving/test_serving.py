"""The two halves of a model: encoding, predicting and exporting."""

import copy
import json
import pickle
import shutil
import warnings
from functools import partial

import httpx
import numpy as np
import pandas as pd
import pytest
import torch
from generated import embeddings, loans, table_model, untrained
from harness import background, cli, free_port, run, wait_for_server

import infocensor
from infocensor.models.dense import DenseEncoder
from infocensor.models.networks import Mlp, Residual
from infocensor.models.networks.centroids import Centroids, SelectivelyQuantised
from infocensor.models.networks.mlp import Bare
from infocensor.models.release import encode_all
from infocensor.serving import streaming
from infocensor.serving.client import DenseClient
from infocensor.support.files import sha256

Z = [f"z_{index}" for index in range(8)]
KEY = "a key that is long enough"


@pytest.fixture
def model(fitted):
    return infocensor.load(fitted[1])


def test_fresh_processes_agree_with_a_seed_and_differ_without(fitted, model, tmp_path):
    table, folder = fitted
    outputs = []
    for index, options in enumerate((["--seed", 3], [], [])):
        run("infocensor", "encode", folder, table, "--out", tmp_path / f"{index}.parquet", *options)
        outputs.append(pd.read_parquet(tmp_path / f"{index}.parquet"))
    assert list(outputs[0].columns) == Z
    assert np.array_equal(outputs[0], model.encode(table, seed=3))
    assert (outputs[1] != outputs[2]).all(axis=None)


def test_a_table_is_encoded_without_torch_to_the_bytes_that_python_gives(fitted, model, tmp_path):
    (table, folder), out = fitted, tmp_path / "z.parquet"
    script = "import sys; sys.meta_path.insert(0, NoTorch); from infocensor.cli import main; main()"
    blocker = "class NoTorch:\n def find_spec(name, *_): assert name != 'torch'\n"
    keyed = ["--noise-key", KEY, "--id", "id", "--out", out]
    run("python", "-c", blocker + script, "encode", folder, table, *keyed)
    assert np.array_equal(
        pd.read_parquet(out).sort_values("id")[Z], model.encode(table, noise_key=KEY, ids="id")
    )


def test_embeddings_need_no_torch_either(tmp_path):
    layout = table_model(embeddings(50)[["e"]]).record.inputs
    (model := untrained(layout, Residual(dim=8), "measured")).save(tmp_path)
    client = streaming.open_client(tmp_path)
    assert isinstance(client, DenseClient)
    sent = (c.encode(embeddings(300), noise_key=KEY, ids="id") for c in (client, model))
    assert np.array_equal(*sent)


@pytest.mark.parametrize(
    ("network", "release"),
    [
        (Mlp(dim=3, hidden=(5,)), "sample"),
        (Mlp(dim=3, hidden=(7, 6, 5)), "sample"),
        (Residual(dim=3, hidden=(6,)), "measured"),
        (Bare(dim=4, hidden=(4,)), "turned"),
        (Centroids(dim=3, count=5, outputs=(2, 3)), "centroid"),
        (SelectivelyQuantised(dim=3, count=5, outputs=(2, 3)), "measured"),
    ],
)
def test_the_numpy_encoder_is_the_torch_one(network, release):
    censor, inputs = network.censor(4, release).eval(), 3 * torch.randn(300, 4)
    for values in censor.state_dict().values():
        values.copy_(torch.rand(values.shape) - 0.5 * (values.ndim == 2))
    censor.log_variance.bias.data[0] = 50
    if isinstance(network, SelectivelyQuantised):
        posteriors = (quantiser := censor.backbone).coarse.backbone(inputs)[:, 3:]
        quantiser.threshold.fill_(quantiser.leak_scores(posteriors).quantile(0.5).item())
    state = {name: values.numpy() for name, values in censor.state_dict().items()}
    wanted = list(encode_all(censor, inputs).tensors().values())
    found = DenseEncoder(state, network.model_dump()).distribution(inputs.numpy())
    assert len(wanted[0].unique(dim=0)) > 1
    np.testing.assert_allclose(found[: len(wanted)], wanted, rtol=1e-4, atol=1e-5)


def test_seeding_torch_or_numpy_does_not_fix_the_noise(model):
    def encode():
        torch.manual_seed(0)
        np.random.seed(0)
        return model.encode(loans(5))

    assert (encode() != encode()).all()


@pytest.mark.parametrize("options", [{}, {"seed": 1}, {"noise_key": KEY, "ids": "id"}])
def test_each_source_of_noise_is_standard_normal(model, options):
    table = loans(4000, seed=3)
    with torch.no_grad():
        gaussian = model.censor.distribution(model.prepare(table))
    noise = (
        (torch.from_numpy(model.encode(table, **options)) - gaussian.mean) / gaussian.scale
    ).double()
    torch.testing.assert_close(noise.T.cov(), torch.eye(8).double(), atol=0.13, rtol=0)
    assert abs(noise.mean()) < 0.035


def test_a_keyed_record_gets_the_same_release_unless_its_key_id_or_values_change(model):
    table = loans(300, seed=3)
    keyed = partial(model.encode, noise_key=KEY, ids="id")
    first = keyed(table)
    assert np.array_equal(keyed(table[::-1][:7]), first[::-1][:7])
    nudged = table.assign(income=table["income"] + 0.01)
    for other in (keyed(table, noise_key=KEY * 2), keyed(nudged), keyed(table, ids=-table["id"])):
        assert np.abs(other - first).mean() > 0.3 * np.abs(model.encode(table) - first).mean()


def test_encode_streams_and_predict_needs_only_the_head(fitted, model, tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "PIECE_ROWS", 64)
    monkeypatch.setattr("infocensor.tables.delimited.CHUNK_CELLS", 500)
    table = loans(400, seed=7).assign(id=lambda t: t["id"].map("{:06}".format))
    table.loc[:3, "town"] = "Somewhere new"
    table.drop(columns=["sex", "repaid"]).to_csv(tmp_path / "new.csv", index=False)
    assert (
        cli(
            "encode",
            fitted[1],
            tmp_path / "new.csv",
            "--out",
            tmp_path / "z.csv",
            "--id",
            "id",
            "--seed",
            1,
        ).exit_code
        == 0
    )
    released = pd.read_csv(tmp_path / "z.csv", dtype={"id": str}).sort_values("id")
    assert list(released.columns) == ["id", *Z]
    np.testing.assert_allclose(released[Z], model.encode(table, seed=1), atol=1e-5)

    server = shutil.copytree(
        fitted[1], tmp_path / "server", ignore=shutil.ignore_patterns("encoder*", "training*")
    )
    assert (
        cli(
            "predict", server, tmp_path / "z.csv", "--id", "id", "--out", tmp_path / "y.parquet"
        ).exit_code
        == 0
    )
    answers = pd.read_parquet(tmp_path / "y.parquet").sort_values("id", ignore_index=True)
    assert answers["id"].tolist() == table["id"].tolist()
    assert (answers["prediction"] == table["repaid"]).mean() > 0.85
    assert cli("predict", server, tmp_path / "z.csv").stdout.startswith("prediction,p_no,p_yes\n")


@pytest.mark.parametrize(("last", "kind"), [("99", int), ("099", str)])
def test_ids_are_numbers_only_if_all_of_them_are(fitted, tmp_path, monkeypatch, last, kind):
    monkeypatch.setattr("infocensor.tables.delimited.CHUNK_CELLS", 100)
    ids = [*map(str, range(49)), last]
    loans(50).assign(id=ids).to_csv(tmp_path / "new.csv", index=False)
    cli("encode", fitted[1], tmp_path / "new.csv", "--id", "id", "--out", tmp_path / "z.parquet")
    cli("predict", fitted[1], tmp_path / "z.parquet", "--id", "id", "--out", tmp_path / "y.parquet")
    assert sorted(pd.read_parquet(tmp_path / "y.parquet")["id"]) == sorted(map(kind, ids))


def test_bad_requests_get_a_message_and_write_nothing(fitted, tmp_path):
    table, folder = fitted
    pd.read_csv(table).drop(columns="height").to_csv(tmp_path / "short.csv", index=False)
    out = ["--out", tmp_path / "z.parquet"]
    for arguments, message in (
        (["encode", folder, tmp_path / "short.csv", *out], "short.csv has no column 'height'"),
        (["encode", folder, table, "--id", "SEX", *out], "never written out"),
        (["encode", folder, table, "--seed", 1, "--noise-key", KEY, *out], "not both"),
        (["encode", folder, table, "--out", table], "is the input itself"),
        (["predict", folder, table, *out], "has no column 'z_0'"),
        (["encode", tmp_path, table, *out], "has no model.json"),
    ):
        result = cli(*arguments)
        assert (result.exit_code, message in result.stderr) == (2, True), result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["short.csv"]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (
            "model.json",
            lambda b: b.replace(b'"format_version": 4', b'"format_version": 5'),
            "Upgrade infocensor",
        ),
        ("model.json", lambda b: b[:100], "model.json is damaged"),
        ("model.json", lambda b: b.replace(b'"dim": 8', b'"dim": 9'), "does not match the weights"),
        (
            "encoder.safetensors",
            lambda b: b[:-1] + bytes([b[-1] ^ 1]),
            "encoder.safetensors is damaged",
        ),
    ],
)
def test_a_newer_or_damaged_model_is_refused(fitted, tmp_path, name, change, message):
    folder = shutil.copytree(fitted[1], tmp_path / "model")
    (folder / name).write_bytes(change((folder / name).read_bytes()))
    with pytest.raises(infocensor.InputError, match=message):
        infocensor.load(folder)


@pytest.mark.parametrize(
    "edit",
    [
        {"release": "mean"},
        {"classes": ["yes", "no"]},
        {"sensitive": []},
        {"format_version": 1, "method": "standard", "release": "mean"},
    ],
)
def test_a_record_changed_by_hand_is_noticed(fitted, tmp_path, edit):
    folder = shutil.copytree(fitted[1], tmp_path / "model")
    record = json.loads((folder / "model.json").read_text())
    (folder / "model.json").write_text(json.dumps(record, indent=4, sort_keys=True))
    assert infocensor.load(folder).censor.stochastic
    (folder / "model.json").write_text(json.dumps(record | edit))
    for command in ("encode", "predict"):
        result = cli(command, folder, fitted[0], "--out", tmp_path / "out.csv")
        assert (result.exit_code, "was changed" in result.stderr) == (2, True)


def test_a_pickle_leaves_the_training_rows_behind_and_a_copy_does_not(model, tmp_path):
    pickled = pickle.dumps(model)
    assert model.training_rows[:2].numpy().tobytes() not in pickled
    pickle.loads(pickled).save(tmp_path / "model")
    again = infocensor.load(tmp_path / "model")
    assert again.training_rows is None
    assert np.array_equal(again.encode(loans(5), seed=1), model.encode(loans(5), seed=1))
    for twin in (copy.copy(model), copy.deepcopy(model)):
        assert twin.training_rows.equal(model.training_rows)


@pytest.fixture(scope="module")
def exported(fitted, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export") / "out"
    with warnings.catch_warnings():
        warnings.filterwarnings("error", category=UserWarning, module="mlflow")
        assert cli("export", fitted[1], "--out", folder).exit_code == 0
    return folder


def test_the_card_has_the_audit_and_the_hashes_and_no_training_rows_are_exported(exported):
    card = (exported / "MODEL_CARD.md").read_text()
    assert "Certified at most" in card
    assert sha256(exported / "client.onnx") in card
    assert not [
        path for path in exported.rglob("*") if "training" in path.name or path.suffix == ".pkl"
    ]


def test_mlflow_serves_the_head_and_gives_predicts_answer(model, exported, tmp_path):
    released = model.encode(loans(50, seed=9))
    address = f"http://127.0.0.1:{(port := free_port())}"
    options = [
        "-m",
        exported / "head",
        "--env-manager",
        "local",
        "--host",
        "127.0.0.1",
        "--port",
        port,
    ]
    with background(
        "mlflow", "models", "serve", *options, log=tmp_path / "log", cwd=tmp_path
    ) as server:
        wait_for_server(f"{address}/ping", server)
        reply = httpx.post(
            f"{address}/invocations",
            json={"inputs": released.tolist()},
            trust_env=False,
            timeout=60,
        )
    answers = [row["prediction"] for row in json.loads(reply.text)["predictions"]]
    assert answers == model.predict(released).tolist()
    assert set(answers) == {"yes", "no"}
