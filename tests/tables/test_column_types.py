"""Every column has a known type, or is refused."""

import gzip
import json
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from generated import table_model
from harness import cli

import infocensor
from infocensor import InputError
from infocensor.data.datasets import DeclaredTable
from infocensor.data.preprocess import preprocess
from infocensor.tables.reader import as_table, read_chunks, read_table
from infocensor.tables.tags import refuse_joined_tags
from infocensor.tables.vector_checks import refuse_false_vectors

pytestmark = pytest.mark.usefixtures("narrow_attackers")
MATRIX = [[0.25, 0.0, 2.0], [1.5, -1.0, 0.0]]
LONG_ID = 2**62 + 1


def points(rows=300, leak=2.0):
    """As a vector database exports them."""
    rng = np.random.default_rng(0)
    sex, vectors = rng.integers(2, size=rows), rng.normal(size=(rows, 16))
    vectors[:, 0] += leak * (2 * sex - 1)
    return [
        {"id": row, "vector": vector, "payload": {"sex": "fm"[sex[row]], "tags": ["a"] * (row % 3)}}
        for row, vector in enumerate(vectors.tolist())
    ]


def as_json_lines(records, folder):
    (folder / "t.jsonl").write_text("\n".join(map(json.dumps, records)))
    return folder / "t.jsonl"


def as_parquet(records, folder):
    pq.write_table(pa.Table.from_pylist(records), folder / "t.parquet")
    return folder / "t.parquet"


def as_csv_with_json(records, folder):
    pd.DataFrame(records, dtype=object).map(json.dumps).to_csv(folder / "t.csv", index=False)
    return folder / "t.csv"


def as_csv_from_pandas(records, folder):
    pd.DataFrame(records).to_csv(folder / "t.csv", index=False)
    return folder / "t.csv"


def as_frame(records, folder):
    return pd.DataFrame(records)


def as_polars(records, folder):
    return pl.DataFrame(records)


def as_columns(records, folder):
    return pd.DataFrame(records).to_dict("list")


FILES = [as_json_lines, as_parquet, as_csv_with_json, as_csv_from_pandas]
FORMS = [*FILES, as_frame, as_polars, as_columns]


@pytest.mark.parametrize("form", FORMS)
def test_a_struct_becomes_columns_and_a_long_id_in_it_keeps_its_digits(form, tmp_path):
    records = [
        {"n": 1, "meta": {"user": {"id": LONG_ID}, "e": MATRIX[0]}},
        {"n": 2, "meta": {"user": {"id": None}, "e": MATRIX[1]}},
    ]
    table = as_table(form(records, tmp_path))
    assert list(table) == ["n", "meta.user.id", "meta.e_0", "meta.e_1", "meta.e_2"]
    assert table["meta.user.id"].dropna().tolist() == [LONG_ID]
    assert table.filter(like="meta.e").to_numpy().tolist() == MATRIX


def test_a_parquet_map_with_names_as_keys_is_a_struct(tmp_path):
    maps = pa.array([[("sex", "f")], [("sex", "m")]], pa.map_(pa.string(), pa.string()))
    pq.write_table(pa.table({"meta": maps}), tmp_path / "t.parquet")
    assert read_table(tmp_path / "t.parquet").to_dict("list") == {"meta.sex": ["f", "m"]}


@pytest.mark.parametrize("form", [as_json_lines, as_parquet, as_csv_with_json, as_frame])
def test_a_nested_label_is_audited_while_the_rest_of_its_struct_is_dropped(form, tmp_path):
    data = form(points(), tmp_path)
    audit = infocensor.audit(data, "payload.sex", drop=["id", "payload"], budget=15)
    assert audit.exit_code == 1
    assert audit.columns == tuple(f"vector_{entry}" for entry in range(16))
    with pytest.raises(InputError, match=r"'payload\.tags' cannot be read: it holds lists of tags"):
        infocensor.audit(data, "payload.sex", drop="id")
    with pytest.raises(InputError, match=r"Did you mean the nested field 'payload\.sex'"):
        infocensor.audit(data, "sex", drop=["id", "payload.tags"])
    with pytest.raises(InputError, match=r"is a struct\. Name one of its fields: payload\.sex"):
        infocensor.audit(as_frame(points(), tmp_path), "payload", drop="payload.tags")


