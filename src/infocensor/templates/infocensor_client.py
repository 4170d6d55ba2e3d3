"""A standalone client. Install requirements.txt, and run this file to check it.

Each `encode` function takes the same three options, and returns the same releases as
`infocensor encode` does with them:

- `key`: a backend's secret, or one person's own from `person_key`. By default INFOCENSOR_NOISE_KEY.
- `group`: a list of the person that each row belongs to. It is not needed with a person's own key.
  If several columns identify a person, each entry is a tuple of them.
- `ids`: a list of each row's id. With ids, a record that is sent again gets the same vector.
  Without them the noise is fresh each time.
"""

import datetime
import hashlib
import json
import os
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from infocensor.support.drift import drift_counts, drift_problem, is_lost
from infocensor.support.keys import (
    KEY_VARIABLE,
    MAKE_A_KEY,
    QUERY,
    id_text,
    key_bytes,
    key_for,
    noise_bytes,
    person_text,
    row_keys,
    turned,
)
from infocensor.support.pictures import framed, on_white

HERE = Path(__file__).parent
SESSION = onnxruntime.InferenceSession(HERE / "client.onnx")
INPUTS = json.loads((HERE / "inputs.json").read_bytes())
*COLUMNS, RANDOM = INPUTS["client"]
TABLE = {column["name"]: column for column in INPUTS.get("table", {}).get("columns", ())}
BATCH = 32
# As seconds this is in the year 5138. Any date after 1973 in milliseconds exceeds it.
MAX_SECONDS = 1e11

Feeds = dict[str, Any]


def _is_missing(value: Any) -> bool:
    return value is None or str(value).strip() in ("", "nan", "NaN", "NaT", "<NA>")


def _seconds(value: Any, name: str) -> float:
    """Returns a date as its seconds since 1970. One with no time zone is in UTC."""
    if isinstance(value, np.datetime64):
        return float((value - np.datetime64(0, "s")) / np.timedelta64(1, "s"))
    if isinstance(value, str | datetime.date):
        try:
            moment = datetime.datetime.fromisoformat(str(value).strip())
        except ValueError:
            raise ValueError(
                f"Write each date in '{name}' as 2024-01-31, or give a date."
            ) from None
        return (moment if moment.tzinfo else moment.replace(tzinfo=datetime.UTC)).timestamp()
    if abs(value) > MAX_SECONDS:
        raise ValueError(f"'{name}' takes dates, or seconds since 1970, and no smaller unit.")
    return float(value)


def _number(value: Any, column: Mapping[str, Any]) -> float:
    """Returns one cell of a column of numbers or dates, with NaN for a missing value."""
    name = column["name"]
    if isinstance(value, float | int) and not column.get("time"):
        return value
    if _is_missing(value) or (
        isinstance(value, str) and value.strip() in column.get("missing", ())
    ):
        return np.nan
    if column.get("time"):
        return _seconds(value, name)
    if isinstance(value, np.timedelta64):
        return float(value / np.timedelta64(1, "s"))
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if isinstance(value, str | bytes | np.datetime64 | datetime.date):
        # A text such as 1.234 is ambiguous: the point may mark decimals or thousands.
        raise ValueError(f"'{name}' takes numbers, and holds a {type(value).__name__}.")
    return float(value)


def _numbers(values: list[Any], port: Mapping[str, Any]) -> Any:
    """Returns a table's column of numbers, or of vectors, as the graph takes it."""
    column, shape = TABLE[port["columns"][0]], tuple(port["shape"])
    rows = np.full((len(values), *shape), np.nan)
    for row_number, value in enumerate(values):
        if not shape:
            rows[row_number] = _number(value, column)
        elif np.size(value) == shape[0]:
            entries = np.ravel(value)
            is_numeric = entries.dtype.kind in "biuf"
            rows[row_number] = (
                entries if is_numeric else [_number(entry, column) for entry in entries]
            )
        elif np.size(value) and not _is_missing(value):
            raise ValueError(f"Each row of '{port['name']}' must have {shape[0]:,} entries.")
    if np.isinf(rows).any():
        raise ValueError(f"'{port['name']}' holds an infinite value.")
    return rows


