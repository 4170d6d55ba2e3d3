"""`infocensor.audit`: loads a table, checks it, attacks it and reports the result."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from infocensor.auditing.arguments import EmbeddingOptions, ModelOptions, TableOptions
from infocensor.auditing.engine import run_audit
from infocensor.auditing.findings import Audit
from infocensor.auditing.inputs import EqualRows, Options
from infocensor.auditing.preparation import CheckedInput, check_embeddings, check_model_inputs
from infocensor.auditing.reference import read_reference
from infocensor.data.backbone import Backbone, LongTexts
from infocensor.data.pretrained import keeping_embeddings
from infocensor.data.raw import tabled, with_failures
from infocensor.data.schema import InputFormat, text_columns
from infocensor.data.storage import is_processed
from infocensor.evaluation.results import BudgetMetric
from infocensor.models.censor import Censor
from infocensor.risks.results import RiskName
from infocensor.serving.folder import record_refutation
from infocensor.serving.model import Model, load, wrap
from infocensor.support.errors import InputError, reject_unused_options, warn
from infocensor.support.plugins import Plugin
from infocensor.support.progress import step_reporter
from infocensor.support.runtime import DeviceChoice, flushed_denormals, with_device_and_jobs
from infocensor.support.text import names_in, say
from infocensor.tables.frames import BARE, fold
from infocensor.tables.labels import Bins, Missing
from infocensor.tables.selection import Selection
from infocensor.tables.values import DateOrder, DecimalMark


class _Embeddings(NamedTuple):
    """What an audit with no model has loaded."""

    table: Selection
    # The same rows before censoring.
    reference: pd.DataFrame | None
    # What embeds the table's one input column, if that holds texts or images.
    backbone: Backbone | None


def _open_model(model: Any, data: Any) -> Model | None:
    """Returns the `model` argument as a `Model`, whichever form it was given in."""
    if isinstance(model, Censor):
        return wrap(model, data, trained_on=False)
    if isinstance(model, str | os.PathLike):
        return load(model)
    if model is None or isinstance(model, Model):
        return model
    raise InputError(
        f"The model is a {type(model).__name__}. Give a Model, its folder or a Censor. For any "
        "other encoder, audit its outputs, with its inputs as `reference`."
    )


def _check_arguments(
    model: Model | None,
    reference: Any,
    table_options: TableOptions,
    embedding: EmbeddingOptions,
    model_options: ModelOptions,
    options: Options,
) -> None:
    """Refuses arguments that exclude each other, or that would have no effect."""
    if model is not None and reference is not None:
        raise InputError("Give a model or a reference, not both: a model has the raw rows already.")
    reject_unused_options(
        ("--metric", options.metric and options.budget is None, "--budget"),
        ("--all-new", model_options.all_new and model is None, "--model"),
        ("--constant", model_options.constant and model is None, "--model"),
        ("--dates", table_options.dates and model is None, "--model"),
        ("--unusual", model_options.unusual and model is None, "--model"),
        (
            "--queries",
            model_options.queries is not None and (model is None or model.task.predicts),
            "a --model that has no target",
        ),
        (
            "--backbone",
            embedding.backbone and (model is not None or reference is not None),
            "neither --model nor --reference",
        ),
        ("--keyed", options.keyed and not options.grouped, "each person's id as --group"),
    )


def _load_embeddings(
    data: Any, reference: Any, table_options: TableOptions, embedding: EmbeddingOptions
) -> _Embeddings:
    """Loads a table of features, or of texts or images to embed, and any reference."""
    backbone = embedding.open(data)
    # Dropped columns, such as ids, show whether the reference's rows are the same.
    pairing_columns = () if reference is None else names_in(table_options.drop)
    table = table_options.load(
        data, text=embedding.columns, inputs=embedding.columns, aside=pairing_columns
    )
    if reference is not None:
        with flushed_denormals():
            reference = read_reference(reference, table, table_options.decimal)
    if embedding.columns:
        table = table.reading([str(table.column(embedding.columns[0]).name)])
        table = with_failures(table, backbone)
    return _Embeddings(table, reference, backbone)


def _stored_bins(model: Model, data: Any, sensitive: Any, target: Any) -> Bins:
    """Returns the model's bin edges for these labels, to audit the bins that it was trained on."""
    if is_processed(data):
        return {}
    labels = [*(sensitive if isinstance(sensitive, list | tuple) else [sensitive]), target]
    names = {name.strip().casefold() for name in labels if isinstance(name, str)}
    return {n: edges for n, edges in model.record.bin_edges.items() if n.casefold() in names}


