"""An id is exact, and means the same in every command."""

import csv
import runpy
import warnings

import numpy as np
import pandas as pd
import pytest
from generated import embeddings, table_model
from harness import cli
from hypothesis import given
from hypothesis import strategies as st

import infocensor
from infocensor import InputError
from infocensor.data.datasets import DeclaredTable
from infocensor.data.preprocess import preprocess
from infocensor.tables.people import person_column
from infocensor.tables.selection import load_selection
from infocensor.tables.spare_columns import spare_columns

pytestmark = [pytest.mark.usefixtures("narrow_attackers"), pytest.mark.filterwarnings("ignore")]
KEY = "a key that is long enough"
UNSET = dict.fromkeys(["target", "bins", "decimal"])
ODD = ["a", "A", "NA", "null", "1", "01", "1,0", "１", "é", "e\u0301", "a b", "a  b", "'=a", "=a"]
TEXTS = st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1, max_size=6)
# Spaces around an id, and the .0 of a whole number, are no part of it.
IDS = (st.sampled_from(ODD) | TEXTS).filter(lambda t: t == t.strip() and not t.endswith(".0"))
WRITERS = {
    "parquet": lambda table, path: table.to_parquet(path),
    "csv": lambda table, path: table.to_csv(path, index=False, quoting=csv.QUOTE_NONNUMERIC),
    "jsonl": lambda table, path: table.to_json(path, orient="records", lines=True),
}


