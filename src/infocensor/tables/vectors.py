"""Reads the vector in one cell, in the forms that databases and query engines write."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from infocensor.support.errors import InputError
from infocensor.support.lazy import is_tensor
from infocensor.tables.frames import MAX_COLUMNS, as_array, check_size

SAVE_DENSE = (
    "Save each vector as a full list of numbers, with its zeros. In Python you can also pass a "
    "SciPy sparse matrix."
)

# The only key of an object that wraps a list: in Parquet from BigQuery and Hive, in Avro's JSON,
# and in exports of Vespa and Firestore.
_LIST_WRAPPERS = {"list", "bag", "array", "values", "value", "_values"}
# The only key of an object that states its value's type: in MongoDB, DynamoDB and Firestore.
_TYPE_TAGS = {
    *("$numberDouble", "$numberInt", "$numberLong", "$numberDecimal", "$oid", "$date", "$uuid"),
    *("L", "M", "N", "S", "BOOL"),
    *("arrayValue", "doubleValue", "integerValue", "stringValue", "booleanValue"),
}
_NULL_TAGS = {"NULL", "nullValue"}
_SPARK_FIELDS = {"type", "size", "indices", "values"}

# A list as Python, NumPy, torch or PostgreSQL print one.
_PRINTED = re.compile(
    r"\s*(?:\w+\()?[\[{]((?:[-+.,()\[\]\s\deE]|np\.[a-z]++|nan|inf)+)[\]}](?:.*\))?\s*"
)
# A binary vector as pgvector prints it. No ordinary number has so many digits.
_BITS = re.compile(r"\s*(?:[bB]'|0b)?([01](?:[ ,]?[01]){15,})'?\s*")
_ENTRY = re.compile(r"(?<![\w.])[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|inf)", re.I)


def is_array(cell: object) -> bool:
    """Returns whether the cell holds several values in order: a list, an array or a tensor."""
    if isinstance(cell, list | tuple) or hasattr(type(cell), "toarray"):
        return True
    return (isinstance(cell, np.ndarray) or is_tensor(cell)) and cell.ndim > 0


def unwrap(cell: Any) -> Any:
    """Returns the value inside a known wrapper. Any other cell comes back as it is."""
    if not isinstance(cell, Mapping):
        return cell
    if len(cell) == 1:
        ((key, value),) = cell.items()
        if key in _NULL_TAGS:
            return None
        if key in _TYPE_TAGS or (key in _LIST_WRAPPERS and (value is None or is_array(value))):
            return unwrap(value)
    if cell.get("__type__") == "__vector__":
        return cell.get("value")
    if is_array(cell.get("values")) and (
        cell.keys() <= _SPARK_FIELDS or cell.keys() == {"dimensions", "values"}
    ):
        return _dense_from_parts(cell)
    # JSON.stringify writes a typed array as an object with the keys 0, 1, 2 and so on.
    if "0" in cell and list(cell) == [str(position) for position in range(len(cell))]:
        return list(cell.values())
    return cell


def _dense_from_parts(cell: Mapping[str, Any]) -> Any:
    """Returns the full vector of an object such as Spark's {size, indices, values}."""
    indices, size = cell.get("indices", cell.get("dimensions")), cell.get("size")
    if not is_array(indices):
        return cell["values"]
    if size is None:
        raise InputError(f"it holds sparse vectors that do not state their size. {SAVE_DENSE}")
    check_size("its sparse vector", int(size), MAX_COLUMNS, "entries")
    positions, values = as_vector(indices), as_vector(cell["values"])
    if positions.shape != values.shape or not ((positions >= 0) & (positions < size)).all():
        raise InputError(f"its sparse vector's indices do not fit its values or size. {SAVE_DENSE}")
    dense = np.zeros(int(size))
    np.add.at(dense, positions.astype(int), values)
    return dense


def _entry(entry: Any) -> Any:
    """Returns a list's entry without wrappers such as {"element": 0.5}."""
    while isinstance(entry, Mapping) and len(entry) == 1:
        (entry,) = entry.values()
    return entry


def as_vector(cell: Any) -> np.ndarray:
    """Returns the cell's numbers as an array, or raises an error that says what it holds."""
    try:
        array = as_array(cell)
    except InputError:
        raise InputError("it holds lists of lists that differ in length.") from None
    if array.dtype.kind in "biuf":
        return array
    entries = [_entry(entry) for entry in array.ravel().tolist()]
    if any(isinstance(entry, Mapping) for entry in entries):
        raise InputError(
            "it holds lists of objects. Give each of their fields a column of its own. If they "
            f"are the entries of a sparse vector: {SAVE_DENSE}"
        )
    try:
        # This converts decimals, nulls, and numbers that JSON holds in quotes.
        return np.array(entries, float).reshape(array.shape)
    except (TypeError, ValueError):
        raise InputError(
            "it holds lists of tags, where a cell can have only one value. Give each tag a column "
            "of its own that says yes or no, as scikit-learn's MultiLabelBinarizer does."
        ) from None


def is_printed_vector(cell: object) -> bool:
    """Returns whether the cell is a text such as "[0.26, -0.78]", or a string of bits."""
    return isinstance(cell, str) and bool(_BITS.fullmatch(cell) or _PRINTED.fullmatch(cell))


def parse_printed_vector(text: str) -> np.ndarray:
    """Returns the numbers of a printed vector."""
    if bits := _BITS.fullmatch(text):
        return np.frombuffer(re.sub("[ ,]", "", bits[1]).encode(), np.uint8) - 48.0
    if re.search(r"\.\.\.[,\s]", text):
        raise InputError(
            "its vectors were printed with '...' for their middle, which is lost. Save them again "
            "as Parquet, or as lists with .tolist()."
        )
    if printed := _PRINTED.fullmatch(text):
        return np.array(_ENTRY.findall(printed[1]), float)
    raise InputError(
        "it holds a vector in other rows, but not in this one. If the vectors are bits, a "
        "spreadsheet may have dropped their leading zeros."
    )
