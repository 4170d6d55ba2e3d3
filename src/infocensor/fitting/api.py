"""`infocensor.fit`: loads a table, checks it, searches for a model, and audits and reports it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from torch import nn

from infocensor.auditing.arguments import EmbeddingOptions, TableOptions
from infocensor.auditing.inputs import EqualRows, Options
from infocensor.auditing.interpretations import as_copies
from infocensor.auditing.retrieval import read_queries
from infocensor.auditing.wording import covered_records
from infocensor.checks.columns import input_issues, label_issues, leaking_ids
from infocensor.checks.issue import enforce
from infocensor.data.backbone import Backbone, LongTexts
from infocensor.data.dataset import Dataset
from infocensor.data.membership import id_hashes
from infocensor.data.pretrained import keeping_embeddings
from infocensor.data.raw import TENSOR_ROW, cut_share, tabled
from infocensor.data.schema import Schema
from infocensor.evaluation.results import BudgetMetric
from infocensor.fitting import conclusion, loading
from infocensor.fitting.arguments import (
    ColumnOptions,
    NamedMethod,
    SearchOptions,
    UtilityOptions,
    check_arguments,
    check_methods,
    reject_measuring_options,
)
from infocensor.fitting.choice import Choice, choose
from infocensor.fitting.fit_report import FitReport
from infocensor.fitting.held_out import held_out_figures
from infocensor.fitting.search import HyperparameterSearch, SearchContext
from infocensor.models.methods import METHODS
from infocensor.models.search import Goal
from infocensor.models.task import TASKS
from infocensor.serving.model import Model
from infocensor.support.errors import InputError, reject_unused_options, warn
from infocensor.support.progress import step_reporter
from infocensor.support.runtime import DeviceChoice, flushed_denormals, with_device_and_jobs
from infocensor.support.spec import explained
from infocensor.support.text import names_in, say
from infocensor.tables.column_transforms import Hints
from infocensor.tables.frames import fold
from infocensor.tables.labels import Bins, Missing, missing_words
from infocensor.tables.proxies import proxy_columns
from infocensor.tables.selection import Selection, TaskKind
from infocensor.tables.spare_columns import spare_columns
from infocensor.tables.values import DateOrder, DecimalMark

# How many rows a fit with no attribute reads. A backbone only has to show its dimension, but
# ready embeddings must also show their directions.
BACKBONE_ROWS, EMBEDDING_ROWS = 64, 5000


class _Loaded(NamedTuple):
    """The user's table, with only its input columns left as features."""

    # The file, frame or tensor that the rows came from.
    origin: Any
    # The rows that have at least one attribute, and those that have every label.
    labelled: Selection
    complete: Selection
    backbone: Backbone | None
    hints: Hints
    # The kind of target, if the user has said or implied it.
    task: TaskKind | None


class _Prepared(NamedTuple):
    """The checked table, with the dataset to train on and the schema to store."""

    table: loading.Table
    dataset: Dataset
    schema: Schema


class _Searched(NamedTuple):
    """The model that the search chose, and what it was chosen by."""

    model: Model
    choice: Choice
    context: SearchContext
    goal: Goal


def _load(
    data: Any,
    table_options: TableOptions,
    columns: ColumnOptions,
    embedding: EmbeddingOptions,
    utility: UtilityOptions,
    options: Options,
) -> _Loaded:
    """Opens any backbone, reads the table and picks its input columns."""
    missing, target = table_options.missing, table_options.target
    with explained("fit"):
        hints = Hints(
            dates=table_options.dates,
            missing=None if missing is None else missing_words(missing),
            categorical=names_in(columns.categorical),
            numeric=names_in(columns.numeric),
        )
    if columns.features and embedding.backbone is not None:
        raise InputError(
            "Give --features or a backbone, not both: its embedding is the only input."
        )
    backbone = embedding.open(data)
    probes, task = names_in(utility.probe), columns.task
    if isinstance(target, str) and fold(target) in map(fold, hints.categorical):
        task = task or "classification"
    input_names = embedding.columns
    if not input_names:
        input_names = [TENSOR_ROW] if backbone else list(names_in(columns.features))
    labelled = table_options.load(
        tabled(data, backbone),
        text=(*hints.categorical, *probes, *embedding.columns),
        inputs=input_names,
        aside=probes,
        task=task,
        may_lack_attributes=options.personal,
    )
    labelled = loading.with_inputs(labelled, input_names, backbone)
    if options.equal_rows == "copies":
        working = labelled.usable().to_numpy()
        _, inputs = loading.inputs_of(labelled, working, hints, backbone, data)
        labelled = as_copies(labelled, inputs.values)
    return _Loaded(data, labelled, labelled.complete(), backbone, hints, task)


