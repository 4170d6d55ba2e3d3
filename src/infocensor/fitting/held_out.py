"""Measuring the chosen model, once, on the rows that played no part in choosing it."""

from typing import Any

import numpy as np
import pandas as pd

from infocensor.attacks.scoring import Attack
from infocensor.auditing.engine import run_audit
from infocensor.auditing.findings import Audit
from infocensor.auditing.options import Options
from infocensor.auditing.section import Section
from infocensor.auditing.subject import Subject, encoded
from infocensor.data.dataset import Dataset
from infocensor.data.raw import model_inputs
from infocensor.data.table import TEST_SHARE
from infocensor.fitting.trials import mean_accuracy
from infocensor.leakage.certificate import Metric
from infocensor.leakage.fairness import fairness_figures
from infocensor.model.api import Model
from infocensor.models.censor import Censor
from infocensor.models.methods.base import Method
from infocensor.models.release import encode_all
from infocensor.support.seeding import derive_seed
from infocensor.tables.selection import Selection
from infocensor.training.evaluation import majority_rate, predict_rows


def _audit(
    model: Model, chosen: Selection, roles: pd.Series, options: Options, notes: list[str]
) -> tuple[Audit, Subject]:
    # Clients also send rows that lack a label for training, so the same share of those is tested.
    people = chosen.group_numbers()
    drawn = np.random.default_rng(derive_seed("untrained", options.seed)).random(people.max() + 1)
    roles = roles.reindex(chosen.rest.index).groupby(people).transform("first")
    seen = roles.index[np.where(roles.isna(), drawn[people] >= TEST_SHARE, roles != "test")]

    def view(rows: Selection) -> Subject:
        inputs = model_inputs(rows.rest, model.record.inputs, None, rows.source)
        return encoded(rows, model, inputs, rows.rest.index.isin(seen), options)

    subject = view(chosen)
    return run_audit(*subject, options, notes, view=view), subject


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


def held_out_figures(
    model: Model,
    undefended: Method[Any],
    data: Dataset,
    labelled: Selection,
    options: Options,
    notes: list[str],
) -> dict[str, Any]:
    """The report's fields that come from the test rows. `data` holds the complete rows."""
    roles = pd.Series(data.roles["split"], labelled.complete().rest.index)
    audit, subject = _audit(model, labelled, roles, options, notes)
    own, plain = (encode_all(m.censor, data.inputs) for m in (model, undefended))
    test, truth, defended = data.rows("test"), data.target.codes, model.record.method != "standard"
    predictions, classes = (
        predict_rows(model.head, own, test, options.seed),
        len(data.target.classes),
    )
    return {
        "accuracy": mean_accuracy(model, own, truth, test),
        "undefended_accuracy": mean_accuracy(undefended, plain, truth, test),
        "undefended_attacks": _undefended_attacks(subject, undefended.censor, options)
        if defended
        else {},
        "task_majority": majority_rate(truth[test]),
        "fairness": {
            n: fairness_figures(predictions, s, test, classes) for n, s in data.sensitive.items()
        },
        "audit": audit,
    }
