"""The certificate holds for the bytes that leave a client, and fails without each safeguard."""

import subprocess
import sys
from functools import partial

import numpy as np
import onnx
import pandas as pd
import pytest
import torch
from generated import survey, table_model
from harness import cli, read_by_id
from scipy.special import ndtri, softmax

import infocensor
from infocensor.auditing.render import audit_html, audit_text
from infocensor.exporting.package import export_model
from infocensor.support.randomness import standard_normal

pytestmark = pytest.mark.usefixtures("narrow_attackers")

KEY = "a key that is long enough"
FEATURES = list("abcd")
KNOWN, NEW = survey(3000, seed=1), survey(2000, seed=2)
CELLS = KNOWN.groupby(FEATURES, as_index=False)["s"].mean()


@pytest.fixture(scope="module")
def model():
    """Every input has a mean of its own, but they all lie well within the noise."""
    torch.manual_seed(0)
    found = table_model(KNOWN[FEATURES], dim=48)
    with torch.no_grad():
        found.censor.mean.weight *= 0.2
        found.censor.mean.bias.uniform_(0.4, 1.0)
        found.censor.log_variance.weight.zero_()
        found.censor.log_variance.bias.zero_()
    return found


@torch.no_grad()
def gaussians(model, table):
    # One batch of the size that `encode` uses, so that the means agree to the last bit.
    inputs = model.prepare(table)
    padded = torch.cat([inputs, inputs[:1].expand(-len(inputs) % 256, -1)])
    parts = [model.censor.distribution(batch) for batch in padded.split(256)]
    return [
        torch.cat(tensors)[: len(table)].numpy()
        for tensors in zip(*((p.mean, p.scale) for p in parts), strict=True)
    ]


@pytest.fixture(scope="module")
def certified(model):
    bound = infocensor.certify(*gaussians(model, NEW), NEW["s"]).upper_bound
    assert bound < 0.6
    return bound


def attack(model, release):
    """The best of three attackers who hold the model, and can run `release` themselves."""
    sent, truth = release(NEW), NEW["s"].to_numpy()
    # Bayes' rule, among the means from which a float32 sum can reach these very bits.
    means, z = gaussians(model, CELLS)[0], sent[:, None]
    unreachable = (means + (z - means) != z).sum(2)
    weights = softmax(-0.5 * np.square(z - means).sum(2) - 20.0 * unreachable, 1)
    by_bits = weights @ CELLS["s"].to_numpy() > 0.5
    # Subtracting the noise of a run of one's own, and looking up the releases of known people.
    apart = release(NEW.assign(**CELLS.iloc[0][FEATURES], id=-NEW["id"])) - means[0]
    by_replay = CELLS["s"].to_numpy()[np.square(z - apart[:, None] - means).sum(2).argmin(1)] > 0.5
    table = KNOWN["s"].groupby([row.tobytes() for row in release(KNOWN)]).mean()
    by_lookup = table.reindex([row.tobytes() for row in sent]).to_numpy() > 0.5
    return max((logits == truth).mean() for logits in (by_bits, by_replay, by_lookup))


def test_fresh_releases_stay_under_the_certificate(model, certified):
    assert attack(model, model.encode) < certified


def test_a_censor_in_eval_mode_stays_under_the_certificate(model, certified):
    with torch.no_grad():
        assert attack(model, lambda rows: model.censor(model.prepare(rows)).numpy()) < certified


def test_noise_added_in_float32_would_break_the_certificate(model, certified, monkeypatch):
    monkeypatch.setattr("infocensor.models.release.add_noise", lambda m, s, n: m + s * n.float())
    # The attack gets 0.75 ± 0.01 from draw to draw, and the certificate is 0.54.
    assert attack(model, model.encode) > certified + 0.15


def test_keyed_releases_stay_under_it_only_with_each_persons_id(model, certified):
    assert attack(model, lambda rows: model.encode(rows, noise_key=KEY, ids="id")) < certified
    alike = partial(model.encode, noise_key=KEY)
    assert attack(model, lambda rows: alike(rows, ids=np.zeros(len(rows)))) > certified + 0.2


@pytest.fixture(scope="module")
def exported(model, tmp_path_factory):
    export_model(model, folder := tmp_path_factory.mktemp("export") / "out")
    return folder


