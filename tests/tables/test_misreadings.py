"""Quantised, failed and rescaled vectors, and codes for a missing value."""

import base64
import runpy
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from generated import embeddings, loans, table_model, untrained
from torch import nn

import infocensor
from infocensor import InputError
from infocensor.data.schema import InputFormat
from infocensor.models.networks import Mlp
from infocensor.tables.column_transforms import Hints
from infocensor.tables.embeddings import failed_inputs, failed_rows, packed_bits
from infocensor.tables.input_columns import undeclared_codes
from infocensor.tables.labels import likely_codes
from infocensor.tables.reader import as_table, read_table
from infocensor.tables.transform import TableTransform

pytestmark = pytest.mark.usefixtures("narrow_attackers")
RNG = np.random.default_rng(0)
SECRET = RNG.integers(2, size=500)
BITS = RNG.integers(2, size=(500, 64), dtype=np.uint8)
# The lowest bit of each byte, which its size as a number hardly shows.
BITS[:, 7::8] = RNG.random((500, 8)) < np.where(SECRET, 0.85, 0.15)[:, None]
PACKED = np.packbits(BITS, 1)
VECTORS = RNG.normal(size=(500, 16)) + np.outer(2 * SECRET - 1, np.eye(16)[0])


@pytest.mark.parametrize("form", ["{}", "B'{}'", "0b{}", " ", ","])
def test_bits_as_text_are_a_vector(tmp_path, form):
    spelt = (form.format("".join(r)) if "{" in form else form.join(r) for r in BITS.astype(str))
    pd.DataFrame({"e": spelt, "s": SECRET}).to_csv(tmp_path / "t.csv", index=False)
    np.testing.assert_array_equal(read_table(tmp_path / "t.csv").drop(columns="s"), BITS)


def test_packed_bits_are_distinguished_from_scalar_quantisation():
    np.testing.assert_array_equal(as_table({"e": list(BITS > 0)}), BITS)
    offset = (PACKED.astype(int) - 128).astype(np.int8)
    for packed in (PACKED, offset, PACKED.astype(float), PACKED.view("<u4"), PACKED.view("<i8")):
        np.testing.assert_array_equal(packed_bits(as_table(packed))[:, 7::8], BITS[:, 7::8])
    scalar = ((VECTORS - VECTORS.min(0)) / np.ptp(VECTORS, axis=0) * 255).astype(np.uint8)
    for plain in (scalar, scalar.astype(int) - 128, VECTORS, BITS):
        assert packed_bits(as_table(plain)) is None


def test_packed_bits_are_attacked_as_bits_and_not_fitted_as_numbers():
    found = infocensor.audit({"e": PACKED, "noise": VECTORS[:, 1:]}, SECRET, budget=10)
    assert found.exit_code == 1
    assert found.attributes["sensitive"].best_attack.accuracy > 0.9
    with pytest.raises(InputError, match="unpackbits"):
        infocensor.fit(PACKED, sensitive=SECRET)


@pytest.mark.parametrize(
    "encode",
    [
        lambda row: row.tobytes(),
        lambda row: row.tobytes().hex(),
        lambda row: "\\x" + row.tobytes().hex(),
        lambda row: base64.b64encode(row.tobytes()).decode(),
        lambda row: "{" + ",".join(f"{at}:{v:.3f}" for at, v in enumerate(row, 1)) + "}/16",
        lambda row: " ".join(map(str, row.view(np.uint8))),
        lambda row: str(int.from_bytes(row.tobytes())),
    ],
)
def test_a_vector_that_does_not_say_its_type_is_refused_with_the_fix(tmp_path, encode):
    table = pd.DataFrame({"e": map(encode, VECTORS.astype("f4")), "x": VECTORS[:, 0], "s": SECRET})
    table.to_csv(tmp_path / "t.csv", index=False)
    for given in (table, tmp_path / "t.csv"):
        with pytest.raises(InputError, match="frombuffer"):
            infocensor.audit(given, "s")
        with pytest.raises(InputError, match="frombuffer"):
            infocensor.fit(given, target=BITS[:, 0], sensitive="s")


def test_a_column_with_no_name_is_audited_or_named(tmp_path):
    table = pd.DataFrame({"x": VECTORS[:, 1], "": VECTORS[:, 0] + 3 * SECRET, "s": SECRET})
    table.sample(frac=1, random_state=0).to_parquet(tmp_path / "t.parquet")
    found = infocensor.audit(tmp_path / "t.parquet", "s", budget=10)
    assert (found.exit_code, found.columns) == (1, ("x", "Unnamed: 1"))
    assert "'__index_level_0__' is taken for a saved index" in found.warnings[0]


