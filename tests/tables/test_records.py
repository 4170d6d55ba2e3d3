"""`encode` writes one row for each record, and its release depends on that record alone."""

import runpy
from datetime import date, datetime, timedelta, timezone

import numpy as np
import pandas as pd
import pytest
from generated import embeddings, loans, moments, table_model, untrained
from harness import cli, read_by_id
from hypothesis import given, settings
from hypothesis import strategies as st

import infocensor
from infocensor import InputError
from infocensor.checks.issue import enforce
from infocensor.checks.row_order import OrderCheck
from infocensor.data.backbone import Backbone
from infocensor.data.schema import InputFormat
from infocensor.models.networks import Bag, Cnn, Mlp
from infocensor.serving import id_order
from infocensor.tables.reader import read_table

pytestmark = [pytest.mark.usefixtures("narrow_attackers"), pytest.mark.filterwarnings("ignore")]
KEY = "a key that is long enough"
RNG = np.random.default_rng(0)
TRAINING = pd.DataFrame(
    {
        "amount": np.where(RNG.random(200) < 0.2, np.nan, RNG.lognormal(0, 4, 200)),
        "town": RNG.choice(["Total", "b"], 200),
        "day": pd.to_datetime(RNG.integers(19000, 20000, 200), unit="D"),
    }
)
WRITERS = {
    "t.parquet": lambda table, path: table.to_parquet(path),
    "t.csv": lambda table, path: table.to_csv(path, index=False),
    "indexed.csv": lambda table, path: table.to_csv(path),
    "german.csv": lambda table, path: table.to_csv(path, index=False, sep=";", decimal=","),
    "t.tsv.gz": lambda table, path: table.to_csv(path, index=False, sep="\t"),
    "t.jsonl": lambda table, path: table.to_json(path, orient="records", lines=True),
    "t.xlsx": lambda table, path: table.to_excel(path, index=False),
    "t.npz": lambda table, path: np.savez(
        path,
        amount=table["amount"].to_numpy(),
        **{name: np.array(table[name].fillna("").tolist(), str) for name in ("town", "day")},
    ),
}
RECORDS = st.fixed_dictionaries(
    {
        "amount": st.sampled_from([np.nan, 0, 1.234, 1234, 2.5, -7]),
        "town": st.sampled_from([None, "Total", "b", "town", "-", "unknown"]),
        "day": st.sampled_from([None, "2024-01-02", "2023-12-31"]),
    }
)


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    table_model(TRAINING, "mean").save(folder := tmp_path_factory.mktemp("records") / "model")
    return folder


@settings(max_examples=25)
@given(records=st.lists(RECORDS, min_size=1, max_size=8))
@pytest.mark.parametrize("name", WRITERS)
def test_each_record_gets_the_release_that_it_gets_alone_or_a_row_is_named(
    model_folder, tmp_path_factory, name, records
):
    model, folder = infocensor.load(model_folder), tmp_path_factory.mktemp("batch")
    # A workbook does not keep an empty row at its end.
    table = pd.DataFrame([*records, {"amount": 3, "town": "b", "day": "2024-03-04"}])
    WRITERS[name](table.astype({"amount": float}), folder / name)
    alone = [model.encode(table[row : row + 1], unusual="amount") for row in range(len(table))]
    options = ["--unusual", "amount", "--out", folder / "z.parquet"]
    result = cli("encode", model_folder, folder / name, *options)
    if result.exit_code:
        # Only where a text file is ambiguous.
        assert name.endswith((".csv", ".gz", ".xlsx"))
        assert "may be a record" in result.stderr or "may mean 1.234 or 1234" in result.stderr
        assert ", row " in result.stderr
        assert not (folder / "z.parquet").exists()
    else:
        np.testing.assert_array_equal(pd.read_parquet(folder / "z.parquet"), np.vstack(alone))


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ("amount,town,day\n1,b,\n\n\n2,b,\n\n", 2),
        ("amount,town,day\nNA,NA,NA\n2,b,\n", 2),
        (",amount,town,day\n0,1,b,\n1,,,\n2,3,b,\n", 3),
        ("town,amount,day\nb,1,2024-01-02\nTotal,7,2024-01-02\n", 2),
        ("amount,town,day\n1,b,\n,,\n2,b,\n", "row 2 is empty"),
        ("amount,town,day\n1,b,\n2,b,\n,,\n", "row 3 is empty"),
        ("amount,town,day\nunknown,b,\n2,b,\n3,b,\n4,b,\n", "row 1, column 'amount'"),
    ],
)
def test_a_row_that_may_be_a_record_is_encoded_or_named(model_folder, tmp_path, content, rows):
    (tmp_path / "t.csv").write_text(content)
    model = infocensor.load(model_folder)
    if isinstance(rows, int):
        assert len(model.encode(tmp_path / "t.csv")) == rows
    else:
        with pytest.raises(InputError, match=rows):
            model.encode(tmp_path / "t.csv")


