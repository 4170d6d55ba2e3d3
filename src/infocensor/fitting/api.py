"""`infocensor.fit`."""

import math
import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError
from torch import nn

from infocensor.auditing.equal_rows import as_copies
from infocensor.auditing.options import EqualRows, Options
from infocensor.data.dataset import Keeps
from infocensor.data.embedding_cache import keeping_embeddings
from infocensor.data.raw import TENSOR_ROW, tabled
from infocensor.data.table import column_warnings, kept_by, table_dataset
from infocensor.fitting.no_target import fit_geometry
from infocensor.fitting.probes import read_probes
from infocensor.fitting.reports import Report, with_report
from infocensor.fitting.request import Request, open_backbone, with_inputs
from infocensor.fitting.with_target import fit_target
from infocensor.leakage.certificate import Metric
from infocensor.models.methods import METHODS, method_class
from infocensor.models.methods.base import Method
from infocensor.models.recipe import RECIPES
from infocensor.serving.model import Model
from infocensor.support.errors import InputError, explain, refuse_idle
from infocensor.support.plugins import Plugin
from infocensor.support.progress import say
from infocensor.support.runtime import flushed_denormals
from infocensor.support.spec import suggest
from infocensor.tables.dates import DateOrder
from infocensor.tables.frames import fold
from infocensor.tables.labels import Missing
from infocensor.tables.loading import load_selection
from infocensor.tables.numbers import DecimalMark
from infocensor.tables.selection import Bins, TaskKind
from infocensor.tables.suspects import looks_like_id, telling_columns, unread_columns
from infocensor.tables.transform import Hints

_TARGETS = {
    "classes": "a target of classes",
    "number": "a regression",
    "geometry": "a fit with no target",
}


def _method(named: str | None, keeps: Keeps, certified: bool) -> tuple[str, type[Method[Any]]]:
    usual = "centroid" if certified else "geometry" if keeps == "geometry" else "infocensor"
    if ":" in (name := named or usual):
        plugin = Plugin.find(name, Path())
        name, kind = plugin.name, method_class(name, plugin)
    elif name in METHODS:
        kind = METHODS[name]
    else:
        raise InputError(f"Unknown method '{name}'. {suggest(name, METHODS.data)}")
    if keeps not in kind.serves:
        suited = ", ".join(own for own in METHODS.data if keeps in METHODS[own].serves)
        raise InputError(f"{name} is not for {_TARGETS[keeps]}. Choose from: {suited}.")
    if certified and kind.release != "centroid":
        raise InputError(
            f"--certified releases a centroid, which {name} does not. Give one of them."
        )
    return name, kind