def _check_options(
    loaded: _Loaded,
    table_options: TableOptions,
    columns: ColumnOptions,
    search: SearchOptions,
    utility: UtilityOptions,
    options: Options,
) -> list[NamedMethod]:
    """Returns the methods to search, and refuses the options that would have no effect here."""
    reject_unused_options(
        ("--certified", search.certified and options.personal, "a shared index, not --personal"),
        ("--probe", utility.probe and options.personal, "a shared index, not --personal"),
    )
    task = TASKS[loading.task_key(loaded.complete, options.personal)]
    methods = check_methods(search, task, has_target=table_options.target is not None)
    reject_unused_options(
        ("--numeric", columns.numeric and loaded.backbone, "a table of inputs, not a backbone"),
        ("--dates", table_options.dates and loaded.backbone, "a table of inputs, not a backbone"),
    )
    if not loaded.complete.sensitive:
        reject_measuring_options(search, utility, options)
    return methods


def _unmeasured_rotation(loaded: _Loaded, options: Options) -> Model:
    """Returns a personal model with no attribute, which only rotates embeddings and has no report.

    A rotation learns nothing, so a few rows are enough to lay out its inputs.
    """
    table, backbone = loaded.complete, loaded.backbone
    order = np.random.default_rng(options.seed).permutation(len(table.rest))
    count = BACKBONE_ROWS if backbone else EMBEDDING_ROWS
    sample = table.take(pd.Series(order < count, table.rest.index))
    dataset, schema = loading.table_dataset(
        sample, options.seed, backbone=backbone, origin=loaded.origin, held_out=False, personal=True
    )
    if backbone:
        cut = cut_share(table.rest.iloc[:, 0], backbone)
        schema = schema.model_copy(update={"inputs": schema.inputs.model_copy(update={"cut": cut})})
    candidates = HyperparameterSearch(
        SearchContext.tuned(dataset, options, None, None), "personal", METHODS["personal"]
    )
    warn(
        "No sensitive attribute was given, so what a person's cosines give away is NOT MEASURED, "
        "nor whether their ids leak anything. Audit the model once you have labels."
    )
    return Model.of("personal", candidates.method(candidates.config(0)), dataset, schema)


def _check_table(
    loaded: _Loaded, table_options: TableOptions, utility: UtilityOptions, options: Options
) -> _Prepared:
    """Warns of suspicious columns, splits the rows into a dataset, and reads any queries."""
    origin, labelled, complete, backbone, hints, task = loaded
    spare, probe_names = spare_columns(complete, origin), names_in(utility.probe)
    embedded = labelled.rest.columns[0] if backbone and backbone.kind == "text" else None
    texts = table_options.texts(labelled, origin, embedded)
    text_column = [str(texts.name)] if texts is not None and texts.name in spare else []
    spare = spare.drop(columns=text_column)
    proxies = proxy_columns(spare, complete)
    probes = loading.read_probes(complete, probe_names, table_options.missing)
    issues = list(label_issues(complete, hints, task_is_stated=task is not None))
    if backbone is None:
        issues += input_issues(complete, hints)
    issues += leaking_ids(proxies, spare, (*names_in(table_options.drop), *complete.group_columns))
    enforce(issues)

    dataset, schema = loading.table_dataset(
        complete, options.seed, hints, backbone=backbone, origin=origin, personal=options.personal
    )
    group = None
    if options.grouped and complete.groups is not None:
        group = str(complete.groups.name)
        dataset = replace(dataset, id_hashes=id_hashes(complete.groups))
    schema = schema.model_copy(
        update={
            "group": group,
            "private_columns": (*probe_names, *text_column),
            "telling_columns": proxies,
        }
    )

    queries = None
    if utility.queries is not None:
        searched = labelled if options.personal else None
        queries = read_queries(utility.queries, schema.inputs, searched)
    spare = spare.drop(columns=list(probes), errors="ignore")
    table = loading.Table(labelled, origin, issues, probes, spare, queries, texts)
    return _Prepared(table, dataset, schema)


