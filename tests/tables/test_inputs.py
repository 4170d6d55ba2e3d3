"""Data as people really hold it, each form with its right value."""

import csv
import gzip
import io
import json
import os
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
import torch
from generated import loans, table_model
from harness import cli
from hypothesis import given, settings
from hypothesis import strategies as st

import infocensor
from infocensor import InputError
from infocensor.exporting.package import export_model
from infocensor.tables import reader
from infocensor.tables.column_transforms import Hints
from infocensor.tables.frames import fold
from infocensor.tables.reader import as_table, read_table
from infocensor.tables.selection import load_selection
from infocensor.tables.transform import TableTransform

pytestmark = pytest.mark.usefixtures("narrow_attackers")

MATRIX = np.array([[0.25, -0.75, 2.0], [1.5, 0.0, -(2.0**-20)], [3.0, 4.0, 0.5]])
LISTS = pd.DataFrame({"z": MATRIX.tolist(), "s": ["a", "b", "a"]})
QUICK = {"sensitive": "sex", "drop": "id", "method": "standard", "epochs": 15}


def select(data, sensitive="s", **options):
    defaults = {"target": None, "group": None, "drop": (), "bins": None, "decimal": None}
    return load_selection(data, sensitive, **defaults | options)


def saved(folder, content, name="t.csv"):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


def printed(how):
    return LISTS.assign(z=[how(row) for row in MATRIX]).to_csv(index=False)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", LISTS.to_csv()),
        ("t.csv", LISTS.to_csv(sep=";")),
        ("t.csv", printed(lambda row: np.array2string(row, max_line_width=20))),
        ("t.csv", printed(lambda row: repr(row.astype("f")))),
        ("t.csv", printed(lambda row: str(list(row.astype("f"))))),
        ("t.csv", printed(lambda row: repr(torch.tensor(row[None])))),
        ("t.csv", printed(lambda row: "{" + ",".join(map(str, row)) + "}")),
        ("t.jsonl", LISTS.to_json(orient="records", lines=True, double_precision=15)),
        ("t.ndjson.gz", gzip.compress(LISTS.to_json(orient="records", lines=True).encode())),
    ],
    ids=range(9),
)
def test_a_vector_in_one_cell(tmp_path, name, content):
    table = read_table(saved(tmp_path, content, name))
    assert list(table.columns) == ["z_0", "z_1", "z_2", "s"]
    np.testing.assert_allclose(table.iloc[:, :3], MATRIX, rtol=1e-4, atol=1e-9)


def test_a_vector_that_was_printed_short_or_is_ragged_is_refused_unless_it_is_named_as_text(
    tmp_path,
):
    with pytest.raises(InputError, match=r"printed with '\.\.\.'"):
        read_table(saved(tmp_path, printed(lambda row: str(np.resize(row, 2000)))))
    with pytest.raises(InputError, match="row 3: 'z' does not have 2 entries"):
        read_table(saved(tmp_path, 'z,s\n"[0.5, 1]",a\n"[1.5, 1]",b\n[2.5],a\n'))
    path = saved(tmp_path, 'z,s\n"[1, 2]",a\n[3],b\n[n/a],a\n')
    with pytest.raises(InputError, match="row 3: 'z' cannot be read"):
        read_table(path)
    tags = read_table(path, text=["z"])
    assert tags["z"].tolist() == ["[1, 2]", "[3]", "[n/a]"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: pl.from_pandas(LISTS),
        lambda: pl.from_pandas(LISTS).lazy(),
        lambda: pl.DataFrame({"z": MATRIX, "s": LISTS["s"].tolist()}),
        lambda: pa.table(LISTS),
        lambda: pa.table(LISTS).to_pandas(types_mapper=pd.ArrowDtype),
        lambda: LISTS.assign(z=list(torch.tensor(MATRIX, requires_grad=True))),
        lambda: {"z": MATRIX, "s": LISTS["s"]},
        lambda: as_table(LISTS).set_axis(
            pd.MultiIndex.from_tuples([*(("z", n) for n in range(3)), ("s", "")]), axis=1
        ),
        lambda: LISTS.set_index([pd.Index([7, 8, 9]), "s"]),
    ],
)
def test_anyones_frame_gives_the_same_table(make):
    table = as_table(make())
    assert table["s"].tolist() == ["a", "b", "a"]
    assert table.drop(columns="s").to_dict("list") == {
        f"z_{n}": list(MATRIX[:, n]) for n in range(3)
    }