def _names(given: str | Sequence[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


@flushed_denormals()
@keeping_embeddings(say)
def fit(
    data: Any,
    *,
    target: Any = None,
    sensitive: Any,
    task: TaskKind | None = None,
    features: str | Sequence[str] = (),
    text: str | None = None,
    image: str | None = None,
    image_size: int | None = None,
    backbone: str | nn.Module | None = None,
    drop: str | Sequence[str] = (),
    group: Any = None,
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
    metric: Metric | None = None,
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
    progress: Callable[[str], None] | None = None,
) -> Model:
    """Trains an encoder that hides `sensitive`, and audits it.

    The table and its label arguments are as for `audit`. Rows are split 60/20/20 for training,
    choosing and the final figures, which are in the model's `report`.

    Unless `strength` (the method's λ) is given, it is searched for: the least leak within
    `max_accuracy_loss` points of an undefended model, or with `budget` the most accurate model
    whose certificate lies within that many points of a blind guess, for `metric` and `releases`
    as in `audit`. If a goal is missed, the nearest model is returned with a warning, and
    `report["goal_met"]` is False. So it is for a model of no use, or one that leaks more than
    the undefended one.

    `method="tilted"` sends only a class, which leaks least and has an exact certificate. Its
    curve is in `report["limit"]` whatever the method, as an estimate of the best possible.

    With no `target`, the inputs' nearest neighbours are kept instead. The goal is then `budget`,
    or `min_neighbours` in percent, or else the curve's knee. Unless `method` or `strength` is
    given, the better of `geometry` and `selective` is taken. Both are measured by attacks alone;
    `certified` sends a centroid, which has a bound. `probe` names tasks to score it on.

    `features` picks the inputs. `text` or `image` names a column for `backbone` to embed: a
    Hugging Face name or a folder. `backbone` may also be your own module, and `data` its tensor.
    `task` says whether a target of numbers holds classes or amounts, where that is not evident.

    `categorical` and `numeric` name columns whose kind is not to be guessed, and `dates` settles
    one such as 01/02/2024. `report["columns"]` says how each was read.

    `method` is a name, or your own class as `path/to/file.py:Class` or `package.module:Class`.
    `recipe="authors"` trains InfoCensor with the authors' estimator and no warm-up.
    """
    if recipe not in (None, *RECIPES):
        raise InputError(f"Unknown recipe '{recipe}'. {suggest(recipe, RECIPES)}")
    if not (0 <= (max_accuracy_loss or 0) <= 100 and 0 <= (strength or 0) < math.inf):
        raise InputError("fit needs a strength of 0 or more, and a loss of 0 to 100 points.")
    if any(value is not None and value < 1 for value in (dim, epochs)):
        raise InputError("dim and epochs must be 1 or more.")
    if task not in (None, *get_args(TaskKind)) or (task and target is None):
        raise InputError("--task is 'classification' or 'regression', and needs a --target.")
    if target is not None and (certified or probe or min_neighbours is not None):
        raise InputError(
            "--min-neighbours, --probe and --certified are for a fit with no --target. With one, "
            "the model is certified anyway, and --max-accuracy-loss says what to keep."
        )
    if centroids is not None and not (
        (certified or method == "centroid") and 2 <= centroids <= 256
    ):
        raise InputError("--centroids goes with --certified, and is from 2 to 256.")
    if min_neighbours is not None and not 1 < min_neighbours <= 100:
        raise InputError(
            f"--min-neighbours is in percent, above 1 and up to 100, not {min_neighbours}."
        )
    tell = progress or (lambda _: None)
    options = Options(
        budget, seed=seed, progress=tell, metric=metric, releases=releases, equal_rows=equal_rows
    )
    try:
        hints = Hints(dates=dates, categorical=_names(categorical), numeric=_names(numeric))
    except ValidationError as error:
        raise explain(error, "fit") from None
    if features and backbone is not None:
        raise InputError(
            "Give --features or a backbone, not both: its embedding is the only input."
        )
    embedder, probes = open_backbone(data, backbone, text, image, image_size), _names(probe)
    column = text or image or (embedder and TENSOR_ROW)
    if isinstance(target, str) and fold(target) in map(fold, hints.categorical):
        task = task or "classification"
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
    )
    named = [column] if column else _names(features)
    labelled = with_inputs(labelled, named, embeds_text=text is not None)
    labelled = as_copies(labelled) if equal_rows == "copies" else labelled
    chosen = labelled.complete()
    pinned = certified or method is not None or strength is not None
    asked = method
    method, kind = _method(method, kept_by(chosen), certified)
    keys = kind.Config.model_fields
    # With no target and no method named, the search tries a map, which takes all of these.
    trains = target is not None or method == "geometry" or ":" in (asked or "")
    sized = kind.release != "label" if target is not None else "width" in keys
    refuse_idle(
        (
            "--strength",
            strength is not None and not kind.has_strength(),
            f"a method that has one, not {method}",
        ),
        ("--recipe", recipe and kind is not METHODS["infocensor"], "--method infocensor"),
        ("--max-accuracy-loss", max_accuracy_loss is not None and target is None, "--target"),
        ("--epochs", epochs and not trains, f"a method that has epochs, not {method}"),
        ("--dim", dim and not sized, f"a method that sets a width, not {method}"),
        ("--equal-rows", equal_rows and group is not None, "a table with no --group"),
        ("--numeric", numeric and embedder, "a table of inputs, not a backbone"),
        ("--dates", dates and embedder, "a table of inputs, not a backbone"),
    )
    others = chosen.other_columns()
    if drop and isinstance(data, str | os.PathLike):
        unread = unread_columns(Path(data), _names(drop), chosen)
        others = others.drop(columns=list(unread), errors="ignore").join(unread)
    telling = telling_columns(others, chosen)
    probed = read_probes(chosen, probes, missing)
    notes = column_warnings(chosen, hints, inputs=embedder is None, task_said=task is not None)
    ids = [*_names(drop), *([group] if isinstance(group, str) else [])]
    notes += [
        f"'{name}' tells {attribute} by itself, so `encode` refuses it as an id."
        for name, attribute in telling.items()
        if fold(name) in map(fold, ids) or looks_like_id(others[name].dropna())
    ]
    for note in notes:
        warnings.warn(note, stacklevel=3)
    dataset, layout = table_dataset(chosen, seed, hints, backbone=embedder, origin=data)
    grouped_by = None if group is None or chosen.groups is None else str(chosen.groups.name)
    request = Request(
        labelled, dataset, layout, data, options, grouped_by, probes, tuple(notes), telling
    )

    report: Report
    sizes = {"epochs": epochs, "dim": dim}
    if target is None:
        model, report = fit_geometry(
            request,
            method,
            kind,
            probed,
            strength=strength,
            min_neighbours=min_neighbours,
            centroids=centroids,
            pinned=pinned,
            **sizes,
        )
    else:
        model, report = fit_target(
            request,
            method,
            kind,
            recipe=recipe or "default",
            strength=strength,
            max_accuracy_loss=max_accuracy_loss,
            **sizes,
        )
    if not report.goal_met:
        warnings.warn(report.conclusion, stacklevel=3)
    return with_report(model, report)