@pytest.mark.parametrize("form", [*FILES, as_frame])
def test_a_person_in_a_dropped_struct_holds_a_pass_back(form, tmp_path):
    records = points(400, leak=0)
    for row, record in enumerate(records):
        record["sex"] = row // 4 % 2
        record["payload"] = {"owner": {"user_id": f"u{row // 4}"}, "tags": ["a"] * (row % 3)}
    audit = infocensor.audit(form(records, tmp_path), "sex", drop=["id", "payload"], budget=40)
    assert audit.exit_code == 3
    assert "pass --group 'payload.owner.user_id'" in audit.attributes["sex"].doubts[0]


def test_dropping_a_column_keeps_another_whose_name_only_starts_alike(tmp_path):
    pd.DataFrame({"x": 0, "x.1": range(40), "s": [0, 1] * 20}).to_csv(tmp_path / "t.csv")
    assert infocensor.audit(tmp_path / "t.csv", "s", drop="x").columns == ("x.1",)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_fit_encode_and_the_pipeline_read_nested_inputs_labels_and_ids(tmp_path):
    records = [{"doc": record} for record in points(400)]
    path = as_json_lines(records, tmp_path)
    options = {"features": "doc.vector", "strength": 1, "epochs": 2}
    infocensor.fit(path, sensitive="doc.payload.sex", **options).save(tmp_path / "model")
    out = tmp_path / "z.parquet"
    assert cli("encode", tmp_path / "model", path, "--id", "doc.id", "--out", out).exit_code == 0
    assert sorted(pd.read_parquet(out)["doc.id"]) == list(range(400))
    recipe = DeclaredTable(sensitive={"sex": "doc.payload.sex"}, drop=("doc.id", "doc.payload"))
    record = preprocess(recipe, path, tmp_path / "processed.parquet")
    assert (record.features, record.class_names) == (16, {"sex": ("f", "m")})


def test_a_struct_that_is_null_or_a_key_that_is_absent_is_a_missing_value(tmp_path, monkeypatch):
    monkeypatch.setattr("infocensor.tables.delimited.CHUNK_BYTES", 4)
    records = [{"a": {"x": 1.5}, "b": 2.5}, {"a": None, "b": 1.0}, {"a": {"x": 0.5}}]
    model = table_model(pd.DataFrame(records * 20), "mean")
    model.save(tmp_path / "model")
    cli("encode", tmp_path / "model", as_json_lines(records, tmp_path), "--out", tmp_path / "z.csv")
    wanted = model.encode({"a.x": [1.5, np.nan, 0.5], "b": [2.5, 1.0, np.nan]})
    np.testing.assert_allclose(pd.read_csv(tmp_path / "z.csv"), wanted, atol=1e-6)
    np.testing.assert_array_equal(model.encode(pd.DataFrame(records[1:2])), wanted[1:2])


