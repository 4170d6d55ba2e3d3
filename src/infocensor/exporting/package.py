"""Exports a model's client and server for deployment, with a model card."""

import os
import warnings
from importlib.util import find_spec
from pathlib import Path

from infocensor.auditing.findings import Audit
from infocensor.exporting.clients import JAVASCRIPT, PYTHON, REQUIREMENTS, write_clients
from infocensor.serving.folder import audit_failure, refuse_leak
from infocensor.serving.model import Model
from infocensor.support.errors import InputError
from infocensor.support.files import atomic, check_replaceable, sha256, write_json, write_text
from infocensor.tracking.packaging import save_head

FORMAT_VERSION = 4
CARD, HEAD, INPUTS = "MODEL_CARD.md", "head", "inputs.json"
CLIENT, CONTENT = "client.onnx", "content.onnx"
PORT_CHECK, TOKENIZER = "port_check.json", "tokenizer.json"
# The files that an export of any version may hold. Using its clients creates the last three.
_REPLACEABLE = (
    *(CARD, HEAD, INPUTS, CLIENT, CONTENT, PORT_CHECK, TOKENIZER, PYTHON, REQUIREMENTS),
    *(*JAVASCRIPT, "encoder.onnx", "typed_head"),
    *("__pycache__", "node_modules", "package-lock.json"),
)


def export_model(
    model: Model,
    folder: str | os.PathLike[str],
    *,
    force: bool = False,
    audit: Audit | None = None,
    accept_leak: bool = False,
) -> None:
    """Writes the clients for Python and JavaScript, any head as an MLflow model, and the card.

    The list of training rows is left out: it would let anyone test who was among them.

    Args:
        model: From `fit`, `load` or `wrap`.
        folder: A new or empty folder.
        force: Replace an export that is there.
        audit: An audit of this model for the card, in place of the one that `fit` made.
        accept_leak: Export a model that did not pass its budget, or whose certificate was refuted.

    Example:
        infocensor.export_model(model, "release")
    """
    if find_spec("onnxscript") is None:
        raise InputError("Exporting needs ONNX. Install infocensor with its `export` extra.")
    from infocensor.exporting.card import model_card, raw_values
    from infocensor.exporting.client_graph import client_graph, content_graph, ports
    from infocensor.exporting.port_check import framing, port_check
    from infocensor.exporting.texts import Tokeniser

    if audit is not None and audit.model_sha256 != model.encoder_hash:
        raise InputError("That audit is not of this model. Run `infocensor audit --model` again.")
    if (model.report or {}).get("audit", {}).get("model_sha256") not in (None, model.encoder_hash):
        raise InputError("The model's report.json is of another model. Restore or remove it.")
    leak = model.record.known_leak or (
        audit_failure(audit.to_dict()) if audit is not None else None
    )
    refuse_leak(leak, accept_leak)
    folder = Path(folder)
    check_replaceable(folder, _REPLACEABLE, force)
    layout, version = model.record.inputs, {"format_version": FORMAT_VERSION}
    input_ports = ports(layout, model.censor)
    graph, check = client_graph(layout, model.censor), port_check(model, input_ports)
    with atomic(folder, folder=True) as scratch:
        (scratch / CLIENT).write_bytes(graph.SerializeToString())
        if model.task.predicts:
            save_head(model, scratch / HEAD)
        inputs_json = version | layout.model_dump(mode="json", exclude_none=True)
        inputs_json |= {"model": model.encoder_hash, "personal": model.record.personal}
        inputs_json |= {"predicts": model.task.predicts, "variety": model.record.variety}
        inputs_json["group_columns"] = model.record.group_columns
        if layout.table and model.stochastic:
            content = content_graph(layout, input_ports[:-1], graph)
            (scratch / CONTENT).write_bytes(content.SerializeToString())
        if layout.backbone and layout.backbone.kind == "text":
            tokeniser = Tokeniser(layout.backbone)
            write_text(scratch / TOKENIZER, tokeniser.tokenizer.to_str())
            query_tokeniser = Tokeniser(layout.backbone.for_queries())
            inputs_json |= {"prompt": tokeniser.prompt, "query_prompt": query_tokeniser.prompt}
            inputs_json["max_length"] = tokeniser.tokenizer.truncation["max_length"]
        if input_ports[0].name == "pixels":
            inputs_json["framing"] = framing(layout)
        write_json(
            scratch / INPUTS, inputs_json | {"client": [port._asdict() for port in input_ports]}
        )
        write_json(scratch / PORT_CHECK, version | check)
        write_clients(scratch, layout)
        files = sorted(path for path in scratch.rglob("*") if path.is_file())
        hashes = {path.relative_to(scratch).as_posix(): sha256(path) for path in files}
        write_text(
            scratch / CARD, model_card(model, audit, leak, input_ports, hashes, FORMAT_VERSION)
        )
    if listed := raw_values(model.record):
        shown = "; ".join(f"{name}: {values[:80]}" for name, values in listed[:5])
        warnings.warn(
            f"This export holds raw values that may be those of a few people ({shown}). {CARD} "
            "lists them all.",
            stacklevel=2,
        )
