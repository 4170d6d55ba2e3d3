import gzip
import zipfile

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from infocensor import InputError
from infocensor.tables import reader
from infocensor.tables.reader import read_table
from infocensor.tables.selection import load_selection
from infocensor.tables.transform import TableTransform
from infocensor.tables.values import to_numbers
from infocensor.tables.writer import write_chunks

ROWS = [["x", "y", "town"], ["1.5", "-1234.25", "Malmö"], ["0.25", "3", "São Paulo"]] + [
    ["2", "4.5", "Malmö"]
] * 4
CLEAN = "".join(",".join(row) + "\n" for row in ROWS)
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
LINES = CLEAN.splitlines(keepends=True)

SAVED = {
    "semicolons and decimal commas": SEMICOLONS.encode(),
    "thousands points": SEMICOLONS.replace("1234", "1.234").encode(),
    "thousands commas": CLEAN.replace("-1234.25", '"-1,234.25"').encode(),
    "quoted decimal commas": "".join(
        ",".join(f'"{c.replace(".", ",")}"' for c in row) + "\n" for row in ROWS
    ).encode(),
    "tabs": CLEAN.replace(",", "\t").encode(),
    "spaces after commas": CLEAN.replace(",", ", ").encode(),
    "unicode minus": CLEAN.replace("-", "−").encode(),
    "full-width digits": CLEAN.replace("1.5", "１．５").encode(),
    "bom": CLEAN.encode("utf-8-sig"),
    "windows": SEMICOLONS.replace("\n", "\r\n").encode("cp1252"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "old mac": CLEAN.replace("\n", "\r").encode(),
    "title": f"Towns, exported today\n\n{CLEAN}".encode(),
    "padded title": f"Towns;;\n;;\n{SEMICOLONS}".encode(),
    "excel's hint": f"sep=;\n{SEMICOLONS}".encode(),
    "blank rows": ("\n" + CLEAN.replace("\n", "\n,,\n\n")).encode(),
    "empty last column": CLEAN.replace("\n", ",\n").encode(),
    "pandas index": "".join(
        f"{i - 1 if i else ''},{line}" for i, line in enumerate(LINES)
    ).encode(),
    "index saved twice": "".join(
        f"{i - 1 if i else 'Unnamed: 0'},{line}" for i, line in enumerate(LINES)
    ).encode(),
    "r index": (LINES[0] + "".join(f"{i},{line}" for i, line in enumerate(LINES[1:]))).encode(),
    "repeated header": "".join([*LINES[:3], LINES[0], *LINES[3:]]).encode(),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
}


def select(path, **options):
    defaults = {"target": None, "group": None, "drop": (), "bins": None, "decimal": None}
    return load_selection(path, options.pop("sensitive", "s"), **defaults | options)


def saved(tmp_path, content, name="table.csv"):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return tmp_path / name


@pytest.mark.parametrize("form", SAVED)
@pytest.mark.parametrize("text", [(), ("town",)])
def test_files_as_people_save_them_give_the_clean_table(tmp_path, form, text):
    table = read_table(saved(tmp_path, SAVED[form]), text=text)
    assert list(table.columns) == ROWS[0]
    assert table.to_numpy().tolist() == [[float(x), float(y), town] for x, y, town in ROWS[1:]]


def test_a_windows_character_far_into_the_file(tmp_path):
    content = "x,town\n" + "1,Porto\n" * 200_000 + "2,Malmö\n"
    assert read_table(saved(tmp_path, content.encode("cp1252")))["town"].iloc[-1] == "Malmö"


@pytest.mark.parametrize("size", [101, 102, 103])
def test_past_the_bytes_that_determine_the_encoding_nothing_is_misread(tmp_path, monkeypatch, size):
    monkeypatch.setattr("infocensor.tables.delimited.ENCODING_BYTES", size)
    accents = saved(tmp_path, ("x,town\n" + "1,öööö\n" * 50).encode())
    assert set(read_table(accents)["town"]) == {"öööö"}
    late = saved(tmp_path, ("x,town\n" + "1,Porto\n" * 50 + "2,Malmö\n").encode("cp1252"))
    with pytest.raises(InputError, match=r"mixes encodings.*as UTF-8"):
        read_table(late)


@given(
    st.lists(st.integers(-(10**10), 10**10), min_size=1, max_size=5),
    st.sampled_from([".,", ",.", ", ", ".'"]),
)
def test_any_locales_numbers_read_back(cents, marks):
    typed = [f"{value / 100:,.2f}".translate(str.maketrans(".,", marks)) for value in cents]
    assert to_numbers(pd.Series(typed), None, "test").tolist() == pytest.approx(
        [c / 100 for c in cents]
    )


def test_an_ambiguous_number_is_refused_with_both_interpretations(tmp_path):
    path = saved(tmp_path, "x;s\n1,234;a\n5,678;b\n")
    with pytest.raises(InputError, match=r"row 1, column 'x': '1,234' may mean 1\.234 or 1234"):
        read_table(path)
    assert read_table(path, decimal=",")["x"].tolist() == [1.234, 5.678]
    assert read_table(path, decimal=".")["x"].tolist() == [1234, 5678]


def test_a_point_is_ambiguous_only_beside_semicolons(tmp_path):
    with pytest.raises(InputError, match=r"'1\.234' may mean 1\.234 or 1234"):
        read_table(saved(tmp_path, "a;b\n1.234;1\n2.500;2\n"))
    for content, first in (
        ("a;b\n1.234;0,5\n", 1234),
        ("a;b\n1.234;0.5\n", 1.234),
        ('a,b\n1.234,"1,2"\n', 1.234),
    ):
        assert read_table(saved(tmp_path, content))["a"].tolist() == [first]


@pytest.mark.parametrize(
    ("content", "text", "rows"),
    [
        ("n,os\n" + "1,Windows; v1\n" * 20, (), [[1, "Windows; v1"]] * 20),
        ("n,bp\n" + "1,120|80\n" * 20, (), [[1, "120|80"]] * 20),
        ("text\nhello, world\nfoo, bar\n", ("text",), [["hello, world"], ["foo, bar"]]),
        ("0,1\n5,6\n", (), [[5, 6]]),
        (
            'n\tsize\n1\t5" pipe, long\n2\tsay "hi" now\n',
            (),
            [[1, '5" pipe, long'], [2, 'say "hi" now']],
        ),
        ("n;text\n" + '1;"a, b\nc, d\ne"\n' * 100, ("text",), [[1, "a, b\nc, d\ne"]] * 100),
        ("a,b\n1,2\nNA,NA\n,\n3,4\n", (), [[1, 2], [-1, -1], [3, 4]]),
    ],
    ids=range(7),
)
def test_awkward_but_valid_files(tmp_path, content, text, rows):
    assert read_table(saved(tmp_path, content), text=text).fillna(-1).to_numpy().tolist() == rows


def test_a_large_parquet_keeps_its_index_and_its_odd_columns_can_be_dropped(tmp_path, monkeypatch):
    monkeypatch.setattr("infocensor.tables.delimited.CHUNK_CELLS", 20)
    table = pd.DataFrame(
        {"tags": [["a"], [], ["a", "b"]] * 4, "meta": [{"k": 1}] * 12, "s": np.float16([0, 1] * 6)}
    )
    table.set_axis(pd.RangeIndex(100, 112, name="id")).to_parquet(tmp_path / "t.parquet")
    chosen = select(tmp_path / "t.parquet", drop=["tags", "meta"])
    assert chosen.rest.to_dict("list") == {"id": list(range(100, 112))}


def test_a_label_given_as_a_series_leaves_the_features():
    table = pd.DataFrame({"x": range(8), "y": [0, 1] * 4, "s": range(8)})
    assert list(select(table, target=table["y"], bins={"s": np.int64(2)}).rest) == ["x"]


def test_binary_formats_give_the_same_columns(tmp_path):
    matrix, secret = np.arange(12.0).reshape(4, 3), np.array(["a", "b", "a", "b"])
    pd.DataFrame({"z": list(matrix), "s": secret}, index=[4, 5, 6, 7]).to_parquet(
        tmp_path / "list.parquet"
    )
    np.savez(tmp_path / "arrays.npz", z=matrix, s=secret)
    with zipfile.ZipFile(tmp_path / "table.zip", "w") as archive:
        archive.writestr("table.csv", read_table(tmp_path / "arrays.npz").to_csv())
    for name in ("list.parquet", "arrays.npz", "table.zip"):
        chosen = select(tmp_path / name)
        assert list(chosen.rest.columns) == ["z_0", "z_1", "z_2"]
        assert chosen.rest.to_numpy().tolist() == matrix.tolist()
        assert select(tmp_path / name, drop="z").rest.shape == (4, 0)


def test_labels_forgive_case_spaces_and_missing_values(tmp_path):
    typed = ["Male", "male ", " MALE", "Male", "Female", "FEMALE", "Female", "", "NA", "?", "n/a"]
    path = saved(
        tmp_path,
        "x, S ,grade\n"
        + "".join(f"1,{s},{('1', '2.0', '1.0', '2')[i % 4]}\n" for i, s in enumerate(typed)),
    )
    chosen = select(path, target="grade")
    assert chosen.sensitive["S"].tolist() == ["Male"] * 4 + ["Female"] * 3
    assert sorted(set(chosen.target)) == ["1", "2"]
    assert chosen.unlabelled == 4


@pytest.mark.parametrize(
    ("bins", "counts"),
    [
        (2, {"under 50": 50, "50 or more": 50}),
        ([18, 65], {"under 18": 18, "18 to under 65": 47, "65 or more": 35}),
    ],
)
def test_a_numeric_attribute_is_binned_on_request(bins, counts):
    table = pd.DataFrame({"x": 0, "s": [*range(100), np.nan]})
    assert select(table, bins={"s": bins}).sensitive["s"].value_counts().to_dict() == counts


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("", "t.csv", "is empty"),
        ("x,s\n", "t.csv", "no rows"),
        ("1,2\n3,4\n", "t.csv", "no header row"),
        ("x,x,s\n1,2,a\n", "t.csv", "2 columns named 'x'"),
        ("x,s\n1,a\n2,b\n3,a,7\n4,b\n", "t.csv", "malformed row.*line 4"),
        ('x,s\n1,a\n2,"b\n3,a\n', "t.csv", "malformed row"),
        ("x,ss\n1,a\n", "t.csv", "no column 's'. Did you mean 'ss'"),
        ("x,s\n1,a\n2,A\n", "t.csv", "has 1 class"),
        ("x,s\n1,a\n2,b\n3,c\n", "t.csv", "an id or a measurement"),
        (bytes(range(256)) * 4, "t.csv", "not a text file"),
        (b"PAR1 cut short", "t.parquet", "damaged"),
        (b"not numpy", "t.npz", "damaged"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-20], "t.csv.gz", "damaged"),
    ],
)
def test_unusable_files_get_a_message_that_names_them(tmp_path, content, name, message):
    with pytest.raises(InputError, match=message) as raised:
        select(saved(tmp_path, content, name))
    assert name in str(raised.value)


