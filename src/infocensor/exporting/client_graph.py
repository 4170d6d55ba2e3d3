"""Builds the client's ONNX graph, from raw columns and the caller's random bytes to the release."""

import logging
import warnings
from collections.abc import Sequence
from itertools import count
from typing import Any, Literal, NamedTuple

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor, nn

from infocensor.data.pretrained import NO_TOKEN
from infocensor.data.schema import InputFormat, input_columns
from infocensor.exporting.texts import category_pattern
from infocensor.models.censor import Censor, add_noise
from infocensor.support.errors import InputError
from infocensor.support.randomness import BYTES_PER_VALUE, standard_normal
from infocensor.tables.column_transforms import CategoricalColumn, NumericColumn, codes_in
from infocensor.tables.frames import gather
from infocensor.tables.magnitudes import SAME_LENGTH
from infocensor.tables.transform import CLIP

# The first opset that has RegexFullMatch.
OPSET = 20
RANDOM, OUTPUT, LENGTH = "random", "z", "length"
# The name of a personal model's output, which must be rotated before it is sent.
UNTURNED = "unturned"
# One ONNX file holds at most 2 GB.
MAX_WEIGHT_BYTES = 1_900_000_000
# This prefix keeps the graph's internal names from clashing with a user's columns.
_INNER = "infocensor::"
_TYPES = {
    "string": TensorProto.STRING,
    "float64": TensorProto.DOUBLE,
    "uint8": TensorProto.UINT8,
    "int32": TensorProto.INT32,
    "int64": TensorProto.INT64,
    "float32": TensorProto.FLOAT,
}


class Port(NamedTuple):
    """An input of the graph. `shape` leaves out the rows."""

    name: str
    type: Literal["string", "float64", "float32", "uint8", "int32", "int64"]
    shape: tuple[int | str, ...]
    # The raw columns that it holds.
    columns: tuple[str, ...] = ()


class _Client(nn.Module):
    """The backbone and the encoder as one module, with the noise computed from `random` bytes."""

    def __init__(self, backbone: nn.Module, censor: Censor) -> None:
        super().__init__()
        self.backbone, self.censor = backbone, censor

    def forward(self, x: Tensor, random: Tensor | None = None) -> Tensor:
        if random is None:
            return self.censor.forward(self.backbone(x))
        gaussian = self.censor.distribution(self.backbone(x))
        return add_noise(gaussian.mean, gaussian.scale, standard_normal(random))


def example_inputs(inputs: InputFormat) -> Tensor:
    """Returns two placeholder rows of the input's shape and type, for tracing."""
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
    """Converts the module to ONNX. The graph's only output is the release, never its mean."""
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
    # The exporter records each node's Python stack trace, which would reveal local paths.
    for node in program.model.graph:
        node.metadata_props.clear()
    return program.model_proto


def ports(inputs: InputFormat, censor: Censor) -> list[Port]:
    """Returns the graph's inputs: those that take the data, and last the random bytes."""
    random_bytes = BYTES_PER_VALUE * censor.dim if censor.stochastic else 0
    random = Port(RANDOM, "uint8", (random_bytes,))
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
    data_ports, taken = [], {RANDOM, OUTPUT}
    if censor.release == "turned":
        taken.add(UNTURNED)
    for stem, run in gather(list(used)):
        is_vector = len(run) > 1 and all(used[name].kind == "numeric" for name in run)
        is_vector &= inputs.table.vectors is None or stem in inputs.table.vectors
        for name, columns in [(stem, run)] if is_vector else [(name, [name]) for name in run]:
            while name in taken or not name or (name in used and name not in columns):
                name += "_in"
            taken.add(name)
            numeric = used[columns[0]].kind == "numeric"
            shape = (len(run),) if is_vector else ()
            data_ports.append(Port(name, "float64" if numeric else "string", shape, tuple(columns)))
    return [*data_ports, random]


