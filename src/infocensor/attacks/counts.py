"""Attacks from a table of counts, for releases and labels that have few distinct values."""

import torch

from infocensor.attacks.attacker import Attacker, AttackSchedule, Case, Logits
from infocensor.attacks.stopping import MIN_ROWS_FOR_SHORTCUTS
from infocensor.data.dataset import AttackRows, Labels
from infocensor.data.membership import row_hashes
from infocensor.models.release import ClassRelease, Release


def label_only(target: Labels, sensitive: Labels, rows: AttackRows) -> Logits:
    """Predicts the commonest class among known rows with the same task label."""
    case = Case(Release(target.codes), sensitive, rows, 0)
    known, classes = sensitive.codes[rows.train], len(sensitive.classes)
    cells = target.codes[rows.train] * classes + known
    counts = cells.bincount(minlength=len(target.classes) * classes).view(-1, classes)
    smoothed = counts + known.bincount(minlength=classes) / len(known)
    return case.logits((smoothed / smoothed.sum(1, keepdim=True))[target.codes[case.asked]])


class Lookup(Attacker):
    """Predicts the commonest class among known rows whose releases have the very same bytes."""

    def attack(self, case: Case) -> list[Logits]:
        hashes = row_hashes(case.releases.once())
        # Releases that link no known row to an asked one share a cell, to keep the table small.
        linking = torch.isin(hashes, hashes[case.rows.train]) & torch.isin(
            hashes, hashes[case.asked]
        )
        cells, codes = (hashes * linking).unique(return_inverse=True)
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
