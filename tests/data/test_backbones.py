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
from generated import embeddings, jpeg, moments, untrained
from harness import ROOT, cli, run
from PIL import Image
from torch import nn

import infocensor
from infocensor.data.backbone import Backbone, TextOptions
from infocensor.data.pretrained import TextNetwork, pretrained
from infocensor.data.raw import cut_share
from infocensor.data.schema import InputFormat
from infocensor.exporting.port_check import framing
from infocensor.leakage.neighbours import top_rows
from infocensor.models.networks import Mlp
from infocensor.support.pictures import framed

pytestmark = pytest.mark.usefixtures("narrow_attackers")
MINI = "sentence-transformers/all-MiniLM-L6-v2"
KEY = "a key that is long enough"


def cosines(first, second):
    return nn.functional.cosine_similarity(torch.tensor(first), torch.tensor(second))


@pytest.mark.slow
def test_the_commands_go_from_a_csv_of_texts_to_an_index_and_an_export(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("INFOCENSOR_CACHE", str(tmp_path / "cache"))
    table = moments(700)
    table.loc[5, "text"] = " "
    table.to_csv("notes.csv", index=False)
    for line in (
        f"fit notes.csv --text text --backbone {MINI} --sensitive gender --probe topic "
        "--min-neighbours 40 --out model",
        "encode model notes.csv --id id --out z.parquet",
        "export model --out release",
    ):
        words = shlex.split(line)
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


def test_the_guide_goes_from_notes_to_a_private_search_and_the_example_keeps_it_up(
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
    page = (ROOT / "docs/private-search.md").read_text()
    commands, program = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)[:2]
    for line in commands.replace("\\\n", " ").splitlines():
        if re.match("infocensor (fit|encode)", line):
            assert (result := cli(*shlex.split(line)[1:])).exit_code == 0, result.output
    theirs = table[table["author"] == "u17"]
    exec(
        program.replace("s17", "u17").replace("jobs in the car industry", theirs["text"].iloc[1]),
        names := {},
    )
    assert names["best"].iloc[0] == theirs["id"].iloc[1]

    assert cli("export", "model", "--out", "release").exit_code == 0
    table[table["author"].isin(["u17", "u2"])].to_csv("some.csv", index=False)
    devices = runpy.run_path(str(ROOT / "examples/private_search.py"))["devices"]
    device = devices("release", "some.csv", KEY)["u17"]
    index = pd.read_parquet("index.parquet").set_index("id").loc[theirs["id"]].filter(like="z_")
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
    raw = infocensor.audit(table, "s", image="file", backbone=str(folder), budget=10)
    assert (raw.exit_code, raw.features) == (1, 16)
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


def tiny_bert(folder):
    from sentence_transformers import SentenceTransformer
    from transformers import BertConfig, BertModel, BertTokenizerFast

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "ask", "tell", "good", "bad", "and"]
    BertTokenizerFast(
        dict(zip(words, range(10), strict=True)), model_max_length=24
    ).save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    BertModel(BertConfig(vocab_size=10, num_attention_heads=1, **sizes)).save_pretrained(folder)
    library = SentenceTransformer(str(folder), prompts={"query": "ask ", "document": "tell "})
    library.save(str(folder))
    return library


def model_after(backbone, size, release="mean", **layout):
    inputs = InputFormat(kind="vector", size=size, column="raw", backbone=backbone, **layout)
    return untrained(inputs, Mlp(dim=4, hidden=(8,)), release)


def test_prompts_are_the_librarys_own_here_and_in_an_export(tmp_path):
    library, rows = tiny_bert(tmp_path / "bert"), {"raw": ["good and bad", "bad"]}
    model = model_after(backbone := Backbone.named("text", str(tmp_path / "bert")), 16, "sample")
    for ours, theirs in ((backbone, "document"), (backbone.for_queries(), "query")):
        wanted = getattr(library, f"encode_{theirs}")(rows["raw"])
        np.testing.assert_allclose(ours.embed(rows["raw"], 2).values, wanted, atol=1e-6)
    named = Backbone.named(
        "text", backbone.name, texts=TextOptions(prompt="query", query_prompt="")
    )
    assert (named.prompt, named.query_prompt) == ("ask ", "")
    with pytest.raises(infocensor.InputError, match="no prompt named 'passage'"):
        Backbone.named("text", backbone.name, texts=TextOptions(prompt="passage"))

    infocensor.export_model(model, tmp_path / "out")
    client = runpy.run_path(str(tmp_path / "out/client.py"))["encode_texts"]
    noises = []
    for query in (False, True):
        sent = model.encode(rows, ids=[1, 2], noise_key=KEY, query=query)
        np.testing.assert_allclose(
            client(rows["raw"], ids=[1, 2], key=KEY, query=query), sent, atol=1e-4
        )
        reading = model.record.inputs.reading(query=query).backbone
        gaussian = model.distribution(reading.embed(rows["raw"], 2).values)
        noises.append((torch.tensor(sent) - gaussian.mean) / gaussian.scale)
    # The same noise on two embeddings of one text would cancel in their difference.
    assert (noises[0] - noises[1]).abs().max() > 0.1
    with pytest.warns(UserWarning, match="cut after 24"):
        client(["and " * 30])


