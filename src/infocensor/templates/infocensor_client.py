"""A whole client. Install requirements.txt, and run this file to check it.

Each `encode` takes the same three options, and sends what `infocensor encode` would with them:

- `key`: a backend's secret, or one person's own from `person_key`. By default INFOCENSOR_NOISE_KEY.
- `group`: a list that says whose each row is. A person's own key needs none.
- `ids`: one for each row. With them a resend is the same vector, and without them noise is fresh.
"""

import hashlib
import json
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from infocensor.support.keys import (
    KEY_VARIABLE,
    MAKE_A_KEY,
    QUERY,
    id_text,
    key_bytes,
    key_for,
    noise_bytes,
    row_keys,
    turned,
)
from infocensor.support.pictures import framed, on_white

HERE = Path(__file__).parent
SESSION = onnxruntime.InferenceSession(HERE / "client.onnx")
INPUTS = json.loads((HERE / "inputs.json").read_bytes())
*COLUMNS, RANDOM = INPUTS["client"]
BATCH = 32

Feeds = dict[str, Any]


def _feeds(columns: Mapping[str, Any]) -> Feeds:
    feeds = {}
    for port in COLUMNS:
        values = list(columns[port["name"]])
        if port["type"] == "string":
            feeds[port["name"]] = np.array(["" if v is None else str(v) for v in values], object)
        else:
            feeds[port["name"]] = np.array(values, port["type"])
            if "table" in INPUTS:
                feeds[port["name"]] = feeds[port["name"]].reshape(len(values), *port["shape"])
    return feeds


def _hashes(records: Sequence[bytes]) -> Any:
    return np.array([list(hashlib.sha256(record).digest()) for record in records], np.uint8)


@cache
def _content_session() -> Any:
    return onnxruntime.InferenceSession(HERE / "content.onnx")


def _contents(feeds: Feeds) -> Any:
    """What tells one record from another."""
    if "table" in INPUTS:
        return _content_session().run(None, feeds)[0]
    (rows,) = feeds.values()
    if "prompt" in INPUTS:
        raise ValueError("Keyed noise needs the texts themselves. Call encode_texts.")
    return _hashes([(row + 0).tobytes() for row in rows]) if "backbone" in INPUTS else rows


def _each(given: Any, rows: int, name: str) -> list[str | None] | None:
    if given is None:
        return None
    if np.ndim(given) != 1 or len(given) != rows:
        raise ValueError(f"Give {name} as a list, with one for each of the {rows} rows.")
    return list(map(id_text, given))


def _encode(
    rows: int,
    batch: Callable[[slice], tuple[Feeds, Callable[[], Any]]],
    mark: str = "",
    *,
    key: str | bytes | None = None,
    group: Any = None,
    ids: Any = None,
) -> Any:
    """`batch` gives some rows' feeds, and what works out their contents. `mark` precedes an id."""
    names, (width,), secrets = _each(ids, rows, "ids"), RANDOM["shape"], []
    names = names and [name and mark + name for name in names]
    if INPUTS["personal"] or (width and names is not None):
        if (key := os.environ.get(KEY_VARIABLE) if key is None else key) is None:
            raise ValueError(f"This needs a key. {MAKE_A_KEY}")
        people, personal = _each(group, rows, "group"), INPUTS["personal"]
        secrets = row_keys(key_bytes(key), INPUTS["model"], people, rows, personal=personal)
    elif key is not None and names is None:
        raise ValueError("A key needs ids, or people with equal inputs would get equal releases.")
    parts = [np.zeros((0, SESSION.get_outputs()[0].shape[1]), np.float32)]
    for some in (slice(start, min(start + BATCH, rows)) for start in range(0, rows, BATCH)):
        (feeds, contents), count = batch(some), some.stop - some.start
        # Never seed, reuse, log or send these bytes.
        random = os.urandom(count * width)
        if width and names is not None:
            random = noise_bytes(secrets[some], INPUTS["model"], contents(), names[some], width)
        feeds = feeds | {"random": np.frombuffer(random, np.uint8).reshape(count, width)}
        parts.append(SESSION.run(None, feeds)[0])
    released = np.concatenate(parts)
    return turned(released, secrets) if INPUTS["personal"] else released