class _Preprocessing:
    """Builds the ONNX nodes that do what `TableTransform.apply` does."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._names = (f"{_INNER}table/{number}" for number in count())

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        """Adds a node, and returns the name of its output.

        An input that is a string is the name of a value. Any other input becomes a constant.
        """
        names = [
            i
            if isinstance(i, str)
            else self.op("Constant", value=numpy_helper.from_array(np.array(i)))
            for i in inputs
        ]
        output = next(self._names)
        self.nodes.append(helper.make_node(kind, names, [output], **attributes))
        return output

    def rounded(self, values: str, columns: Sequence[NumericColumn]) -> str:
        """Adds nodes that round to float32 the columns for which that precision is enough."""
        single = self.op("Cast", values, to=TensorProto.FLOAT)
        widened = self.op("Cast", single, to=TensorProto.DOUBLE)
        return self.op("Where", [column.fits_float32() for column in columns], widened, values)

    def rescaled(self, values: str, length: float) -> str:
        """Adds nodes that rescale each vector to `length`, unless it is zero or about that long."""
        squares = self.op("ReduceSum", self.op("Mul", values, values), [1])
        ratios = self.op("Div", self.op("Sqrt", squares), length)
        differs = self.op("Greater", self.op("Abs", self.op("Sub", ratios, 1.0)), SAME_LENGTH)
        needs_rescaling = self.op("And", differs, self.op("Greater", ratios, 0.0))
        return self.op("Where", needs_rescaling, self.op("Div", values, ratios), values)

    def numbers(self, values: str, columns: Sequence[NumericColumn]) -> str:
        """Adds nodes that impute, standardise and clip numeric columns, and flag missing values."""
        is_missing = self.op("IsNaN", values)
        for code in codes_in(columns[0].missing or ()):
            is_missing = self.op("Or", is_missing, self.op("Equal", values, code))
        filled = self.op("Where", is_missing, [column.fill for column in columns], values)
        centred = self.op("Sub", filled, [column.offset for column in columns])
        scaled = self.op("Div", centred, [column.scale for column in columns])
        parts = [self.op("Clip", scaled, -CLIP, CLIP), is_missing]
        both = self.op("Concat", *(self.op("Cast", p, to=TensorProto.FLOAT) for p in parts), axis=1)
        # Each column's missing-value flag, if it has one, follows its value.
        order = []
        for position, column in enumerate(columns):
            order.append(position)
            if column.flag_missing:
                order.append(len(columns) + position)
        return self.op("Gather", both, order, axis=1)

    def categories(self, values: str, column: CategoricalColumn) -> str:
        """Adds nodes that one-hot encode a categorical column."""
        matches = [
            self.op("RegexFullMatch", values, pattern=category_pattern(category))
            for category in column.categories
        ]
        return self.op("Cast", self.op("Concat", *matches, axis=1), to=TensorProto.FLOAT)

    def table(self, inputs: InputFormat, input_ports: Sequence[Port]) -> str:
        """Adds the nodes for a whole table, and returns the name of the encoder's input."""
        assert inputs.table is not None
        columns: dict[str, Any] = {column.name: column for column in inputs.table.columns}
        parts = []
        raw = {p: p.name if p.shape else self.op("Unsqueeze", p.name, [1]) for p in input_ports}
        for port in input_ports:
            if inputs.table.rounds and port.type != "string":
                raw[port] = self.rounded(raw[port], [columns[name] for name in port.columns])
        for vector in inputs.table.magnitudes or ():
            if not vector.length:
                continue
            entries = [port for port in input_ports if port.columns[0] in vector.columns]
            whole = self.op("Concat", *map(raw.__getitem__, entries), axis=1)
            whole = self.rescaled(whole, float(vector.length))
            for port in entries:
                places = list(map(vector.columns.index, port.columns))
                raw[port] = self.op("Gather", whole, places, axis=1)
        for port, values in raw.items():
            port_columns = [columns[name] for name in port.columns]
            text = port.type == "string"
            parts.append(
                self.categories(values, port_columns[0])
                if text
                else self.numbers(values, port_columns)
            )
        return self.op("Concat", *parts, axis=1)


def _declared(input_ports: Sequence[Port]) -> list[onnx.ValueInfoProto]:
    """Returns the ONNX declarations of these inputs."""
    return [
        helper.make_tensor_value_info(p.name, _TYPES[p.type], ["rows", *p.shape])
        for p in input_ports
    ]


def content_graph(
    inputs: InputFormat, input_ports: Sequence[Port], like: onnx.ModelProto
) -> onnx.ModelProto:
    """Returns content.onnx, which outputs the preprocessed rows that keyed noise hashes.

    It takes its ONNX versions from `like`.
    """
    steps = _Preprocessing()
    features = steps.table(inputs, input_ports)
    output = helper.make_tensor_value_info(features, TensorProto.FLOAT, ["rows", inputs.size])
    graph = helper.make_graph(steps.nodes, "content", _declared(input_ports), [output])
    return helper.make_model(graph, opset_imports=like.opset_import, ir_version=like.ir_version)


def client_graph(inputs: InputFormat, censor: Censor) -> onnx.ModelProto:
    """Returns client.onnx: any preprocessing, the backbone, the encoder and its noise."""
    all_ports = ports(inputs, censor)
    *input_ports, random = all_ports
    examples = {"x": example_inputs(inputs)}
    if censor.stochastic:
        examples[RANDOM] = torch.zeros(2, int(random.shape[0]), dtype=torch.uint8)
    backbone = inputs.backbone.network().cpu() if inputs.backbone else nn.Identity()
    if sum(weights.nbytes for weights in backbone.parameters()) > MAX_WEIGHT_BYTES:
        raise InputError("The backbone is too large for one ONNX file, which holds 2 GB.")
    try:
        core = _traced(
            _Client(backbone, censor), examples, any_length=LENGTH in input_ports[0].shape
        )
    except torch.onnx.OnnxExporterError as error:
        if inputs.backbone is None:
            raise
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise InputError(f"torch cannot turn {inputs.backbone.name} into ONNX: {cause}") from error
    core = onnx.compose.add_prefix(core, _INNER)

    preprocessing = _Preprocessing()
    features = preprocessing.table(inputs, input_ports) if inputs.table else input_ports[0].name
    sources = zip([features, RANDOM], core.graph.input, strict=False)
    nodes = [
        *preprocessing.nodes,
        *(helper.make_node("Identity", [s], [i.name]) for s, i in sources),
    ]
    output = UNTURNED if censor.release == "turned" else OUTPUT
    nodes += [*core.graph.node, helper.make_node("Identity", [core.graph.output[0].name], [output])]
    graph = helper.make_graph(
        nodes,
        "client",
        _declared(all_ports),
        [helper.make_tensor_value_info(output, TensorProto.FLOAT, ["rows", censor.dim])],
        core.graph.initializer,
    )
    return helper.make_model(graph, opset_imports=core.opset_import, ir_version=core.ir_version)
