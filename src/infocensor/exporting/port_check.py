"""The port check: generated rows and their releases, which every client must reproduce."""

import hashlib
from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image

from infocensor.data.backbone import Inputs
from infocensor.data.images import Framer, squashed
from infocensor.data.schema import InputFormat
from infocensor.exporting.client_graph import Port, example_inputs
from infocensor.exporting.texts import EXAMPLES, Tokeniser
from infocensor.serving.model import Model
from infocensor.serving.noise import keyed_noise
from infocensor.support.errors import InputError
from infocensor.support.keys import person_text, row_keys, turned
from infocensor.support.pictures import framed
from infocensor.support.randomness import normal_rows
from infocensor.tables.column_transforms import CategoricalColumn, NumericColumn

ROWS, KEY = 4, "a key for the port check alone"
# Pillow's codes for bilinear and bicubic resampling.
RESAMPLINGS = 2, 3
PEOPLE, IDS = ("7", "7", "Zoë", "u-2"), ("1", "2", "nöte", "1")


def _framer(layout: InputFormat) -> Framer:
    """Returns the function with which the model resizes and crops an image."""
    return layout.backbone.framer() if layout.backbone else squashed(layout.size)


def _picture(height: int, width: int) -> Image.Image:
    """Returns a reproducible image of random pixels."""
    return Image.fromarray(
        np.random.default_rng(0).integers(256, size=(height, width, 3), dtype="u1")
    )


def framing(layout: InputFormat) -> dict[str, Any]:
    """Searches for the arguments with which `framed` matches the model's own image processor."""
    pictures = _picture(47, 30), _picture(301, 400)
    expected = list(map(_framer(layout), pictures))
    side = len(expected[0])
    for edge, keep_aspect, resample in product(range(side, 2 * side), (False, True), RESAMPLINGS):
        arguments = {"side": side, "edge": edge, "keep_aspect": keep_aspect, "resample": resample}
        if all(
            np.array_equal(framed(p, side, edge, keep_aspect, resample), w)
            for p, w in zip(pictures, expected, strict=True)
        ):
            return arguments
    raise InputError("The backbone prepares images in a way that our clients cannot. Use `encode`.")


def _example_cells(
    column: NumericColumn | CategoricalColumn, rng: np.random.Generator
) -> list[Any]:
    """Returns four cells: a typical value, an unusual one, a missing one, and one more.

    The last is another typical number, or an unknown category.
    """
    if isinstance(column, NumericColumn):
        first, last = column.offset + column.scale * rng.random(2)
        values = np.array([first, column.offset + 20 * column.scale, np.nan, last])
        return list((values.round() if column.time else values).tolist())
    return [column.categories[0], f" {column.categories[-1].upper()} ", "", "something new"]


def _generate_inputs(
    layout: InputFormat, ports: Sequence[Port], rng: np.random.Generator
) -> tuple[dict[str, Any], Inputs]:
    """Generates rows, and returns them as the graph's inputs by name and as the encoder's."""
    if (backbone := layout.backbone) and backbone.kind == "text":
        # A client refuses a long text that the model would embed in parts.
        texts = [
            text.strip()[: 40 if backbone.long_texts == "parts" else None] for text in EXAMPLES
        ]
        graph_inputs = {ports[0].name: Tokeniser(backbone)(texts), "texts": texts}
        return graph_inputs, backbone.embed(texts, ROWS)
    if backbone:
        size, high = (ROWS, *backbone.shape), 256 if backbone.dtype == "uint8" else 2
        drawn = rng.random(size) if backbone.dtype == "float32" else rng.integers(high, size=size)
        rows = torch.from_numpy(drawn.astype(backbone.dtype))
        return {ports[0].name: rows.tolist()}, backbone.embed(rows, ROWS)
    if layout.table is None:
        example = example_inputs(layout)
        low, high = (0, 256) if layout.kind == "image" else (1, layout.size)
        values = rng.integers(low, high, (ROWS, *example.shape[1:]))
        if layout.kind == "tokens":
            values[1:, max(1, values.shape[1] // 2) :] = 0
        rows = torch.from_numpy(values).to(example.dtype)
        return {ports[0].name: values.tolist()}, Inputs(rows, rows)
    frame = pd.DataFrame(
        {c.name: _example_cells(c, rng) for c in layout.table.columns if c.features()}
    )
    cells = frame.astype(object).where(frame.notna(), None)
    graph_inputs = {
        port.name: cells[list(port.columns)]
        .to_numpy()
        .reshape(ROWS, *map(int, port.shape))
        .tolist()
        for port in ports
    }
    # The graph takes a date as its seconds, and Python takes the date itself.
    for name in (c.name for c in layout.table.columns if c.kind == "numeric" and c.time):
        frame[name] = frame[name].to_numpy().astype("datetime64[s]")
    rows = torch.from_numpy(layout.table.apply(frame, "the generated rows"))
    return graph_inputs, Inputs(rows, rows)


def port_check(model: Model, ports: Sequence[Port]) -> dict[str, Any]:
    """Returns the content of port_check.json.

    The expected outputs come from the Python model, not from the ONNX graph. A null among the
    inputs stands for NaN.
    """
    rng = np.random.default_rng(0)
    graph_inputs, (inputs, contents) = _generate_inputs(model.record.inputs, ports[:-1], rng)
    random = rng.integers(256, size=(ROWS, int(ports[-1].shape[0])), dtype=np.uint8)
    released = model.sent(inputs, lambda _, dim, __: normal_rows(random.tobytes(), dim)).once()
    texts = {}
    if model.record.inputs.backbone and "texts" in graph_inputs:
        texts["texts"] = graph_inputs.pop("texts")
    # A deep network's rounding differs more between runtimes.
    tolerance = 1e-3 if model.record.inputs.backbone else 1e-5
    check: dict[str, Any] = {
        "inputs": graph_inputs | {ports[-1].name: random.tolist()},
        "z": released.tolist(),
    }
    parts = len(model.record.group_columns)
    people = [(person,) * parts if parts else person for person in PEOPLE]
    owners = list(map(person_text, people))
    keys = row_keys(KEY.encode(), model.encoder_hash, owners, ROWS, personal=True)
    sent = model.release(inputs, keyed_noise(keys, model.encoder_hash), IDS, contents)
    keyed: dict[str, Any] = {
        "key": KEY,
        "group": people,
        "ids": IDS,
        "person_key": keys[0].decode(),
    }
    keyed["z"] = (turned(sent, keys) if model.record.personal else sent).tolist()
    if ports[0].name == "pixels":
        picture = _picture(23, 37)
        data = np.asarray(picture.convert("RGBA")).ravel().tolist()
        digest = hashlib.sha256(_framer(model.record.inputs)(picture).tobytes()).hexdigest()
        check["picture"] = {"height": 23, "width": 37, "data": data, "sha256": digest}
    if texts:
        query = {str(model.record.inputs.column): texts["texts"][:1]}
        options: Any = {"ids": IDS[:1], "group": people[:1], "noise_key": KEY, "accept_leak": True}
        keyed["query"] = model.encode(query, query=True, **options).tolist()
    return check | texts | {"keyed": keyed, "tolerance": tolerance}
