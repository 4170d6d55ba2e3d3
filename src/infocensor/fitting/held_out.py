"""Measuring the chosen model and its baselines, once, on rows that had no part in choosing it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from infocensor.auditing.attribute import audit_attribute
from infocensor.auditing.engine import run_audit
from infocensor.auditing.findings import Audit
from infocensor.auditing.inputs import AuditInput, encoded
from infocensor.auditing.retrieval import retrieval
from infocensor.auditing.sample import AuditSample
from infocensor.data.dataset import Dataset, Labels
from infocensor.data.raw import read_inputs
from infocensor.evaluation.results import Attack
from infocensor.fitting.choice import Choice
from infocensor.fitting.fit_report import Compared
from infocensor.fitting.loading import TEST_SHARE, Table
from infocensor.fitting.search import HyperparameterSearch, SearchContext
from infocensor.leakage.certificate import Metric
from infocensor.models.layers import Head, minimise
from infocensor.models.methods import METHODS
from infocensor.models.methods.base import Method
from infocensor.models.release import Release, encode_all
from infocensor.models.task import hit_rate, majority_rate
from infocensor.serving.model import Model
from infocensor.serving.noise import trial_noise
from infocensor.support.randomness import derive_seed
from infocensor.support.statistics import Rate, weighted_sum
from infocensor.tables.selection import Selection

MAX_PROBE_ROWS = 20_000

# A head, and what gives its releases of any rows.
Sender = tuple[Head, Callable[[Tensor], Release]]


def _audit(model: Model, table: Table, context: SearchContext) -> tuple[Audit, AuditInput]:
    """Audits the model on its test rows. Also returns the rows and releases that were audited."""
    labelled, options, layout = table.labelled, context.options, model.record.inputs
    roles = pd.Series(context.data.roles["split"], labelled.complete().rest.index)
    # Clients also send rows that lack a label for training, so the same share of those is tested.
    people = labelled.group_numbers()
    drawn = np.random.default_rng(derive_seed("untrained", options.seed)).random(people.max() + 1)
    roles = roles.reindex(labelled.rest.index).groupby(people).transform("first")
    seen = roles.index[np.where(roles.isna(), drawn[people] >= TEST_SHARE, roles != "test")]

    def view(rows: Selection) -> AuditInput:
        origin = table.origin if layout.backbone else None
        inputs, contents = read_inputs(rows.rest, layout, origin, rows.source)
        found = encoded(rows, model, inputs, rows.rest.index.isin(seen), options, 0.0, contents)
        trained = rows.rest.index.isin(roles.index[roles == "train"])
        return found._replace(encoder=found.encoder and replace(found.encoder, trained=trained))

    audit_input = view(labelled).with_texts(table.texts)
    neighbours = retrieval(audit_input, model.distribution, table.queries)
    audit = run_audit(
        audit_input, options, table.issues, view=view, spare=table.spare, neighbours=neighbours
    )
    return audit, audit_input.usable()


def _labelled(data: Dataset, labels: Labels, role: str) -> Tensor:
    rows = data.rows(role)
    return rows[labels.codes[rows] >= 0]


def _probe_accuracy(released: Tensor, data: Dataset, labels: Labels) -> float:
    """Returns the test accuracy of a logistic regression on the releases' directions."""
    known, test = _labelled(data, labels, "train"), _labelled(data, labels, "test")
    known = known[:: 1 + len(known) // MAX_PROBE_ROWS]
    unit = normalize(released - released[known].mean(0), dim=1)
    weight = torch.zeros(unit.shape[1], len(labels.classes), requires_grad=True)
    bias = torch.zeros(len(labels.classes), requires_grad=True)
    inputs, codes = unit[known], labels.codes[known]

    def loss() -> Tensor:
        decay = weight.square().sum() / (4 * len(codes))
        return cross_entropy(inputs @ weight + bias, codes) + decay

    minimise(loss, [weight, bias])
    return hit_rate((unit[test] @ weight + bias).argmax(1), labels.codes[test])


def _sent(method: Method[Any], seed: int, inputs: Tensor) -> Release:
    noise = partial(trial_noise(seed), inputs, method.censor.dim, None)
    return encode_all(method.censor, inputs).send(lambda: torch.from_numpy(noise()))


def _baselines(context: SearchContext, score: float) -> dict[str, Sender]:
    """Returns no defence, and the task's baselines at the strengths that keep this score."""
    found: dict[str, Sender] = {
        context.task.undefended_name: (context.standard.head, context.unprotected)
    }
    for label, name in context.task.baselines.items():
        candidates = HyperparameterSearch(context, name, METHODS[name])
        method = candidates.method(candidates.config(candidates.keeping(score)))
        found[label] = method.head, partial(_sent, method, context.options.seed)
    return found


def _attacks(
    senders: Mapping[str, Sender], audit_input: AuditInput, context: SearchContext
) -> dict[str, dict[str, dict[str, float]]]:
    """Attacks each baseline on the audit's rows, with the attackers that the search used."""
    if not senders:
        return {}
    sent = {label: send(audit_input.inputs) for label, (_, send) in senders.items()}
    attacks: dict[str, Any] = {label: {"attacks": {}, "balanced_attacks": {}} for label in sent}
    for name, column in audit_input.table.sensitive.items():
        context.options.progress(f"{name}: attacking the baselines")
        evaluator = AuditSample(audit_input, [column], context.options).evaluator
        labelled = torch.tensor(column.notna().to_numpy())
        for label, releases in sent.items():
            plain, balanced = evaluator.evaluate(
                context.screening_suite(), releases.take(labelled), ("accuracy", "balanced")
            )
            attacks[label]["attacks"][name] = plain.accuracy
            attacks[label]["balanced_attacks"][name] = balanced.accuracy
    return attacks


def _is_clearly_above(attack: Attack, other: Attack) -> bool:
    rates = [Rate(a.accuracy, a.low, a.high) for a in (attack, other)]
    return weighted_sum(rates, (1, -1)).low > 0


def _worse_than_no_defence(
    audit: Audit,
    undefended: AuditInput,
    attacks: dict[str, dict[str, float]],
    context: SearchContext,
) -> set[tuple[str, Metric]]:
    """Returns the attributes and metrics in which the model clearly leaks more than no defence.

    So far the undefended release has faced only a few attackers. Where the model seems worse, it
    now faces all that the model did, and its `attacks` are updated.
    """
    options = replace(context.options, budget=None, certified=False, by_records=False, releases=1)
    metrics, worse = context.accuracies(context.options.metrics), set[tuple[str, Metric]]()
    keys: dict[Metric, str] = {"accuracy": "attacks", "balanced": "balanced_attacks"}
    for name, ours in audit.attributes.items():
        if all(ours.attack(metric).low <= attacks[keys[metric]][name] for metric in metrics):
            continue
        column = undefended.table.sensitive[name]
        sample = AuditSample(undefended, [column], options)
        theirs = audit_attribute(f"{name}, undefended", sample).audit
        for metric, key in keys.items():
            attacks[key][name] = theirs.attack(metric).accuracy
        worse |= {(name, m) for m in metrics if _is_clearly_above(ours.attack(m), theirs.attack(m))}
    return worse


def held_out_figures(
    model: Model, choice: Choice, table: Table, context: SearchContext
) -> tuple[dict[str, Any], set[tuple[str, Metric]]]:
    """Returns the report's fields from the test rows, and where the model is worse than none."""
    (audit, audit_input), data, task = _audit(model, table, context), context.data, context.task
    name, seed, test = model.record.method, context.options.seed, data.rows("test")
    senders, truth = _baselines(context, choice.chosen.score or 0), context.truth(test)
    if not task.predicts:
        # As the user's index has them today, and not centred.
        origin = model.record.inputs.origin()
        senders[task.undefended_name] = model.head, lambda inputs: Release(inputs - origin)
    # With no target the undefended release is the raw input, which the audit has attacked.
    raw = {} if task.predicts else {task.undefended_name: Compared.attacks_in(audit, raw=True)}
    attacks = raw | _attacks(
        {n: s for n, s in senders.items() if n not in raw}, audit_input, context
    )
    worse = set[tuple[str, Metric]]()
    if choice.method is not context.standard or not task.predicts:
        undefended = audit_input._replace(
            releases=senders[task.undefended_name][1](audit_input.inputs)
        )
        worse = _worse_than_no_defence(audit, undefended, attacks[task.undefended_name], context)
    senders[name] = (model.head, partial(_sent, choice.method, seed))
    attacks[name] = Compared.attacks_in(audit)
    sent = {label: send(data.inputs) for label, (_, send) in senders.items()}
    predictions = task.predict(model.head, sent[name], test, seed)
    fairness = {n: task.fairness(predictions, labels, test) for n, labels in data.sensitive.items()}

    def compared(label: str) -> Compared:
        released = sent[label]
        probes = {n: _probe_accuracy(released.once(), data, p) for n, p in table.probes.items()}
        head, send = senders[label]
        figures: dict[str, Any]
        if task.predicts:
            figures = {"score": task.mean_score(head, released, test, truth)}
        else:
            # Attributes are left out, since only the model's own audit searches within a class.
            theirs = AuditInput(
                replace(audit_input.table, sensitive={}),
                send(audit_input.inputs),
                audit_input.encoder,
            )
            found = audit.neighbours if label == name else retrieval(theirs, send, table.queries)
            assert found is not None
            figures = {"score": found.kept} | found.model_dump(
                include={"within_hundred", "found", "queries"}
            )
        return Compared.model_validate(figures | attacks[label] | {"probes": probes})

    return {
        "compared": {label: compared(label) for label in senders},
        "task_majority": task.baseline_score(truth),
        "blind_probes": {
            n: majority_rate(p.codes[_labelled(data, p, "test")]) for n, p in table.probes.items()
        },
        "fairness": {attribute: figures for attribute, figures in fairness.items() if figures},
        "audit": audit,
    }, worse
