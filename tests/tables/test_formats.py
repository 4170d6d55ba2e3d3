"""Workbooks, arrays, shards and URLs, their limits, and what must leave as it came."""

import io
import json
import uuid
import zipfile
from decimal import Decimal

import fsspec
import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from generated import embeddings, table_model
from harness import cli, run

import infocensor
from infocensor import InputError
from infocensor.data.sources import read_source_table
from infocensor.support.text import markdown_cell
from infocensor.tables import reader
from infocensor.tables.reader import as_table, read_table
from infocensor.tables.selection import load_selection
from infocensor.tables.shards import source_name

TABLE = pd.DataFrame(
    {"x": np.arange(24) / 7, "zip": ["03736", "10115"] * 12, "s": ["f"] * 12 + ["m"] * 12}
)
LONG = [1_500_000_000_000_000_001 + 7 * row for row in range(24)]
UNSET = dict.fromkeys(["target", "group", "bins", "decimal"]) | {"drop": ()}


def same(found, wanted=TABLE):
    assert list(found) == list(wanted)
    assert found.to_numpy().tolist() == [pytest.approx(row) for row in wanted.to_numpy().tolist()]


def in_shards(folder, ending=".parquet", table=TABLE):
    folder.mkdir(exist_ok=True)
    for number in range(12):
        part, path = table[2 * number : 2 * number + 2], folder / f"part-{number}{ending}"
        if "json" in ending:
            part.to_json(path, orient="records", lines=True)
        else:
            writers = {".parquet": part.to_parquet, ".xlsx": part.to_excel}
            writers.get(ending, part.to_csv)(path, index=False)
    for stray in ("_SUCCESS", ".part-0.crc", "README.md", "~$part-0.xlsx"):
        (folder / stray).write_text("no table")
    return folder


@pytest.mark.parametrize("ending", [".parquet", ".csv.gz", ".jsonl", ".xlsx"])
def test_shards_are_one_table_in_a_folder_a_glob_or_an_archive(tmp_path, ending):
    folder = in_shards(tmp_path / "t [1]", ending)
    same(read_table(folder))
    same(read_source_table(folder, ()))
    same(read_table(folder.rename(tmp_path / "t") / f"part-*{ending}"))


def test_a_url_is_read_and_its_secrets_are_not_shown(tmp_path):
    store = f"memory://{uuid.uuid4().hex}"
    fsspec.filesystem("memory").put(str(in_shards(tmp_path / "t")), store, recursive=True)
    same(read_table(store))
    same(read_table(f"{store}/part-1?.parquet"), TABLE[20:])
    assert source_name("https://me:secret@host/t.csv?token=secret") == "https://host/t.csv"
    with pytest.raises(InputError, match="cannot be opened"):
        read_table("nowhere://t.csv")


def test_a_column_that_is_kept_in_the_names_of_folders_comes_back(tmp_path):
    TABLE.to_parquet(tmp_path / "t", partition_cols=["s"], index=False)
    same(read_table(tmp_path / "t"))


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        (
            "part-7.parquet",
            TABLE.drop(columns="zip").to_parquet,
            "part-7.parquet .* zip is in only",
        ),
        ("copy.csv", TABLE.to_csv, "mixes formats"),
        ("_delta_log/0.json", TABLE.to_json, "Delta table"),
    ],
)
def test_shards_that_are_not_one_table_are_refused_by_name(tmp_path, name, write, message):
    (in_shards(tmp_path) / name).parent.mkdir(exist_ok=True)
    write(tmp_path / name)
    with pytest.raises(InputError, match=message):
        read_table(tmp_path)


def test_shards_may_be_linked_empty_or_lack_every_vector(tmp_path):
    table, folder = embeddings(60)[["e", "s"]], tmp_path / "t [1]"
    for made in (folder, tmp_path / "real"):
        made.mkdir()
    table[:20].assign(e=None).to_parquet(folder / "a.parquet")
    table[20:][::-1].iloc[[0, *range(2, 40), 1]].to_parquet(tmp_path / "real/b.parquet")
    (folder / "more").symlink_to(tmp_path / "real")
    (folder / "z.parquet").touch()
    with pytest.warns(UserWarning, match="z.parquet"):
        found = read_table(folder / "**/*.parquet")
    assert found.filter(like="e_").count().tolist()[:24] == [40] * 24
    assert "e" not in found
    table_model(table[["e"]], "mean").save(tmp_path / "model")
    assert (
        "Wrote 60 rows"
        in cli("encode", tmp_path / "model", folder, "--out", tmp_path / "z.csv").stderr
    )


