"""A few generated rows with their random bytes and releases, for checking a port of the client."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import pandas as pd
import torch
from torch import Tensor

from infocensor.data.schema import InputFormat
from infocensor.exporting.client_graph import Port, example_inputs
from infocensor.exporting.texts import EXAMPLES, Tokeniser
from infocensor.serving.model import Model
from infocensor.support.errors import InputError
from infocensor.support.randomness import normal_rows
from infocensor.tables.transform import CategoricalColumn, NumericColumn, TableTransform

ROWS = 4


def _cells(column: NumericColumn | CategoricalColumn, rng: np.random.Generator) -> list[Any]:
    """A usual value, an odd one, a gap and another usual one."""
    if isinstance(column, NumericColumn):
        first, last = column.offset + column.scale * rng.random(2)
        return [first, column.offset + 20 * column.scale, np.nan, last]
    return [column.categories[0], f" {column.categories[-1].upper()} ", "", "something new"]


def _generated(
    layout: InputFormat, ports: Sequence[Port], rng: np.random.Generator
) -> tuple[dict[str, Any], Tensor]:
    """The graph's inputs by name, and the encoder's."""
    if (backbone := layout.backbone) and backbone.kind == "text":
        texts = [text.strip() for text in EXAMPLES]
        given = {ports[0].name: Tokeniser(backbone)(texts), "texts": texts}
        return given, backbone.embed(texts, ROWS).values
    if backbone:
        size, high = (ROWS, *backbone.shape), 256 if backbone.dtype == "uint8" else 2
        drawn = rng.random(size) if backbone.dtype == "float32" else rng.integers(high, size=size)
        rows = torch.from_numpy(drawn.astype(backbone.dtype))
        return {ports[0].name: rows.tolist()}, backbone.embed(rows, ROWS).values
    if layout.table is None:
        example = example_inputs(layout)
        low, high = (0, 256) if layout.kind == "image" else (1, layout.size)
        values = rng.integers(low, high, (ROWS, *example.shape[1:]))
        if layout.kind == "tokens":
            values[1:, max(1, values.shape[1] // 2) :] = 0
        return {ports[0].name: values.tolist()}, torch.from_numpy(values).to(example.dtype)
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
    return given, torch.from_numpy(
        TableTransform(columns=tuple(columns)).apply(frame, "the generated rows")
    )


def port_check(model: Model, ports: Sequence[Port]) -> dict[str, Any]:
    """The outputs are Python's own, not the graph's. A null among the inputs is NaN."""
    rng = np.random.default_rng(0)
    given, inputs = _generated(model.record.inputs, ports[:-1], rng)
    random = rng.integers(256, size=(ROWS, int(ports[-1].shape[0])), dtype=np.uint8)
    released = model.sent(inputs, lambda _, dim, __: normal_rows(random.tobytes(), dim)).once()
    texts = (
        {"texts": given.pop("texts")} if model.record.inputs.backbone and "texts" in given else {}
    )
    # A deep network's rounding differs more between runtimes.
    tolerance = 1e-3 if model.record.inputs.backbone else 1e-5
    check = {"inputs": given | {ports[-1].name: random.tolist()}, "z": released.tolist()}
    return check | texts | {"tolerance": tolerance}


def verify(graph: Path, check: dict[str, Any], ports: Sequence[Port]) -> None:
    """Someone else's network may trace wrongly, and no audit would then be true of the export."""
    feeds = {port.name: np.array(check["inputs"][port.name], port.type) for port in ports}
    (released,) = onnxruntime.InferenceSession(graph).run(None, feeds)
    if not np.allclose(released, check["z"], check["tolerance"], check["tolerance"]):
        raise InputError(
            "In ONNX this backbone gives other releases than in Python, so nothing was exported. "
            "Use `encode` on the client, or another backbone."
        )