def _load_model_inputs(
    data: Any,
    model: Model,
    table_options: TableOptions,
    embedding: EmbeddingOptions,
    options: Options,
) -> tuple[Selection, InputFormat]:
    """Loads a table of the model's raw inputs. Returns it, and the format to read them in."""
    # The model has its own backbone, so this only refuses the options of another one.
    replace(embedding, long_texts=None).open(data)
    record, target = model.record, table_options.target
    if options.min_accuracy is not None and target is None:
        target = record.target
    rows = tabled(data, record.inputs.backbone)
    stored_bins = _stored_bins(model, data, table_options.sensitive, target)
    bins = {**stored_bins, **(table_options.bins or {})}
    # The membership attack needs the model's target, if the table has it.
    reads, own_target = record.reads(), [record.target] if record.target else []
    table = replace(table_options, target=target, bins=bins).load(
        rows,
        text=text_columns(record.inputs),
        inputs=embedding.columns,
        aside=(),
        use=lambda name: reads(name) or fold(name) in map(fold, own_target),
    )
    if not table.rest.attrs.get(BARE):
        table = table.reading(list(filter(record.reads(), table.rest.columns)))
    layout = record.inputs.reading(
        long_texts=embedding.long_texts, decimal=table_options.decimal, dates=table_options.dates
    )
    return table, layout


def _check_questions(table: Selection, texts: pd.Series | None, options: Options) -> None:
    """Refuses the options that need an attribute or a text, if there is none."""
    reject_unused_options(
        ("--budget", options.budget is not None and not table.sensitive, "--sensitive"),
        ("--attacker", options.attackers and not table.sensitive, "--sensitive"),
        ("--show-words", options.show_words and texts is None, "--source-text or --text"),
    )


def _evaluate(checked: CheckedInput, texts: pd.Series | None, options: Options) -> Audit:
    """Runs the attacks, and computes the certificates and verdicts."""
    return run_audit(
        checked.audit_input.with_texts(texts),
        options,
        checked.issues,
        view=checked.view,
        spare=checked.spare,
        neighbours=checked.neighbours,
    )


def _audit_embeddings(
    data: Any,
    reference: Any,
    table_options: TableOptions,
    embedding: EmbeddingOptions,
    options: Options,
) -> Audit:
    table, uncensored, embedder = _load_embeddings(data, reference, table_options, embedding)
    texts = table_options.texts(table, data, embedding.text)
    _check_questions(table, texts, options)
    if not (table.sensitive or embedder or options.grouped) and texts is None:
        raise InputError(
            "There is nothing to attack. Name a sensitive column with --sensitive, the embedded "
            "texts with --source-text or each row's person with --group, or give --model."
        )
    with flushed_denormals():
        checked = check_embeddings(table, data, options, uncensored, embedder)
        result = _evaluate(checked, texts, options)
    return result.model_copy(update={"backbone": embedder.describe() if embedder else None})


def _audit_model(
    data: Any,
    model: Model,
    table_options: TableOptions,
    embedding: EmbeddingOptions,
    model_options: ModelOptions,
    options: Options,
) -> Audit:
    table, layout = _load_model_inputs(data, model, table_options, embedding, options)
    has_texts = layout.reads_texts and not is_processed(data)
    texts = table_options.texts(table, data, layout.column if has_texts else None)
    _check_questions(table, texts, options)
    with flushed_denormals():
        checked = check_model_inputs(table, data, options, model, layout, model_options)
        return _evaluate(checked, texts, options)


def _report_refutation(result: Audit, model: Model, location: Any) -> None:
    """Warns of each attack that beat the certificate, and records that in the model's folder.

    `location` is the user's `model` argument. Nothing is written unless it is a path.
    """
    for error in result.errors:
        warn(error)
    if result.errors and isinstance(location, str | os.PathLike):
        record_refutation(Path(location), model.encoder_hash, result.errors[0])