def _evaluate(
    prepared: _Prepared, methods: list[NamedMethod], search: SearchOptions, options: Options
) -> _Searched:
    """Trains candidate models, evaluates them on the validation rows, and chooses one."""
    context = SearchContext.tuned(prepared.dataset, options, search.dim, search.epochs)
    goal = context.goal(
        search.min_neighbours,
        search.max_accuracy_loss,
        keeps_self_retrieval=not (search.method or search.certified),
    )
    searches = []
    for name, kind in methods:
        fixed = {
            **kind.strategy().recipes.get(search.recipe or "default", {}),
            "count": search.centroids,
        }
        if not context.task.predicts:
            fixed["width"] = search.dim
        searches.append(HyperparameterSearch(context, name, kind, goal, fixed))
    choice = choose(searches, search.strength)
    model = Model.of(str(choice.chosen.method), choice.method, prepared.dataset, prepared.schema)
    return _Searched(model, choice, context, goal)


def _report(searched: _Searched, table: loading.Table, search: SearchOptions) -> Model:
    """Audits the model on the test rows, and returns it with its report and any known leak."""
    model, choice, context, goal = searched
    record = model.record
    results, worse = held_out_figures(model, choice, table, context)
    audit = results["audit"]
    remarks = conclusion.all_remarks(
        record, choice, context, goal, search, audit, results["compared"], worse
    )
    is_certified = all(s.certified is not None and not s.vacuous for _, s in audit.sections())
    missed = [remark for remark in remarks if not remark.met]
    has_tried_class = choice.method.release == "label" or choice.runner_up is not None
    report = FitReport(
        mode="certified" if is_certified else "measured",
        method=record.method,
        strength=choice.chosen.strength,
        schedule=context.schedule,
        rows={role: len(context.data.rows(role)) for role in ("train", "validation", "test")},
        columns=record.inputs.readings(),
        score=context.task.score_name,
        undefended=choice.undefended,
        trials=tuple(choice.trials),
        chosen=choice.chosen,
        limit=tuple(choice.limit),
        outlook=" ".join(
            conclusion.outlook(goal, choice.chosen, choice.limit, has_tried_class=has_tried_class)
        ),
        goal_met=not missed,
        conclusion=" ".join(remark.text for remark in remarks).strip(),
        failure=" ".join(remark.text for remark in missed) or None,
        undecided=bool(missed) and all(remark.is_undecided for remark in missed),
        choice=conclusion.choice_text(choice, context, goal, search),
        **results,
    )
    if not report.goal_met:
        warn(report.failure or report.conclusion)
    leak = next((remark.text for remark in remarks if remark.is_leak), None)
    records = None if context.options.unlinked else covered_records(audit)
    record = record.model_copy(update={"known_leak": leak, "audited_records": records})
    return replace(model, record=record, report_files=report.files())