def in_a_new_process(folder, script):
    def release(rows):
        command = [sys.executable, "-c", f"import json, sys; rows = json.load(sys.stdin); {script}"]
        given = pd.Series(rows[FEATURES].to_dict("list")).to_json().encode()
        sent = subprocess.run(command, input=given, cwd=folder, capture_output=True, check=True)
        return np.frombuffer(sent.stdout, np.float32).reshape(len(rows), -1)

    return release


def test_the_exported_client_stays_under_it_in_new_processes(model, certified, exported):
    script = "from client import encode; sys.stdout.buffer.write(encode(rows).tobytes())"
    assert attack(model, in_a_new_process(exported, script)) < certified
    operators = {node.op_type for node in onnx.load(exported / "client.onnx").graph.node}
    assert not [name for name in operators if name.startswith(("Random", "Bernoulli", "Multinom"))]


def test_fresh_noise_is_the_systems_bytes_and_nothing_else(model, monkeypatch):
    monkeypatch.setattr("infocensor.support.randomness.os.urandom", np.random.default_rng(7).bytes)
    assert np.array_equal(model.encode(NEW[:20]), model.encode(NEW[:20], seed=7))


def test_bytes_become_exactly_normal_out_to_the_last_tail():
    words = np.concatenate(
        [
            np.random.default_rng(0).integers(2**64, size=4000, dtype=np.uint64),
            2 ** np.arange(64, dtype=np.uint64) - np.uint64(1),
            ~(2 ** np.arange(64, dtype=np.uint64) - np.uint64(1)),
        ]
    )
    normal = standard_normal(torch.from_numpy(words.astype("<u8").view(np.uint8))[None])[0]
    np.testing.assert_allclose(normal, ndtri(((words >> 12) + 0.5) / 2**52), atol=1e-10, rtol=0)


def test_an_id_gives_the_same_noise_however_it_is_spelt_or_passed(model, tmp_path):
    rows = NEW[:20]
    expected = model.encode(rows, noise_key=KEY, ids="id")
    for ids in (rows["id"][::-1], rows["id"].astype(float), [f" {i}.0" for i in rows["id"]]):
        assert np.array_equal(model.encode(rows, noise_key=KEY, ids=ids), expected)
    model.save(tmp_path / "model")
    rows.to_csv(tmp_path / "rows.csv", index=False)
    command = ["encode", tmp_path / "model", tmp_path / "rows.csv", "--noise-key", KEY]
    command += ["--out", tmp_path / "z.parquet"]
    assert "Warning" not in cli(*command, "--id", "id").stderr
    written = read_by_id(tmp_path / "z.parquet", rows["id"])
    assert np.array_equal(written.drop(columns="id"), expected)
    with pytest.raises(infocensor.InputError, match="has no id"):
        model.encode(rows, noise_key=KEY, ids=[None, *range(19)])


def test_an_audit_attacks_keyed_releases_as_they_are_sent(model):
    options = {"model": model, "budget": 12, "keyed": True}
    with_ids = infocensor.audit(NEW, "s", group="id", **options).attributes["s"]
    assert with_ids.verdict == "certified"
    shared = infocensor.audit(NEW.assign(id=NEW["id"] % 25), "s", group="id", **options)
    assert shared.attributes["s"].verdict != "certified"


@pytest.mark.parametrize(("budget", "verdict"), [(None, None), (45, "inconclusive")])
def test_an_attack_above_the_certificate_is_a_loud_error(model, monkeypatch, budget, verdict):
    """The release path is broken so that every row gets the same noise."""
    monkeypatch.setattr(
        "infocensor.models.release.add_noise", lambda m, s, n: (m + s * n[:1]).float()
    )
    with pytest.warns(UserWarning, match="CERTIFICATE IS REFUTED"):
        audit = infocensor.audit(NEW, "s", model=model, budget=budget, metric=budget and "accuracy")
    found = audit.attributes["s"]
    assert (found.certified, found.verdict, audit.exit_code) == (None, verdict, 3)
    assert "ERROR: s: THE CERTIFICATE IS REFUTED" in audit_text(audit)
    assert 'class="banner refuted"' in audit_html(audit)
