"""The rows on which one attribute is audited: which the model has seen, and how they are split."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from infocensor.auditing.inputs import AuditInput, Options
from infocensor.data.dataset import Labels, encode_labels
from infocensor.data.splits import audit_rows, validating_on_unseen
from infocensor.evaluation.aggregation import PersonAggregator
from infocensor.evaluation.evaluator import Evaluator
from infocensor.evaluation.joint import joint_labels


class AuditSample:
    """The labelled rows of one attribute, split for the attackers, with their evaluator.

    Several `columns` count as one attribute. Rows that lack any of them are left out.
    """

    def __init__(self, audited: AuditInput, columns: Sequence[pd.Series], options: Options) -> None:
        labelled = pd.concat(columns, axis=1).notna().all(axis=1)
        audited = audited.take(labelled)
        self.table, self.encoder, self.raw = audited.table, audited.encoder, audited.raw
        self.labels = joint_labels([encode_labels(column[labelled]) for column in columns])
        self.options, self.people = options, self.table.group_numbers()

        # For each row, whether the model has seen its person in training or tuning.
        self.seen = audited.seen_people()
        self.unseen = torch.from_numpy(np.flatnonzero(~self.seen))
        self.ambiguous_share = self._ambiguous_share()

        codes, rng = self.labels.codes.numpy(), np.random.default_rng(options.seed)
        self.rows = audit_rows(codes, self.people, self.seen, rng)
        # The rows that the encoder trained on, if its kind of model memorises them.
        self.trained = None
        if self.encoder is not None and self.encoder.record.task.memorises:
            self.trained = self.seen if self.encoder.trained is None else self.encoder.trained
            self.rows = validating_on_unseen(
                self.rows, codes, self.people, self.trained, options.seed
            )
        self.tests_on_seen = bool(self.seen[self.rows.test.numpy()].any())

        threat_model = options.threat_model
        self.releases = audited.releases.seen_with(threat_model.known_rows(self.rows, options.seed))
        self.evaluator = Evaluator(
            self.labels,
            self.rows,
            self.people,
            options.seed,
            threat_model,
            options.confidence,
            inputs=self.raw,
            contents=self.encoder.contents if self.encoder and self.releases.noisy else None,
            baseline_rows=torch.arange(len(self.people)) if self.tests_on_seen else self.unseen,
            plugins=options.attackers,
        )

    def _ambiguous_share(self) -> float:
        """Returns the share of people who may be new, but were taken for seen ones."""
        of_rows = self.encoder.ambiguous_share if self.encoder else 0.0
        seen_by_person = pd.Series(self.seen).groupby(self.people).first()
        # A person with several rows has as many chances to be taken for a seen one.
        of_people = of_rows * len(self.people) / len(seen_by_person)
        return max(of_rows, min(of_people, float(seen_by_person.mean())))

    @property
    def aggregator(self) -> PersonAggregator:
        return self.evaluator.aggregator

    @property
    def maybe_memorised(self) -> bool:
        """Returns whether the model may have trained on the test rows, and so hide them better.

        It is False if most rows may match a training row by coincidence, since new rows would too.
        """
        if self.encoder is None:
            return False
        return self.encoder.seen is None or (self.tests_on_seen and self.ambiguous_share < 0.5)

    def with_labels(self, labels: Labels) -> "AuditSample":
        """Returns the same rows, people and split, for other labels."""
        other = copy.copy(self)
        other.labels, other.evaluator = labels, replace(self.evaluator, labels=labels)
        return other