WRAPPERS = {
    "Spark, dense": lambda v: {"type": 1, "size": None, "indices": None, "values": v},
    "Spark, sparse": lambda v: {
        "type": 0,
        "size": len(v),
        "indices": np.flatnonzero(v).tolist(),
        "values": [entry for entry in v if entry],
    },
    "BigQuery, Parquet": lambda v: {"list": [{"element": entry} for entry in v]},
    "BigQuery, REST": lambda v: [{"v": str(entry)} for entry in v],
    "Hive": lambda v: {"bag": [{"array_element": entry} for entry in v]},
    "Vespa": lambda v: {"values": v},
    "Avro": lambda v: {"array": v},
    "MongoDB": lambda v: [{"$numberDouble": str(entry)} for entry in v],
    "DynamoDB": lambda v: {"L": [{"N": str(entry)} for entry in v]},
    "Firestore": lambda v: {"__type__": "__vector__", "value": v},
    "Firestore, REST": lambda v: {"arrayValue": {"values": [{"doubleValue": e} for e in v]}},
    "a typed array in JavaScript": lambda v: {str(at): entry for at, entry in enumerate(v)},
    "numbers in quotes": lambda v: list(map(str, v)),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("form", [as_json_lines, as_parquet, as_csv_with_json, as_frame])
def test_a_wrapped_vector_is_read_as_that_vector(wrapper, form, tmp_path):
    table = as_table(form([{"e": WRAPPERS[wrapper](row), "n": 1} for row in MATRIX], tmp_path))
    assert list(table) == ["e_0", "e_1", "e_2", "n"]
    assert table.drop(columns="n").to_numpy().tolist() == MATRIX


def test_decimals_and_nulls_in_a_list_are_numbers_and_a_typed_id_is_its_value():
    table = as_table(pd.DataFrame({"e": [[Decimal("0.5"), None]], "_id": [{"$oid": "65ab"}]}))
    assert table.fillna(-1).to_dict("list") == {"e_0": [0.5], "e_1": [-1], "_id": ["65ab"]}


def sparse_rows(rows=60, terms=500):
    rng = np.random.default_rng(0)
    return [(rng.choice(terms, 6, False).tolist(), rng.random(6).tolist()) for _ in range(rows)]


SPARSE = {
    "Qdrant and Pinecone": lambda i, v: {"e": {"indices": i, "values": v}},
    "Vertex AI": lambda i, v: {"e": {"dimensions": i, "values": v}},
    "Milvus": lambda i, v: {"e": dict(zip(map(str, i), v, strict=True))},
    "Elasticsearch": lambda i, v: {"e": {f"word{at}": w for at, w in zip(i, v, strict=True)}},
    "objects": lambda i, v: {"e": [{"key": at, "value": w} for at, w in zip(i, v, strict=True)]},
    "pairs": lambda i, v: {"e": list(map(list, zip(i, v, strict=True)))},
    "two lists in one": lambda i, v: {"e": [i, v]},
    "two columns": lambda i, v: {"a": i, "b": v},
    "two columns, ragged": lambda i, v: {"a": i[: 1 + i[0] % 5], "b": v[: 1 + i[0] % 5]},
    "sorted terms alone": lambda i, v: {"a": sorted(i)},
    "token ids": lambda i, v: {"input_ids": [101, *i, i[0], 0]},
    "Spark, printed": lambda i, v: {"e": f"(500,{i},{v})"},
}


@pytest.mark.parametrize("layout", SPARSE)
def test_a_sparse_vector_of_unknown_size_is_refused_with_the_way_to_save_it(layout, tmp_path):
    records = [SPARSE[layout](*row) | {"s": at % 2} for at, row in enumerate(sparse_rows())]
    path = as_json_lines(records, tmp_path)
    for command in (["audit"], ["fit", "--out", tmp_path / "model"]):
        result = cli(*command, path, "--sensitive", "s")
        assert result.exit_code == 2
        assert "full list of numbers" in result.stderr and "--drop" not in result.stderr


def test_counts_and_quantised_vectors_are_not_taken_for_indices():
    rng = np.random.default_rng(0)
    for matrix in (
        rng.poisson(2, (99, 8)),
        rng.integers(256, size=(99, 32)),
        np.eye(99, dtype=int),
    ):
        table = as_table({"a": matrix, "b": rng.normal(size=matrix.shape)})
        assert refuse_false_vectors(table, "t") is None


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([[0.5, 1], 3], "a list in row 1 and a single value in row 2"),
        ([{"a": 1}, [1, 2]], "a struct in row 1 and a list in row 2"),
        ([{"a"}, {"b"}], "several values"),
        ([object(), object()], "holds a object"),
        ([1j, 2j], "complex numbers"),
        ([[[1], [1, 2]]] * 2, "lists of lists that differ"),
    ],
)
def test_any_other_type_is_refused_unless_its_column_is_unused(cells, message):
    table = pd.DataFrame({"odd": cells, "x": [1.5, 2.5]})
    with pytest.raises(InputError, match=message):
        as_table(table)
    assert len(table_model(table[["x"]]).encode(table)) == 2


