"""Whether the representation is still good for its task."""

import numpy as np
import torch

from infocensor.attacks.scoring import Attack
from infocensor.auditing.findings import Utility
from infocensor.auditing.options import Options
from infocensor.auditing.section import Section
from infocensor.auditing.subject import Subject
from infocensor.data.dataset import encode_labels
from infocensor.models.task import majority_rate
from infocensor.support.errors import InputError
from infocensor.support.intervals import grouped_interval


@torch.no_grad()
def _head_accuracy(section: Section) -> Attack:
    """Of the server's own head, on the bytes sent for rows that the model has not seen."""
    encoder, target = section.encoder, section.chosen.target
    assert encoder and encoder.head and target is not None
    truth = encode_labels(target, encoder.record.classes).codes
    if (truth < 0).all():
        raise InputError(
            f"'{target.name}' holds none of the model's classes: "
            f"{', '.join(encoder.record.classes[:10])}."
        )
    rows = torch.arange(len(truth)) if section.scored_on_seen else section.unseen
    outputs = encoder.head.eval()(section.releases.once()[rows])
    hits = (encoder.record.task.predictions(outputs) == truth[rows]).numpy()
    low, high = grouped_interval(hits, section.groups[rows.numpy()], section.options.confidence)
    return Attack(name="the model's head", accuracy=float(np.mean(hits)), low=low, high=high)


def measure_utility(subject: Subject, options: Options, warnings: list[str]) -> Utility | None:
    """Without a model, the attackers learn the task instead, and the best of them stands for it."""
    if options.min_accuracy is None:
        return None
    if subject.encoder and not subject.encoder.record.classes:
        raise InputError(
            "--min-accuracy is for a model that predicts classes, and this one does not."
        )
    if subject.chosen.target is None:
        raise InputError("--min-accuracy needs the task's label. Name its column with --target.")
    section = Section(subject, [subject.chosen.target], options)
    options.progress("measuring the task's accuracy")
    if section.encoder is None:
        found = section.judge.best(section.attackers.everything(section.releases))
    else:
        found = _head_accuracy(section)
    minimum, majority = options.min_accuracy / 100, majority_rate(section.labels.codes)
    if minimum <= majority:
        warnings.append(
            f"Guessing the task's majority class, {majority:.1%}, meets --min-accuracy."
        )
    if found.high < minimum:
        return Utility(accuracy=found, minimum=minimum, verdict="too_inaccurate")
    useful = found.low >= minimum and not section.maybe_memorised
    return Utility(accuracy=found, minimum=minimum, verdict="useful" if useful else "inconclusive")