def _category(value: Any, name: str) -> str:
    """Returns one cell of a categorical column as text, with "" for a missing value."""
    if np.ndim(value) or isinstance(value, Mapping | set):
        raise ValueError(f"'{name}' takes one value in each row.")
    return "" if _is_missing(value) else str(value)


def _feeds(columns: Mapping[str, Any]) -> Feeds:
    """Converts the caller's columns to the arrays that the graph takes, by input name."""
    feeds = {}
    for port in COLUMNS:
        name = port["name"]
        values = list(columns[name])
        if port["type"] == "string":
            feeds[name] = np.array([_category(value, name) for value in values], object)
        else:
            feeds[name] = _numbers(values, port) if TABLE else np.array(values, port["type"])
    if len({len(values) for values in feeds.values()}) > 1:
        raise ValueError("Every column needs one value for each row.")
    return feeds


def _raw_columns(feeds: Feeds) -> dict[str, Any]:
    """Returns a table's values by raw column, with NaN for the numbers that mean no value."""
    raw = {}
    for port in COLUMNS:
        by_column = feeds[port["name"]].reshape(-1, len(port["columns"])).T
        for name, values in zip(port["columns"], by_column, strict=True):
            codes = TABLE[name].get("missing", ())
            if codes:
                is_code = [f"{value:.12g}" in codes for value in values]
                raw[name] = np.where(is_code, np.nan, values)
            else:
                raw[name] = values
    return raw


def _blank_rows(values: Any, column: Mapping[str, Any]) -> int:
    """Counts the values of a column that are missing, or are categories unknown to the model."""
    if column["kind"] == "numeric":
        return int(np.isnan(values).sum())
    # Outside ASCII, only the graph knows which spellings are the same.
    normalised = (" ".join(value.casefold().split()).removesuffix(".0") for value in values)
    return sum(value.isascii() and value not in column["categories"] for value in normalised)


def _check_inputs(feeds: Feeds, unusual: Collection[str], constant: Collection[str]) -> None:
    """Refuses inputs in another unit or from another embedder, and a column that is all blank."""
    profiles, raw = INPUTS.get("table", {}).get("magnitudes", []), {}
    if TABLE:
        raw = _raw_columns(feeds)
    elif profile := INPUTS.get("backbone", {}).get("magnitude"):
        (tensor,) = feeds.values()
        lengths = np.linalg.norm(tensor.reshape(len(tensor), -1).astype(float), axis=1)
        profiles, raw = [profile | {"name": COLUMNS[0]["name"]}], {profile["columns"][0]: lengths}
    for profile in profiles:
        rows = np.stack([raw[name] for name in profile["columns"]], axis=1)
        problem = drift_problem(profile, drift_counts(profile, rows))
        if problem and profile["name"] not in unusual:
            raise ValueError(f"{problem} If that is meant, pass unusual=['{profile['name']}'].")
    if not TABLE:
        return
    for port in COLUMNS:
        name = port["columns"][0]
        blank, variety = _blank_rows(raw[name], TABLE[name]), INPUTS["variety"].get(name, 1)
        if is_lost(blank, len(raw[name]), variety) and port["name"] not in constant:
            raise ValueError(
                f"'{port['name']}' is blank or unknown to the model in every row. If that is "
                f"meant, pass constant=['{port['name']}']."
            )


def _hashes(records: Sequence[bytes]) -> Any:
    """Returns each record's SHA-256, as a row of bytes."""
    return np.array([list(hashlib.sha256(record).digest()) for record in records], np.uint8)


@cache
def _content_session() -> Any:
    return onnxruntime.InferenceSession(HERE / "content.onnx")


def _contents(feeds: Feeds) -> Any:
    """Returns each row's content, from which its keyed noise is derived."""
    if "table" in INPUTS:
        return _content_session().run(None, feeds)[0]
    (rows,) = feeds.values()
    if "prompt" in INPUTS:
        raise ValueError("Keyed noise needs the texts themselves. Call encode_texts.")
    return _hashes([(row + 0).tobytes() for row in rows]) if "backbone" in INPUTS else rows