def test_with_ids_a_spreadsheets_empty_last_rows_are_padding(model_folder, tmp_path):
    (path := tmp_path / "t.csv").write_text("id,amount,town,day\n7,1,b,\n8,,,\n,,,\n,,,\n")
    for out in (tmp_path / "z.parquet", tmp_path / "index"):
        assert cli("encode", model_folder, path, "--id", "id", "--out", out).exit_code == 0
        assert sorted(pd.read_parquet(out)["id"]) == [7, 8]


def test_a_table_of_one_column_keeps_its_empty_records(tmp_path):
    model, path = table_model(TRAINING[["amount"]], "mean"), tmp_path / "t.csv"
    table = pd.DataFrame({"amount": [np.nan, 1, np.nan, 2, np.nan]})
    table.to_csv(path, index=False)
    np.testing.assert_array_equal(model.encode(path), model.encode(table))
    path.write_text("amount\n1\n\n2\n\n")
    with pytest.raises(InputError, match="row 4 is empty"):
        model.encode(path)


@pytest.mark.parametrize("as_file", [False, True])
@pytest.mark.parametrize(("mark", "value"), [(",", 1.234), (".", 1234), (None, None)])
def test_the_decimal_mark_is_the_models_and_never_the_batchs(tmp_path, as_file, mark, value):
    def given_as(cells):
        table = pd.DataFrame({"x": cells, "other": 1})
        table.to_csv(tmp_path / "t.csv", index=False)
        return tmp_path / "t.csv" if as_file else table

    numbers = np.linspace(1, 2000, 50).round(2)
    training = given_as([str(n).replace(".", mark) for n in numbers]) if mark else numbers
    model = table_model(training if mark else {"x": numbers, "other": numbers * 0 + 1}, "mean")
    for other, its_mark in (("7", None), ("1,5", ","), ("1.5", ".")):
        batch = given_as(["1,234", other])
        if its_mark in (None, mark) and mark:
            expected = model.encode({"x": [value], "other": [1]})[0]
            np.testing.assert_array_equal(model.encode(batch)[0], expected)
        elif (its_mark, mark) != (".", None):
            with pytest.raises(InputError, match=r"'1,234' may mean 1\.234 or 1234"):
                model.encode(batch)
    stated = model.encode(given_as(["1,234", "1,5"]), decimal=",")
    np.testing.assert_array_equal(stated, model.encode({"x": [1.234, 1.5], "other": [1, 1]}))


def test_a_files_other_columns_cannot_change_a_number_in_silence(tmp_path):
    model = table_model({"x": np.linspace(1, 2000, 50)}, "mean")
    (tmp_path / "t.csv").write_text("x;other\n1.234;0,5\n")
    with pytest.raises(InputError, match="--decimal"):
        model.encode(tmp_path / "t.csv")
    stated = model.encode(tmp_path / "t.csv", decimal=",")
    np.testing.assert_array_equal(stated, model.encode({"x": [1234]}))


def test_a_batchs_other_dates_cannot_change_a_date():
    model = table_model({"day": TRAINING["day"].dt.strftime("%d/%m/%Y")}, "mean")
    february, january = (model.encode({"day": [day]})[0] for day in ("2024-02-01", "2024-01-02"))
    for batch in (["01/02/2024"], ["01/02/2024", "13/02/2024"]):
        np.testing.assert_array_equal(model.encode({"day": batch})[0], february)
    american = {"day": ["01/02/2024", "01/13/2024"]}
    with pytest.raises(InputError, match="'01/02/2024' has two readings"):
        model.encode(american)
    np.testing.assert_array_equal(model.encode(american, dates="month-first")[0], january)


