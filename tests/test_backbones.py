"""From raw texts, images and tensors. The text model is downloaded; the rows are generated."""

import json
import re
import runpy
import shlex
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from generated import embeddings, jpeg, moments
from harness import ROOT, cli, run
from torch import nn

import infocensor
from infocensor.data.backbone import Backbone
from infocensor.data.pretrained import TextNetwork, pretrained
from infocensor.leakage.neighbours import top_rows

pytestmark = pytest.mark.usefixtures("narrow_attackers")
MINI = "sentence-transformers/all-MiniLM-L6-v2"
KEY = "a key that is long enough"


def cosines(first, second):
    return nn.functional.cosine_similarity(torch.tensor(first), torch.tensor(second))


@pytest.mark.slow
def test_the_guide_goes_from_a_csv_of_texts_to_an_index_and_an_export(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("INFOCENSOR_CACHE", str(tmp_path / "cache"))
    table = moments(700)
    table.loc[5, "text"] = " "
    table.to_csv("notes.csv", index=False)
    blocks = re.findall(
        r"```sh\n(infocensor fit .*?)```", (ROOT / "docs/embeddings.md").read_text(), re.DOTALL
    )
    for line in next(b for b in blocks if "--personal" not in b).replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)[1:]
        result = cli(*words, *(["--strength", 1] * (words[0] == "fit")))
        assert result.exit_code == 0, result.output
        assert (f"kept in {tmp_path}/cache" in result.stderr) == (words[0] == "fit")
    model = infocensor.load("model")
    assert re.fullmatch("[0-9a-f]{40}", model.record.inputs.backbone.revision)
    assert sum(model.report["rows"].values()) == 699
    compared = model.report["compared"]
    raw, ours = (compared[name]["attacks"]["gender"] for name in ("raw", model.record.method))
    assert raw > 0.95 > 0.8 > ours

    assert compared[model.record.method]["found"] >= 0.99

    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    client, texts = runpy.run_path("release/client.py"), table["text"][10:22].tolist()
    index = pd.read_parquet("z.parquet").set_index("id")
    asked = client["encode_texts"]([f"My wife baked bread on day {day}." for day in range(20)])
    found = top_rows(torch.tensor(asked), torch.tensor(index.to_numpy()), 5).flatten()
    assert (table["topic"][index.index[found.numpy()]] == "food").mean() > 0.7
    np.testing.assert_allclose(
        client["encode_texts"](texts, key=KEY, ids=range(10, 22)),
        model.encode(table[10:22], noise_key=KEY, ids="id"),
        rtol=1e-5,
        atol=1e-5,
    )

    # Elsewhere, in other batches, an embedding's last bits differ. The record is still the same.
    monkeypatch.setenv("INFOCENSOR_CACHE", "off")
    embed = TextNetwork.embed
    first = model.encode(table[10:20], noise_key=KEY, ids="id")
    monkeypatch.setattr(TextNetwork, "embed", lambda *given: embed(*given) + 1e-7)
    np.testing.assert_allclose(
        model.encode(table[10:20], noise_key=KEY, ids="id"), first, atol=1e-3
    )
    mixed = pd.concat([table[10:110], moments(100, seed=1)])
    seen = infocensor.audit(mixed, "gender", model=model).seen_rows
    assert 65 < seen < 95


def test_the_readme_goes_from_notes_to_a_private_search_and_the_example_keeps_it_up(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("INFOCENSOR_NOISE_KEY", KEY)
    table = moments(750)
    people = table.groupby("gender").cumcount() // 3 * 2 + (table["gender"] == "f")
    table["author"] = [
        f"u{number}" for number in np.random.default_rng(0).permutation(people.max() + 1)[people]
    ]
    table.to_csv("notes.csv", index=False)
    section = (ROOT / "README.md").read_text().partition("## Private search")[2]
    commands, program = re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)[:2]
    for line in commands.replace("\\\n", " ").splitlines():
        if (words := shlex.split(line, comments=True))[0] == "infocensor":
            assert (result := cli(*words[1:])).exit_code == 0, result.output
    theirs = table[table["author"] == "u17"]
    exec(program.replace("that trip to the sea", theirs["text"].iloc[1]), names := {})
    assert names["best"].iloc[0] == theirs["id"].iloc[1]

    assert cli("export", "model", "--out", "release").exit_code == 0
    table[table["author"].isin(["u17", "u2"])].to_csv("some.csv", index=False)
    devices = runpy.run_path(str(ROOT / "examples/private_search.py"))["devices"]
    device = devices("release", "some.csv", KEY)["u17"]
    index = pd.read_parquet("index.parquet").query("author == 'u17'").filter(like="z_")
    sent = device.client["encode_texts"](theirs["text"].tolist(), key=device.key)
    np.testing.assert_allclose(sent, index, atol=1e-5)
    device.save({9001: "We flew a kite on the beach."})
    assert device.search("kites by the sea", 1) == ["We flew a kite on the beach."]
    device.save({9001: "The dentist found no holes."})
    device.change_key(device.client["person_key"]("another key, long enough", "u17"))
    assert device.search("my teeth", 1) == ["The dentist found no holes."]
    device.delete(9001)
    assert sorted(device.search("my teeth", 9)) == sorted(theirs["text"])


def test_raw_texts_are_audited_in_one_command(tmp_path):
    table = moments(160).assign(gender=lambda t: t["gender"].where(t.index % 16 > 0))
    table.loc[5, "text"] = " "
    table.to_csv(tmp_path / "notes.csv", index=False)
    given = ["--sensitive", "gender", "--text", "text", "--backbone", MINI, "--budget", 20]
    result = cli("audit", tmp_path / "notes.csv", *given, "--json")
    audit = json.loads(result.stdout)
    assert (result.exit_code, audit["rows"], audit["features"]) == (1, 149, 384)
    assert MINI in audit["backbone"]