@with_device_and_jobs
@flushed_denormals()
@keeping_embeddings(say)
def fit(
    data: Any,
    *,
    target: Any = None,
    sensitive: Any = None,
    task: TaskKind | None = None,
    features: str | Sequence[str] = (),
    text: str | None = None,
    source_text: Any = None,
    image: str | None = None,
    image_size: int | None = None,
    backbone: str | nn.Module | None = None,
    prompt: str | None = None,
    query_prompt: str | None = None,
    long_texts: LongTexts | None = None,
    drop: str | Sequence[str] = (),
    group: Any = None,
    records: int | None = None,
    unlinked: bool = False,
    personal: bool = False,
    known: int = 0,
    queries: Any = None,
    bins: Bins | None = None,
    method: str | None = None,
    recipe: str | None = None,
    strength: float | None = None,
    max_accuracy_loss: float | None = None,
    min_neighbours: float | None = None,
    certified: bool = False,
    centroids: int | None = None,
    probe: str | Sequence[str] = (),
    budget: float | None = None,
    metric: BudgetMetric | None = None,
    releases: int = 1,
    missing: Missing = None,
    equal_rows: EqualRows | None = None,
    categorical: str | Sequence[str] = (),
    numeric: str | Sequence[str] = (),
    dates: DateOrder | None = None,
    epochs: int | None = None,
    dim: int | None = None,
    decimal: DecimalMark | None = None,
    seed: int = 0,
    device: DeviceChoice | None = None,
    jobs: int | None = None,
    progress: Callable[[str], None] | None = None,
) -> Model:
    """Trains an encoder that hides `sensitive`, and audits it.

    Rows are split 60/20/20 into training, validation and test rows. The results on the test rows
    are in the model's `report`. If a goal is missed, the model is of no use or it leaks more than
    an undefended model, it is returned with a warning, and `report["goal_met"]` is False.

    Args:
        data: A path, data frame, array or tensor.
        target: What to predict, as a column's name or a label for each row. With none, the
            inputs' nearest neighbours are kept.
        sensitive, drop, bins, missing, equal_rows, decimal: As for `audit`.
        group, records, unlinked: As for `audit`. The search then also attacks people, not rows.
        personal: For a search within one person's records: give each person's releases a secret
            rotation. It needs `group`. With no goal, nothing else changes the embedding, and with
            no `sensitive` either, nothing is measured and there is no report.
        known, queries, source_text: As for `audit`.
        task: "classification" or "regression", where a numeric target could be either.
        features: The input columns. By default an embedding if there is one, or else all.
        text, image, image_size: A column for `backbone` to embed, and the images' side.
        backbone: A Hugging Face name or a folder. Or your own module, with `data` as its tensor.
        prompt, query_prompt: What stands before a record's text and before a query's, as a name in
            the backbone or as the text itself. By default its own for documents and queries.
        long_texts: "parts" embeds a text past the backbone's length in parts, and does not cut it.
        method: A name, or your class as `path/to/file.py:Class` or `package.module:Class`.
            `tilted` sends only a class, and `infocensor` a noisy vector. With a target of classes
            the default is "auto", the better of those two, unless you give `strength`, `recipe` or
            `dim`. With any other target it is `infocensor`, and with none `geometry`, held to a
            self-retrieval recall@10 of 99%.
        recipe: "authors" trains InfoCensor with their estimator and no warm-up.
        strength: The method's λ. By default it is searched for.
        max_accuracy_loss: The points that may be lost against an undefended model. By default the
            search aims at 1.25.
        min_neighbours: With no target, the k-NN recall@10 to keep, in percent. By default the knee
            of the privacy-utility curve is taken.
        certified, centroids: With no target, send one of this many centroids, and certify that.
        probe: With no target, labels to score the release on. Training never sees them.
        budget, metric, releases: Take the best model that passes this gate, as in `audit`.
        categorical, numeric: Columns whose type is not to be guessed.
        dates: "day-first" or "month-first", for a date such as 01/02/2024.
        epochs, dim: The length of training and the release's dimension, in place of the defaults.
        seed: The same table and seed give the same model.
        device, jobs, progress: As for `audit`.

    Example:
        model = infocensor.fit("loans.csv", target="repaid", sensitive="sex", drop="id")
        print(model.report["conclusion"])
    """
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
    columns = ColumnOptions(features=features, categorical=categorical, numeric=numeric, task=task)
    embedding = EmbeddingOptions(
        backbone=backbone,
        text=text,
        image=image,
        image_size=image_size,
        prompt=prompt,
        query_prompt=query_prompt,
        long_texts=long_texts,
    )
    search = SearchOptions(
        method=method,
        recipe=recipe,
        strength=strength,
        certified=certified,
        centroids=centroids,
        epochs=epochs,
        dim=dim,
        max_accuracy_loss=max_accuracy_loss,
        min_neighbours=min_neighbours,
    )
    utility = UtilityOptions(probe=probe, queries=queries)
    check_arguments(table_options, columns, search, utility, personal=personal)
    options = Options(
        budget,
        seed=seed,
        metric=metric,
        releases=releases,
        equal_rows=equal_rows,
        grouped=group is not None,
        records=records,
        unlinked=unlinked,
        personal=personal,
        known=known,
    )

    with step_reporter("Fitting", progress) as report_step:
        options = replace(options, progress=report_step)
        loaded = _load(data, table_options, columns, embedding, utility, options)
        methods = _check_options(loaded, table_options, columns, search, utility, options)
        if not loaded.complete.sensitive:
            return _unmeasured_rotation(loaded, options)
        prepared = _check_table(loaded, table_options, utility, options)
        searched = _evaluate(prepared, methods, search, options)
        return _report(searched, prepared.table, search)