@pytest.mark.parametrize(
    "join",
    [
        *(separator.join for separator in (";", "|", ", ", ",", "/", " & ", "+")),
        *(str, json.dumps, lambda tags: str(np.array(tags)), lambda tags: f"{{{','.join(tags)}}}"),
        *(list, tuple, set),
    ],
)
@pytest.mark.parametrize("tags", [["asthma", "diabetes", "hiv"], ["1", "2", "3"]])
def test_an_attribute_with_several_tags_in_a_cell_is_refused(join, tags):
    rng = np.random.default_rng(0)
    cells = [join([tag for tag in tags if rng.random() < 0.6] or tags[:1]) for _ in range(80)]
    table = pd.DataFrame({"x": rng.normal(size=80), "s": cells})
    for data, sensitive in ((table, "s"), (table[["x"]], table["s"])):
        with pytest.raises(InputError, match="tag"):
            infocensor.audit(data, sensitive)


@pytest.mark.parametrize(
    "classes",
    [
        ["Portland, OR", "Portland, ME", "Salem, OR", "Salem, MA", "unknown"],
        ["(18, 30]", "(30, 45]", "(45, 65]", "65+"],
        ["Black/African American", "Asian/Pacific Islander", "Asian", "White"],
        ["$10,000", "$20,000", "$10,500", "$10,000-$20,000", "$20,000+"],
        ["1,5", "2,5", "1", "2"],
        ["A+", "A", "B+", "AB+"],
        ["01/02/2024", "02/01/2024", "01/01/2024"],
    ],
)
def test_names_of_classes_that_only_look_like_tags_are_accepted(classes):
    assert refuse_joined_tags(pd.Series(classes, name="s"), "t") is None


@pytest.mark.parametrize("absent", [None, []])
@pytest.mark.parametrize("form", [as_json_lines, as_parquet, as_csv_from_pandas])
def test_an_export_without_its_vectors_is_refused_and_no_one_is_told_to_drop_them(
    absent, form, tmp_path
):
    path = form(
        [{"page": row, "y": row % 3, "s": row % 2, "vector": absent} for row in range(300)],
        tmp_path,
    )
    for command in (["audit"], ["fit", "--target", "y", "--out", tmp_path / "model"]):
        result = cli(*command, path, "--sensitive", "s")
        assert "'vector' is empty in every row" in result.stderr and "--drop" not in result.stderr


def test_a_bad_entry_in_an_embedding_is_named_with_no_advice_to_drop_it():
    vectors = np.random.default_rng(0).normal(size=(40, 16))
    vectors[3, 5] = np.nan
    with pytest.raises(InputError, match="row 4, column 'z_5'") as raised:
        infocensor.audit(vectors, [0, 1] * 20)
    assert "--drop" not in str(raised.value)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", b"a,s\n1," + b"x" * 300_000),
        ("t.csv.gz", gzip.compress(b"a,s\n" + b"1,a\n" * 500 + b"1," + b"x" * 300_000)),
        ("t.csv", b"a,s\n" + b"1,a\n" * 500 + b'1,"x' + b"line\n" * 60_000),
        ("t.jsonl", b'{"a": "' + b"x" * 300_000 + b'"}'),
    ],
    ids=range(4),
)
def test_a_line_or_cell_past_the_limit_is_refused(tmp_path, monkeypatch, name, content):
    """Scaled down: the limit is 100,000 bytes."""
    monkeypatch.setattr("infocensor.tables.limits.MAX_LINE_BYTES", 100_000)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match="which is the limit"):
        list(read_chunks(tmp_path / name))


def test_long_lines_and_a_stray_quote_within_the_limit_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr("infocensor.tables.limits.MAX_LINE_BYTES", 100_000)
    (tmp_path / "t.csv").write_text('a,s\n1,5" pipe\n2,"b"\n' + f"3,{'x' * 90_000}\n" * 5)
    assert read_table(tmp_path / "t.csv")["a"].tolist() == [1, 2, 3, 3, 3, 3, 3]


def test_a_parquet_cell_past_the_limit_is_refused_from_the_footer(tmp_path, monkeypatch):
    monkeypatch.setattr("infocensor.tables.formats.MAX_LINE_BYTES", 1000)
    pd.DataFrame({"note": ["x" * 5000]}).to_parquet(tmp_path / "t.parquet")
    with pytest.raises(InputError, match="which is the limit"):
        read_table(tmp_path / "t.parquet")