@pytest.mark.parametrize(
    "make",
    [
        scipy.sparse.csr_matrix,
        scipy.sparse.coo_array,
        lambda matrix: torch.tensor(matrix).to_sparse(),
        lambda matrix: list(torch.tensor(matrix).bfloat16()),
        lambda matrix: list(torch.tensor(matrix, requires_grad=True)),
    ],
)
def test_sparse_matrices_and_tensors_give_the_same_table(make):
    assert as_table(make(MATRIX)).to_numpy().tolist() == MATRIX.tolist()


def test_a_huge_sparse_matrix_is_refused_unexpanded_and_labels_may_be_polars():
    with pytest.raises(InputError, match="the limit is"):
        as_table(scipy.sparse.coo_array((10**6, 10**6)))
    labels = pl.DataFrame({"s": list("abab")})
    for given_as in (labels, labels["s"]):
        assert select(np.eye(4), given_as).sensitive["s"].tolist() == list("abab")


@pytest.mark.parametrize("kind", [int, bool, "text"])
def test_predictions_have_the_targets_own_type(kind, tmp_path):
    table = loans(600)
    truth = table["repaid"] == "yes"
    table["repaid"] = truth.astype(int).astype(str) if kind == "text" else truth.astype(kind)
    model = infocensor.fit(table, target="repaid", **QUICK)
    released = model.encode(table)
    typed = model.predict(released)
    assert (typed == table["repaid"]).mean() > 0.85
    assert typed.dtype.kind == {int: "i", bool: "b", "text": "U"}[kind]
    assert set(model.predict(released, typed=False)) == set(table["repaid"].astype(str))
    model.save(tmp_path / "m")
    as_table(released).to_parquet(tmp_path / "z.parquet")
    cli("predict", tmp_path / "m", tmp_path / "z.parquet", "--out", tmp_path / "y.parquet")
    assert pd.read_parquet(tmp_path / "y.parquet")["prediction"].tolist() == typed.tolist()


def fit_file(folder, table, *options):
    table.to_csv(folder / "t.csv", index=False)
    usual = ["--target", "y", "--sensitive", "sex", "--method", "standard", "--epochs", 30]
    result = cli("fit", folder / "t.csv", *usual, "--out", folder / "m", "--force", *options)
    saved_report = folder / "m/report.json"
    return result, json.loads(saved_report.read_text()) if saved_report.exists() else None


def test_zip_codes_are_categories_and_fit_says_so(tmp_path):
    rng = np.random.default_rng(0)
    codes, which = rng.integers(1000, 99999, 40), rng.integers(40, size=1500)
    table = loans(1500)[["sex", "height"]].assign(
        zip=[f"{c:05}" for c in codes[which]], y=which % 2
    )
    # The only leading zeros come after the rows from which the layout is guessed.
    result, report = fit_file(tmp_path, table.sort_values("zip", ascending=False))
    assert report["accuracy"] > 0.99
    assert "  numbers: height\n  categories: zip" in result.stdout
    report = fit_file(tmp_path, table.round(), "--numeric", "zip", "--categorical", "height")[1]
    assert report["columns"] == {"height": "categories", "zip": "numbers"}
    assert "Did you mean 'zip'" in fit_file(tmp_path, table, "--numeric", "zp")[0].stderr


DAYS = pd.Series(pd.to_datetime(["2024-01-31", "2023-02-01", None, "2024-12-02"]))