@pytest.mark.parametrize("memory", [1 << 30, 3000])
@pytest.mark.parametrize("ids", [np.arange(600), np.arange(600) % 3], ids=["unique", "repeated"])
def test_with_ids_the_file_does_not_depend_on_the_order_of_the_input(
    tmp_path, monkeypatch, memory, ids
):
    monkeypatch.setattr("infocensor.serving.streaming.PIECE_ROWS", 50)
    table = embeddings(600).assign(id=RNG.permutation(ids))
    table_model(table[["e"]]).save(model := tmp_path / "model")

    def encoded(rows):
        rows.to_parquet(tmp_path / "t.parquet", index=False)
        options = ["--id", "id", "--noise-key", KEY, "--out", tmp_path / "z.parquet"]
        assert cli("encode", model, tmp_path / "t.parquet", *options).exit_code == 0
        return pd.read_parquet(tmp_path / "z.parquet")

    in_memory = encoded(table)
    monkeypatch.setattr(id_order, "MEMORY_BYTES", memory)
    pd.testing.assert_frame_equal(encoded(table.sort_values("s")), in_memory, check_exact=True)
    expected = infocensor.load(model).encode(table, ids="id", noise_key=KEY)
    pairs = [
        sorted(zip(t["id"], z, strict=True))
        for t, z in ((table, expected[:, 0]), (in_memory, in_memory["z_0"]))
    ]
    assert pairs[0] == pairs[1]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "t.parquet", "z.parquet"]


def test_sorting_holds_only_a_few_pieces_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(id_order, "MEMORY_BYTES", 20_000)
    chunks = (pd.DataFrame({"id": np.arange(100) + 100 * at, "z_0": 0.5}) for at in range(200))
    pieces = list(id_order.in_id_order(chunks, tmp_path))
    assert max(map(len, pieces)) < 1000
    assert sorted(pd.concat(pieces)["id"]) == list(range(20_000))
    assert id_order.is_in_id_order(pd.concat(pieces)["id"])


@pytest.mark.parametrize("attribute", ["classes", "amounts", "one rare class"])
def test_where_the_order_stays_a_table_that_is_sorted_by_an_attribute_is_refused(
    tmp_path, attribute
):
    table = embeddings(2000)
    model = table_model(table[["e"]])
    model.save(tmp_path / "model")
    values = {"amounts": RNG.normal(size=2000), "one rare class": RNG.permutation(2000) < 6}
    table["s"] = values.get(attribute, table["s"])
    (ordered := table.sort_values("s")).to_parquet(tmp_path / "t.parquet", index=False)
    encode = ["encode", tmp_path / "model", tmp_path / "t.parquet", "--out", tmp_path / "z.csv"]
    assert "are ordered by 's'" in cli(*encode).stderr
    assert not (tmp_path / "z.csv").exists()
    with pytest.raises(InputError, match="are ordered by 's'"):
        model.encode(ordered, ids="id")
    assert cli(*encode, "--accept-leak").exit_code == 0
    assert len(model.encode(ordered, accept_leak=True)) == len(model.encode(table)) == 2000