def _normalised_ids(values: Any, rows: int, name: str) -> list[str | None] | None:
    """Returns each row's id or person as normalised text, or None if none were given."""
    if values is None:
        return None
    if isinstance(values, str | bytes) or not hasattr(values, "__len__") or len(values) != rows:
        raise ValueError(f"Give {name} as a list, with one for each of the {rows} rows.")
    if name == "group" and INPUTS["group_columns"]:
        return [person_text(person, INPUTS["group_columns"]) for person in values]
    return list(map(id_text, values))


def _encode(
    rows: int,
    batch: Callable[[slice], tuple[Feeds, Callable[[], Any]]],
    id_prefix: str = "",
    *,
    key: str | bytes | None = None,
    group: Any = None,
    ids: Any = None,
) -> Any:
    """Returns the releases of `rows` rows, computed in batches.

    `batch` takes a slice of the rows, and returns their inputs for the graph and a function that
    computes their contents. `id_prefix` is put before each id when its noise is derived.
    """
    row_ids = _normalised_ids(ids, rows, "ids")
    if row_ids is not None:
        row_ids = [id_prefix + name if name else name for name in row_ids]
    (noise_size,) = RANDOM["shape"]
    keys = []
    if INPUTS["personal"] or (noise_size and row_ids is not None):
        if key is None:
            key = os.environ.get(KEY_VARIABLE)
        if key is None:
            raise ValueError(f"This needs a key. {MAKE_A_KEY}")
        people, personal = _normalised_ids(group, rows, "group"), INPUTS["personal"]
        keys = row_keys(key_bytes(key), INPUTS["model"], people, rows, personal=personal)
    elif key is not None and row_ids is None:
        raise ValueError("A key needs ids, or people with equal inputs would get equal releases.")
    parts = [np.zeros((0, SESSION.get_outputs()[0].shape[1]), np.float32)]
    for start in range(0, rows, BATCH):
        batch_rows = slice(start, min(start + BATCH, rows))
        feeds, contents = batch(batch_rows)
        count = batch_rows.stop - batch_rows.start
        # Never seed, reuse, log or send these bytes.
        random = os.urandom(count * noise_size)
        if noise_size and row_ids is not None:
            random = noise_bytes(
                keys[batch_rows], INPUTS["model"], contents(), row_ids[batch_rows], noise_size
            )
        feeds = feeds | {"random": np.frombuffer(random, np.uint8).reshape(count, noise_size)}
        parts.append(SESSION.run(None, feeds)[0])
    released = np.concatenate(parts)
    return turned(released, keys) if INPUTS["personal"] else released


def person_key(key: str | bytes, person: object) -> str:
    """Derives, on a backend, the key for one person's devices. It works for no one else."""
    return key_for(key, INPUTS["model"], person, INPUTS["group_columns"])


def encode(
    columns: Mapping[str, Any],
    *,
    unusual: Collection[str] = (),
    constant: Collection[str] = (),
    **options: Any,
) -> Any:
    """Returns one release of each row. `columns` maps each input's name to its values.

    `unusual` names the inputs whose unit or embedder is meant to differ from that in training, and
    `constant` those that are meant to be blank.
    """
    all_feeds = _feeds(columns)
    unusual = [unusual] if isinstance(unusual, str) else unusual
    constant = [constant] if isinstance(constant, str) else constant
    _check_inputs(all_feeds, unusual, constant)

    def batch(batch_rows: slice) -> tuple[Feeds, Callable[[], Any]]:
        feeds = {name: values[batch_rows] for name, values in all_feeds.items()}
        return feeds, lambda: _contents(feeds)

    return _encode(len(all_feeds[COLUMNS[0]["name"]]), batch, **options)