@pytest.mark.parametrize(
    "written",
    [
        *(DAYS.dt.strftime(f) for f in ("%F", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y")),
        *(DAYS.dt.strftime(f) for f in ("%d %b %Y", "%B %d, %Y", "%FT02:00+02:00", "%F 00:00")),
        *(DAYS, DAYS.dt.date, DAYS.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")),
    ],
)
def test_a_date_is_a_time_however_it_is_written(written):
    (column,) = TableTransform.fit(written.to_frame("day"), "t").columns
    expected = [1706659200, 1675209600, np.nan, 1733097600]
    np.testing.assert_equal(column.values(written, "t"), expected)
    np.testing.assert_equal(column.values(DAYS.dt.strftime("%F"), "t"), expected)


def test_an_ambiguous_or_invalid_date_is_named_and_look_alikes_are_no_dates():
    unclear = pd.DataFrame({"day": ["01/02/2024", "03/04/2024"]})
    with pytest.raises(InputError, match=r"'01/02/2024' has two readings.*--dates day-first"):
        TableTransform.fit(unclear, "t")
    (column,) = TableTransform.fit(unclear, "t", hints=Hints(dates="day-first")).columns
    assert column.values(unclear["day"], "t")[0] == pd.Timestamp("2024-02-01").timestamp()
    for cells, message in ((["13/01/2024", "01/13/2024"], "mixes dates"), ([45322], "not a date")):
        with pytest.raises(InputError, match=message):
            column.values(pd.Series(cells), "t")
    others = pd.DataFrame(
        {"a": ["1.2.10", "2.0.11"], "b": ["May", "June"], "c": ["10-19", "20-29"]}
    )
    assert set(TableTransform.fit(pd.concat([others] * 10), "t").readings().values()) == {
        "categories"
    }


def test_a_date_that_decides_the_target_is_learnt_and_exported(tmp_path):
    days = np.random.default_rng(0).integers(2000, size=1500)
    table = loans(1500)[["sex"]].assign(day=pd.to_datetime(days + 18000, unit="D"), y=days > 1000)
    assert fit_file(tmp_path, table)[1]["accuracy"] > 0.95
    export_model(infocensor.load(tmp_path / "m"), tmp_path / "out")
    subprocess.run([sys.executable, tmp_path / "out/client.py"], check=True, capture_output=True)


def test_labels_that_differ_by_a_full_stop_are_one_class():
    table = pd.DataFrame({"x": 0, "s": [">50K", "<=50K", ">50K.", "<=50K.", "Dr.", "Dr."] * 2})
    with pytest.warns(UserWarning, match="'[<>]=?50K.' is read as"):
        assert set(select(table).sensitive["s"]) == {">50K", "<=50K", "Dr."}


@pytest.mark.parametrize(("options", "warned"), [((), True), (("--categorical", "y"), False)])
def test_a_numeric_target_of_many_values_says_what_to_do(tmp_path, options, warned):
    table = loans(400)[["sex", "income"]].assign(y=np.arange(400) % 47, x=np.arange(400) % 47)
    assert ("--bins 'y=4'" in fit_file(tmp_path, table, *options)[0].stderr) == warned


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (loans(30).to_csv(index=False, header=False), "no header row"),
        ("red,no,no\nblue,yes,no\nred,no,yes\n", "no header row"),
        ("x,sex,x\n1,a,2\n", r"2 columns named 'x' \(1 and 3\)"),
        ("x,SEX,Sex\n1,a,b\n", "may be 'SEX' or 'Sex'"),
        (loans(30).rename(columns={"sex": "sez"}).to_csv(), "Did you mean 'sez'"),
    ],
    ids=range(5),
)
def test_a_bad_header_is_named_as_the_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        select(saved(tmp_path, content), "sex")


def test_a_repeated_column_name_in_parquet_is_refused(tmp_path):
    pq.write_table(pa.table([[1], [2]], names=["x", "x"]), tmp_path / "t.parquet")
    with pytest.raises(InputError, match="2 columns named 'x'"):
        read_table(tmp_path / "t.parquet")


def test_ages_as_people_type_them_are_binned_with_the_slips_named():
    typed = [*map(str, np.arange(600) % 50 + 18), "37years", "prefer not to say", ",30", "586"]
    with pytest.warns(UserWarning) as told:
        chosen = select(pd.DataFrame({"x": 0, "s": typed}), bins={"s": [40]})
    assert (chosen.unlabelled, chosen.sensitive["s"].iloc[-1]) == (3, "40 or more")
    assert "'prefer not to say' (1)" in str(told[0].message)
    assert "are kept: 586" in str(told[1].message)
    many = pd.DataFrame({"x": 0, "s": typed[-50:-1]})
    with pytest.raises(InputError, match="--missing 'prefer not to say'"):
        select(many, bins={"s": 2})
    assert select(many, bins={"s": 2}, missing=typed[-4:-1]).unlabelled == 3


def encode(fitted, folder, content, *options):
    out = folder / "z.parquet"
    result = cli("encode", fitted[1], saved(folder, content), "--out", out, "--seed", 1, *options)
    return result, pd.read_parquet(out) if out.exists() else None


@pytest.mark.parametrize("lost", [{"income": None}, {"savings": "n/a"}, {"town": "Oslo"}])
def test_encode_counts_unusable_values_and_refuses_a_lost_column(fitted, tmp_path, lost):
    (name,), table = lost, loans(50)
    result, out = encode(fitted, tmp_path, table.assign(**lost).to_csv())
    assert (result.exit_code, out, f"--constant '{name}'" in result.stderr) == (2, None, True)
    with pytest.raises(InputError, match="in all 50 rows"):
        infocensor.load(fitted[1]).encode(table.assign(**lost))
    partly = pd.concat([table[:10], table[10:].assign(**lost)]).to_csv()
    assert f"'{name}' in 4" in encode(fitted, tmp_path, partly)[0].stderr
    for content, options in ((table.assign(**lost), ["--constant", name]), (table, [])):
        result = encode(fitted, tmp_path, content.to_csv(), *options)[0]
        assert (result.exit_code, "unknown" in result.stderr) == (0, False)
    assert encode(fitted, tmp_path, table[:1].assign(**lost).to_csv())[0].exit_code == 0


ROWS = loans(30).to_csv(index=False)
HEAD, BODY = ROWS.split("\n", 1)
SUMS = ",".join(f"{value:.2f}" for value in loans(30)[["income", "height", "savings"]].sum())


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (f"{ROWS}Total,{SUMS},,,\n", "is a total"),
        (f"{ROWS},{SUMS},,,\n\n", "is a total"),
        (f"{ROWS}Average,50,170,200,,,\n", "is a total"),
        (f"{HEAD}\n,k€,cm,EUR,,,\n{BODY}", "names units"),
        (f"{HEAD}\n-,[$],[cm],-,name,m/f,y/n\n{BODY}", "names units"),
        (f"{HEAD}\n,-,-,-,,,\n{BODY}", "names units"),
        (f"{ROWS}1030,41.5,17", "is cut off"),
        (f"```csv\n{ROWS}```\n", "is cut off"),
    ],
    ids=range(8),
)
def test_a_row_that_is_no_record_is_left_out_of_an_audit_and_named_by_encode(
    fitted, tmp_path, content, cause
):
    with pytest.warns(UserWarning, match=f"left out 1 row, row (1|31) .* {cause}"):
        table = read_table(saved(tmp_path, content))
    assert table["income"].tolist() == loans(30)["income"].tolist()
    result, written = encode(fitted, tmp_path, content, "--id", "id")
    assert (result.exit_code, written) == (2, None)
    places = {"names units": "row 1", "is a total": "row 31"}
    last_line = len(content.splitlines())
    assert places.get(cause, f"line {last_line} has") in result.stderr


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "content",
    [
        "a,b,c\n1,2\n3,4,5\n6,7",
        "a,b\ntotal,1\npart,2\ntotal,3\n",
        "a,b\ngood,1\npoor,2\naverage,3\n",
        'a,b,c\n1,x,2\n3,y,4\n5,"two\nlines",\n',
        "a,b\nx,NA\ny,1\nz,2\n",
    ],
)
def test_records_that_only_look_like_those_stay(tmp_path, content):
    assert len(read_table(saved(tmp_path, content))) == 3