def test_pickled_arrays_and_ragged_lists_are_refused(tmp_path):
    np.savez(tmp_path / "t.npz", s=np.array([{}, {}]))
    with pytest.raises(InputError, match="never unpickled"):
        read_table(tmp_path / "t.npz")
    pd.DataFrame({"z": [[1.0, 2], [1, 2], [3]]}).to_parquet(tmp_path / "t.parquet")
    with pytest.raises(InputError, match="row 3"):
        read_table(tmp_path / "t.parquet")


def test_oversized_files_are_refused_before_they_are_parsed(tmp_path, monkeypatch):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(reader.MAX_TEXT_BYTES + 1)
    pd.DataFrame({"z": [[1.0] * 50] * 3}).to_parquet(tmp_path / "t.parquet")
    monkeypatch.setattr(reader, "MAX_CELLS", 100)
    monkeypatch.setattr("infocensor.tables.formats.tidy_frame", None)
    for name in ("huge.csv", "t.parquet"):
        with pytest.raises(InputError, match="the limit is"):
            read_table(tmp_path / name)


def test_preprocessing_is_fitted_once_and_copes_with_missing_values_and_new_categories():
    training = pd.DataFrame({"n": [1, 3, 2, 2, np.nan], "c": ["a", "A ", "b", "b", None]})
    training = pd.concat([training] * 10, ignore_index=True).fillna({"c": "rare"}, limit=9)
    fitted = TableTransform.fit(training, "t")
    transform = TableTransform.model_validate_json(fitted.model_dump_json())
    assert transform.features() == ["n", "n=(missing)", "c=a", "c=b"]
    later = pd.DataFrame({"C": ["B", "new", None], "extra": 0, "n": [3, np.nan, 1e9]})
    np.testing.assert_allclose(
        transform.apply(later, "t"), [[2**0.5, 0, 0, 1], [0, 1, 0, 0], [10, 0, 0, 0]], rtol=1e-6
    )


def test_one_typing_error_in_a_numeric_column_is_reported():
    with pytest.raises(InputError, match="row 50, column 'n': '1O' is not a number"):
        TableTransform.fit(pd.DataFrame({"n": [*map(str, range(50)), "1O"]}), "t")


def test_text_written_for_spreadsheets_stays_text(tmp_path):
    table = pd.DataFrame({"=id": ["=1+1", "@cmd", "-x", "-5", "plain", None], "z": -1.5})
    write_chunks(iter([table.iloc[:2].copy(), table.iloc[2:].copy()]), tmp_path / "out.csv")
    ids = ["'=1+1", "'@cmd", "'-x", "-5", "plain", ""]
    assert (tmp_path / "out.csv").read_text().splitlines() == [
        "'=id,z",
        *(f"{i},-1.5" for i in ids),
    ]
