"""Attackers of other kinds than the MLP, and the floor that the task label sets.

scikit-learn is imported where it is used: it is slow to load, and most jobs never need it.
"""

import warnings
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from infocensor.attacks.attacker import Attacker, Case
from infocensor.attacks.grid import Guesses
from infocensor.attacks.inversion import Inversion, Reading
from infocensor.attacks.quadratic import Quadratic
from infocensor.data.dataset import AttackRows, Labels
from infocensor.data.membership import row_hashes
from infocensor.leakage.mixture import Mixture, Observations, observe
from infocensor.models.release import GaussianRelease, Release
from infocensor.support.plugins import Plugin

Classical = Literal[
    "logistic", "trees", "neighbours", "likelihood", "lookup", "quadratic", "inversion", "reading"
]

# These attackers compare every scored row with every known one, so the known ones are capped.
MAX_NEIGHBOURS = 20_000
MAX_COMPONENTS = 8_000


def label_only(target: Labels, sensitive: Labels, rows: AttackRows) -> Guesses:
    """Guesses the commonest class among known rows with the same task label."""
    case = Case(Release(target.codes), sensitive, rows, 0)
    known, classes = sensitive.codes[rows.fit], len(sensitive.classes)
    cells = target.codes[rows.fit] * classes + known
    counts = cells.bincount(minlength=len(target.classes) * classes).view(-1, classes)
    smoothed = counts + known.bincount(minlength=classes) / len(known)
    return case.guesses((smoothed / smoothed.sum(1, keepdim=True))[target.codes[case.asked]])


class Lookup(Attacker):
    """Guesses the commonest class among known rows with the very same bytes."""

    def attack(self, case: Case) -> list[Guesses]:
        hashes = row_hashes(case.releases.once())
        # Releases that link no known row to an asked one share a cell, to keep the table small.
        linking = torch.isin(hashes, hashes[case.rows.fit]) & torch.isin(hashes, hashes[case.asked])
        cells, codes = (hashes * linking).unique(return_inverse=True)
        return [label_only(Labels(codes, ("",) * len(cells)), case.labels, case.rows)]


class Likelihood(Attacker):
    """Bayes' rule on the known rows' Gaussians, from `repeats` releases of each scored row."""

    repeats: int = 1

    def attack(self, case: Case) -> list[Guesses]:
        if not isinstance(own := case.releases, GaussianRelease):
            return []
        known, rng = case.known(MAX_COMPONENTS), np.random.default_rng(case.seed)
        classes = len(case.labels.classes)
        mixture = Mixture(own.mean[known], own.scale[known], case.labels.codes[known], classes)

        def observed(rows: Tensor) -> Observations:
            if own.sent is None or self.repeats > 1:
                return observe(own.mean[rows], own.scale[rows], self.repeats, rng)
            sent = own.sent[rows].double()
            return Observations(sent, torch.zeros_like(sent), torch.zeros_like(sent), 1)

        return [
            case.guesses(
                torch.cat([mixture.posteriors(observed(c)) for c in case.asked.split(4096)])
            )
        ]


class Logistic(Attacker):
    def fit(self, released: np.ndarray, codes: np.ndarray, seed: int) -> Any:
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.linear_model import LogisticRegression

        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            return LogisticRegression(max_iter=200).fit(released, codes)


class Neighbours(Attacker):
    def fit(self, released: np.ndarray, codes: np.ndarray, seed: int) -> Any:
        from sklearn.neighbors import KNeighborsClassifier

        released, codes = released[:MAX_NEIGHBOURS], codes[:MAX_NEIGHBOURS]
        count = max(1, min(50, round(len(codes) ** 0.5 / 2)))
        return KNeighborsClassifier(count, algorithm="brute").fit(released, codes)


class Trees(Attacker):
    # Trees split on single columns, and whitening would blend those.
    whiten = False

    def fit(self, released: np.ndarray, codes: np.ndarray, seed: int) -> Any:
        from sklearn.ensemble import HistGradientBoostingClassifier

        # Its own stopping split is stratified, and fails on a class of one row.
        held = np.arange(len(codes)) % 10 == 9
        held &= np.isin(codes, codes[~held])
        stopping = {"X_val": released[held], "y_val": codes[held]} if held.any() else {}
        trees = HistGradientBoostingClassifier(
            learning_rate=0.15,
            max_iter=150,
            max_bins=63,
            l2_regularization=1.0,
            early_stopping=bool(stopping),
            n_iter_no_change=6,
            random_state=seed,
        )
        return trees.fit(released[~held], codes[~held], **stopping)


ATTACKERS: dict[str, type[Attacker]] = {
    kind.__name__.lower(): kind
    for kind in (Logistic, Trees, Neighbours, Likelihood, Lookup, Quadratic, Inversion, Reading)
}


def run_attackers(case: Case, named: Sequence[str | Plugin]) -> dict[str, Guesses]:
    """Each attacker's guesses, under its name. Several settings of one are numbered."""
    found: dict[str, Guesses] = {}
    for own in named:
        attacker = ATTACKERS[own]() if isinstance(own, str) else own.build(Attacker)
        name = own if isinstance(own, str) else own.name
        for guesses in attacker.attack(case):
            number = 1 + sum(other.split()[0] == name for other in found)
            found[f"{name} {number}" if number > 1 else name] = guesses
    return found
