"""Generated rows with their releases, which a client in any language must reproduce."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch

from infocensor.data.backbone import Inputs
from infocensor.data.schema import InputFormat
from infocensor.exporting.client_graph import Port, example_inputs
from infocensor.exporting.texts import EXAMPLES, Tokeniser
from infocensor.serving.model import Model
from infocensor.serving.noise import keyed_noise
from infocensor.support.keys import row_keys, turned
from infocensor.support.randomness import normal_rows
from infocensor.tables.transform import CategoricalColumn, NumericColumn, TableTransform

ROWS, KEY = 4, "a key for the port check alone"
PEOPLE, IDS = ("7", "7", "Zoë", "u-2"), ("1", "2", "nöte", "1")


def _cells(column: NumericColumn | CategoricalColumn, rng: np.random.Generator) -> list[Any]:
    """A usual value, an odd one, a gap and another usual one."""
    if isinstance(column, NumericColumn):
        first, last = column.offset + column.scale * rng.random(2)
        return [first, column.offset + 20 * column.scale, np.nan, last]
    return [column.categories[0], f" {column.categories[-1].upper()} ", "", "something new"]


def _generated(
    layout: InputFormat, ports: Sequence[Port], rng: np.random.Generator
) -> tuple[dict[str, Any], Inputs]:
    """The graph's inputs by name, and the encoder's."""
    if (backbone := layout.backbone) and backbone.kind == "text":
        texts = [text.strip() for text in EXAMPLES]
        given = {ports[0].name: Tokeniser(backbone)(texts), "texts": texts}
        return given, backbone.embed(texts, ROWS)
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
    frame = pd.DataFrame({c.name: _cells(c, rng) for c in layout.table.columns if c.features()})
    cells = frame.astype(object).where(frame.notna(), None)
    given = {
        port.name: cells[list(port.columns)]
        .to_numpy()
        .reshape(ROWS, *map(int, port.shape))
        .tolist()
        for port in ports
    }
    # The graph takes a date as its seconds, which are a number like any other.
    columns = [
        c.model_copy(update={"time": None}) if c.kind == "numeric" else c
        for c in layout.table.columns
    ]
    rows = torch.from_numpy(
        TableTransform(columns=tuple(columns)).apply(frame, "the generated rows")
    )
    return given, Inputs(rows, rows)


def port_check(model: Model, ports: Sequence[Port]) -> dict[str, Any]:
    """The outputs are Python's own, not the graph's. A null among the inputs is NaN."""
    rng = np.random.default_rng(0)
    given, (inputs, contents) = _generated(model.record.inputs, ports[:-1], rng)
    random = rng.integers(256, size=(ROWS, int(ports[-1].shape[0])), dtype=np.uint8)
    released = model.sent(inputs, lambda _, dim, __: normal_rows(random.tobytes(), dim)).once()
    texts = (
        {"texts": given.pop("texts")} if model.record.inputs.backbone and "texts" in given else {}
    )
    # A deep network's rounding differs more between runtimes.
    tolerance = 1e-3 if model.record.inputs.backbone else 1e-5
    check = {"inputs": given | {ports[-1].name: random.tolist()}, "z": released.tolist()}
    keys = row_keys(KEY.encode(), model.encoder_hash, PEOPLE, ROWS, personal=True)
    sent = model.release(inputs, keyed_noise(keys, model.encoder_hash), IDS, contents)
    keyed: dict[str, Any] = {
        "key": KEY,
        "group": PEOPLE,
        "ids": IDS,
        "person_key": keys[0].decode(),
    }
    keyed["z"] = (turned(sent, keys) if model.record.personal else sent).tolist()
    return check | texts | {"keyed": keyed, "tolerance": tolerance}