@cache
def _tokenizer() -> Any:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(HERE / "tokenizer.json"))
    # From tokenizers 1.0 on, a tokenizer must be compiled before it can encode.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def tokenise(texts: Sequence[str], prompt: str) -> Any:
    """Returns the token ids of each text after the prompt, padded with -1."""
    encodings = _tokenizer().encode_batch([prompt + text.strip() for text in texts])
    # A text that fits exactly looks the same as one that was cut, so it counts too.
    if any(sum(encoding.attention_mask) == INPUTS["max_length"] for encoding in encodings):
        if INPUTS["backbone"]["long_texts"] == "parts":
            raise ValueError("This model embeds a long text in parts. Use `infocensor encode`.")
        warnings.warn(f"A text is cut after {INPUTS['max_length']} tokens.", stacklevel=5)
    return np.where(
        [encoding.attention_mask for encoding in encodings],
        [encoding.ids for encoding in encodings],
        -1,
    )


def encode_texts(texts: Sequence[str], *, query: bool = False, **options: Any) -> Any:
    """Returns one release of each text. The backbone may have another prompt for a `query`.

    If the model has a target, a blank text gets a row of NaN, and so no prediction.
    """
    if isinstance(texts, str):
        raise TypeError("Give a list of texts, even for one.")
    stripped = [
        text.strip() if isinstance(text, str) else _category(text, "texts") for text in texts
    ]
    prompt = INPUTS["query_prompt" if query else "prompt"]

    def batch(batch_rows: slice) -> tuple[Feeds, Callable[[], Any]]:
        encoded = [text.encode(errors="replace") for text in stripped[batch_rows]]
        return _feeds({"tokens": tokenise(stripped[batch_rows], prompt)}), lambda: _hashes(encoded)

    # A text must get other noise as a query than as a document, or the noise would cancel.
    id_prefix = QUERY if prompt != INPUTS["prompt"] else ""
    released = _encode(len(stripped), batch, id_prefix, **options)
    if INPUTS["predicts"]:
        released[np.array([not text for text in stripped], bool)] = np.nan
    return released


def encode_images(paths: Sequence[Any], **options: Any) -> Any:
    """Returns one release of each image file, for a model whose input is `pixels`."""
    from PIL import Image

    def pixels(path: Any) -> Any:
        with Image.open(path) as image:
            return framed(on_white(image), **INPUTS["framing"])

    def batch(batch_rows: slice) -> tuple[Feeds, Callable[[], Any]]:
        feeds = _feeds({"pixels": map(pixels, list(paths)[batch_rows])})
        return feeds, lambda: _contents(feeds)

    return _encode(len(paths), batch, **options)


def check() -> str:
    """Raises an AssertionError unless this client gives the releases of port_check.json."""
    expected = json.loads((HERE / "port_check.json").read_bytes())
    columns, keyed = expected["inputs"], expected["keyed"]
    # The relative and the absolute tolerance.
    tolerances = [expected["tolerance"]] * 2
    feeds = _feeds(columns) | {"random": np.array(columns["random"], np.uint8)}
    np.testing.assert_allclose(SESSION.run(None, feeds)[0], expected["z"], *tolerances)
    options = {name: keyed[name] for name in ("key", "group", "ids")}
    if "texts" in expected:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tokens = tokenise(expected["texts"], INPUTS["prompt"])
            released = encode_texts(expected["texts"], **options)
        np.testing.assert_array_equal(tokens, columns["tokens"])
        first = options | {name: keyed[name][:1] for name in ("group", "ids")}
        query_release = encode_texts(expected["texts"][:1], query=True, **first)
        np.testing.assert_allclose(query_release, keyed["query"], *tolerances)
    else:
        # The generated rows are unusual on purpose, so the drift check is waived.
        profiles = INPUTS.get("table", {}).get("magnitudes", ())
        unusual_inputs = [*columns, *(profile["name"] for profile in profiles)]
        released = encode(columns, unusual=unusual_inputs, **options)
    np.testing.assert_allclose(released, keyed["z"], *tolerances)
    np.testing.assert_equal(person_key(keyed["key"], keyed["group"][0]), keyed["person_key"])
    return f"This client gives the expected releases for all {len(released)} rows."


if __name__ == "__main__":
    print(check())
