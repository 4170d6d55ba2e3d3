"""An export's model card: what the model is, what was measured, and how to run it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime

from infocensor.auditing import explanations, glossary, listings, wording
from infocensor.auditing.findings import Audit
from infocensor.auditing.first_screen import first_screen
from infocensor.auditing.risk_rows import has_result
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
    "padded with 0. You must split the text into words yourself, as NLTK's TweetTokenizer does.",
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
    "`lambda` above 0, the class depends on those predictions: check that you are allowed to "
    "decide in that way."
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


def _bullet_list(pairs: Iterable[tuple[str, str]]) -> str:
    """Returns a Markdown list of labelled values."""
    return "\n".join(
        f"- **{markdown_cell(label)}:** {markdown_cell(value)}" for label, value in pairs
    )


def raw_values(record: ModelRecord) -> list[tuple[str, str]]:
    """Returns the values from its training rows that a model stores, as text, by column.

    The list is empty if the model was trained so that each value stands for MIN_PEOPLE people or
    more.
    """
    layout, stored = record.inputs, []
    if record.min_people >= MIN_PEOPLE:
        return []
    columns = [c for c in (layout.table.columns if layout.table else ()) if c.features()]
    # An embedding's entries share one scale, and hold only their means.
    scales = {getattr(c, "scale", c.name) for c in columns}
    embedded = len(scales) == 1 and len(columns) > 1
    for column in columns:
        if column.kind == "categorical":
            stored.append((column.name, ", ".join(column.categories)))
        elif not (embedded and column.fill == column.offset):
            numbers = f"{column.fill:.12g} for a missing value, offset {column.offset:.12g}"
            stored.append((column.name, f"{numbers}, scale {column.scale:.12g}"))
    if layout.vocabulary:
        stored.append((str(layout.column), ", ".join(layout.vocabulary[len(SPECIALS) :])))
    stored += [
        (f"Bins of {n}", ", ".join(map(str, edges)))
        for n, edges in record.bin_edges.items()
        if n == record.target
    ]
    if isinstance(record.network, Centroids | SelectivelyQuantised):
        stored.append(("Centroids", f"{record.network.count}, each a mean of some rows"))
    return stored


def _audit_paragraphs(audit: Audit | None) -> Iterator[str]:
    """Yields the paragraphs that report the audit, or say that there is none."""
    if audit is None:
        yield (
            "**Not audited.** Run `infocensor audit FILE --model DIR --json` on rows that the "
            "model has not seen, and give its output to `infocensor export --audit`."
        )
        return
    yield markdown_cell(wording.opening(audit))
    if audit.version is None:
        yield "An earlier release made this audit, with fewer checks. Audit the model again."
    yield from (f"**ERROR:** {markdown_cell(error)}" for error in audit.errors)
    yield from (f"**Warning:** {markdown_cell(warning)}" for warning in audit.warnings)
    yield _bullet_list(listings.provenance(audit))
    yield wording.overview(audit)
    if audit.neighbours:
        yield markdown_cell(wording.neighbours_line(audit.neighbours))
    if risks := list(listings.risk_details(audit)):
        yield _bullet_list(risks)
    for name, section in audit.sections():
        yield f"### {markdown_cell(name)}"
        if section.verdict:
            yield f"Verdict: {markdown_cell(explanations.explanation(section))}"
        yield _bullet_list(listings.figures(section))
        tables = listings.pooled_listing, listings.exposure_listing, listings.repeated_listing
        if has_result(section):
            for listing in tables:
                header, rows = listing(section)
                if rows:
                    yield text_table(header, rows)
        noisy = section.repeated or (section.certified is not None and audit.version is None)
        if noisy and not section.resends:
            yield f"Resends: {wording.RESENDS_NOT_MEASURED}."
    if any(section.certified is not None for _, section in audit.sections()):
        yield "The certificate assumes:"
        yield "\n".join(f"- {assumption}" for assumption in audit.assumptions)


def _client_paragraphs(model: Model, ports: Sequence[Port]) -> Iterator[str]:
    """Yields the paragraphs on the client's inputs, its output, and how to call it."""
    rows = [[p.name, p.type, f"({', '.join(map(str, ['rows', *p.shape]))})"] for p in ports]
    yield text_table(["Input", "Type", "Shape"], rows, 3)
    shape, personal = f"float32, (rows, {model.censor.dim})", model.record.personal
    yield (
        f"The output is `unturned`: {shape}. **Never send it: it is the embedding itself.** The "
        "clients below apply the person's secret rotation to it, which gives `z`."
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
    if proxies := model.record.telling_columns:
        listed = markdown_cell(wording.column_list(list(proxies)))
        yield f"**Send only random ids beside `z`.** These would leak an attribute: {listed}."
    yield "`client.py` is a complete client, with `requirements.txt`:"
    function, argument = _CALLS.get(backbone.kind if backbone else "", ("encode", "columns"))
    parts = len(model.record.group_columns)
    person = f"tuple_of_{parts}_ids" if parts > 1 else "person_id"
    options = ", key=key" if personal else ", key=key, ids=ids"
    yield (
        f"    from client import {function}, person_key\n\n"
        f"    key = person_key(backend_key, {person})  # On the backend.\n"
        f"    z = {function}({argument}{options})  # On that person's device."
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
    """Returns the text of MODEL_CARD.md. Without an `audit`, it shows the one that `fit` made.

    `hashes` are those of the export's other files, and `version` is the export format's.
    """
    record = model.record
    report = None if model.report is None else FitReport.read(model.report)
    facts = [
        ("Predicts", record.target or "nothing"),
        ("Trained to hide", ", ".join(record.sensitive) or "nothing"),
        ("Input columns", wording.column_list(raw_columns(record.inputs))),
    ]
    if record.inputs.backbone:
        facts.append(("Backbone", record.inputs.backbone.describe()))
    facts += [
        ("Method", ", ".join([record.method, *(f"{k} {v}" for k, v in record.config.items())])),
        ("Model's hash (SHA-256)", model.encoder_hash),
        ("Exported by", f"infocensor {VERSION}, in export format {version}"),
        ("Date", datetime.now(UTC).date().isoformat()),
    ]
    fit_results: list[str] = []
    screen = None if audit is None else first_screen(audit)
    if report:
        # If an audit is given, the attacks in `fit`'s report would repeat it with other numbers.
        fit_results += report.held_out_lines(attacks=audit is None)
        if audit is None:
            fit_results.append(report.conclusion)
            audit, screen = report.audit, report.first_screen()

    parts = ["# Model card"]
    if screen:
        parts.append(screen.markdown())
    if leak:
        parts.append(
            f"**It DID NOT PASS its audit, and was exported all the same.** {markdown_cell(leak)}"
        )
    if mode := wording.mode_of(record):
        parts.append(f"**{mode}**")
    parts += [_bullet_list(facts), *map(markdown_cell, fit_results)]
    if isinstance(record.network, CrossFittedEnsemble):
        parts.append(_CLASS_ONLY)
    parts += ["## What leaks", *_audit_paragraphs(audit)]
    parts += ["## The client: client.onnx", *_client_paragraphs(model, ports)]
    if raw := raw_values(record):
        parts += [*_RAW_VALUES, _bullet_list(raw)]
    parts += _SERVER if model.task.predicts else _INDEX
    if record.personal:
        parts.append(_OWN_INDEX)
    parts += ["## Terms", _bullet_list(glossary.TERMS.items())]
    parts += ["## Files", text_table(["File", "SHA-256"], list(hashes.items()), 2)]
    return "\n\n".join(parts) + "\n"
