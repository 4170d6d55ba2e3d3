"""Packaging a model's two halves for deployment, with a card that says what they are."""

import logging
import warnings
from importlib.util import find_spec
from pathlib import Path

import torch

import infocensor
from infocensor.auditing.render import audit_text
from infocensor.data.inputs import InputFormat
from infocensor.errors import InputError
from infocensor.files import atomic, check_replaceable, json_bytes, sha256
from infocensor.fitting.report import FitReport, held_out_lines
from infocensor.model import Model
from infocensor.report.text import markdown_cell, text_table
from infocensor.tracking.packaging import save_head

FORMAT_VERSION = 1
CARD, ENCODER, HEAD, INPUTS = "MODEL_CARD.md", "encoder.onnx", "head", "inputs.json"


def _example(inputs: InputFormat) -> torch.Tensor:
    if inputs.kind == "image":
        return torch.zeros(2, inputs.size, inputs.size, 3, dtype=torch.uint8)
    if inputs.kind == "tokens":
        return torch.ones(2, inputs.max_tokens or 1, dtype=torch.int32)
    return torch.zeros(2, inputs.size)


def _save_encoder(model: Model, path: Path) -> None:
    """The graph's only output is the release: the mean never leaves it."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            model.censor.eval(),
            (_example(model.record.inputs),),
            input_names=["x"],
            output_names=["z"],
            dynamic_shapes=(({0: "rows"},),),
            verbose=False,
        )
    assert program is not None
    # The exporter notes each node's Python stack, with the paths of this machine.
    for node in program.model.graph:
        node.metadata_props.clear()
    program.save(path, external_data=False)


def _card(model: Model, folder: Path) -> str:
    record, example = model.record, _example(model.record.inputs)
    measured = "Not audited. Run `infocensor audit FILE --model DIR` on rows that it has not seen."
    if model.report is not None:
        report = FitReport.model_validate(model.report)
        lines = [
            *held_out_lines(report),
            "",
            *audit_text(report.audit).splitlines(),
            "",
            report.conclusion,
        ]
        measured = "\n".join(f"    {line}".rstrip() for line in lines)
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    hashes = text_table(
        ["File", "SHA-256"], [[p.relative_to(folder).as_posix(), sha256(p)] for p in files], 2
    )
    dtype, shape = str(example.dtype).removeprefix("torch."), ", ".join(map(str, example.shape[1:]))
    hidden = ", ".join(record.sensitive) or "nothing"
    noise = (
        "The graph draws its own noise, from ONNX Runtime's generator, which is not a "
        "cryptographic one. "
        "Never fix its seed.\nEach release of the same record leaks more."
        if model.censor.stochastic
        else "This encoder is deterministic, so no certificate applies to it."
    )
    return f"""# Model card

Predicts {markdown_cell(record.target)}, and was trained to hide {markdown_cell(hidden)}.
Method: {record.method}, with {markdown_cell(record.config)}.
Exported by infocensor {infocensor.__version__}, in export format {FORMAT_VERSION}.

## Measured on held-out rows

{measured}

## The client: encoder.onnx

Input `x`: {dtype}, (rows, {shape}).
Output `z`: float32, (rows, {model.censor.dim}). `inputs.json` says how raw rows become `x`.
{noise}

## The server: head/

    mlflow models serve -m head --env-manager local --host 127.0.0.1 --port 5001

Post `{{"inputs": [[…], …]}}`, a list of `z` rows, to `/invocations`.

## Files

{hashes}
"""


def export_model(model: Model, folder: Path, *, force: bool = False) -> None:
    """The list of training rows is left out: it would let anyone test who was among them."""
    if find_spec("onnxscript") is None:
        raise InputError("Exporting needs ONNX. Install infocensor with its `export` extra.")
    check_replaceable(folder, (CARD, ENCODER, HEAD, INPUTS), force)
    with atomic(folder, folder=True) as scratch:
        _save_encoder(model, scratch / ENCODER)
        save_head(model, scratch / HEAD)
        inputs = model.record.inputs.model_dump(mode="json", exclude_none=True)
        (scratch / INPUTS).write_bytes(json_bytes({"format_version": FORMAT_VERSION, **inputs}))
        (scratch / CARD).write_text(_card(model, scratch), encoding="utf-8")