def test_no_record_is_taken_for_a_blank_line_a_header_or_a_total(tmp_path):
    notes = ["---", "a trip", "", "note", "total eclipse"]
    pd.DataFrame({"note": notes}).to_csv(path := tmp_path / "t.csv", index=False)
    assert read_table(path, text=["note"])["note"].fillna("").tolist() == notes
    TABLE.assign(zip=[*TABLE["zip"][1:], "Total Wine"])[["zip", "x"]].to_csv(path, index=False)
    assert len(read_table(path, text=["zip"])) == 24


@pytest.mark.parametrize("mark", ",\t")
def test_a_header_may_name_only_the_label(tmp_path, mark):
    TABLE[["x", "x", "s"]].to_csv(tmp_path / "t.csv", sep=mark, index=False, header=["", "", "s"])
    assert read_table(tmp_path / "t.csv", text=["s"]).shape == (24, 3)


def test_a_workbook_as_people_lay_it_out(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Ask me about this file"])
    sheet = book.create_sheet("data")
    for row in (["Our table"], [], list(TABLE), *TABLE.to_numpy().tolist(), ["Total"]):
        sheet.append([None, *row])
    sheet["XFD9000"].number_format = "0.0"
    book.save(path := tmp_path / "t.xlsx")
    with pytest.warns(UserWarning, match="is a total"):
        same(read_table(path, text=["s"]))
    book.copy_worksheet(sheet)
    book.save(path)
    with pytest.raises(InputError, match="sheets data, data Copy"):
        read_table(path, text=["s"])


@pytest.mark.parametrize("form", [np.float32, ">f8", np.asfortranarray])
def test_a_bare_matrix_is_the_models_one_vector(tmp_path, monkeypatch, form):
    monkeypatch.setattr("infocensor.tables.delimited.CHUNK_CELLS", 500)
    table = embeddings(60)[["e"]]
    model, matrix = table_model(table, "mean"), np.stack(table["e"])
    np.save(path := tmp_path / "e.npy", matrix.astype(form) if form == ">f8" else form(matrix))
    np.testing.assert_array_equal(model.encode(path), model.encode(table))
    with pytest.raises(InputError, match="25 entries, and had 24"):
        model.encode(np.hstack([matrix, matrix[:, :1]]))
    assert "np.savez" in cli("audit", path, "--sensitive", "s").stderr
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match="cut short"):
        read_table(path)


def test_size_limits_are_checked_before_any_row_is_parsed(tmp_path, monkeypatch):
    monkeypatch.setattr("infocensor.tables.formats.tidy_frame", None)
    monkeypatch.setattr("infocensor.tables.formats.text_chunks", lambda *_: None)
    wide = np.zeros((2, 20_001), np.uint8)
    pd.DataFrame({"z": list(wide)}).to_parquet(tmp_path / "wide.parquet")
    np.save(tmp_path / "wide.npy", wide)
    np.savez(tmp_path / "wide.npz", z=wide)
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match=r"20,001 columns.*the limit is 20,000"):
            read_table(path)
    monkeypatch.setattr(reader, "MAX_CELLS", 50)
    for ending in (".parquet", ".csv"):
        with pytest.raises(InputError, match="values or more, and the limit is 50"):
            read_table(in_shards(tmp_path / ending[1:], ending))
    with zipfile.ZipFile(tmp_path / "t.xlsx", "w", zipfile.ZIP_DEFLATED) as book:
        book.writestr("xl/workbook.xml", " " * 2000)
    monkeypatch.setattr("infocensor.tables.formats.MAX_WORKBOOK_BYTES", 1000)
    with pytest.raises(InputError, match="2,000 unpacked bytes"):
        read_table(tmp_path / "t.xlsx")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for release in ("mean", "sample"):
        table_model(TABLE[["x"]], release).save(folder / release)
    return folder


def with_ids(path, ids, kind=None):
    if path.suffix == ".parquet":
        pq.write_table(pa.table({"id": pa.array(ids, kind), "x": TABLE["x"]}), path)
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps({"id": name, "x": 1.5}) + "\n" for name in ids))
    else:
        path.write_text("id,x\n" + "".join(f"{name or ''},1.5\n" for name in ids))
    return path