def test_long_texts_are_counted_refused_or_embedded_in_parts(tmp_path):
    tiny_bert(tmp_path / "bert")
    backbone = Backbone.named("text", str(tmp_path / "bert"))
    rows = pd.DataFrame({"raw": [f"{'and ' * 30}{word}" for word in ("good", "bad")] * 15})
    with pytest.warns(UserWarning, match="30 of 40 texts"):
        assert cut_share(pd.Series([*rows["raw"], *["good"] * 10]), backbone) == 0.75
    model = model_after(backbone, 16, cut=0.0)
    with pytest.raises(infocensor.InputError, match=r"30 of 30 texts .* --long-texts parts"):
        model.encode(rows)
    with pytest.warns(UserWarning, match="1 of 1 texts"):
        model.encode(rows[:1])
    cut, whole = (model.encode(rows, long_texts=way) for way in ("cut", "parts"))
    assert np.allclose(cut[0], cut[1], atol=1e-6)
    assert not np.allclose(whole[0], whole[1], atol=1e-4)
    short = {"raw": ["good"]}
    np.testing.assert_array_equal(model.encode(short, long_texts="parts"), model.encode(short))


@pytest.mark.parametrize(
    "settings",
    [
        {"size": {"height": 16, "width": 16}, "do_normalize": False},
        {"image_processor_type": "BitImageProcessor", "size": 20, "crop_size": 16},
        {"image_processor_type": "ConvNextImageProcessor", "size": 16, "crop_pct": 0.8},
    ],
)
def test_images_go_through_the_backbones_own_processor(tmp_path, settings):
    from transformers import AutoImageProcessor, AutoModel

    folder = tiny_vit(tmp_path / "vit")
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    picture = Image.fromarray(np.random.default_rng(0).integers(256, size=(9, 5, 3), dtype="u1"))
    (picture := picture.resize((131, 77))).save(path := tmp_path / "p.png")
    given = AutoImageProcessor.from_pretrained(folder, backend="pil")(picture, return_tensors="pt")
    wanted = AutoModel.from_pretrained(folder)(**given).last_hidden_state[:, 0].detach()
    model = model_after(backbone := Backbone.named("image", str(folder)), 16)
    torch.testing.assert_close(model.prepare({"raw": [path]}), wanted, atol=1e-4, rtol=0)
    for side in (16, 24):
        layout = model_after(Backbone.named("image", str(folder), side), 16).record.inputs
        np.testing.assert_array_equal(
            framed(picture, **framing(layout)), layout.backbone.framer()(picture)
        )

    # A model of version 2 names no processor, and its index must stay valid.
    stored = Backbone(**backbone.model_dump(include={"kind", "name", "revision", "shape", "dtype"}))
    np.testing.assert_array_equal(
        stored.framer()(picture), picture.resize((16, 16), Image.BILINEAR)
    )


@pytest.mark.parametrize(
    "name", [MINI, "intfloat/e5-small-v2", "facebook/dinov2-small", "microsoft/resnet-50"]
)
@pytest.mark.slow
def test_real_backbones_agree_with_their_libraries_and_so_do_exports(tmp_path, name):
    from sentence_transformers import SentenceTransformer
    from sklearn.datasets import load_sample_images
    from transformers import AutoImageProcessor, AutoModel

    if is_text := name in (MINI, "intfloat/e5-small-v2"):
        raw = [part.strip() for part in (ROOT / "README.md").read_text().split("\n\n")][:40]
        prompt = None if name == MINI else "passage: "
        wanted = SentenceTransformer(name).encode_document(raw, prompt=prompt)
        backbone = Backbone.named("text", name, texts=TextOptions(prompt=prompt))
    else:
        raw, backbone = load_sample_images().filenames, Backbone.named("image", name)
        given = AutoImageProcessor.from_pretrained(name)(
            list(map(Image.open, raw)), return_tensors="pt"
        )
        wanted = AutoModel.from_pretrained(name)(**given).pooler_output.flatten(1).detach().numpy()
    model = model_after(backbone, wanted.shape[1], cut=1.0)
    assert cosines(model.prepare({"raw": raw}).numpy(), wanted).min() > 0.99999
    infocensor.export_model(model, tmp_path / "out")
    client = runpy.run_path(str(tmp_path / "out/client.py"))
    sent = client["encode_texts" if is_text else "encode_images"](raw)
    np.testing.assert_allclose(sent, model.distribution(torch.tensor(wanted)).mean, atol=1e-4)


@pytest.mark.parametrize("is_routed", [False, True])
def test_a_static_or_routed_model_opens_by_its_hub_name(tmp_path, monkeypatch, is_routed):
    """Neither has a config.json. The hub's cache is laid out by hand, and read offline."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Router, StaticEmbedding
    from transformers import AutoTokenizer

    module = StaticEmbedding(AutoTokenizer.from_pretrained(MINI), embedding_dim=8)
    if is_routed:
        module = Router.for_query_document([module], [module])
    repository, commit = tmp_path / "models--owner--static", "a" * 40
    SentenceTransformer(modules=[module]).save(str(repository / "snapshots" / commit))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    assert not list(repository.glob("snapshots/*/config.json"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    table = moments(300)
    model = infocensor.fit(
        table,
        target="topic",
        sensitive="gender",
        text="text",
        backbone="owner/static",
        strength=1,
        epochs=2,
    )
    assert model.record.inputs.backbone.revision == commit
    as_list = model.encode(table["text"].head(3).tolist(), seed=1)
    np.testing.assert_array_equal(as_list, model.encode(table.head(3), seed=1))
