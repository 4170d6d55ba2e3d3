"""Attacks from a table of counts, for releases and labels that have few distinct values."""

import torch

from infocensor.attacks.attacker import Attacker, AttackSchedule, Case, Logits
from infocensor.attacks.stopping import MIN_ROWS_FOR_SHORTCUTS
from infocensor.data.dataset import AttackRows, Labels
from infocensor.data.membership import row_hashes
from infocensor.models.release import ClassRelease, Release


def label_only(target: Labels, sensitive: Labels, rows: AttackRows) -> Logits:
    """Predicts the commonest sensitive class among the training rows with the same task label."""
    case = Case(Release(target.codes), sensitive, rows, 0)
    train_codes, classes = sensitive.codes[rows.train], len(sensitive.classes)
    cells = target.codes[rows.train] * classes + train_codes
    counts = cells.bincount(minlength=len(target.classes) * classes).view(-1, classes)
    smoothed = counts + train_codes.bincount(minlength=classes) / len(train_codes)
    return case.logits(
        (smoothed / smoothed.sum(1, keepdim=True))[target.codes[case.evaluation_rows]]
    )


class Lookup(Attacker):
    """Predicts the commonest class among the training rows whose releases have the same bytes."""

    def attack(self, case: Case) -> list[Logits]:
        hashes = row_hashes(case.releases.once())
        in_training = torch.isin(hashes, hashes[case.rows.train])
        in_evaluation = torch.isin(hashes, hashes[case.evaluation_rows])
        # Releases that do not occur on both sides share one cell, to keep the table small.
        cells, codes = torch.where(in_training & in_evaluation, hashes, 0).unique(
            return_inverse=True
        )
        return [label_only(Labels(codes, ("",) * len(cells)), case.labels, case.rows)]


def may_count(schedule: AttackSchedule, kind: type[Release]) -> bool:
    """Returns whether such releases are attacked from their counts, given enough rows.

    From a one-hot class, any attacker can learn only how often each attribute goes with it.
    Centroids differ, since near ones are alike.
    """
    return schedule.count_classes and kind is ClassRelease


def counts_suffice(case: Case) -> bool:
    """Returns whether `Lookup` stands in for our other attackers.

    With few rows the counts have near ties, which other attackers may break better.
    """
    has_enough_rows = len(case.rows.validation) >= MIN_ROWS_FOR_SHORTCUTS
    return has_enough_rows and may_count(case.schedule, type(case.releases))