@pytest.mark.parametrize(
    ("name", "ids", "kind"),
    [
        ("t.jsonl", [*LONG[:20], None, *LONG[21:]], None),
        ("t.jsonl", [*[None] * 12, *LONG[12:]], None),
        ("t.jsonl", [*LONG[:23], "u-1"], None),
        ("t.jsonl", [2**70 + row for row in range(24)], None),
        ("t.csv", [None, *LONG[1:]], None),
        ("t.csv", [*LONG[:23], 2**63], None),
        ("t.csv", ["0101010101010101", "1e5", "007", "NA"] * 6, None),
        ("t.parquet", [*LONG[:23], None], pa.int64()),
        ("t.parquet", [None, *range(2**64 - 23, 2**64)], pa.uint64()),
        ("t.parquet", [Decimal(10**row + 1) for row in range(24)], pa.decimal128(38)),
    ],
)
def test_an_id_leaves_as_it_came(models, tmp_path, monkeypatch, name, ids, kind):
    monkeypatch.setattr("infocensor.tables.delimited.CHUNK_CELLS", 10)
    monkeypatch.setattr("infocensor.tables.delimited.CHUNK_BYTES", 600)
    path, wanted = with_ids(tmp_path / name, ids, kind), [str(i or "") for i in ids]
    for out in (tmp_path / "z.parquet", tmp_path / "z.csv"):
        assert cli("encode", models / "mean", path, "--id", "id", "--out", out).exit_code == 0
        answers = cli("predict", models / "mean", out, "--id", "id").stdout
        assert sorted(line.partition(",")[0] for line in answers.splitlines()[1:]) == sorted(wanted)
    if None in ids:
        keyed = cli("encode", models / "sample", path, "--id", "id", "--out", tmp_path / "k.csv")
        assert f"row {ids.index(None) + 1} has no id" in keyed.stderr


@pytest.mark.parametrize(
    "ids", [np.array(LONG, float), np.arange(24, dtype="f4") + 2**25, ["1,23457E+11"] * 24]
)
def test_an_id_that_has_lost_digits_is_refused(models, ids):
    with pytest.raises(InputError, match=r"row 1: .* has lost digits"):
        infocensor.load(models / "mean").encode(TABLE.assign(id=ids), ids="id")
    with pytest.raises(InputError, match="has lost digits"):
        infocensor.audit(TABLE.assign(id=ids), "s", group="id")


def test_long_ids_stay_apart_across_shards_of_two_types(tmp_path):
    with_ids(tmp_path / "a.parquet", LONG, pa.int64())
    with_ids(tmp_path / "b.parquet", range(2**63, 2**63 + 24), pa.uint64())
    assert read_table(tmp_path, text=["id"])["id"].nunique() == 48


@pytest.mark.parametrize(
    ("cells", "kept"),
    [
        (range(24), False),
        ([*range(1, 13), *range(1, 13)], False),
        ([None] * 24, False),
        ([0] * 12 + [1] * 12, True),
        (np.arange(24) + 0.5 * (np.arange(24) > 11), True),
        ([*range(12), *range(100, 112)], True),
    ],
)
def test_of_columns_with_no_name_only_a_row_counter_goes(tmp_path, cells, kept):
    TABLE.set_axis(pd.Index(list(cells))).to_csv(tmp_path / "t.csv")
    assert ("Unnamed: 0" in read_table(tmp_path / "t.csv")) == kept
    assert ("Unnamed: 3" in as_table(TABLE.assign(**{"": list(cells)}))) == kept


def test_a_files_own_class_names_are_used(tmp_path):
    features = {"s": {"names": ["f", "m"], "_type": "ClassLabel"}, "x": {"dtype": "int64"}}
    noted = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.table({"x": range(24), "s": [1, 0, -1] * 8}, metadata=noted), tmp_path / "t")
    chosen = load_selection(tmp_path / "t", "s", **UNSET)
    assert (chosen.sensitive["s"].tolist(), chosen.unlabelled) == (["m", "f"] * 8, 8)


def test_any_name_prints_in_windows_1252(models, tmp_path):
    windows = {"PYTHONIOENCODING": "cp1252"}
    assert "\\u03bb" in run("infocensor", "fit", "--help", env=windows)
    pd.DataFrame({"年": ["😀"], "x": [1.5]}).to_csv(tmp_path / "t.csv", index=False)
    cli("encode", models / "mean", tmp_path / "t.csv", "--id", "年", "--out", tmp_path / "z.csv")
    answers = run(
        "infocensor", "predict", models / "mean", tmp_path / "z.csv", "--id", "年", env=windows
    )
    assert pd.read_csv(io.StringIO(answers))["年"].tolist() == ["😀"]


@pytest.mark.parametrize(
    "name",
    [
        "*a*",
        "__a__",
        "a_b",
        "~~a~~",
        "`a`",
        "# a",
        "a #",
        "> a",
        "- a",
        "&amp;",
        "![a](b)",
        "<b>",
        "a|b\\",
    ],
)
def test_a_name_stays_text_in_markdown(name):
    from markdown_it import MarkdownIt

    for line in (markdown_cell(name), f"### {markdown_cell(name)}"):
        _, inline, _ = MarkdownIt().enable("strikethrough").parse(line)
        assert [(token.type, token.content) for token in inline.children] == [("text", name)]
