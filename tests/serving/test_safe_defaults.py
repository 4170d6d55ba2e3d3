"""With no flag, nothing leaks, is lost or is passed over in silence."""

import errno
import json
import pickle
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import mlflow.pyfunc
import numpy as np
import pandas as pd
import pytest
import torch
from generated import embeddings, loans, tweet_table
from harness import ROOT, cli, edit_params, small_project
from torch import nn

import infocensor
from infocensor import InputError
from infocensor.data import pretrained
from infocensor.data.backbone import Backbone
from infocensor.data.datasets import DeclaredTable, DeclaredText, Twitter
from infocensor.data.preprocess import prepared_files, preprocess
from infocensor.jobs.base import run_job
from infocensor.models.methods import METHODS
from infocensor.pipelines.plan import project_plan
from infocensor.project.folder import Project
from infocensor.stages import plan as plan_stage
from infocensor.stages import preprocess as preprocess_stage
from infocensor.support.runtime import wants_float32
from infocensor.tables.proxies import proxy_columns
from infocensor.tables.selection import load_selection
from infocensor.tables.transform import TableTransform

pytestmark = [pytest.mark.usefixtures("narrow_attackers"), pytest.mark.filterwarnings("ignore")]
KEY, STORED = "a key that is long enough", ROOT / "tests/released/0.3.0"
QUICK = {"target": "repaid", "sensitive": "sex", "drop": "id", "epochs": 6, "dim": 4}


def refused(result, message):
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr


@pytest.fixture
def here(fitted, tmp_path, monkeypatch):
    """A working directory with `model` and `new.csv`, and a home with no key."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "home"))
    shutil.copytree(fitted[1], "model")
    loans(30, seed=1).to_csv("new.csv", index=False)
    return tmp_path


def encode(*options, out="z.parquet", model="model"):
    return cli("encode", model, "new.csv", "--out", out, *options)


@pytest.mark.parametrize(
    ("key", "ids", "message"),
    [
        (KEY, None, "needs ids"),
        ("1234", "id", "openssl rand"),
        ("", "id", "has 0 characters"),
        (KEY + "\n", "id", "line break"),
    ],
)
def test_a_key_needs_ids_and_length(here, monkeypatch, key, ids, message):
    with pytest.raises(InputError, match=message):
        infocensor.load("model").encode("new.csv", noise_key=key, ids=ids)
    named = ["--id", ids] if ids else []
    refused(encode("--noise-key", key, *named), message)
    monkeypatch.setenv("INFOCENSOR_NOISE_KEY", key)
    refused(encode(*named), message)
    assert not (here / "z.parquet").exists()


def test_with_ids_a_resend_is_the_same_vector_by_a_key_that_is_made_once(here, monkeypatch):
    model, key = infocensor.load("model"), here / "home/infocensor/noise.key"
    assert (model.encode("new.csv") != model.encode("new.csv")).all()
    assert not key.exists()
    assert f"Made a secret key for this machine's noise, in {key}" in encode("--id", "id").stderr
    first, told = pd.read_parquet("z.parquet"), encode("--id", "id").stderr
    assert str(key) in told and "Made" not in told
    assert pd.read_parquet("z.parquet").equals(first)
    first = first.sort_values("id")
    again = model.encode(loans(30, seed=1)[5:9], ids="id")
    assert np.array_equal(again, first.drop(columns="id")[5:9])
    assert key.stat().st_mode & 0o077 == 0
    assert (model.encode("new.csv") != model.encode("new.csv")).all()

    monkeypatch.setenv("INFOCENSOR_NOISE_KEY", KEY)
    given = model.encode("new.csv", ids="id")
    assert np.array_equal(given, model.encode("new.csv", ids="id", noise_key=KEY))
    assert (given != first.drop(columns="id")).all(axis=None)
    monkeypatch.delenv("INFOCENSOR_NOISE_KEY")
    key.chmod(0o644)
    refused(encode("--id", "id"), "chmod 600")
    key.chmod(0o600), key.write_text("short")
    refused(encode("--id", "id"), "is damaged")


def test_no_seed_repeats_a_deployed_censor_and_it_cannot_be_traced():
    censor, rows = infocensor.Censor(nn.Linear(3, 4), 4, dim=5), torch.randn(9, 3)

    def twice(module):
        return [(torch.manual_seed(0), module(rows))[1] for _ in range(2)]

    assert torch.equal(*twice(censor.train()))
    assert torch.ne(*twice(censor.eval())).all()
    assert torch.ne(*twice(torch.compile(censor, backend="eager"))).all()
    for trace in (torch.jit.trace, torch.export.export):
        with pytest.raises(InputError, match="same noise for ever"):
            trace(censor, (rows,))


def test_the_plain_loss_has_the_estimator_of_fit():
    assert (
        infocensor.InfoCensorLoss().estimator
        == METHODS["infocensor"].strategy().recipes["default"]["estimator"]
    )


@pytest.fixture(scope="module")
def numbered(tmp_path_factory):
    """A model with no defence, which failed its budget. Its target is 0 or 1."""
    from conftest import narrow

    table = loans(500).assign(repaid=lambda t: (t["repaid"] == "yes") * 1)
    with pytest.MonkeyPatch.context() as patch:
        narrow(patch)
        model = infocensor.fit(table, method="standard", budget=1, **QUICK | {"epochs": 20})
    model.save(folder := tmp_path_factory.mktemp("numbered") / "model")
    return folder


@pytest.mark.parametrize("kind", ["new", "stored", "stored and saved again", "without its report"])
def test_a_model_that_failed_its_budget_is_used_only_with_accept_leak(here, numbered, kind):
    folder = shutil.copytree(STORED / "over_budget" if "stored" in kind else numbered, "failed")
    if "again" in kind:
        infocensor.load(folder).save(folder, force=True)
    if kind not in ("new", "stored"):
        (here / "failed/report.json").unlink()
    refused(encode(model=folder), "--accept-leak")
    refused(cli("export", folder, "--out", "release"), "--accept-leak")
    with pytest.raises(InputError, match="did not pass its audit"):
        pickle.loads(pickle.dumps(infocensor.load(folder))).encode("new.csv")
    assert not (here / "z.parquet").exists()
    assert encode("--accept-leak", model=folder).exit_code == 0


def test_an_export_is_refused_for_the_audit_on_its_card(here):
    audit = infocensor.audit(loans(200, 1), "repaid", model="model", budget=1)
    (here / "audit.json").write_text(json.dumps(audit.to_dict()))
    refused(cli("export", "model", "--audit", "audit.json", "--out", "out"), "`leaks`")


def test_a_refuted_certificate_counts_with_no_budget_and_in_the_pipeline(here, monkeypatch):
    folder = shutil.copytree(STORED / "pipeline", here / "artifacts/models/loans_sex-ours/seed-0")
    (here / "reports").mkdir()
    summary = pd.read_csv(STORED / "summary.csv")
    summary.to_csv("reports/summary.csv")
    assert encode(model=folder.parent).exit_code == 0
    summary.assign(refuted_certificate=0.6).to_csv("reports/summary.csv")
    refused(encode(model=folder.parent), "refuted its certificate")

    same = lambda mean, scale, normal: (mean + scale * normal[:1]).float()  # noqa: E731
    monkeypatch.setattr("infocensor.models.release.add_noise", same)
    with pytest.raises(InputError, match="CERTIFICATE IS REFUTED"):
        infocensor.fit(loans(1000), strength=1, **QUICK).encode("new.csv")


def test_an_audit_records_a_refutation_in_the_folder_and_a_copy_keeps_it(here, monkeypatch):
    loans(1000, seed=5).to_csv("unseen.csv", index=False)
    shutil.copytree("model", "by_python")
    with monkeypatch.context() as patch:
        same = lambda mean, scale, normal: (mean + scale * normal[:1]).float()  # noqa: E731
        patch.setattr("infocensor.models.release.add_noise", same)
        assert cli("audit", "unseen.csv", "--sensitive", "sex", "--model", "model").exit_code == 3
        assert infocensor.audit("unseen.csv", "sex", model="by_python").errors
    infocensor.load("model").save("saved")
    for folder in (shutil.copytree("model", "copy"), "by_python", "saved"):
        refused(encode(model=folder), "CERTIFICATE IS REFUTED")
        refused(cli("export", folder, "--out", "release"), "CERTIFICATE IS REFUTED")
    shutil.copy("model/refuted.json", shutil.copytree(STORED / "fitted", "another"))
    assert encode(model="another").exit_code == 0


def test_a_stored_model_whose_report_says_that_it_is_worse_than_none_is_refused(here):
    report = shutil.copytree(ROOT / "tests/released/0.4.0/fitted", here / "old") / "report.json"
    assert encode(model="old").exit_code == 0
    conclusion = {"conclusion": "Trained. It LEAKS MORE THAN the undefended model: sex is read."}
    report.write_text(json.dumps(json.loads(report.read_text()) | conclusion))
    refused(encode(model="old"), "It LEAKS MORE THAN")


def test_a_stated_loss_is_checked_at_a_given_strength_and_missing_it_is_no_leak():
    options = QUICK | {"method": "noise", "strength": 3, "epochs": 20}
    model = infocensor.fit(loans(500), max_accuracy_loss=0.1, **options)
    assert not model.report["goal_met"]
    assert "MISSES the goal of 0.1" in model.report["conclusion"]
    assert len(model.encode(loans(3))) == 3
    assert infocensor.fit(loans(500), max_accuracy_loss=40, **options).report["goal_met"]


@pytest.mark.parametrize(
    "line",
    [
        "fit --target repaid --method standard --strength 1",
        "fit --target repaid --method leace --strength 1",
        "fit --target repaid --method tilted --recipe authors",
        "fit --target repaid --method tilted --dim 4",
        "fit --target repaid --group id --equal-rows people",
        "fit --recipe authors",
        "fit --max-accuracy-loss 2",
        "fit --method selective --epochs 3",
        "fit --method leace --dim 3",
        "audit --metric balanced",
        "audit --all-new",
        "audit --constant town",
        "audit --model model --keyed",
    ],
)
def test_a_flag_that_can_have_no_effect_is_refused(here, line):
    command, *flags = line.split()
    flags += ["--out", "other"] * (command == "fit")
    result = cli(command, "new.csv", "--sensitive", "sex", "--drop", "id", *flags)
    refused(result, "would have no effect")


@pytest.mark.parametrize("suffix", ["csv", "tsv", "parquet"])
def test_only_an_earlier_output_of_the_same_kind_is_replaced(here, suffix):
    z, y, mine = (here / f"{name}.{suffix}" for name in ("z", "y", "mine"))
    for _ in range(2):
        assert encode("--id", "id", out=z).exit_code == 0
        assert cli("predict", "model", z, "--id", "id", "--out", y).exit_code == 0
    refused(encode("--id", "id", out=y), "--force")
    refused(cli("predict", "model", z, "--out", z, "--force"), "the input itself")
    refused(cli("predict", "model", z, "--out", shutil.copy(z, mine)), "--force")

    delimiter = {"csv": ",", "tsv": "\t"}.get(suffix)
    released = pd.read_csv(z, sep=delimiter) if delimiter else pd.read_parquet(z)
    for table in (loans(9), released.assign(z_score=1), released.assign(note="mine")):
        table.to_csv(mine, sep=delimiter, index=False) if delimiter else table.to_parquet(mine)
        before = mine.read_bytes()
        refused(encode("--id", "id", out=mine), "--force")
        refused(cli("predict", "model", z, "--out", mine), "--force")
        assert mine.read_bytes() == before
    mine.chmod(0o600)
    assert encode("--force", out=mine).exit_code == 0
    assert (mine.read_bytes() != before, mine.stat().st_mode & 0o777) == (True, 0o600)


def test_an_audits_page_replaces_only_such_a_page(here):
    command = ["audit", "new.csv", "--sensitive", "sex", "--model", "model", "--html"]
    refused(cli(*command, "model/model.json"), "is not an audit report")
    assert cli(*command, "model/audit.html").exit_code == 0


def test_predictions_have_the_targets_type_and_an_export_has_one_of_each_half(here, numbered):
    encode("--accept-leak", model=numbered)
    model, truth = infocensor.load(numbered), (loans(30, seed=1)["repaid"] == "yes") * 1
    assert (model.predict("z.parquet") == truth).mean() > 0.8
    assert np.array_equal(model.predict("z.parquet", typed=True), model.predict("z.parquet"))
    for flags in ([], ["--typed"]):
        cli("predict", numbered, "z.parquet", "--out", "y.parquet", *flags)
        assert np.array_equal(
            pd.read_parquet("y.parquet")["prediction"], model.predict("z.parquet")
        )

    (here / "release/typed_head").mkdir(parents=True)
    (here / "release/encoder.onnx").touch()
    forced = "export", numbered, "--out", "release", "--force", "--accept-leak"
    refused(cli(*forced), "which we did not write")
    (here / "release/MODEL_CARD.md").touch()
    assert cli(*forced).exit_code == 0
    assert {path.name for path in (here / "release").iterdir()} == {
        *("client.onnx", "client.py", "port_check.json", "inputs.json", "head", "MODEL_CARD.md"),
        *("requirements.txt", "client.mjs", "package.json", "check.html"),
    }
    served = mlflow.pyfunc.load_model("release/head").predict(pd.read_parquet("z.parquet"))
    assert np.array_equal(served["prediction"], model.predict("z.parquet"))
    card = (here / "release/MODEL_CARD.md").read_text()
    assert "DID NOT PASS" in card and "Raw values" not in card


@pytest.mark.parametrize(
    ("classes", "text", "kind"),
    [(("False", "True"), False, "b"), (("0.5", "1"), False, "f"), (("0", "1"), True, "U")],
)
def test_other_targets_keep_their_types_too(fitted, classes, text, kind):
    model = infocensor.load(fitted[1])
    record = model.record.model_copy(update={"classes": classes, "text_target": text})
    assert replace(model, record=record).predict(model.encode(loans(9))).dtype.kind == kind


def test_only_an_audit_needs_the_training_rows_which_are_their_owners_alone(here, fitted):
    assert (fitted[1] / "training_rows.safetensors").stat().st_mode & 0o077 == 0
    (here / "model/training_rows.safetensors").unlink()
    assert encode().exit_code == 0
    audit = infocensor.audit(loans(300, 1), "sex", model="model", budget=40)
    assert (audit.exit_code, audit.attributes["sex"].certified) == (3, None)
    assert "training_rows.safetensors" in audit.warnings[-1]


def with_secrets():
    """400 people with twelve rows each. A few have values that nobody else has."""
    table = loans(4800).assign(id=np.arange(4800) // 12, settlement=np.nan, bonus=0.0)
    table.loc[table["id"] < 8, "town"] = "contact" + table["id"].astype(str) + "@example.org"
    table.loc[table["id"] < 3, ["settlement", "bonus"]] = 48213.77
    return table


def test_fit_stores_no_value_of_a_few_people(tmp_path):
    options = QUICK | {"drop": (), "epochs": 1, "method": "standard"}
    infocensor.fit(with_secrets(), group="id", **options).save(tmp_path / "model")
    stored = b"".join(path.read_bytes() for path in (tmp_path / "model").glob("*.json")).lower()
    assert b"porto" in stored and b"example.org" not in stored and b"48213" not in stored


def test_a_declared_dataset_stores_no_value_of_a_few_people_but_the_papers_keep_theirs(tmp_path):
    def stored(recipe, table):
        table.to_csv(tmp_path / "rows.csv", index=False)
        return preprocess(recipe, tmp_path / "rows.csv", tmp_path / "out.parquet").model_dump_json()

    labels = {"target": "repaid", "sensitive": {"sex": "sex"}, "group": "id"}
    record = stored(DeclaredTable(**labels), with_secrets())
    assert "porto" in record and "example.org" not in record and "48213" not in record
    posts = tweet_table(40, 12)
    posts.loc[posts["author"].isin([f"author{n}" for n in range(5)]), "text"] += " seldom"
    labels = {"target": "age", "sensitive": {"gender": "gender"}}
    assert "seldom" not in stored(DeclaredText(group="author", **labels), posts)
    assert "seldom" in stored(DeclaredText(**labels), posts)
    assert '"wbaa"' in stored(Twitter(min_tweets=5), tweet_table(4, 8))


def test_an_imputed_value_and_a_bins_edge_are_nobodys_own_value():
    table = loans(301).assign(income=np.random.default_rng(0).normal(5e4, 1e4, 301).round(2))
    (column,) = TableTransform.fit(table[["income"]], "generated").columns
    assert column.fill == pytest.approx(table["income"].median(), abs=300)
    unset = dict.fromkeys(["target", "group", "decimal"])
    chosen = load_selection(table, "income", drop=(), bins={"income": 4}, **unset)
    assert not {column.fill, *chosen.bin_edges["income"]} & set(table["income"])
    assert sorted(chosen.sensitive["income"].value_counts()) == [75, 75, 75, 76]


@pytest.mark.parametrize("options", [{"certified": True}, {"method": "selective", "strength": 0}])
def test_no_centroid_is_a_few_peoples_own_embedding(options):
    table = embeddings(400)
    vectors = np.stack(table["e"])
    vectors[:3] = 30 * np.eye(24)[5]
    fitted = infocensor.CensorTransformer(random_state=0, **options)
    model = fitted.fit(vectors, sensitive_features=table["s"]).model_
    coarse = getattr(model.censor.backbone, "coarse", model.censor)
    directions = coarse.backbone.direction(model.prepare(vectors))
    assert torch.cdist(coarse.centroids, directions).min() > 0.2


@pytest.mark.parametrize(
    ("name", "listed"), [("fitted", "seldom"), ("words", "seldom"), ("centroid", "Centroids")]
)
def test_the_export_of_a_stored_model_lists_its_raw_values(tmp_path, name, listed):
    result = cli("export", STORED / name, "--out", tmp_path / "out")
    card = (tmp_path / "out/MODEL_CARD.md").read_text()
    assert "holds raw values" in result.stderr
    assert listed in card.partition("## Raw values")[2]


@pytest.mark.parametrize("form", ["file", "frame"])
def test_an_id_that_leaks_the_attribute_is_refused(here, form):
    table = loans(400).sort_values("sex").assign(id=np.arange(400))
    table["token"] = np.random.default_rng(0).permutation(400)
    table.to_csv("new.csv", index=False)
    options = QUICK | {"drop": ["id", "token"], "method": "standard", "epochs": 1}
    with pytest.warns(UserWarning, match="'id' reveal sex"):
        model = infocensor.fit("new.csv" if form == "file" else table, **options)
    model.save("model", force=True)
    refused(encode("--id", "ID"), "'ID' reveal sex")
    keyed = infocensor.audit(table, "sex", model=model, group="id", keyed=True)
    assert any("'id' reveal sex" in warning for warning in keyed.warnings)
    for ids in ("id", table["id"]):
        with pytest.raises(InputError, match="reveal sex"):
            model.encode(table, ids=ids)
    assert encode("--id", "token").exit_code == encode("--id", "id", "--accept-leak").exit_code == 0


@pytest.mark.parametrize("group", ["person", None])
def test_ids_leak_by_order_prefix_or_digit_but_not_by_being_a_persons(group):
    rng, person = np.random.default_rng(0), np.repeat(np.arange(300), 10)
    female, serial = rng.integers(2, size=300)[person], rng.permutation(10**5)[:3000]
    table = pd.DataFrame({"x": rng.normal(size=3000), "sex": female}).assign(
        person=rng.permutation(300)[person],
        email=[f"user{n * 7919 % 1000}@example.org" for n in person],
        serial=serial,
        block=serial + 10**5 * female,
        prefix=[f"{'MF'[f]}-{n}" for f, n in zip(female, serial, strict=True)],
        parity=serial * 100 + 10 * (2 * rng.integers(5, size=3000) + female),
        title=np.where(female, "Ms", "Mr"),
    )
    drop = [name for name in table if name not in ("x", "sex", group)]
    chosen = load_selection(
        table, "sex", group=group, drop=drop, target=None, bins={}, decimal=None
    )
    assert {*proxy_columns(chosen.other_columns(), chosen)} == {
        "block",
        "prefix",
        "parity",
        "title",
    }


@pytest.mark.parametrize("group", ["person", None])
@pytest.mark.parametrize(("values", "refused"), [(30, {"site"}), (10**6, set())])
def test_an_id_that_people_with_equal_inputs_share_is_a_proxy(group, values, refused):
    rng = np.random.default_rng(0)
    people = pd.DataFrame({"x": rng.integers(values, size=600), "sex": rng.integers(2, size=600)})
    people = people.assign(person=rng.permutation(600), site=rng.choice(["A", "B"], 600))
    # Each person's own record comes twice.
    table = pd.concat([people] * (2 if group else 1), ignore_index=True)
    unset = dict.fromkeys(["target", "bins", "decimal"])
    chosen = load_selection(table, "sex", group=group, drop=["site", "person"], **unset)
    assert {*proxy_columns(chosen.other_columns(), chosen)} == refused


def test_one_outlier_does_not_change_the_stored_scale():
    def stored(wild):
        amounts = pd.DataFrame({"payout": [*[0] * 1160, *range(11, 50), wild]})
        return TableTransform.fit(amounts, "generated")

    assert stored(987_654) == stored(123_456)


def test_later_records_of_the_people_who_trained_a_model_are_not_new(tmp_path):
    def records(seed, first):
        return loans(400, seed).assign(id=[f"P{first + n}" for n in range(400)])

    options = QUICK | {"drop": (), "strength": 1}
    infocensor.fit(records(0, 0), group="id", **options).save(tmp_path / "model")
    asked = {"group": "id", "model": tmp_path / "model"}
    assert infocensor.audit(records(1, 0), "sex", **asked).seen_rows == 320
    assert infocensor.audit(records(1, 400), "sex", **asked).seen_rows == 0
    assert pickle.loads(pickle.dumps(infocensor.load(tmp_path / "model"))).training_people is None


def test_a_declared_dataset_knows_its_proxy_columns_and_its_targets_type(tmp_path):
    table = loans(400).sort_values("sex").assign(id=np.arange(400), repaid=["0", "1"] * 200)
    table.to_parquet(source := tmp_path / "rows.parquet", index=False)
    recipe = DeclaredTable(target="repaid", sensitive={"sex": "sex"}, drop=("id",))
    record = preprocess(recipe, source, tmp_path / "out.parquet")
    assert (record.telling_columns, record.text_target) == ({"id": "sex", "row_id": "sex"}, True)


@pytest.fixture
def texts(tmp_path, monkeypatch):
    """A table of notes, for a stand-in backbone. Returns the texts that this has embedded."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "backbone").mkdir()
    embedded = []

    def vectors(_, records):
        embedded.extend(records)
        return torch.stack([torch.sin(int(text[5:]) * torch.arange(1.0, 7)) for text in records])

    monkeypatch.setattr(Backbone, "_vectors", vectors)
    network = SimpleNamespace(prompts=lambda *_: ("", ""), parts=lambda text, _: [text])
    monkeypatch.setattr(Backbone, "network", lambda _: network)
    loans(300).assign(text=[f"note {n}" for n in range(300)]).to_csv("notes.csv", index=False)
    return embedded


