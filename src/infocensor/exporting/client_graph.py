"""The client as ONNX: raw columns and the caller's random bytes in, the release out."""

import logging
import warnings
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor, nn

from infocensor.data.pretrained import NO_TOKEN
from infocensor.data.schema import InputFormat, input_columns
from infocensor.exporting.texts import EXAMPLES, Tokeniser, category_pattern
from infocensor.models.censor import Censor, add_noise
from infocensor.serving.model import Model
from infocensor.support.errors import InputError
from infocensor.support.randomness import BYTES_PER_VALUE, normal_rows, standard_normal
from infocensor.tables.frames import gather
from infocensor.tables.transform import CLIP, CategoricalColumn, NumericColumn, TableTransform

# The first with RegexFullMatch.
OPSET = 20
RANDOM, OUTPUT, LENGTH = "random", "z", "length"
# One ONNX file holds no more.
MAX_WEIGHT_BYTES = 1_900_000_000
# Sets the graph's inner names apart from users' columns.
_INNER = "infocensor::"
_TYPES = {
    "string": TensorProto.STRING,
    "float64": TensorProto.DOUBLE,
    "uint8": TensorProto.UINT8,
    "int32": TensorProto.INT32,
    "int64": TensorProto.INT64,
    "float32": TensorProto.FLOAT,
}

ROWS = 4


class Port(NamedTuple):
    """An input of the graph. `shape` leaves out the rows."""

    name: str
    type: Literal["string", "float64", "float32", "uint8", "int32", "int64"]
    shape: tuple[int | str, ...]
    # The raw columns that it holds.
    columns: tuple[str, ...] = ()


class _Client(nn.Module):
    def __init__(self, backbone: nn.Module, censor: Censor) -> None:
        super().__init__()
        self.backbone, self.censor = backbone, censor

    def forward(self, x: Tensor, random: Tensor | None = None) -> Tensor:
        if random is None:
            return self.censor.forward(self.backbone(x))
        gaussian = self.censor.distribution(self.backbone(x))
        return add_noise(gaussian.mean, gaussian.scale, standard_normal(random))


def example_inputs(inputs: InputFormat) -> Tensor:
    if (backbone := inputs.backbone) and backbone.kind == "text":
        return torch.tensor([[1, 2, 3, 4, 5], [1, 2, 3, NO_TOKEN, NO_TOKEN]], dtype=torch.int32)
    if backbone:
        return torch.zeros(2, *backbone.shape, dtype=getattr(torch, str(backbone.dtype)))
    if inputs.kind == "image":
        return torch.zeros(2, inputs.size, inputs.size, 3, dtype=torch.uint8)
    if inputs.kind == "tokens":
        return torch.ones(2, inputs.max_tokens or 1, dtype=torch.int32)
    return torch.zeros(2, inputs.size)