@pytest.mark.parametrize("lost", [np.zeros(16), np.full(16, np.nan), np.full(16, 0.25), None, []])
def test_a_failed_embedding_is_known_in_any_form(lost):
    table = as_table(pd.DataFrame({"e": [*[lost] * 100, *VECTORS]}))
    assert list(failed_inputs(table)) == list(range(1, 101))


def test_several_placeholders_are_known_whatever_their_last_bits():
    placeholders = np.repeat([np.zeros(16), VECTORS[0] + 1, VECTORS[1] + 1], 200, 0)
    jitter = 1 + 1e-6 * RNG.normal(size=(600, 16))
    table = as_table({"e": np.vstack([placeholders * jitter, VECTORS]), "age": np.arange(1100)})
    assert list(failed_inputs(table)) == list(range(1, 601))


def test_rows_that_failed_in_the_reference_are_set_aside():
    raw = np.where(np.arange(500)[:, None] < 300, 0, VECTORS)
    found = infocensor.audit(raw + 0.3 * RNG.normal(size=raw.shape), SECRET, reference=raw)
    assert (found.rows, found.failed_rows) == (200, 300)


def test_a_common_class_or_an_empty_record_is_no_failure():
    assert failed_rows(as_table(np.eye(16)[RNG.geometric(0.9, 500)] * BITS[:, :1])).empty
    counts = pd.DataFrame(RNG.poisson(0.1, (500, 20)).astype(float)).add_prefix("visits ")
    assert failed_inputs(counts).empty


def test_a_faint_signal_or_a_sensor_at_rest_is_no_failure():
    faint = np.vstack([VECTORS, 1e-3 * RNG.normal(size=(100, 16))])
    assert failed_rows(as_table(faint)).empty
    resting = np.vstack([VECTORS, 9.8 + 1e-4 * RNG.normal(size=(100, 16))])
    assert len(failed_inputs(as_table(resting))) == 100
    assert failed_inputs(as_table(resting.reshape(-1, 2, 8))).empty


def test_failed_rows_do_not_dilute_a_leak_and_their_failing_is_attacked():
    diluted = np.vstack([VECTORS, np.zeros((1000, 16))])
    found = infocensor.audit(diluted, np.tile(SECRET, 3), budget=15, metric="accuracy")
    assert (found.exit_code, found.rows, found.failed_rows) == (1, 500, 1000)
    telling = np.vstack([RNG.normal(size=(500, 16)), np.zeros((300, 16))])
    found = infocensor.audit(telling, np.append(SECRET, [2] * 300), budget=12, metric="accuracy")
    assert found.exit_code == 1
    assert "The results are for all rows" in " ".join(found.warnings)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_fit_trains_without_failed_rows_and_encode_counts_them():
    table = embeddings(400).drop(columns="id")
    table["e"] = [*[np.zeros(24)] * 50, *[None] * 10, *table["e"][60:]]
    model = infocensor.fit(table, target="topic", sensitive="s", strength=1, epochs=2)
    assert (sum(model.report["rows"].values()), model.report["audit"]["failed_rows"]) == (340, 60)
    with pytest.warns(UserWarning, match="'e' in 60"):
        model.encode(table)
    with pytest.raises(InputError, match="'e' is blank or unknown to the model in all 50"):
        model.encode(table[:50])


def test_vectors_of_one_length_are_brought_to_it_here_and_in_an_export(tmp_path):
    units = VECTORS / np.linalg.norm(VECTORS, axis=1, keepdims=True)
    wages = np.where(BITS[:, :4].all(1), 99999, 300 + 60 * VECTORS[:, 3])
    hints = Hints(missing=(99999,))
    transform = TableTransform.fit(as_table({"e": 20 * units, "wage": wages}), "t", hints=hints)
    layout = InputFormat(kind="vector", size=len(transform.features()), table=transform)
    model = untrained(layout, Mlp(dim=8, hidden=(32,)), "mean")
    wanted = model.encode({"e": 20 * units, "wage": np.where(wages > 1e4, np.nan, wages)})
    infocensor.export_model(model, tmp_path / "out")
    for encode in (model.encode, runpy.run_path(str(tmp_path / "out/client.py"))["encode"]):
        for given in (units, VECTORS):
            np.testing.assert_allclose(encode({"e": given, "wage": wages}), wanted, atol=1e-5)
    with pytest.warns(UserWarning, match="500 vectors of 'e' were brought to the length"):
        model.encode({"e": units, "wage": wages})
    for quantised in ((127 * units).round(), units > 0):
        with pytest.raises(InputError, match="'e' holds whole numbers"):
            model.encode({"e": quantised[:1], "wage": wages[:1]})