def test_the_order_check_samples_a_long_table_and_counts_each_person_once(monkeypatch):
    monkeypatch.setattr("infocensor.checks.row_order.SAMPLE_ROWS", 500)

    def is_refused(labels, people=None):
        check = OrderCheck(["s"], "t")
        for rows in np.array_split(np.arange(len(labels)), 7):
            check.add(pd.DataFrame({"s": labels[rows]}), people and pd.Series(rows // people))
        try:
            enforce(check.issues())
        except InputError:
            return True
        return False

    assert is_refused(RNG.random(9000) < np.linspace(0.1, 0.9, 9000))
    assert not any(is_refused(RNG.integers(3, size=rows)) for rows in [25, 200, 9000] * 20)
    by_person = np.repeat(RNG.integers(2, size=10), 900)
    assert is_refused(by_person) and not is_refused(by_person, people=900)


def embedder(seed, *, lean, normalised):
    """A stand-in, whose vectors may lean one way, and may end in a layer normalisation."""
    rng = np.random.default_rng(seed)
    mean, gain = lean * rng.normal(size=32), rng.uniform(0.2, 3, 32) * rng.choice([-1, 1], 32)

    def embed(rows, topic=0):
        hidden = (
            RNG.normal(size=(rows, 32)) + mean + np.random.default_rng(9).normal(size=32) * topic
        )
        vectors = gain * (hidden - normalised * hidden.mean(1, keepdims=True))
        return {"e": vectors / np.linalg.norm(vectors, axis=1, keepdims=True)}

    return embed


@pytest.mark.parametrize("kind", [(1, False), (0, True)], ids=["by its mean", "by its norm layer"])
def test_another_embedder_is_refused_and_another_topic_is_not(kind, tmp_path):
    ours, other = (embedder(seed, lean=kind[0], normalised=kind[1]) for seed in (1, 2))
    model = table_model(ours(400), "mean")
    infocensor.export_model(model, tmp_path / "release")
    for encode in (model.encode, runpy.run_path(str(tmp_path / "release/client.py"))["encode"]):
        with pytest.raises(ValueError, match="'e' seems to come from another embedder"):
            encode(other(60))
        assert len(encode(other(60), unusual="e")) == len(encode(ours(60, topic=0.7))) == 60
    with pytest.raises(InputError, match="another embedder"):
        infocensor.audit(other(60), [0, 1] * 30, model=model)


def test_no_direction_is_stored_for_a_few_people_or_for_a_few_distinct_rows():
    vectors = embedder(1, lean=0, normalised=False)(20)["e"]
    (repeated,) = table_model({"e": np.tile(vectors, (20, 1))}).record.inputs.table.magnitudes
    assert all(direction.high > 1 for direction in repeated.directions)
    table = embeddings(400).assign(who=np.arange(400) % 5)
    model = infocensor.fit(table, personal=True, group="who", features="e")
    assert model.record.inputs.table.magnitudes[0].directions == ()


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    table = loans(300)[["income", "town"]].assign(
        day=TRAINING["day"].sample(300, replace=True, random_state=0).to_numpy(),
        wait=pd.to_timedelta(np.arange(300), "h"),
    )
    model, folder = table_model(table, "mean"), tmp_path_factory.mktemp("client") / "release"
    infocensor.export_model(model, folder)
    return model, table[:40], runpy.run_path(str(folder / "client.py"))["encode"]


@pytest.mark.parametrize(
    "days",
    [
        lambda days: days,
        lambda days: days.to_numpy("datetime64[ns]"),
        lambda days: days.to_numpy("datetime64[D]"),
        lambda days: [date(day.year, day.month, day.day) for day in days],
        lambda days: [
            datetime(day.year, day.month, day.day, 9, tzinfo=timezone(timedelta(hours=9)))
            for day in days
        ],
        lambda days: days.dt.strftime("%F"),
        lambda days: (days - pd.Timestamp(0)).dt.total_seconds(),
    ],
)
def test_the_exported_client_converts_dates_as_encode_does(exported, days):
    model, table, encode = exported
    released = encode(dict(table.items()) | {"day": days(table["day"])})
    np.testing.assert_allclose(released, model.encode(table), atol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"income": loans(40)["income"] * 100}, "another unit"),
        ({"income": [None] * 40}, "blank or unknown"),
        ({"town": ["Oslo"] * 40}, "blank or unknown"),
        ({"income": ["1,5"] * 40}, "takes numbers"),
        ({"income": [np.inf] * 40}, "infinite"),
        ({"income": [50.0]}, "one value for each row"),
        ({"town": [["Porto"]] * 40}, "one value in each row"),
        ({"day": ["01/02/2024"] * 40}, "as 2024-01-31"),
        ({"day": [1.7e12] * 40}, "no smaller unit"),
    ],
)
def test_the_exported_client_refuses_what_it_cannot_convert(exported, change, message):
    _, table, encode = exported
    with pytest.raises(ValueError, match=message):
        encode(dict(table.items()) | change)


