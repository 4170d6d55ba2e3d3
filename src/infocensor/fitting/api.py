"""`infocensor.fit`: read, search, audit, report."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import numpy as np
import pandas as pd
from torch import nn

from infocensor.auditing.inputs import EqualRows, Options
from infocensor.auditing.interpretations import as_copies
from infocensor.auditing.retrieval import read_queries
from infocensor.auditing.wording import mode_of
from infocensor.data.backbone import Backbone, LongTexts
from infocensor.data.membership import id_hashes
from infocensor.data.pretrained import keeping_embeddings
from infocensor.data.raw import TENSOR_ROW, cut_share, open_backbone, tabled
from infocensor.evaluation.scoring import BudgetMetric
from infocensor.fitting import conclusion, loading
from infocensor.fitting.fit_report import FitReport
from infocensor.fitting.held_out import held_out_figures
from infocensor.fitting.search import Choice, HyperparameterSearch, Kind, SearchContext, choose
from infocensor.models.methods import METHODS, method_class
from infocensor.models.search import Goal
from infocensor.models.task import TASKS, Task
from infocensor.serving.folder import WORSE_THAN_NONE
from infocensor.serving.model import Model
from infocensor.support.errors import InputError, reject_unused_options
from infocensor.support.plugins import Plugin
from infocensor.support.runtime import DeviceChoice, flushed_denormals, placed
from infocensor.support.spec import explained, suggest
from infocensor.support.text import names_in, say
from infocensor.tables.column_checks import column_warnings, spare_columns
from infocensor.tables.frames import fold
from infocensor.tables.labels import Bins, Missing, missing_words
from infocensor.tables.selection import Selection, TaskKind, load_selection
from infocensor.tables.transform import Hints
from infocensor.tables.values import DateOrder, DecimalMark

# A backbone only has to show its dimension. Ready embeddings must also show their directions.
BACKBONE_ROWS, EMBEDDING_ROWS = 64, 5000


def _method(name: str, task: type[Task]) -> tuple[str, Kind]:
    plugin = Plugin.find(name, Path()) if ":" in name else None
    if plugin is None and name not in METHODS:
        raise InputError(f"Unknown method '{name}'. {suggest(name, METHODS)}")
    name, kind = plugin.name if plugin else name, method_class(name, plugin)
    if task.keeps not in kind.serves:
        suited = ", ".join(sorted(n for n, other in METHODS.items() if task.keeps in other.serves))
        raise InputError(f"{name} is not for {task.purpose}. Choose from: {suited}.")
    return name, kind


def _unmeasured(chosen: Selection, data: Any, backbone: Backbone | None, options: Options) -> Model:
    """A rotation alone learns nothing, so a few rows will do to lay out its inputs."""
    order = np.random.default_rng(options.seed).permutation(len(chosen.rest))
    count = BACKBONE_ROWS if backbone else EMBEDDING_ROWS
    few = chosen.take(pd.Series(order < count, chosen.rest.index))
    dataset, schema = loading.table_dataset(
        few, options.seed, backbone=backbone, origin=data, held_out=False, personal=True
    )
    if backbone:
        layout = schema.inputs.model_copy(
            update={"cut": cut_share(chosen.rest.iloc[:, 0], backbone)}
        )
        schema = schema.model_copy(update={"inputs": layout})
    candidates = HyperparameterSearch(
        SearchContext.tuned(dataset, options, None, None), "personal", METHODS["personal"]
    )
    warnings.warn(
        "With no attribute, what a person's cosines give away is NOT MEASURED, nor whether their "
        "ids tell anything. Audit the model once you have labels.",
        stacklevel=5,
    )
    return Model.of("personal", candidates.method(candidates.config(0)), dataset, schema)


def _reported(
    model: Model,
    choice: Choice,
    table: loading.Table,
    context: SearchContext,
    goal: Goal,
    constraints: conclusion.Constraints,
) -> Model:
    """The model with its audit and report, and with any leak that these found."""
    (found, worse), record = held_out_figures(model, choice, table, context), model.record
    audit, compared, method = found["audit"], found["compared"], choice.method
    ours, undefended = compared[record.method], compared[context.task.undefended_name]
    # The remarks that make `encode` refuse the model. No other goal is about a leak.
    leaks = [(False, error) for error in audit.errors]
    if goal.budget is not None:
        promised = method.promises_certificate
        leaks.append(conclusion.budget_remark(goal, choice.chosen, audit, promised=promised))
    remarks = [*leaks]
    remarks += conclusion.score_remarks(
        constraints, goal, choice, context, ours.score, undefended.score
    )
    if goal.min_found is not None and (ours.found or 0) < goal.min_found:
        missed = f"It MISSES the goal of finding {goal.min_found:.0%} of records by their content."
        remarks.append((False, missed))
    if method is not context.standard or not context.task.predicts:
        remarks += conclusion.leak_remarks(audit, undefended, worse, context)
        leaks += [remark for remark in remarks if remark[1].startswith(WORSE_THAN_NONE)]
    if method.promises_certificate:
        remarks += conclusion.certificate_remarks(audit)
    else:
        remarks.append((True, mode_of(record)))
    bounded = all(s.certified is not None and not s.vacuous for _, s in audit.sections())
    sends_class, layout = method.release == "label", record.inputs
    report = FitReport(
        mode="certified" if bounded else "measured",
        method=record.method,
        strength=choice.chosen.strength,
        schedule=context.schedule,
        rows={role: len(context.data.rows(role)) for role in ("train", "validation", "test")},
        columns=layout.readings(),
        score=context.task.score_name,
        undefended=choice.undefended,
        trials=tuple(choice.trials),
        chosen=choice.chosen,
        limit=tuple(choice.limit),
        outlook=" ".join(
            conclusion.outlook(goal, choice.chosen, choice.limit, sends_class=sends_class)
        ),
        goal_met=all(met for met, _ in remarks),
        conclusion=" ".join(sentence for _, sentence in remarks).strip(),
        **found,
    )
    if not report.goal_met:
        warnings.warn(report.conclusion, stacklevel=5)
    leak = next((sentence for met, sentence in leaks if not met), None)
    record = record.model_copy(update={"known_leak": leak})
    return replace(model, record=record, report_files=report.files())


@placed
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

    Rows are split 60/20/20 for training, choosing and the final figures, which are in the model's
    `report`. If a goal is missed, the model is of no use or it leaks more than no defence, it is
    returned with a warning, and `report["goal_met"]` is False.

    Args:
        data: A path, data frame, array or tensor.
        target: What to predict, as a column's name or a label for each row. With none, the
            inputs' nearest neighbours are kept.
        sensitive, drop, bins, missing, equal_rows, decimal: As for `audit`.
        group, records, unlinked: As for `audit`. The search too then judges a person.
        personal: For a search within one person's records: turn each person's releases by a secret
            rotation. It needs `group`. With no goal, nothing else changes the embedding, and with
            no `sensitive` either, nothing is measured and there is no report.
        known, queries: As for `audit`.
        task: Whether a target of numbers holds classes or amounts, where that is not evident.
        features: The input columns. By default an embedding if there is one, or else all.
        text, image, image_size: A column for `backbone` to embed, and the images' side.
        backbone: A Hugging Face name or a folder. Or your own module, with `data` as its tensor.
        prompt, query_prompt: What stands before a record's text and before a query's, as a name in
            the backbone or as the text itself. By default its own for documents and queries.
        long_texts: "parts" embeds a text past the backbone's length in parts, and does not cut it.
        method: A name, or your class as `path/to/file.py:Class` or `package.module:Class`.
            `tilted` sends only a class, and leaks least. By default it is `infocensor`, or with
            no target `geometry`, held to finding 99% of records by their own content.
        recipe: "authors" trains InfoCensor with their estimator and no warm-up.
        strength: The method's λ. By default it is searched for.
        max_accuracy_loss: The points that may be lost against an undefended model. By default the
            search aims at 1.5.
        min_neighbours: With no target, the percentage to keep. By default the knee is taken.
        certified, centroids: With no target, send one of so many centroids, which has a bound.
        probe: With no target, labels to score the release on. Training never sees them.
        budget, metric, releases: Take the best model that passes this gate, as in `audit`.
        categorical, numeric: Columns whose kind is not to be guessed.
        dates: "day-first" or "month-first", for a date such as 01/02/2024.
        epochs, dim: The length of training and the release's width, in place of the usual ones.
        seed: The same table and seed give the same model.
        device, jobs: As for `audit`.
        progress: Is called with a line for each step.

    Example:
        model = infocensor.fit("loans.csv", target="repaid", sensitive="sex", drop="id")
        print(model.report["conclusion"])
    """
    if not (0 <= (max_accuracy_loss or 0) <= 100 and 0 <= (strength or 0) < math.inf):
        raise InputError("fit needs a strength of 0 or more, and a loss of 0 to 100 points.")
    if any(value is not None and value < 1 for value in (dim, epochs)):
        raise InputError("dim and epochs must be 1 or more.")
    if task not in (None, *get_args(TaskKind)) or (task and target is None):
        raise InputError("--task is 'classification' or 'regression', and needs a --target.")
    if target is not None and (
        certified or probe or personal or min_neighbours is not None or queries is not None
    ):
        raise InputError(
            "--min-neighbours, --probe, --certified, --personal and --queries are for a fit with "
            "no --target. With one, the model is certified anyway, and --max-accuracy-loss says "
            "what to keep."
        )
    if centroids is not None and not 2 <= centroids <= 256:
        raise InputError("--centroids goes with --certified, and is from 2 to 256.")
    if min_neighbours is not None and not 1 < min_neighbours <= 100:
        raise InputError(
            f"--min-neighbours is in percent, above 1 and up to 100, not {min_neighbours}."
        )
    tell = progress or (lambda _: None)
    options = Options(
        budget,
        seed=seed,
        progress=tell,
        metric=metric,
        releases=releases,
        equal_rows=equal_rows,
        grouped=group is not None,
        records=records,
        unlinked=unlinked,
        personal=personal,
        known=known,
    )
    with explained("fit"):
        words = None if missing is None else missing_words(missing)
        hints = Hints(
            dates=dates, missing=words, categorical=names_in(categorical), numeric=names_in(numeric)
        )
    if features and backbone is not None:
        raise InputError(
            "Give --features or a backbone, not both: its embedding is the only input."
        )
    said = {"prompt": prompt, "query_prompt": query_prompt, "long_texts": long_texts}
    embedder = open_backbone(data, backbone, text, image, image_size, **said)
    column, probes = text or image or (embedder and TENSOR_ROW), names_in(probe)
    if isinstance(target, str) and fold(target) in map(fold, hints.categorical):
        task = task or "classification"
    named = [column] if column else names_in(features)
    labelled = load_selection(
        tabled(data, embedder),
        sensitive,
        target=target,
        group=group,
        drop=drop,
        bins=bins,
        decimal=decimal,
        text=(*hints.categorical, *probes, *filter(None, [text, image])),
        missing=missing,
        partial=True,
        task=task,
        aside=probes,
        may_lack_attributes=personal,
        inputs=named,
    )
    labelled = loading.with_inputs(labelled, named, embedder)
    if equal_rows == "copies":
        _, inputs = loading.inputs_of(
            labelled, labelled.working().to_numpy(), hints, embedder, data
        )
        labelled = as_copies(labelled, inputs.values)
    chosen = labelled.complete()
    kept = TASKS[loading.kept_by(chosen, personal)]
    reject_unused_options(
        ("--certified", certified and personal, "a shared index, not --personal"),
        ("--probe", probe and personal, "a shared index, not --personal"),
    )
    name, kind = _method(method or ("centroid" if certified else kept.method), kept)
    if certified and not kind.promises_certificate:
        raise InputError(
            f"--certified releases a centroid, which {name} does not. Give one of them."
        )
    if recipe and kind.recipes and recipe not in kind.recipes:
        raise InputError(f"Unknown recipe '{recipe}'. {suggest(recipe, kind.recipes)}")
    sized = kind.release != "label" if kept.predicts else "width" in kind.Config.model_fields
    reject_unused_options(
        (
            "--strength",
            strength is not None and not kind.has_strength(),
            f"a method that has one, not {name}",
        ),
        ("--recipe", recipe and not kind.recipes, "--method infocensor"),
        ("--centroids", centroids and not kind.promises_certificate, "--certified"),
        ("--max-accuracy-loss", max_accuracy_loss is not None and target is None, "--target"),
        ("--epochs", epochs and not kind.has_steps(kept), f"a method that has epochs, not {name}"),
        ("--dim", dim and not sized, f"a method that sets a width, not {name}"),
        ("--numeric", numeric and embedder, "a table of inputs, not a backbone"),
        ("--dates", dates and embedder, "a table of inputs, not a backbone"),
    )
    if not chosen.sensitive:
        goals = {"budget": budget, "metric": metric, "min-neighbours": min_neighbours}
        asked = goals | {
            "strength": strength,
            "queries": queries,
            "records": records,
            "known": known or None,
        }
        reject_unused_options(
            *((f"--{flag}", value is not None, "--sensitive") for flag, value in asked.items())
        )
        return _unmeasured(chosen, data, embedder, options)
    spare = spare_columns(chosen, data)
    telling, id_notes = loading.telling_ids(chosen, spare, names_in(drop))
    probed = loading.read_probes(chosen, probes, missing)
    notes = column_warnings(chosen, hints, inputs=embedder is None, task_said=task is not None)
    table = loading.Table(
        labelled, data, notes + id_notes, probed, spare.drop(columns=list(probed), errors="ignore")
    )
    for note in table.notes:
        warnings.warn(note, stacklevel=4)
    dataset, schema = loading.table_dataset(
        chosen, seed, hints, backbone=embedder, origin=data, personal=personal
    )
    grouped_by = None if group is None or chosen.groups is None else str(chosen.groups.name)
    if grouped_by and chosen.groups is not None:
        dataset = replace(dataset, id_hashes=id_hashes(chosen.groups))
    private = {"group": grouped_by, "private_columns": probes, "telling_columns": telling}

    if queries is not None:
        table = table._replace(
            queries=read_queries(queries, schema.inputs, labelled if personal else None)
        )

    context = SearchContext.tuned(dataset, options, dim, epochs)
    goal = context.goal(
        min_neighbours, max_accuracy_loss, keeps_self_retrieval=not (method or certified)
    )
    fixed = {**kind.recipes.get(recipe or "default", {}), "count": centroids}
    fixed |= {} if kept.predicts else {"width": dim}
    choice = choose(HyperparameterSearch(context, name, kind, goal, fixed), strength)
    schema = schema.model_copy(update=private)
    model = Model.of(str(choice.chosen.method), choice.method, dataset, schema)
    constraints = conclusion.Constraints(min_neighbours, max_accuracy_loss, strength)
    return _reported(model, choice, table, context, goal, constraints)