def _traced(
    module: nn.Module, examples: dict[str, Tensor], *, any_length: bool = False
) -> onnx.ModelProto:
    """The graph's only output is the release: the mean never leaves it."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    shapes = tuple({0: "rows"} for _ in examples)
    if any_length:
        shapes[0][1] = LENGTH
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            module.eval(),
            tuple(examples.values()),
            input_names=list(examples),
            output_names=[OUTPUT],
            dynamic_shapes=shapes,
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    # The exporter notes each node's Python stack, with the paths of this machine.
    for node in program.model.graph:
        node.metadata_props.clear()
    return program.model_proto


def ports(inputs: InputFormat, censor: Censor) -> list[Port]:
    random = Port(RANDOM, "uint8", (BYTES_PER_VALUE * censor.dim * censor.stochastic,))
    if backbone := inputs.backbone:
        if backbone.kind == "text":
            return [Port("tokens", "int32", (LENGTH,), (str(inputs.column),)), random]
        assert backbone.dtype is not None
        name = "pixels" if backbone.kind == "image" else "x"
        return [Port(name, backbone.dtype, backbone.shape, (str(inputs.column),)), random]
    if inputs.table is None:
        shape = tuple(example_inputs(inputs).shape[1:])
        return [
            Port(input_columns(inputs)[0], "uint8" if inputs.kind == "image" else "int32", shape),
            random,
        ]
    used = {column.name: column for column in inputs.table.columns if column.features()}
    found, taken = [], {RANDOM, OUTPUT}
    for stem, run in gather(list(used)):
        vector = len(run) > 1 and all(used[name].kind == "numeric" for name in run)
        vector &= inputs.table.vectors is None or stem in inputs.table.vectors
        for name, columns in [(stem, run)] if vector else [(name, [name]) for name in run]:
            while name in taken or not name or (name in used and name not in columns):
                name += "_in"
            taken.add(name)
            numeric = used[columns[0]].kind == "numeric"
            shape = (len(run),) if vector else ()
            found.append(Port(name, "float64" if numeric else "string", shape, tuple(columns)))
    return [*found, random]


class _Preprocessing:
    """The nodes that do what `TableTransform.apply` does."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._names = (f"{_INNER}table/{number}" for number in count())

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        """An input is a value's name, or else a constant."""
        names = [
            i
            if isinstance(i, str)
            else self.op("Constant", value=numpy_helper.from_array(np.array(i)))
            for i in inputs
        ]
        self.nodes.append(
            helper.make_node(kind, names, [output := next(self._names)], **attributes)
        )
        return output

    def numbers(self, values: str, columns: Sequence[NumericColumn]) -> str:
        gaps = self.op("IsNaN", values)
        filled = self.op("Where", gaps, [column.fill for column in columns], values)
        centred = self.op("Sub", filled, [column.offset for column in columns])
        scaled = self.op("Div", centred, [column.scale for column in columns])
        parts = [self.op("Clip", scaled, -CLIP, CLIP), gaps]
        both = self.op("Concat", *(self.op("Cast", p, to=TensorProto.FLOAT) for p in parts), axis=1)
        order = [
            position + len(columns) * flag
            for position, column in enumerate(columns)
            for flag in range(1 + column.flag_missing)
        ]
        return self.op("Gather", both, order, axis=1)

    def categories(self, values: str, column: CategoricalColumn) -> str:
        matches = [
            self.op("RegexFullMatch", values, pattern=category_pattern(category))
            for category in column.categories
        ]
        return self.op("Cast", self.op("Concat", *matches, axis=1), to=TensorProto.FLOAT)

    def table(self, inputs: InputFormat, given: Sequence[Port]) -> str:
        assert inputs.table is not None
        columns: dict[str, Any] = {column.name: column for column in inputs.table.columns}
        parts = []
        for port in given:
            values = port.name if port.shape else self.op("Unsqueeze", port.name, [1])
            spread = [columns[name] for name in port.columns]
            text = port.type == "string"
            parts.append(
                self.categories(values, spread[0]) if text else self.numbers(values, spread)
            )
        return self.op("Concat", *parts, axis=1)


def client_graph(inputs: InputFormat, censor: Censor) -> onnx.ModelProto:
    *given, random = every = ports(inputs, censor)
    examples = {"x": example_inputs(inputs)}
    if censor.stochastic:
        examples[RANDOM] = torch.zeros(2, int(random.shape[0]), dtype=torch.uint8)
    backbone = inputs.backbone.network().cpu() if inputs.backbone else nn.Identity()
    if sum(weights.nbytes for weights in backbone.parameters()) > MAX_WEIGHT_BYTES:
        raise InputError("The backbone is too large for one ONNX file, which holds 2 GB.")
    try:
        core = _traced(_Client(backbone, censor), examples, any_length=LENGTH in given[0].shape)
    except torch.onnx.OnnxExporterError as error:
        if inputs.backbone is None:
            raise
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise InputError(f"torch cannot turn {inputs.backbone.name} into ONNX: {cause}") from error
    core = onnx.compose.add_prefix(core, _INNER)

    before = _Preprocessing()
    features = before.table(inputs, given) if inputs.table else given[0].name
    sources = zip([features, RANDOM], core.graph.input, strict=False)
    nodes = [*before.nodes, *(helper.make_node("Identity", [s], [i.name]) for s, i in sources)]
    nodes += [*core.graph.node, helper.make_node("Identity", [core.graph.output[0].name], [OUTPUT])]
    graph = helper.make_graph(
        nodes,
        "client",
        [helper.make_tensor_value_info(p.name, _TYPES[p.type], ["rows", *p.shape]) for p in every],
        [helper.make_tensor_value_info(OUTPUT, TensorProto.FLOAT, ["rows", censor.dim])],
        core.graph.initializer,
    )
    return helper.make_model(graph, opset_imports=core.opset_import, ir_version=core.ir_version)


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
