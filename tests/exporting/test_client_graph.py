"""client.onnx does what Python does."""

import json
import subprocess
import sys

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from generated import jpeg, table_model, untrained
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper

from infocensor.data.schema import InputFormat
from infocensor.exporting.package import export_model
from infocensor.exporting.texts import category_pattern
from infocensor.models.networks import Cnn, Lstm
from infocensor.tables.labels import label_keys

TOWNS = ["Malmö", "Straße", "İzmir", "Brand™", "a.c", "[x]^", "New York", "1", "서울", "😀"]
TYPED = [
    "MALMÖ ",
    "malmo\u0308",
    "STRASSE",
    "abc",
    " new\u00a0 york",
    "1.0",
    "10",
    "NA",
    "",
    "Oslo",
]


def awkward_table(rows, seed):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "income (€)": np.where(rng.random(rows) < 0.2, np.nan, rng.normal(1e9, 1, rows)),
            "random": rng.normal(size=rows) * (1 + 30 * seed),
            "town": rng.choice(TOWNS + TYPED * seed, rows),
            "note": [f"unique {seed} {row}" for row in range(rows)],
            "z": list(rng.normal(size=(rows, 3))),
            **{f"flag_{index}": rng.integers(2, size=rows) for index in range(2)},
        }
    )


def run_client(folder, feeds, rows):
    """With the bytes that `seed=5` gives Python."""
    session = onnxruntime.InferenceSession(folder / "client.onnx")
    width = session.get_inputs()[-1].shape[1]
    random = np.frombuffer(np.random.default_rng(5).bytes(rows * width), np.uint8)
    assert [output.name for output in session.get_outputs()] == ["z"]
    checked = subprocess.run([sys.executable, folder / "client.py"], capture_output=True, text=True)
    assert "expected releases for all 4 rows" in checked.stdout, checked.stderr
    return session.run(None, feeds | {"random": random.reshape(rows, width)})[0]


@pytest.mark.parametrize("release", ["sample", "mean", "label"])
def test_a_table_goes_in_raw(tmp_path, release):
    model, rows = table_model(awkward_table(200, 0), release), awkward_table(300, 1)
    export_model(model, tmp_path / "out")
    feeds = {
        "income (€)": rows["income (€)"].to_numpy(),
        "random_in": rows["random"].to_numpy(),
        "town": rows["town"].to_numpy(object),
        "z_in": np.stack(rows["z"]),
        **{name: rows[name].to_numpy(float) for name in ("flag_0", "flag_1")},
    }
    listed = json.loads((tmp_path / "out/inputs.json").read_text())["client"]
    assert [port["name"] for port in listed] == [*feeds, "random"]
    found = run_client(tmp_path / "out", feeds, len(rows))
    np.testing.assert_allclose(
        found, model.encode(rows, seed=5, unusual="random"), atol=1e-5, rtol=0
    )


@pytest.mark.parametrize("kind", ["image", "tokens", "mean of tokens"])
def test_images_and_texts_agree_too(tmp_path, kind):
    if kind == "image":
        model = untrained(InputFormat(kind="image", size=24, column="file"), Cnn(dim=8))
        for index in range(3):
            (tmp_path / f"{index}.jpg").write_bytes(jpeg((70 * index, 0, 99), index))
        rows = pd.DataFrame({"file": sorted(tmp_path.glob("*.jpg"))})
        feeds = {"pixels": model.prepare(rows).numpy()}
    else:
        words = ("<pad>", "<unk>", "a", "b", "c")
        layout = InputFormat(kind="tokens", size=5, vocabulary=words, max_tokens=6, column="text")
        pooling = "last" if kind == "tokens" else "mean"
        model = untrained(layout, Lstm(dim=8, recurrent=8, embedding_scale=1, pooling=pooling))
        rows = pd.DataFrame({"text": ["a b c", "c new", "b"]})
        feeds = {"tokens": torch.nn.functional.pad(model.prepare(rows), (0, 3)).numpy()}
    export_model(model, tmp_path / "out")
    found = run_client(tmp_path / "out", feeds, len(rows))
    np.testing.assert_allclose(found, model.encode(rows, seed=5), atol=1e-5, rtol=0)


def onnx_matches(pattern, cells):
    values = [("x", TensorProto.STRING), ("y", TensorProto.BOOL)]
    x, y = (helper.make_tensor_value_info(name, kind, [None]) for name, kind in values)
    node = helper.make_node("RegexFullMatch", ["x"], ["y"], pattern=pattern)
    graph = helper.make_graph([node], "match", [x], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return session.run(None, {"x": np.array(cells, object)})[0].tolist()


@given(st.lists(st.text("sSßẞöÖo tTmM™ﬁfiİ1１0.,-\\]^|\t", max_size=5), min_size=1, max_size=20))
def test_a_category_matches_just_the_cells_that_python_reads_as_it(cells):
    cells += [
        change(cell) for cell in cells for change in (str.upper, str.casefold, " {}.0".format)
    ]
    keys = label_keys(pd.Series(cells))
    for key in keys.dropna().unique()[:5]:
        assert onnx_matches(category_pattern(key), cells) == (keys == key).tolist()
