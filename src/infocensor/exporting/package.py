"""Packaging a model's two halves for deployment, with a card that says what they are."""

import os
import shutil
from importlib.util import find_spec
from pathlib import Path

from infocensor.auditing.findings import Audit
from infocensor.model.api import Model
from infocensor.support.defaults import TEMPLATES
from infocensor.support.errors import InputError
from infocensor.support.files import atomic, check_replaceable, sha256, write_json, write_text
from infocensor.tracking.packaging import save_head

FORMAT_VERSION = 2
CARD, ENCODER, HEAD, INPUTS = "MODEL_CARD.md", "encoder.onnx", "head", "inputs.json"
CLIENT, SNIPPET, PORT_CHECK = "client.onnx", "client.py", "port_check.json"
TOKENIZER, TYPED_HEAD = "tokenizer.json", "typed_head"
# Python leaves the last of these when the snippet is imported.
_FILES = (
    CARD,
    ENCODER,
    HEAD,
    INPUTS,
    CLIENT,
    SNIPPET,
    PORT_CHECK,
    TOKENIZER,
    TYPED_HEAD,
    "__pycache__",
)


def export_model(
    model: Model, folder: str | os.PathLike[str], *, force: bool = False, audit: Audit | None = None
) -> None:
    """Writes the ONNX client, any head as an MLflow model, and the card.

    The list of training rows is left out: it would let anyone test who was among them.
    """
    if find_spec("onnxscript") is None:
        raise InputError("Exporting needs ONNX. Install infocensor with its `export` extra.")
    from infocensor.exporting.card import model_card
    from infocensor.exporting.client_graph import client_graph, example_inputs, ports, traced
    from infocensor.exporting.port_check import port_check, verify
    from infocensor.exporting.texts import Tokeniser

    if audit is not None and audit.model_sha256 != model.encoder_hash:
        raise InputError("That audit is not of this model. Run `infocensor audit --model` again.")
    if (model.report or {}).get("audit", {}).get("model_sha256") not in (None, model.encoder_hash):
        raise InputError("The model's report.json is of another model. Restore or remove it.")
    check_replaceable(folder := Path(folder), _FILES, force)
    layout, version = model.record.inputs, {"format_version": FORMAT_VERSION}
    given = ports(layout, model.censor)
    graphs, check = {CLIENT: client_graph(layout, model.censor)}, port_check(model, given)
    # Only for the kinds of model that 0.2.0 could export.
    if model.record.keeps == "classes" and layout.backbone is None:
        graphs[ENCODER] = traced(model.censor, {"x": example_inputs(layout)})
    with atomic(folder, folder=True) as scratch:
        for name, graph in graphs.items():
            (scratch / name).write_bytes(graph.SerializeToString())
        if model.record.keeps != "geometry":
            save_head(model, scratch / HEAD)
            save_head(model, scratch / TYPED_HEAD, typed=True)
        described = version | layout.model_dump(mode="json", exclude_none=True)
        if layout.backbone:
            verify(scratch / CLIENT, check, given)
        if layout.backbone and layout.backbone.kind == "text":
            tokeniser = Tokeniser(layout.backbone)
            write_text(scratch / TOKENIZER, tokeniser.tokenizer.to_str())
            described["prompt"] = tokeniser.prompt
        write_json(scratch / INPUTS, described | {"client": [port._asdict() for port in given]})
        write_json(scratch / PORT_CHECK, version | check)
        shutil.copyfile(TEMPLATES / "infocensor_client.py", scratch / SNIPPET)
        files = sorted(path for path in scratch.rglob("*") if path.is_file())
        hashes = {path.relative_to(scratch).as_posix(): sha256(path) for path in files}
        write_text(scratch / CARD, model_card(model, audit, given, hashes, FORMAT_VERSION))