def tiny_vit(folder):
    from transformers import ViTConfig, ViTForImageClassification

    sizes = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    ViTForImageClassification(
        ViTConfig(image_size=16, patch_size=8, initializer_range=0.3, **sizes)
    ).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"size": 16}))
    return folder


def test_images_go_through_a_local_backbone_which_must_not_change(tmp_path):
    folder, rows = tiny_vit(tmp_path / "vit"), []
    for row in range(300):
        (tmp_path / f"{row}.jpg").write_bytes(jpeg((200 * (row % 2), 100 * (row % 3), 50), row))
        rows.append({"file": f"{row}.jpg", "s": row % 3, "y": row % 2})
    pd.DataFrame(rows).to_csv(table := tmp_path / "t.csv", index=False)
    options = {
        "image": "file",
        "backbone": str(folder),
        "image_size": 24,
        "strength": 1,
        "epochs": 40,
    }
    model = infocensor.fit(table, target="y", sensitive="s", **options)
    model.save(tmp_path / "model")
    before = model.prepare(table)
    # A classifier's checkpoint gets another random pooler every time that it is opened.
    pretrained.cache_clear()
    torch.testing.assert_close(infocensor.load(tmp_path / "model").prepare(table), before)
    infocensor.export_model(model, tmp_path / "out")
    released = runpy.run_path(str(tmp_path / "out/client.py"))["encode_images"](
        [tmp_path / row["file"] for row in rows]
    )
    assert (model.predict(released, typed=False).astype(int) == np.arange(300) % 2).mean() > 0.9

    (tmp_path / "7.jpg").unlink()
    with pytest.raises(infocensor.InputError, match=r"row 8: .*7\.jpg is missing"):
        model.encode(table)
    pretrained.cache_clear()
    (folder / "preprocessor_config.json").write_text(json.dumps({"size": 16, "image_mean": 0.1}))
    with pytest.raises(infocensor.InputError, match="has changed"):
        model.encode(pd.DataFrame({"file": [tmp_path / "0.jpg"]}))


@pytest.mark.parametrize("kind", ["text", "image"])
def test_a_backbones_own_code_is_never_run(kind, tmp_path):
    (folder := tmp_path / "model").mkdir()
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\nclass Own: pass\n")
    classes = dict.fromkeys(["AutoConfig", "AutoModel"], "own.Own")
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    (folder / "modules.json").write_text(
        json.dumps([{"idx": 0, "name": "0", "path": "", "type": "own.Own"}])
    )
    with pytest.raises(infocensor.InputError, match="needs its own code"):
        Backbone.named(kind, str(folder))
    assert not (tmp_path / "ran").exists()


def own_module():
    return nn.Sequential(nn.Flatten(), nn.Linear(24, 20), nn.Dropout(0.5))


def tensor_of(table):
    return torch.from_numpy(np.stack(table["e"])).view(-1, 4, 6)


def test_an_own_module_is_fitted_saved_loaded_keyed_audited_and_exported(tmp_path):
    table, new, module = embeddings(1000), embeddings(400, seed=1), own_module()
    options = {"backbone": module, "strength": 1, "epochs": 60}
    model = infocensor.fit(tensor_of(table), sensitive={"s": table["s"]}, **options)
    keyed = model.encode(tensor_of(new), noise_key=KEY, ids=new["id"])
    nn.init.zeros_(module[1].weight)
    model.save(tmp_path / "model")
    with pytest.raises(infocensor.InputError, match=r"backbone=Sequential"):
        infocensor.load(tmp_path / "model")
    with pytest.raises(infocensor.InputError, match="not built as"):
        infocensor.load(tmp_path / "model", backbone=nn.Linear(2, 2))
    opened = infocensor.load(tmp_path / "model", backbone=own_module())
    again = opened.encode(tensor_of(new)[:7], noise_key=KEY, ids=new["id"][:7])
    np.testing.assert_allclose(again, keyed[:7], atol=1e-4)
    with pytest.raises(infocensor.InputError, match="rows of shape"):
        opened.encode(torch.zeros(3, 24))
    found = infocensor.audit(tensor_of(new), {"s": new["s"]}, model=opened)
    assert found.attributes["s"].best_attack.accuracy < found.attributes["s"].raw_input - 0.1
    infocensor.export_model(opened, tmp_path / "out")
    assert "expected releases" in run("python", tmp_path / "out/client.py")


def test_a_censor_from_an_own_loop_is_certified_only_on_rows_known_to_be_new(tmp_path):
    table, censor = embeddings(400), infocensor.Censor(own_module(), 20, dim=2)
    rows, secret = tensor_of(table), {"s": table["s"]}
    bare = infocensor.audit(rows, secret, model=censor, budget=40)
    assert (bare.attributes["s"].certified, bare.exit_code) == (None, 3)
    infocensor.wrap(censor, rows[:150]).save(tmp_path / "model")
    model = infocensor.load(tmp_path / "model", backbone=own_module())
    torch.testing.assert_close(
        model.censor.distribution(model.prepare(rows)).mean, censor.eval().distribution(rows).mean
    )
    assert infocensor.audit(rows, secret, model=model).attributes["s"].certified_rows == 250
    with pytest.raises(infocensor.InputError, match="audit its outputs"):
        infocensor.audit(rows, secret, model=own_module())
