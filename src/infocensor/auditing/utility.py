"""Measures the task's accuracy, for an audit with --min-accuracy."""

import numpy as np
import torch
from torch import Tensor

from infocensor.auditing.findings import Utility
from infocensor.auditing.inputs import AuditInput, Encoder, Options
from infocensor.auditing.model_losses import target_labels
from infocensor.auditing.sample import AuditSample
from infocensor.checks.issue import Issue, warning
from infocensor.data.dataset import encode_labels
from infocensor.data.splits import MIN_UNSEEN
from infocensor.evaluation.results import Attack
from infocensor.models.release import Release
from infocensor.models.task import majority_rate
from infocensor.support.errors import InputError
from infocensor.support.statistics import grouped_interval
from infocensor.tables.labels import clean_labels


@torch.no_grad()
def _scored_head(
    encoder: Encoder,
    releases: Release,
    truth: Tensor,
    rows: np.ndarray,
    people: np.ndarray,
    confidence: float,
) -> Attack:
    assert encoder.head is not None
    outputs = encoder.head.eval()(releases.once()[rows])
    hits = (encoder.record.task.predictions(outputs) == truth[rows]).numpy()
    low, high = grouped_interval(hits, people[rows], confidence)
    return Attack(name="the model's head", accuracy=float(np.mean(hits)), low=low, high=high)


def _head_accuracy(sample: AuditSample) -> Attack:
    """Returns the accuracy of the server's own head, on releases of rows that are new to it."""
    encoder, target = sample.encoder, sample.table.target
    assert encoder and encoder.head and target is not None
    truth = encode_labels(target, encoder.record.classes).codes
    if (truth < 0).all():
        # The file may name the classes of which the model knows only the numbers.
        coded = clean_labels(sample.table.whole[target.name])
        truth = encode_labels(coded, encoder.record.classes).codes
    if (truth < 0).all():
        raise InputError(
            f"'{target.name}' holds none of the model's classes: "
            f"{', '.join(encoder.record.classes[:10])}."
        )
    rows = torch.arange(len(truth)) if sample.tests_on_seen else sample.unseen
    return _scored_head(
        encoder, sample.releases, truth, rows.numpy(), sample.people, sample.options.confidence
    )


def measure_utility(audited: AuditInput, options: Options, issues: list[Issue]) -> Utility | None:
    """Compares the task's accuracy with --min-accuracy, if that was given.

    Without a model, the attackers learn the task, and the best of them gives the accuracy.
    """
    if options.min_accuracy is None:
        return None
    if audited.encoder and not audited.encoder.record.classes:
        raise InputError(
            "--min-accuracy is for a model that predicts classes, and this one does not."
        )
    if audited.table.target is None:
        raise InputError("--min-accuracy needs the task's label. Name its column with --target.")
    sample = AuditSample(audited, [audited.table.target], options)
    options.progress("measuring the task's accuracy")
    if sample.encoder is None:
        predictions = sample.evaluator.attack("full", sample.releases)
        accuracy = sample.aggregator.by_row.headline(predictions)
    else:
        accuracy = _head_accuracy(sample)
    minimum, majority = options.min_accuracy / 100, majority_rate(sample.labels.codes)
    if minimum <= majority:
        message = f"Guessing the task's majority class, {majority:.1%}, meets --min-accuracy."
        issues.append(warning("vacuous_min_accuracy", message))
    if accuracy.high < minimum:
        return Utility(accuracy=accuracy, minimum=minimum, verdict="too_inaccurate")
    if accuracy.low >= minimum and not sample.maybe_memorised:
        return Utility(accuracy=accuracy, minimum=minimum, verdict="useful")
    return Utility(accuracy=accuracy, minimum=minimum, verdict="inconclusive")


def task_accuracy(audited: AuditInput, confidence: float) -> Attack | None:
    """Returns the head's accuracy on the rows of new people, if there are enough with a target."""
    encoder = audited.encoder
    if encoder is None or encoder.head is None or not encoder.record.classes:
        return None
    if (target := target_labels(audited.table, encoder.record)) is None:
        return None
    rows = np.flatnonzero(target.notna().to_numpy() & ~audited.seen_people())
    if len(rows) < MIN_UNSEEN:
        return None
    truth = encode_labels(target, encoder.record.classes).codes
    return _scored_head(
        encoder, audited.releases, truth, rows, audited.table.group_numbers(), confidence
    )
