"""The card of an export: what the model is, what was measured, and how to run each half."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime

from infocensor.auditing import wording
from infocensor.auditing.findings import Audit
from infocensor.data.dataset import SPECIALS
from infocensor.data.schema import raw_columns
from infocensor.exporting.client_graph import Port
from infocensor.fitting.fit_report import FitReport
from infocensor.models.networks.centroids import Centroids, SelectivelyQuantised
from infocensor.models.networks.ensemble import CrossFittedEnsemble
from infocensor.serving.model import Model
from infocensor.serving.record import ModelRecord
from infocensor.support import VERSION
from infocensor.support.settings import MIN_PEOPLE
from infocensor.support.text import markdown_cell, text_table

_PREPARATION = {
    "vector": "Give each column as it is. Use NaN for a missing number, and an empty string for a "
    "missing category. Give a date as seconds since 1970, in UTC. The graph does the rest, but it "
    "cannot notice another unit or embedder, as the clients below and `infocensor encode` do.",
    "image": "Give RGB bytes: of the upright image on white, resized and cropped by the `framing` "
    "of inputs.json.",
    "tokens": "Give positions in the `vocabulary` of inputs.json, with 1 for an unknown word, "
    "padded with 0. Splitting the text into words, as NLTK's TweetTokenizer does, is yours to do.",
}
_BACKBONES = {
    "text": "Give the tokens that tokenizer.json makes of the stripped text, after the `prompt` or "
    "`query_prompt` of inputs.json, padded with -1. The graph holds the backbone.",
    "image": f"{_PREPARATION['image']} The graph holds the backbone.",
    "module": "Give the tensor that your own module takes. The graph holds that module.",
}
_CALLS = {"text": ("encode_texts", "texts"), "image": ("encode_images", "paths")}
_CLASS_ONLY = (
    "**Only a class is sent**, so the server can serve no second task, and has no probabilities "
    "for the single record. **The client holds a predictor of each hidden attribute.** With a "
    "`lambda` above 0, the class depends on its guesses: check that you may decide in that way."
)
_RAW_VALUES = (
    "## Raw values that it ships",
    f"This model was not held to the rule that each stored value stands for {MIN_PEOPLE} people or "
    "more. Any of these may be one person's. `fit` keeps that rule.",
)
_SERVER = (
    "## The server: head/",
    "    mlflow models serve -m head --env-manager local --host 127.0.0.1 --port 5001",
    'Post `{"inputs": [[…], …]}`, a list of `z` rows, to `/invocations`.',
)
_INDEX = (
    "## The server",
    "There is no head. Use `z` as it is, as in a cosine index. Encode queries with this client "
    "too: `z` does not lie in the space of the raw embeddings.",
)


_OWN_INDEX = (
    "Search only within one person's records. The server must never get a key. Index only what the "
    "person wrote: a template or a welcome note is a text that the server knows."
)


def _listed(pairs: Iterable[tuple[str, str]]) -> str:
    return "\n".join(
        f"- **{markdown_cell(label)}:** {markdown_cell(value)}" for label, value in pairs
    )


def raw_values(record: ModelRecord) -> list[tuple[str, str]]:
    """By column, what a model holds of its training rows, unless each stands for enough people."""
    layout, found = record.inputs, []
    if record.min_people >= MIN_PEOPLE:
        return []
    columns = [c for c in (layout.table.columns if layout.table else ()) if c.features()]
    # An embedding's entries share one scale, and hold only their means.
    embedded = len({getattr(c, "scale", c.name) for c in columns}) == 1 < len(columns)
    for column in columns:
        if column.kind == "categorical":
            found.append((column.name, ", ".join(column.categories)))
        elif not (embedded and column.fill == column.offset):
            numbers = f"{column.fill:.12g} for a gap, offset {column.offset:.12g}"
            found.append((column.name, f"{numbers}, scale {column.scale:.12g}"))
    if layout.vocabulary:
        found.append((str(layout.column), ", ".join(layout.vocabulary[len(SPECIALS) :])))
    found += [
        (f"Bins of {n}", ", ".join(map(str, edges)))
        for n, edges in record.bin_edges.items()
        if n == record.target
    ]
    if isinstance(record.network, Centroids | SelectivelyQuantised):
        found.append(("Centroids", f"{record.network.count}, each a mean of some rows"))
    return found


def _measured(audit: Audit | None) -> Iterator[str]:
    if audit is None:
        yield (
            "**Not audited.** Run `infocensor audit FILE --model DIR --json` on rows that the "
            "model has not seen, and give its output to `infocensor export --audit`."
        )
        return
    _, headline, conditions = wording.banner(audit)
    yield f"**{headline}.** {conditions}"
    if audit.version is None:
        yield "An earlier release made this audit, with fewer checks. Audit the model again."
    yield from (f"**ERROR:** {markdown_cell(error)}" for error in audit.errors)
    yield from (f"**Warning:** {markdown_cell(warning)}" for warning in audit.warnings)
    yield _listed(wording.provenance(audit))
    yield wording.overview(audit)
    if audit.neighbours:
        yield markdown_cell(wording.neighbours_line(audit.neighbours))
    if audit.utility:
        yield wording.utility_line(audit.utility)
    for name, found in audit.sections():
        yield f"### {markdown_cell(name)}"
        if found.verdict:
            yield f"Verdict: {markdown_cell(wording.explanation(found))}"
        yield _listed(wording.figures(found))
        listings = wording.pooled_listing, wording.exposure_listing, wording.repeated_listing
        for header, rows in (listing(found) for listing in listings if wording.has_figure(found)):
            yield from [text_table(header, rows)] if rows else ()
        noisy = found.repeated or (found.certified is not None and audit.version is None)
        if noisy and not found.resends:
            yield f"Resends: {wording.RESENDS_NOT_MEASURED}."
    if any(found.certified is not None for _, found in audit.sections()):
        yield "The certificate assumes:"
        yield "\n".join(f"- {assumption}" for assumption in audit.assumptions)


def _client(model: Model, ports: Sequence[Port]) -> Iterator[str]:
    rows = [[p.name, p.type, f"({', '.join(map(str, ['rows', *p.shape]))})"] for p in ports]
    yield text_table(["Input", "Type", "Shape"], rows, 3)
    shape, personal = f"float32, (rows, {model.censor.dim})", model.record.personal
    yield (
        f"The output is `unturned`: {shape}. **Never send it: it is the embedding itself.** The "
        "clients below turn it by its person's rotation, which gives `z`."
        if personal
        else f"The output is `z`: {shape}. Send it and nothing else."
    )
    backbone = model.record.inputs.backbone
    yield _BACKBONES[backbone.kind] if backbone else _PREPARATION[model.record.inputs.kind]
    yield (
        "Fill `random` from the system's secure generator, anew for every row: `os.urandom`, "
        "`SecRandomCopyBytes` or `SecureRandom`. **With bytes that are seeded, reused or seen by "
        "the server, no certificate holds.**"
        if model.censor.stochastic
        else "This encoder is deterministic, so `random` is empty."
    )
    if telling := model.record.proxy_columns:
        listed = markdown_cell(wording.column_list(list(telling)))
        yield f"**Send only random ids beside `z`.** These would tell an attribute: {listed}."
    yield "`client.py` is the whole of a client, with `requirements.txt`:"
    name, given = _CALLS.get(backbone.kind if backbone else "", ("encode", "columns"))
    parts = len(model.record.group_columns)
    person = f"tuple_of_{parts}_ids" if parts > 1 else "person_id"
    options = ", key=key" + ("" if personal else ", ids=ids")
    yield (
        f"    from client import {name}, person_key\n\n"
        f"    key = person_key(backend_key, {person})  # On the backend.\n"
        f"    z = {name}({given}{options})  # On that person's device."
    )
    if model.censor.stochastic:
        yield "With no key and no ids the noise is fresh, and each resend of a record leaks more."
    yield (
        "`client.mjs` is the same for Node and the browser, with `package.json`. `port_check.json` "
        "has generated rows with their bytes, keys and releases, which a port must match to its "
        "`tolerance`. `python client.py`, `node client.mjs` and `check.html` run that check."
    )


def model_card(
    model: Model,
    audit: Audit | None,
    leak: str | None,
    ports: Sequence[Port],
    hashes: Mapping[str, str],
    version: int,
) -> str:
    record = model.record
    report = None if model.report is None else FitReport.read(model.report)
    facts = [
        ("Predicts", record.target or "nothing"),
        ("Trained to hide", ", ".join(record.sensitive) or "nothing"),
        ("Input columns", wording.column_list(raw_columns(record.inputs))),
        *([("Backbone", backbone.describe())] if (backbone := record.inputs.backbone) else []),
        ("Method", ", ".join([record.method, *(f"{k} {v}" for k, v in record.config.items())])),
        ("Model's hash (SHA-256)", model.encoder_hash),
        ("Exported by", f"infocensor {VERSION}, in export format {version}"),
        ("Date", datetime.now(UTC).date().isoformat()),
    ]
    # The attacks in `fit`'s report would be other figures for the same things.
    fitted = list(report.held_out_lines(attacks=not audit)) if report else []
    fitted += [report.conclusion] if report and not audit else []
    failed = f"**It DID NOT PASS its audit, and was exported all the same.** {markdown_cell(leak)}"
    audit = audit or (report.audit if report else None)
    parts = [
        "# Model card",
        *([markdown_cell(wording.opening(audit))] if audit else []),
        *([failed] if leak else []),
        *([f"**{mode}**"] if (mode := wording.mode_of(record)) else []),
        _listed(facts),
        *map(markdown_cell, fitted),
        *([_CLASS_ONLY] if isinstance(record.network, CrossFittedEnsemble) else []),
        "## What leaks",
        *_measured(audit),
        "## The client: client.onnx",
        *_client(model, ports),
        *([*_RAW_VALUES, _listed(raw)] if (raw := raw_values(record)) else []),
        *(_SERVER if model.task.predicts else _INDEX),
        *([_OWN_INDEX] if record.personal else []),
        "## Terms",
        _listed(wording.TERMS.items()),
        "## Files",
        text_table(["File", "SHA-256"], list(hashes.items()), 2),
    ]
    return "\n\n".join(parts) + "\n"