def fit_texts():
    options = "--text text --backbone backbone --target repaid --sensitive sex --method standard"
    return cli("fit", "notes.csv", *options.split(), "--epochs", 1, "--out", "model", "--force")


def test_only_fit_keeps_embeddings_and_says_where(texts, tmp_path, monkeypatch):
    monkeypatch.setenv("INFOCENSOR_CACHE", "cache")
    assert fit_texts().stderr.count(f"kept in {tmp_path}/cache/embeddings") == 1
    (kept,) = tmp_path.glob("cache/*/*")
    pd.DataFrame({"text": ["note 1000", "note 1001"]}).to_csv("new.csv", index=False)
    assert encode().exit_code == 0
    infocensor.load("model").encode({"text": ["note 1002"]})
    with closing(sqlite3.connect(kept)) as database:
        assert database.execute("SELECT count(*) FROM known").fetchone() == (300,)
    assert len(texts) == 303


@pytest.mark.parametrize("word", ["OFF", " Off", "0", "false"])
def test_off_is_off(texts, tmp_path, monkeypatch, word):
    monkeypatch.setenv("INFOCENSOR_CACHE", word)
    with pretrained.keeping_embeddings(pytest.fail):
        Backbone.named("text", "backbone").embed(["note 1"], 1)
    assert {path.name for path in tmp_path.iterdir()} == {"backbone", "notes.csv"}


