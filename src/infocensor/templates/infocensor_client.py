"""Runs client.onnx with ONNX Runtime and NumPy. Run this file to check it.

`encode_texts` also needs tokenizers, and `encode_images` Pillow.
"""

import json
import os
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

HERE = Path(__file__).parent
SESSION = onnxruntime.InferenceSession(HERE / "client.onnx")
INPUTS = json.loads((HERE / "inputs.json").read_bytes())
*COLUMNS, RANDOM = INPUTS["client"]
BATCH = 32


def _run(columns: Mapping[str, Any], random: Any) -> Any:
    feeds = {"random": np.array(random, np.uint8)}
    for port in COLUMNS:
        values = list(columns[port["name"]])
        if port["type"] == "string":
            feeds[port["name"]] = np.array(["" if v is None else str(v) for v in values], object)
        else:
            feeds[port["name"]] = np.array(values, port["type"])
    return SESSION.run(["z"], feeds)[0]


def encode(columns: Mapping[str, Any]) -> Any:
    """One release of each row. `columns` maps each input's name to its values, a row each."""
    rows, (width,) = len(columns[COLUMNS[0]["name"]]), RANDOM["shape"]
    # New bytes from the system's generator for every row. Never seed, reuse, log or send them.
    return _run(columns, np.frombuffer(os.urandom(rows * width), np.uint8).reshape(rows, width))


def tokenise(texts: Sequence[str]) -> Any:
    found = _tokenizer().encode_batch([INPUTS["prompt"] + text.strip() for text in texts])
    return np.where(
        [encoding.attention_mask for encoding in found], [encoding.ids for encoding in found], -1
    )


@cache
def _tokenizer() -> Any:
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(HERE / "tokenizer.json"))


def encode_texts(texts: Sequence[str]) -> Any:
    """For a model with a text backbone."""
    if isinstance(texts, str):
        raise TypeError("Give a list of texts, even for one.")
    batches = (texts[start : start + BATCH] for start in range(0, len(texts), BATCH))
    return np.concatenate([encode({"tokens": tokenise(batch)}) for batch in batches])


def encode_images(paths: Sequence[Any]) -> Any:
    """For a model that takes `pixels`."""
    from PIL import Image, ImageOps

    def pixels(path: Any) -> Any:
        with Image.open(path) as image:
            upright = ImageOps.exif_transpose(image).convert("RGB")
        return np.asarray(upright.resize(COLUMNS[0]["shape"][:2], Image.Resampling.BILINEAR))

    batches = (paths[start : start + BATCH] for start in range(0, len(paths), BATCH))
    return np.concatenate([encode({"pixels": list(map(pixels, batch))}) for batch in batches])


if __name__ == "__main__":
    check = json.loads((HERE / "port_check.json").read_bytes())
    released = _run(check["inputs"], check["inputs"]["random"])
    np.testing.assert_allclose(released, check["z"], check["tolerance"], check["tolerance"])
    if "texts" in check:
        np.testing.assert_array_equal(tokenise(check["texts"]), check["inputs"]["tokens"])
    print(f"client.onnx gives the expected releases for all {len(released)} rows.")