MEASURES = pd.DataFrame(
    {
        "cm": 170 + 9 * VECTORS[:, 1],
        "kg": 75 + 12 * VECTORS[:, 2],
        "income": np.exp(10 + 1.5 * VECTORS[:, 3]),
        "change": VECTORS[:, 4],
        "year": 2015 + np.arange(500) % 10,
        "e": list(VECTORS[:, 8:]),
    }
)


@pytest.mark.parametrize(
    ("name", "factor", "rows"),
    [
        ("cm", 0.01, 1),
        ("cm", 1 / 2.54, 20),
        ("kg", 2.2, 50),
        ("income", 100, 50),
        ("change", 100, 50),
        ("e", 0.3, 50),
        ("e", 127, 1),
    ],
)
def test_another_unit_or_scale_is_refused_by_name(name, factor, rows):
    model, given = table_model(MEASURES), MEASURES.assign(**{name: MEASURES[name] * factor})[:rows]
    with pytest.raises(InputError, match=f"'{name}' seems to be in another unit"):
        model.encode(given)
    assert len(model.encode(given, unusual=name)) == rows


def test_an_audit_refuses_another_unit_and_encode_accepts_drift_and_single_rows():
    model = table_model(MEASURES[:300])
    with pytest.raises(InputError, match="'cm' seems"):
        infocensor.audit(MEASURES.assign(cm=1.7), SECRET, model=model)
    later = MEASURES.assign(kg=MEASURES["kg"] + 12, income=MEASURES["income"] * 1.5, year=2031)
    extremes = [
        MEASURES[name].abs().agg(end)
        for name in ("income", "change")
        for end in ("idxmin", "idxmax")
    ]
    with warnings.catch_warnings(action="error"):
        for given in (
            later,
            MEASURES[:1].assign(income=9),
            later.nsmallest(50, "cm"),
            *(MEASURES.loc[[at]] for at in extremes),
        ):
            assert len(model.encode(given)) == len(given)


def test_an_own_module_refuses_bytes_for_fractions():
    pictures = torch.rand(60, 3, 4)
    model = infocensor.wrap(infocensor.Censor(nn.Flatten(), 12, dim=2), pictures)
    with pytest.raises(InputError, match="another unit or scale"):
        model.encode(255 * pictures[:1])


@pytest.mark.parametrize(
    ("codes", "share"), [([99999], 0.02), ([99998, 99999], 0.3), ([-9999], 0.1)]
)
def test_a_far_code_does_not_flatten_its_column_and_is_named(codes, share):
    coded = RNG.random(500) < share
    table = pd.DataFrame(
        {"wage": np.where(coded, RNG.choice(codes, 500), 300 + 60 * VECTORS[:, 1])}
    )
    assert TableTransform.fit(table, "t").apply(table, "t")[~coded].std() == pytest.approx(1, 0.01)
    assert float(codes[-1]) in undeclared_codes(table, Hints())["wage"]
    hints = Hints(missing=codes)
    assert not any(undeclared_codes(table, hints).values())
    np.testing.assert_array_equal(
        TableTransform.fit(table, "t", hints=hints).apply(table, "t")[:, 1], coded
    )


def test_values_that_belong_are_not_taken_for_codes():
    for values in (
        range(-2, 3),
        range(100),
        [-1, 1],
        [95, 99, 97, 80],
        range(-5, 30),
        loans(300)["income"],
    ):
        assert not likely_codes(pd.Series(values))
    assert likely_codes(pd.Series([-1, 0, 1, 99])) == [-1, 99]


def test_a_class_that_may_be_a_code_holds_a_pass_back_until_it_is_settled():
    labels = np.where(BITS[:, 0], -1, SECRET).astype(object)
    asked = {"budget": 20, "metric": "accuracy"}
    assert infocensor.audit(VECTORS[:, 1:4], labels, **asked).exit_code == 3
    labels[:20] = "NA"
    assert infocensor.audit(VECTORS[:, :3], labels, missing=-1).attributes["sensitive"].classes == 2
