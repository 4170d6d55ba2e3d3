"""Measuring the chosen model, once, on the rows that played no part in choosing it."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from infocensor.attacks.scoring import Attack
from infocensor.auditing.engine import run_audit
from infocensor.auditing.findings import Audit
from infocensor.auditing.options import Options
from infocensor.auditing.section import Section
from infocensor.auditing.subject import Subject, encoded
from infocensor.data.raw import read_inputs
from infocensor.data.table import TEST_SHARE
from infocensor.fitting.request import Request
from infocensor.fitting.trials import mean_accuracy
from infocensor.leakage.certificate import Metric
from infocensor.models.censor import Censor
from infocensor.models.methods.base import Method
from infocensor.models.release import encode_all
from infocensor.serving.model import Model
from infocensor.support.randomness import derive_seed
from infocensor.tables.selection import Selection
from infocensor.training.evaluation import predict_rows


def held_out_audit(model: Model, request: Request) -> tuple[Audit, Subject]:
    chosen, options = request.labelled, request.options
    roles = pd.Series(request.data.roles["split"], chosen.complete().rest.index)
    # Clients also send rows that lack a label for training, so the same share of those is tested.
    people = chosen.group_numbers()
    drawn = np.random.default_rng(derive_seed("untrained", options.seed)).random(people.max() + 1)
    roles = roles.reindex(chosen.rest.index).groupby(people).transform("first")
    seen = roles.index[np.where(roles.isna(), drawn[people] >= TEST_SHARE, roles != "test")]

    def view(rows: Selection) -> Subject:
        origin = request.origin if request.layout.backbone else None
        inputs, contents = read_inputs(rows.rest, request.layout, origin, rows.source)
        own = encoded(rows, model, inputs, rows.rest.index.isin(seen), options, 0.0, contents)
        trained = rows.rest.index.isin(roles.index[roles == "train"])
        return own._replace(encoder=own.encoder and replace(own.encoder, trained=trained))

    _, releases, encoder, raw = subject = view(chosen)
    audit = run_audit(chosen, releases, encoder, options, list(request.notes), view=view, raw=raw)
    return audit, subject


def _undefended_attacks(
    subject: Subject, censor: Censor, options: Options
) -> dict[str, dict[Metric, Attack]]:
    """On the rows that the audit scored."""
    plain, found = subject._replace(releases=encode_all(censor, subject.inputs)), {}
    for name, column in subject.chosen.sensitive.items():
        options.progress(f"{name}: attacking the undefended model")
        section = Section(plain, [column], options)
        attempts = section.attackers.quick(section.releases)
        found[name] = {metric: section.judge.best(attempts, metric) for metric in options.metrics}
    return found


def held_out_figures(model: Model, undefended: Method[Any], request: Request) -> dict[str, Any]:
    """The report's fields that come from the test rows."""
    (audit, subject), data, task = held_out_audit(model, request), request.data, model.task
    own, plain = (encode_all(m.censor, data.inputs) for m in (model, undefended))
    test, truth, defended = data.rows("test"), data.target.codes, model.record.method != "standard"
    predictions = predict_rows(model.head, own, test, request.options.seed, task)
    return {
        "score": "accuracy" if data.keeps == "classes" else "R²",
        "accuracy": mean_accuracy(model, own, truth, test),
        "undefended_accuracy": mean_accuracy(undefended, plain, truth, test),
        "undefended_attacks": _undefended_attacks(subject, undefended.censor, request.options)
        if defended
        else {},
        "task_majority": task.blind_score(truth[test]),
        "fairness": {n: task.fairness(predictions, s, test) for n, s in data.sensitive.items()},
        "audit": audit,
    }