def text_model(kind):
    if kind == "words":
        words = ("<pad>", "<unk>", "my", "wife")
        layout = InputFormat(kind="tokens", size=4, vocabulary=words, max_tokens=20, column="text")
        return untrained(layout, Bag(dim=8), sensitive=("gender",))
    backbone = Backbone.named("text", "sentence-transformers/all-MiniLM-L6-v2")
    layout = InputFormat(kind="vector", size=384, column="text", backbone=backbone)
    return untrained(layout, Mlp(dim=8, hidden=(8,)), sensitive=("gender",))


@pytest.mark.parametrize(("kind", "suffix"), [("words", "csv"), ("backbone", "parquet")])
def test_a_blank_text_keeps_its_row_and_gets_no_prediction(tmp_path, kind, suffix):
    model, table = text_model(kind), moments(4).assign(text=["my wife", "", " \n", None])
    model.save(folder := tmp_path / "model")
    table.to_csv(tmp_path / "t.csv", index=False)
    released = model.encode(table)
    assert np.isnan(released).all(1).tolist() == [False, True, True, True]
    assert model.predict(released)[1:].tolist() == [None] * 3
    assert np.isnan(model.predict_proba(released)).any(1).tolist() == [False, True, True, True]
    for ids in (["--id", "id"], []):
        z, y = tmp_path / f"z{len(ids)}.{suffix}", tmp_path / f"y{len(ids)}.parquet"
        assert cli("encode", folder, tmp_path / "t.csv", *ids, "--out", z).exit_code == 0
        assert cli("predict", folder, z, *ids, "--out", y).exit_code == 0
        answers = read_by_id(y, table["id"]) if ids else pd.read_parquet(y)
        assert answers["prediction"].isna().tolist() == [False, True, True, True]
        assert answers["prediction"].dtype == "Int64"


def test_an_audit_attacks_that_a_text_was_blank_since_the_server_sees_it():
    table = moments(400).assign(text="my wife")
    table.loc[table["gender"] == "f", "text"] = ""
    model = text_model("words")
    # So much noise that the words themselves cannot be read.
    model.censor.log_variance.bias.data.fill_(8)
    audit = infocensor.audit(table, "gender", model=model, budget=20, equal_rows="people")
    assert audit.attributes["gender"].best_attack.accuracy > 0.95
    assert audit.exit_code == 1


@pytest.mark.parametrize(
    "text",
    [
        "my diagnosis is diabetes",
        "diabetes",
        "is it diabetes? [see results.csv]",
        "diabetes " * 1000,
        "diabetes\nand/or\0asthma",
        "read about diabetes at https://127.0.0.1:9/a",
        "nowhere://diabetes is what I have",
    ],
    ids=range(7),
)
def test_an_error_never_quotes_a_text_that_was_taken_for_a_path(
    model_folder, tmp_path, monkeypatch, text
):
    monkeypatch.chdir(tmp_path)
    for call in (infocensor.load(model_folder).encode, lambda t: infocensor.audit(t, "s")):
        with pytest.raises(InputError, match="may be a private text") as raised:
            call(text)
        assert "diabetes" not in str(raised.value)
    for command in (["encode", model_folder], ["fit", "--sensitive", "s"]):
        result = cli(*command, text, "--out", "z.csv")
        assert (result.exit_code, "diabetes" in result.output) == (2, False)


def test_a_missing_table_is_still_named_and_a_text_in_a_column_of_images_is_not(tmp_path):
    for path in ("loans.csv", "data/loans", tmp_path / "my loans.csv"):
        with pytest.raises(InputError, match="loans"):
            infocensor.audit(path, "s")
    model = untrained(InputFormat(kind="image", size=24, column="file"), Cnn(dim=8))
    with pytest.raises(InputError, match="row 1: the file that 'file' names is missing"):
        model.encode({"file": ["my diagnosis is diabetes"]})