def test_predict_refuses_another_models_output(fitted, tmp_path):
    other = table_model(loans(50)[["income"]], dim=8)
    other.save(tmp_path / "other")
    released = encode(fitted, tmp_path, ROWS)[1]
    result = cli("predict", tmp_path / "other", tmp_path / "z.parquet")
    assert (result.exit_code, "encoded by another model" in result.stderr) == (2, True)
    with pytest.raises(InputError, match="encoded by another model"):
        other.predict(released)
    assert len(infocensor.load(fitted[1]).predict(released)) == 30


def test_an_id_that_looks_like_a_formula_makes_the_round_trip(fitted, tmp_path):
    table = loans(3).assign(**{"=id": ["=1+1", "@x", "plain"]})
    source = saved(tmp_path, table.to_csv(index=False))
    cli("encode", fitted[1], source, "--id", "=id", "--out", tmp_path / "z.csv")
    assert (tmp_path / "z.csv").read_text().startswith("'=id,")
    cli("predict", fitted[1], tmp_path / "z.csv", "--id", "=id", "--out", tmp_path / "y.parquet")
    assert sorted(pd.read_parquet(tmp_path / "y.parquet")["=id"]) == sorted(table["=id"])


@pytest.mark.parametrize(
    "written",
    [
        lambda table: table.assign(**{"Name; first": "Doe; J"}).to_csv(index=False),
        lambda table: "Loans | 2024 | export\n" + table.assign(tags="a|b|c").to_csv(index=False),
        lambda table: table.to_csv(index=False).replace(",", ",\t"),
    ],
)
def test_the_columns_that_are_read_settle_the_delimiter(written, tmp_path):
    table = loans(30)[["income", "height", "savings"]]
    found = read_table(saved(tmp_path, written(table)), use=lambda name: fold(name) in table)
    np.testing.assert_allclose(found[list(table)], table)