def person_key(key: str | bytes, person: object) -> str:
    """For a backend: the key that this person's devices get. It is of no use for anyone else."""
    return key_for(key, INPUTS["model"], person)


def encode(columns: Mapping[str, Any], **options: Any) -> Any:
    """One release of each row. `columns` maps each input's name to its values, a row each."""
    whole = _feeds(columns)

    def batch(some: slice) -> tuple[Feeds, Callable[[], Any]]:
        feeds = {name: values[some] for name, values in whole.items()}
        return feeds, lambda: _contents(feeds)

    return _encode(len(whole[COLUMNS[0]["name"]]), batch, **options)


@cache
def _tokenizer() -> Any:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(HERE / "tokenizer.json"))
    # From version 1.0, only a compiled one encodes.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def tokenise(texts: Sequence[str], prompt: str) -> Any:
    found = _tokenizer().encode_batch([prompt + text.strip() for text in texts])
    # A text that just fits counts too.
    if any(sum(encoding.attention_mask) == INPUTS["max_length"] for encoding in found):
        if INPUTS["backbone"]["long_texts"] == "parts":
            raise ValueError("This model embeds a long text in parts. Use `infocensor encode`.")
        warnings.warn(f"A text is cut after {INPUTS['max_length']} tokens.", stacklevel=5)
    return np.where(
        [encoding.attention_mask for encoding in found], [encoding.ids for encoding in found], -1
    )


def encode_texts(texts: Sequence[str], *, query: bool = False, **options: Any) -> Any:
    """For a model with a text backbone, which may have another prompt for a `query`."""
    if isinstance(texts, str):
        raise TypeError("Give a list of texts, even for one.")
    stripped = [text.strip() for text in texts]
    prompt = INPUTS["query_prompt" if query else "prompt"]

    def batch(some: slice) -> tuple[Feeds, Callable[[], Any]]:
        spelt = [text.encode(errors="replace") for text in stripped[some]]
        return _feeds({"tokens": tokenise(stripped[some], prompt)}), lambda: _hashes(spelt)

    return _encode(len(stripped), batch, QUERY * (prompt != INPUTS["prompt"]), **options)


def encode_images(paths: Sequence[Any], **options: Any) -> Any:
    """For a model that takes `pixels`."""
    from PIL import Image

    def pixels(path: Any) -> Any:
        with Image.open(path) as image:
            return framed(on_white(image), **INPUTS["framing"])

    def batch(some: slice) -> tuple[Feeds, Callable[[], Any]]:
        feeds = _feeds({"pixels": map(pixels, list(paths)[some])})
        return feeds, lambda: _contents(feeds)

    return _encode(len(paths), batch, **options)


def check() -> str:
    """Raises an AssertionError unless this client gives the releases of port_check.json."""
    expected = json.loads((HERE / "port_check.json").read_bytes())
    columns, keyed, within = expected["inputs"], expected["keyed"], [expected["tolerance"]] * 2
    feeds = _feeds(columns) | {"random": np.array(columns["random"], np.uint8)}
    np.testing.assert_allclose(SESSION.run(None, feeds)[0], expected["z"], *within)
    options = {name: keyed[name] for name in ("key", "group", "ids")}
    if "texts" in expected:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tokens = tokenise(expected["texts"], INPUTS["prompt"])
            released = encode_texts(expected["texts"], **options)
        np.testing.assert_array_equal(tokens, columns["tokens"])
        first = options | {name: keyed[name][:1] for name in ("group", "ids")}
        asked = encode_texts(expected["texts"][:1], query=True, **first)
        np.testing.assert_allclose(asked, keyed["query"], *within)
    else:
        released = encode(columns, **options)
    np.testing.assert_allclose(released, keyed["z"], *within)
    np.testing.assert_equal(person_key(keyed["key"], keyed["group"][0]), keyed["person_key"])
    return f"This client gives the expected releases for all {len(released)} rows."


if __name__ == "__main__":
    print(check())