def test_cached_embeddings_follow_the_libraries_and_the_backbone(texts, tmp_path, monkeypatch):
    monkeypatch.setenv("INFOCENSOR_CACHE", "cache")
    recipe = DeclaredText(sensitive={"sex": "sex"}, backbone="backbone")

    def embedded():
        prepared_files(recipe, tmp_path / "notes.csv", tmp_path / "state", "cpu")
        return len(texts)

    assert embedded() == embedded() == 300
    monkeypatch.setattr(pretrained, "library_version", lambda _: "99")
    assert embedded() == 600
    (tmp_path / "backbone/config.json").write_text("{}")
    assert embedded() == 900


@pytest.mark.usefixtures("narrow_attackers")
def test_a_second_audit_embeds_nothing_again(texts, monkeypatch):
    monkeypatch.setenv("INFOCENSOR_CACHE", "cache")
    for budget in (5, 10):
        infocensor.audit("notes.csv", "sex", text="text", backbone="backbone", budget=budget)
        assert len(texts) == 300


def test_the_users_arithmetic_is_in_every_key_and_binds_the_worker(tmp_path, monkeypatch):
    root = small_project(tmp_path)
    preprocess_stage.run(Project(root), "health")

    def planned():
        plan_stage.run(project := Project(root), project_plan(project), {})
        seen_by_dvc = (root / "artifacts/plan/train/health_gender-vae.json").read_text()
        return {*project_plan(Project(root)).jobs, seen_by_dvc}

    usual = planned()
    monkeypatch.setenv("INFOCENSOR_FLOAT32", "0")
    edit_params(root, {"compute.workers": 7, "compute.device": "cpu"})
    assert planned() == usual
    edit_params(root, {"compute.threads": 2})
    assert not planned() & usual
    edit_params(root, {"compute.threads": 1})
    monkeypatch.setenv("INFOCENSOR_FLOAT32", "1")
    assert not planned() & usual

    job, seen = next(iter(project_plan(Project(root)).jobs.values())), []
    monkeypatch.delenv("INFOCENSOR_FLOAT32")
    original = type(job).run
    monkeypatch.setattr(
        type(job), "run", lambda *a: (seen.append(wants_float32()), original(*a))[1]
    )
    run_job(job, Project(root).store)
    assert (seen, wants_float32()) == ([True], False)


@pytest.mark.parametrize(
    ("line", "failing", "said"),
    [
        ("fit new.csv --sensitive sex --out m", "fitting.api.fit", "trains from the start"),
        ("encode model new.csv --out z.csv", "tables.writer.write_delimited", "starts anew"),
        ("stage fetch", "stages.fetch.run", "finished jobs are kept"),
    ],
)
def test_on_a_full_disk_each_command_says_what_is_true_of_it(
    here, monkeypatch, line, failing, said
):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    (here / "params.yaml").touch()
    monkeypatch.setattr(f"infocensor.{failing}", full)
    refused(result := cli(*line.split()), said)
    assert ("kept" in result.stderr) == line.startswith("stage")