def test_memory_follows_the_columns_in_use(tmp_path, monkeypatch):
    """Scaled down: the limit is a megabyte, and the notes unpack to four."""
    monkeypatch.setattr(reader, "MAX_TEXT_BYTES", 1 << 20)
    table = loans(200).assign(note="x" * 20_000)
    table.to_parquet(tmp_path / "shared.parquet")
    notes = read_table(tmp_path / "shared.parquet")["note"]
    assert len(set(map(id, notes))) == 1
    table.to_parquet(tmp_path / "plain.parquet", use_dictionary=False)
    assert len(select(tmp_path / "plain.parquet", "sex", drop="note").rest) == 200
    for name in ("t.csv.gz", "t.csv.bz2", "t.csv.xz", "t.csv.zip"):
        table.to_csv(tmp_path / name)
    for name in ("plain.parquet", "t.csv.gz", "t.csv.bz2", "t.csv.xz", "t.csv.zip"):
        with pytest.raises(InputError, match="the limit is 1,048,576"):
            read_table(tmp_path / name)
    monkeypatch.setattr("infocensor.tables.delimited.CHUNK_BYTES", 1 << 20)
    chunks = list(reader.read_chunks(tmp_path / "t.csv.gz", use=lambda name: name != "note"))
    assert (len(chunks), chunks[0]["note"].dtype) == (4, bool)


def test_too_many_parquet_columns_are_refused_from_the_footer(tmp_path, monkeypatch):
    loans(3).to_parquet(tmp_path / "t.parquet")
    monkeypatch.setattr("infocensor.tables.formats.MAX_COLUMNS", 5)
    monkeypatch.setattr(pq.ParquetFile, "iter_batches", None)
    with pytest.raises(InputError, match="7 columns, and the limit is 5"):
        read_table(tmp_path / "t.parquet")


def test_fit_checks_its_output_before_it_trains(fitted, tmp_path):
    out = saved(tmp_path, "a file") / "model"
    result = cli("fit", fitted[0], "--target", "repaid", "--sensitive", "sex", "--out", out)
    assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
    assert f"{out} cannot be written" in result.stderr
    result = cli("encode", fitted[1], fitted[0], "--out", out / "z.csv")
    assert f"{out / 'z.csv'}: Not a directory" in result.stderr


def test_after_a_kill_while_replacing_a_model_the_old_one_is_restored(fitted, tmp_path):
    infocensor.load(fitted[1]).save(tmp_path / "model")
    script = (
        "import os, pathlib, sys; from infocensor.support.files import write_folder; "
        "pathlib.Path.replace = lambda *_: os.kill(os.getpid(), 9); "
        "write_folder(pathlib.Path(sys.argv[1]), {'model.json': b''})"
    )
    killed = subprocess.run([sys.executable, "-c", script, tmp_path / "model"])
    assert (killed.returncode, (tmp_path / "model").exists()) == (-signal.SIGKILL, False)
    (tmp_path / ".partial-0123abcd-model").mkdir()
    (busy := tmp_path / f".partial-0123abcd.{os.getpid()}-model").mkdir()
    assert infocensor.load(tmp_path / "model").record.target == "repaid"
    assert set(tmp_path.iterdir()) == {tmp_path / "model", busy}


WORDS = st.sampled_from(
    ["Malmö", "a, b", "x; y", 'say "hi"', "two\nlines", "a|b", "it's", "tab\there"]
)


@settings(max_examples=60)
@given(
    rows=st.lists(
        st.tuples(st.integers(-(10**8), 10**8), WORDS, st.integers(0, 99)), min_size=2, max_size=12
    ),
    delimiter=st.sampled_from(",;\t|"),
    marks=st.sampled_from([(".", ""), (".", ","), (",", ""), (",", "."), (",", "\u00a0")]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    title=st.sampled_from([[], [["Export of loans"]], [["Export", "", ""], []]]),
    packed=st.booleans(),
)
def test_a_table_in_any_dialect_reads_back(
    tmp_path_factory, rows, delimiter, marks, encoding, line_end, quoting, title, packed
):
    spelling = str.maketrans(dict(zip(".,", marks, strict=True)))
    cells = [
        [f"{cents / 100:,.2f}".translate(spelling), word, count] for cents, word, count in rows
    ]
    csv.writer(text := io.StringIO(), delimiter=delimiter, quoting=quoting).writerows(
        [*title, ["amount", "note", "count"], *cells]
    )
    content = text.getvalue().replace("\r\n", line_end).encode(encoding)
    path = saved(tmp_path_factory.mktemp("dialect"), gzip.compress(content) if packed else content)
    table = read_table(path, text=["note"])
    assert list(table.columns) == ["amount", "note", "count"]
    assert table.to_numpy().tolist() == [[cents / 100, word, count] for cents, word, count in rows]