@with_device_and_jobs
@keeping_embeddings(say)
def audit(
    data: Any,
    sensitive: Any = None,
    *,
    target: Any = None,
    drop: str | Sequence[str] = (),
    group: Any = None,
    records: int | None = None,
    unlinked: bool = False,
    model: Model | Censor | str | os.PathLike[str] | None = None,
    reference: Any = None,
    text: str | None = None,
    image: str | None = None,
    image_size: int | None = None,
    backbone: str | None = None,
    prompt: str | None = None,
    long_texts: LongTexts | None = None,
    known: int = 0,
    queries: Any = None,
    certified: bool = False,
    all_new: bool = False,
    source_text: Any = None,
    show_words: bool = False,
    budget: float | None = None,
    max_text_recovery: float | None = None,
    max_matching: float | None = None,
    max_linking: float | None = None,
    max_membership: float | None = None,
    metric: BudgetMetric | None = None,
    releases: int = 1,
    min_accuracy: float | None = None,
    keyed: bool = False,
    missing: Missing = None,
    equal_rows: EqualRows | None = None,
    constant: str | Sequence[str] = (),
    unusual: str | Sequence[str] = (),
    attackers: Sequence[str] = (),
    bins: Bins | None = None,
    decimal: DecimalMark | None = None,
    dates: DateOrder | None = None,
    confidence: float = 0.95,
    seed: int = 0,
    device: DeviceChoice | None = None,
    jobs: int | None = None,
    progress: Callable[[str], None] | None = None,
) -> Audit:
    """Measures what a server can learn from a representation.

    It infers `sensitive`, recovers words, matches records, links people and infers membership, as
    far as the input allows each.

    Args:
        data: A path, data frame, array or tensor of embeddings. With `model`, of its raw inputs.
        sensitive: A column's name, a list of them, an array of labels or a dict of such arrays. A
            series is matched to a frame by index. With none, only the other risks are measured.
        target: The task's label, as a name or an array.
        group: Each row's person, as a name or an array. A person's records are then attacked
            together, and the verdict is for people. A list of columns' names, or a data frame,
            identifies a person by all of its columns.
        records: How many records of a person the server holds. By default, all in the table.
        unlinked: Assert that the server cannot link one person's records to each other.
        drop: Columns that are not features.
        model: A `Model`, its folder or a `Censor`. The bytes that it would send are attacked, and
            the de-censoring attack and the certificate are added. If an attack beats the
            certificate, that is recorded in the folder, and `encode` then refuses the model.
        reference: With no model, the same rows before censoring.
        text, image, image_size, backbone, prompt: With no model, audit the raw embeddings of that
            column, as `fit` makes them.
        long_texts, unusual: As for a model's `encode`.
        known: With a personal model, assume a server that knows this many texts in every account.
        queries: With a model that has no target, real queries as rows of its inputs. Reports the
            share of each one's raw top ten that the release returns (recall@10).
        budget: The percentage points that an attacker may gain over chance. With it, each
            attribute gets a verdict.
        max_text_recovery, max_matching, max_linking, max_membership: The same for each of the other
            risks, in points above its baseline.
        source_text: The text that each ready embedding was made from, as a column's name or a text
            for each row. With `text`, or a text model, it is implied.
        show_words: Keep a few examples of recovered words in the result.
        metric: "accuracy", "balanced" or "exposure" (TPR − FPR at 1% FPR), to apply the budget to
            that metric alone. By default it must hold in all three.
        releases: How many releases of one record the verdict is for.
        certified: Let only a certificate pass the `budget`.
        min_accuracy: The accuracy, in percent, that the task must reach too.
        keyed: Attack keyed noise, with `group` as the id.
        all_new: Assert that the model has seen none of the rows. A bare `Censor` does not know.
        constant: Inputs that are blank or constant here, and will be so in deployed rows too.
        missing: The words or numbers that mean "no value".
        equal_rows: With no `group`: whether equal or near-equal rows are different "people", or
            "copies" of one person's record.
        bins: For each numeric label, a number of bins or their inner edges.
        decimal: A file's decimal mark, where that is not evident.
        dates: With a model, "day-first" or "month-first", if dates are not as in training.
        attackers: Your own classes, each as `path/to/file.py:Class`.
        confidence: The confidence level of the intervals and the certificate.
        seed: The same table and seed give the same results.
        device: "cpu" or "cuda". By default a GPU, if there is one.
        jobs: How many cores to use, as processes or threads. By default torch's number of threads.
        progress: Is called with a line for each step. By default a terminal or a notebook shows
            a progress bar.

    Example:
        result = infocensor.audit("z.parquet", "gender", drop="id", budget=5)
        sys.exit(result.exit_code)
    """
    opened = _open_model(model, data)
    limits: dict[RiskName, float | None] = {
        "text": max_text_recovery,
        "matching": max_matching,
        "linking": max_linking,
        "membership": max_membership,
    }
    options = Options(
        budget,
        confidence,
        seed,
        metric=metric,
        releases=releases,
        min_accuracy=min_accuracy,
        keyed=keyed,
        equal_rows=equal_rows,
        attackers=tuple(Plugin.find(named, Path()) for named in attackers),
        certified=certified,
        grouped=group is not None,
        records=records,
        unlinked=unlinked,
        personal=opened is not None and opened.record.personal,
        known=known,
        risk_limits={name: points for name, points in limits.items() if points is not None},
        show_words=show_words,
    )
    table_options = TableOptions(
        sensitive=sensitive,
        target=target,
        group=group,
        drop=drop,
        bins=bins,
        missing=missing,
        decimal=decimal,
        dates=dates,
        source_text=source_text,
    )
    embedding = EmbeddingOptions(
        backbone=backbone,
        text=text,
        image=image,
        image_size=image_size,
        prompt=prompt,
        long_texts=long_texts,
    )
    model_options = ModelOptions(
        all_new=all_new, constant=constant, unusual=unusual, queries=queries
    )
    _check_arguments(opened, reference, table_options, embedding, model_options, options)

    with step_reporter("Auditing", progress) as report_step:
        options = replace(options, progress=report_step)
        if opened is None:
            return _audit_embeddings(data, reference, table_options, embedding, options)
        result = _audit_model(data, opened, table_options, embedding, model_options, options)
    _report_refutation(result, opened, model)
    return result.model_copy(update={"all_new": all_new})
