"""The exported clients, with only their own requirements.

`make test` runs the tests in Node, and `make test-browser` runs those marked `browser`.
"""

import json
import runpy
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
from generated import embeddings, loans, moments, table_model, untrained
from harness import BIN, background, free_port, wait_for_server
from PIL import Image
from sklearn.datasets import load_sample_images

import infocensor
from infocensor.data.backbone import Backbone
from infocensor.data.schema import InputFormat
from infocensor.models.networks import Mlp
from tests.support.test_pictures import FORMS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
KEY, MINI = "a key that is long enough", "sentence-transformers/all-MiniLM-L6-v2"
TEXTS_AND_TABLE = ["personal", "shared", "table"]
ODD = [
    "  Ça va?\u0085",
    "中文 𠀀𠀁 ΟΔΟΣ and 😀 #tags",
    "don't -- STOP…",
    "a\tb\nc",
    "word " * 400,
    "",
    "[SEP] x",
]


def checked(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def install_packages(tmp_path_factory):
    """Returns a function that gives an export its npm packages. Equal lists share one install."""
    npm = shutil.which("npm")
    assert npm and shutil.which("node"), "Install Node 20 or newer, with npm."

    @cache
    def node_modules(manifest):
        folder = tmp_path_factory.mktemp("npm")
        (folder / "package.json").write_bytes(manifest)
        checked(npm, "install", "--ignore-scripts", "--no-audit", "--no-fund", cwd=folder)
        return folder / "node_modules"

    def install(folder):
        (folder / "node_modules").symlink_to(node_modules((folder / "package.json").read_bytes()))

    return install


@pytest.fixture(scope="module", params=[*TEXTS_AND_TABLE, "images"])
def export(request, tmp_path_factory, install_packages):
    from conftest import narrow

    table, options = moments(400), {"text": "text", "backbone": MINI}
    with pytest.MonkeyPatch.context() as patch:
        narrow(patch)
        if request.param == "table":
            model = table_model(loans(300).drop(columns=["id", "sex", "repaid"]))
        elif request.param == "images":
            backbone = Backbone.named("image", "facebook/dinov2-small")
            layout = InputFormat(kind="vector", size=384, column="file", backbone=backbone)
            model = untrained(layout, Mlp(dim=8, hidden=(32,)))
        elif request.param == "shared":
            model = infocensor.fit(table, sensitive="gender", strength=1, epochs=2, **options)
        else:
            table["who"] = table["id"] // 2
            model = infocensor.fit(table, personal=True, group="who", **options)
    infocensor.export_model(model, folder := tmp_path_factory.mktemp("export") / "out")
    install_packages(folder)
    return model, folder


def in_node(folder, call, *arguments):
    program = f"""const client = await (await import("./client.mjs")).open();
        const released = await client.{call}(...{json.dumps(arguments)});
        console.log(JSON.stringify(released.map((row) => [...row])));"""
    return np.array(json.loads(checked("node", "--input-type=module", "-e", program, cwd=folder)))


@pytest.mark.browser
def test_python_passes_its_check_in_a_new_environment(export, tmp_path):
    folder, python = export[1], tmp_path / "venv/bin/python"
    checked(BIN / "uv", "venv", "--python", sys.executable, tmp_path / "venv", cwd=folder)
    checked(BIN / "uv", "pip", "install", "--python", python, "-r", "requirements.txt", cwd=folder)
    assert "expected releases" in checked(python, "-I", "client.py", cwd=folder)


def test_javascript_passes_its_check_in_node(export):
    assert "expected releases" in checked("node", "client.mjs", cwd=export[1])


@pytest.mark.browser
def test_javascript_passes_its_check_in_a_browser(export, page, tmp_path):
    folder, port = export[1], free_port()
    serve = ["-m", "http.server", "--bind", "127.0.0.1", port]
    with background("python", *serve, cwd=folder, log=tmp_path / "log") as server:
        wait_for_server(f"http://127.0.0.1:{port}/check.html", server)
        page.goto(f"http://127.0.0.1:{port}/check.html")
        page.wait_for_function("!document.querySelector('output').value.startsWith('Checking')")
        assert "expected releases" in page.locator("output").inner_text()
        if export[0].record.inputs.column == "file":
            check_images_in(page, *export)


def check_images_in(page, model, folder):
    """A photograph that is not square, and each lossless form of a picture."""
    Image.open(load_sample_images().filenames[0]).save(folder / "photograph.png")
    names = ["photograph.png", *(form for form in FORMS if form not in ("CMYK", "sideways"))]
    for name in names[1:]:
        (folder / name).write_bytes(FORMS[name])
    program = """async ([names, key]) => {
        const client = await (await import("./client.mjs")).open();
        const blobs = await Promise.all(names.map(async (name) => (await fetch(name)).blob()));
        return (await client.encodeImages(blobs, { key, ids: names })).map((row) => [...row]);
    }"""
    sent = model.encode({"file": [folder / name for name in names]}, ids=names, noise_key=KEY)
    gaps = np.abs(page.evaluate(program, [names, KEY]) - sent).max(1)
    assert not [name for name, gap in zip(names, gaps, strict=True) if gap > 1e-3]


@pytest.mark.parametrize("export", TEXTS_AND_TABLE, indirect=True)
def test_both_clients_match_encode_and_a_python_query_finds_a_javascript_note(export):
    """Images are compared in the browser, which can decode them."""
    model, folder = export
    python, key = runpy.run_path(str(folder / "client.py")), model.person_key(KEY, "Zoë")
    if model.record.inputs.table:
        rows, calls = loans(40, seed=1)[["income", "height", "savings", "town"]], ("encode",) * 2
        given = rows.astype(object).where(rows.notna(), None).to_dict("list")
    else:
        rows = {"text": (given := [*ODD, *moments(33, seed=1)["text"]])}
        calls = "encode_texts", "encodeTexts"
    ids = list(range(40))
    sent = model.encode(rows, group=["Zoë"] * 40, ids=ids, noise_key=KEY)
    by_node = in_node(folder, calls[1], given, {"key": key, "ids": ids})
    for released in (python[calls[0]](given, key=key, ids=ids), by_node):
        np.testing.assert_allclose(released, sent, 1e-5, 1e-5)
    if not model.record.inputs.table:
        options = {"key": key} if model.record.personal else {}
        (query,) = python["encode_texts"]([given[20]], **options)
        assert (by_node @ query / np.linalg.norm(by_node, axis=1)).argmax() == 20


def test_javascript_refuses_person_ids_that_could_collide(export):
    calls = [
        "client.personKey(key, {id: 1})",
        "client.personKey(key, 2 ** 60)",
        "client.personKey(key, null)",
    ]
    if export[0].record.personal:
        groups = ["undefined", '"who"', "new Int32Array([1, 2])", "[1, undefined]"]
        calls += [f'client.encodeTexts(["a", "b"], {{key, group: {group}}})' for group in groups]
    listed = ", ".join(f"async () => {call}" for call in [*calls, "client.personKey(key, 1)"])
    program = f"""const client = await (await import("./client.mjs")).open(), key = "{KEY}";
        const outcomes = await Promise.allSettled([{listed}].map((call) => call()));
        console.log(outcomes.map((outcome) => outcome.status).join());"""
    outcomes = (
        checked("node", "--input-type=module", "-e", program, cwd=export[1]).strip().split(",")
    )
    assert outcomes == ["rejected"] * len(calls) + ["fulfilled"]


def test_javascript_converts_and_refuses_what_encode_does(tmp_path, install_packages):
    table = embeddings(300).drop(columns=["id", "s"]).astype({"topic": "category"})
    table["e"] += 3
    table = table.assign(
        income=loans(300)["income"], day=pd.to_datetime(np.arange(300) + 19000, unit="D")
    )
    model = table_model(table)
    model = replace(model, record=model.record.model_copy(update={"group_columns": ("a", "b")}))
    infocensor.export_model(model, folder := tmp_path / "out")
    install_packages(folder)
    rows = table[:40].assign(day=lambda t: t["day"].dt.strftime("%F"))
    options = {"key": KEY, "ids": list(range(40)), "group": [['Zo"ë', 7]] * 40}
    changes = {
        "{}": None,
        "{day: rows.day.map((day) => new Date(day))}": None,
        "{day: rows.day.map((day) => `${day} 02:00+02:00`)}": None,
        "{day: rows.day.map((day) => Date.parse(day) / 1000)}": None,
        "{day: rows.day.map((day) => Date.parse(day))}": "seconds since 1970",
        "{day: rows.day.map(() => '01/02/2024')}": "such as 2024-01-31",
        "{day: rows.day.map(() => '2024-02-31')}": "such as 2024-01-31",
        "{income: rows.income.map((euros) => 100 * euros)}": "another unit",
        "{income: rows.income.map(() => '1,5')}": "finite numbers",
        "{income: rows.income.map(() => '')}": "blank or unknown",
        "{income: [50]}": "one value for each row",
        "{topic: rows.topic.map(() => 'new')}": "blank or unknown",
        "{e: rows.e.map((vector) => vector.map((v) => -v))}": "another embedder",
        "{e: rows.e.map((vector) => vector.slice(1))}": "must have 24 entries",
    }
    given = rows.assign(e=rows["e"].map(np.ndarray.tolist)).to_dict("list")
    program = f"""const client = await (await import("./client.mjs")).open();
        const rows = {json.dumps(given)}, outcomes = [];
        await client.check();
        for (const change of [{", ".join(changes)}]) {{
          const released = client.encode({{...rows, ...change}}, {json.dumps(options)});
          outcomes.push(await released.then((z) => z.map((r) => [...r]), (e) => e.message));
        }}
        console.log(JSON.stringify(outcomes));"""
    outcomes = json.loads(checked("node", "--input-type=module", "-e", program, cwd=folder))
    sent = model.encode(rows, noise_key=KEY, ids=options["ids"], group=options["group"])
    for outcome, message in zip(outcomes, changes.values(), strict=True):
        if message:
            assert message in outcome
        else:
            np.testing.assert_allclose(outcome, sent, 1e-5, 1e-5)