@pytest.fixture(scope="module")
def personal(tmp_path_factory):
    table, folder = embeddings(40).assign(who=np.arange(40) // 4), tmp_path_factory.mktemp("own")
    infocensor.fit(table, personal=True, group="who", features="e").save(folder / "model")
    return folder / "model"


@given(ids=st.lists(IDS, min_size=2, max_size=8, unique=True), suffix=st.sampled_from([*WRITERS]))
def test_distinct_ids_are_distinct_people_in_audit_fit_and_encode(
    personal, tmp_path_factory, ids, suffix
):
    vector = embeddings(1)["e"][0].round(2).tolist()
    table = pd.DataFrame({"who": ids * 2, "s": np.repeat([0, 1], len(ids))})
    path = tmp_path_factory.mktemp("ids") / f"t.{suffix}"
    WRITERS[suffix](table.assign(e=[vector] * len(table)), path)
    assert load_selection(path, "s", group="who", drop=(), **UNSET).groups.tolist() == ids * 2
    released = infocensor.load(personal).encode(path, group="who", noise_key=KEY, accept_leak=True)
    assert len(np.unique(released, axis=0)) == len(ids)
    np.testing.assert_array_equal(*np.split(released, 2))


AWKWARD = ["u0\r", "a\r=1+1", "a\r\nb", "a\nb", " lead", "\t=x", "'=1", "''@x", '"', "Total", "id"]


@given(
    ids=st.lists(st.sampled_from(AWKWARD + ODD) | TEXTS, min_size=1, max_size=8, unique=True),
    suffix=st.sampled_from(["csv", "tsv"]),
)
def test_ids_survive_a_text_file_whatever_they_hold(tmp_path_factory, ids, suffix):
    folder, ids = tmp_path_factory.mktemp("round_trip"), [*ids, "a text"]
    table = pd.DataFrame({"id": ids, "x": np.arange(len(ids)) / 7})
    table_model(table[["x"]], "mean").save(model := folder / "model")
    table.to_parquet(folder / "t.parquet")
    cli("encode", model, folder / "t.parquet", "--id", "id", "--out", z := folder / f"z.{suffix}")
    with z.open(newline="", encoding="utf-8") as file:
        rows = list(csv.reader(file, delimiter="," if suffix == "csv" else "\t"))[1:]
    assert len(rows) == len(ids)
    assert not [row for row in rows if row[0].lstrip().startswith(("=", "@"))]
    assert cli("predict", model, z, "--id", "id", "--out", folder / "y.parquet").exit_code == 0
    assert sorted(pd.read_parquet(folder / "y.parquet")["id"]) == sorted(ids)


def test_ids_that_differ_in_case_are_named_and_a_word_for_none_holds_a_pass_back():
    rng = np.random.default_rng(0)
    people = [f"{letter}{number}" for letter in "aA" for number in range(150)]
    table = pd.DataFrame({"x": rng.normal(size=600), "who": people * 2})
    table["s"] = np.tile(rng.integers(2, size=300), 2)
    with pytest.warns(UserWarning, match="150 ids in 'who' differ from another only in"):
        audit = infocensor.audit(table, "s", group="who", budget=40)
    assert (audit.attributes["s"].people.count, audit.exit_code) == (300, 0)
    table.loc[:59, "who"] = "NA"
    assert infocensor.audit(table, "s", group="who", budget=40).exit_code == 3
    assert infocensor.audit(table, "s", group="who", budget=40, missing="").exit_code == 0


def test_a_model_has_not_seen_people_whose_ids_differ_from_its_own_in_case():
    def rows(letter, seed):
        return embeddings(600, seed).assign(who=[f"{letter}{row // 2}" for row in range(600)])

    options = {"target": "topic", "sensitive": "s", "drop": "id", "epochs": 2, "strength": 1}
    model = infocensor.fit(rows("a", 0), group="who", **options)
    seen = [infocensor.audit(rows(c, 1), "s", group="who", model=model).seen_rows for c in "aA"]
    assert seen == [480, 0]


def tenants(rows=1200):
    person = np.arange(rows) // 4
    return embeddings(rows).assign(tenant=person % 2, user=person // 2, s=person // 2 % 2)


def test_two_columns_together_identify_a_person_in_audit_and_the_pipeline(tmp_path):
    (table := tenants()).to_parquet(path := tmp_path / "t.parquet")
    group = ["--group", "tenant", "--group", "user"]
    result = cli("audit", path, "--sensitive", "s", "--drop", "id", *group)
    assert "300 people" in result.stdout and "by 'tenant + user'" in result.stdout
    parts = table[["tenant", "user"]]
    assert infocensor.audit(table[["e", "s"]], "s", group=parts).attributes["s"].people.count == 300
    recipe = DeclaredTable(sensitive={"s": "s"}, group=("tenant", "user"), drop=("id", "topic"))
    assert preprocess(recipe, path, tmp_path / "p.parquet").group_columns == ("tenant", "user")
    assert pd.read_parquet(tmp_path / "p.parquet")["group_number"].nunique() == 300


def test_each_pair_has_its_own_rotation_in_the_command_python_and_the_export(tmp_path, monkeypatch):
    monkeypatch.setenv("INFOCENSOR_NOISE_KEY", KEY)
    model = infocensor.fit(tenants(), personal=True, group=["tenant", "user"], features="e")
    model.save(folder := tmp_path / "model")
    pairs = [("1", "11"), ("11", "1"), ("2", "11"), ('1","1', "1")]
    table = pd.DataFrame(pairs, columns=["tenant", "user"]).assign(e=[tenants(4)["e"][0]] * 4)
    table.to_parquet(path := tmp_path / "t.parquet")
    released = model.encode(table, group=["tenant", "user"])
    assert len(np.unique(released, axis=0)) == 4

    encode = ["encode", folder, path, "--out", tmp_path / "z.parquet"]
    assert cli(*encode, "--group", "user", "--group", "tenant").exit_code == 0
    written = pd.read_parquet(tmp_path / "z.parquet")
    assert written[["tenant", "user"]].equals(table[["tenant", "user"]])
    infocensor.export_model(model, tmp_path / "release")
    client = runpy.run_path(str(tmp_path / "release/client.py"))
    for same in (
        written.filter(like="z_"),
        model.encode(table[["e"]], group=pairs),
        model.encode(table[["e"]], group=table[["user", "tenant"]]),
        client["encode"]({"e": table["e"]}, group=pairs),
    ):
        np.testing.assert_allclose(same, released, atol=1e-5)
    own_key = model.person_key(KEY, (1, 11))
    assert own_key == client["person_key"](KEY, ["1", "11"])
    np.testing.assert_array_equal(model.encode(table[:1], noise_key=own_key), released[:1])

    assert "tenant and user together" in cli(*encode, "--group", "user").stderr
    for person_key in (model.person_key, client["person_key"]):
        with pytest.raises(ValueError, match="tenant and user together"):
            person_key(KEY, "11")


@pytest.mark.parametrize(
    "line",
    [
        "audit t.csv --sensitive s --budget 5 --budget=50",
        "audit t.csv --sensitive s --bins s=2 --bins s=4",
        "fit t.csv --target a --target b --out m",
        "encode m t.csv --id a --id b --out z.csv",
        "store prune --keep-days 9 --keep-days 0",
    ],
)
def test_an_option_that_takes_one_value_refuses_a_second(line):
    result = cli(*line.split())
    assert result.exit_code == 2
    assert "takes one value" in result.stderr or "is given twice" in result.stderr


@pytest.mark.parametrize(
    ("spell", "has_stem"),
    [
        ("{doc}#chunk{part}", True),
        ("{doc}_{part}", True),
        ("{doc}:page-{part}", True),
        ("notes/{doc}/{part}.txt", True),
        ("s3://bucket/a/long/path/to/the/documents/{doc}.pdf#{own}", True),
        ("doc_{doc}_chunk_{part}", True),
        ("row_{row}", False),
        ("data/{doc}.pdf:{part}:{row}", True),
        ("chunk{part}_{doc}", True),
        ("{own}-{doc}", True),
        ("{own}#chunk{part}", False),
    ],
)
@pytest.mark.parametrize("group", [None, "id"])
def test_ids_are_checked_for_a_stem_that_repeats(tmp_path, spell, has_stem, group):
    rng = np.random.default_rng(0)
    documents = [rng.bytes(4).hex() for _ in range(50)]
    ids = [
        spell.format(doc=documents[row // 12], part=row % 12, row=row, own=rng.bytes(4).hex())
        for row in range(600)
    ]
    table = pd.DataFrame({"id": ids, "x": 0.5, "s": np.arange(600) // 12 % 2})
    table.to_csv(path := tmp_path / "t.csv", index=False)
    selection = load_selection(path, "s", group=group, drop=() if group else "id", **UNSET)
    column = person_column(spare_columns(selection, path), selection, "s")
    assert column == ((("id",), "stem") if has_stem else None)


def test_labels_cannot_be_added_by_position_to_an_output_that_is_ordered_by_id(tmp_path):
    table = embeddings(500)
    table.to_parquet(tmp_path / "t.parquet")
    table_model(table[["e"]], "mean", dim=24).save(model := tmp_path / "model")
    cli("encode", model, tmp_path / "t.parquet", "--id", "id", "--out", z := tmp_path / "z.parquet")
    by_position = infocensor.audit(z, {"s": table["s"].to_numpy()}, drop="id", budget=30)
    assert by_position.exit_code == 3
    assert "Join the labels to the table on 'id'" in by_position.attributes["s"].doubts[0]
    assigned = infocensor.audit(pd.read_parquet(z).assign(s=table["s"]), "s", drop="id")
    assert "has ordered these rows" in assigned.warnings[0]
    with warnings.catch_warnings(action="error"):
        joined = pd.read_parquet(z).merge(table[["id", "s"]])
        audit = infocensor.audit(joined, "s", drop="id", reference=table[["id", "e"]], budget=5)
    assert (audit.exit_code, audit.warnings) == (1, ())
    assert audit.attributes["s"].raw_input > 0.85


def test_an_id_with_a_zero_byte_is_refused_for_a_text_file(tmp_path):
    table = pd.DataFrame({"id": ["a\0b", "a\0c"], "x": [1.5, 2.5]})
    table.to_parquet(tmp_path / "t.parquet")
    table_model(table[["x"]], "mean").save(model := tmp_path / "model")
    result = cli("encode", model, tmp_path / "t.parquet", "--id", "id", "--out", tmp_path / "z.csv")
    assert "Write Parquet" in result.stderr
    with pytest.raises(InputError, match="several values"):
        infocensor.load(model).encode(table, ids=[["a"], ["b", "c"]])


def people_table(ids):
    """Returns 60 people with eight rows each. `ids` gives the id columns of a person's row."""
    rng = np.random.default_rng(0)
    sex = rng.integers(2, size=60)
    rows = [{**ids(row // 8, row % 8), "s": sex[row // 8]} for row in range(480)]
    return pd.DataFrame(rows).assign(x=rng.normal(size=480))


@pytest.mark.parametrize("second", ["seat", "user"])
def test_an_id_that_is_split_over_two_columns_is_found(second):
    table = people_table(lambda person, row: {"tenant": person % 4, second: person // 4})
    selection = load_selection(table, "s", group=None, drop=["tenant", second], **UNSET)
    column = person_column(spare_columns(selection, table), selection, "s")
    assert column.remedy() == f"pass --group 'tenant' --group '{second}'"


@pytest.mark.parametrize("same_person", [True, False])
def test_ids_that_differ_in_case_hold_a_pass_back_if_they_share_their_class(same_person):
    def ids(person, row):
        number, is_upper = (person, row % 2) if same_person else divmod(person, 2)
        return {"u": f"{'U' if is_upper else 'u'}{number}"}

    with pytest.warns(UserWarning, match="upper and lower case"):
        found = infocensor.audit(people_table(ids), "s", group="u", budget=90)
    doubts = " ".join(found.attributes["s"].doubts)
    assert ("give each person one spelling" in doubts) == same_person
    assert not same_person or found.exit_code == 3


@pytest.mark.parametrize("name", ["t.parquet", "t.jsonl"])
def test_an_id_in_a_list_of_one_is_found(tmp_path, name):
    table, path = people_table(lambda person, row: {"owners": [f"u{person}"]}), tmp_path / name
    if name == "t.parquet":
        table.to_parquet(path)
    else:
        table.to_json(path, orient="records", lines=True)
    for data in (table, path):
        selection = load_selection(data, "s", group=None, drop="owners", **UNSET)
        assert person_column(spare_columns(selection, data), selection, "s").names == ("owners",)