def test_an_output_path_is_checked_before_any_work(model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("infocensor.auditing.api.audit", None)
    monkeypatch.setattr("infocensor.serving.streaming.read_chunks", None)
    monkeypatch.setattr("infocensor.serving.batch.scan_shards", None)
    TRAINING.to_csv(table := tmp_path / "t.csv")
    for folder in (table.with_name("a file"), tmp_path / ("long" * 70)):
        (tmp_path / "a file").touch()
        for command in (
            ["audit", table, "--sensitive", "town", "--html", folder / "audit.html"],
            ["encode", model_folder, table, "--out", folder / "z.csv"],
            ["encode", model_folder, table, "--out", folder / "index"],
            ["predict", model_folder, table, "--out", folder / "y.csv"],
        ):
            assert cli(*command).exit_code == 2


@pytest.mark.parametrize("delimiter", [",", "\t"])
@pytest.mark.parametrize("later", ['We saw "Up" at home', 'It is 5"', "No other quote"])
def test_a_stray_quote_swallows_no_record(tmp_path, delimiter, later):
    texts = ["moment", "A run", '"Best day ever', "Cake", later, "Sleep"]
    lines = [f"{number or 'id'}{delimiter}{text}\n" for number, text in enumerate(texts)]
    (path := tmp_path / "t.csv").write_text("".join(lines))
    with pytest.raises(InputError, match="a quote in line 3 does not close"):
        read_table(path)


def test_quoted_texts_keep_their_line_breaks_and_quotes(tmp_path):
    texts = [
        'Dear Jo,\nwell, "yes"\r\n\nBye',
        '"Up"',
        "Wow\n1,000 fans",
        "Wow\n2019, at last",
        "Wow\nTrue, it is",
    ]
    pd.DataFrame({"id": range(5), "text": texts}).to_csv(path := tmp_path / "t.csv", index=False)
    assert read_table(path, every_row=True, text=["text"])["text"].tolist() == texts


def test_the_rest_of_an_unquoted_text_does_not_become_an_id(tmp_path):
    (path := tmp_path / "t.csv").write_text("id,text\n1,a\n2,I saw the doctor\nwho said\n3,b\n")
    with pytest.raises(InputError, match="line 4 has 1 of 2 cells") as refusal:
        read_table(path, every_row=True)
    assert "who said" not in str(refusal.value)


def test_joined_files_must_have_their_columns_in_one_order(tmp_path):
    first, path = "\ufeffx,y,town,job\n1,2,a,b\n", tmp_path / "t.csv"
    path.write_text(first * 2, "utf-8")
    assert read_table(path, every_row=True)["x"].tolist() == [1, 1]
    path.write_text(first + "x,y,job,town\n1,2,b,a\n", "utf-8")
    with pytest.raises(InputError, match="row 2 is a second header"):
        read_table(path, every_row=True)


def test_float32_values_get_one_release_from_text_and_from_parquet(tmp_path):
    vectors = np.random.default_rng(0).normal(size=(60, 24)).astype(np.float32)
    table = pd.DataFrame(vectors).add_prefix("e_")
    model = table_model(table)
    table.to_csv(tmp_path / "t.csv", index=False)
    table.to_parquet(tmp_path / "t.parquet")
    text, binary = (
        model.encode(tmp_path / name, ids=range(60), noise_key=KEY)
        for name in ("t.csv", "t.parquet")
    )
    assert model.stochastic and np.array_equal(text, binary)


def test_a_part_of_a_table_in_another_unit_is_refused():
    table = pd.DataFrame({"income": np.random.default_rng(0).uniform(25_000, 77_000, 300)})
    model = table_model(table)
    model.encode(table * np.where(np.arange(300) < 3, 100, 1)[:, None])
    with pytest.raises(InputError, match="another unit"):
        model.encode(table * np.where(np.arange(300) < 100, 100, 1)[:, None])


def test_an_export_rounds_numbers_and_keeps_dates_as_encode_does(tmp_path):
    table = TRAINING.assign(day=TRAINING["day"] + pd.Timedelta(seconds=37))
    infocensor.export_model(model := table_model(table), tmp_path / "out")
    client, keyed = runpy.run_path(str(tmp_path / "out/client.py")), {"ids": list(range(200))}
    sent = client["encode"](table, key=KEY, **keyed)
    np.testing.assert_allclose(sent, model.encode(table, noise_key=KEY, **keyed), 1e-5, 1e-5)
