"""Attackers of other kinds than the MLP, and the floor that the task label sets."""

import warnings
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from infocensor.attacks.grid import Guesses
from infocensor.attacks.releases import Intercepted, Releases, attacker_view
from infocensor.data.dataset import AttackRows, Labels
from infocensor.membership import row_hashes
from infocensor.mixture import Mixture, Observations, observe
from infocensor.seeding import seeded

Classical = Literal["logistic", "trees", "neighbours", "likelihood"]

# These attackers compare every scored row with every known one, so the known ones are capped.
MAX_NEIGHBOURS = 20_000
MAX_COMPONENTS = 8_000
MAX_FIT_ROWS = 200_000


def _split(scores: Tensor, rows: AttackRows) -> Guesses:
    return Guesses(scores[: len(rows.stop)], scores[len(rows.stop) :])


def _log(probabilities: Tensor) -> Tensor:
    return probabilities.clamp_min(1e-30).log().float()


def _sample(rows: Tensor, limit: int, seed: int) -> Tensor:
    with seeded("known rows", seed):
        return rows[torch.randperm(len(rows))[:limit]]


def label_only(target: Labels, sensitive: Labels, rows: AttackRows) -> Guesses:
    """Guesses the commonest class among known rows with the same task label."""
    known, classes = sensitive.codes[rows.fit], len(sensitive.classes)
    cells = target.codes[rows.fit] * classes + known
    counts = cells.bincount(minlength=len(target.classes) * classes).view(-1, classes)
    smoothed = counts + known.bincount(minlength=classes) / len(known)
    posterior = smoothed / smoothed.sum(1, keepdim=True)
    return _split(_log(posterior[target.codes[torch.cat(rows[1:])]]), rows)


def lookup_attack(sent: Tensor, sensitive: Labels, rows: AttackRows) -> Guesses:
    """Guesses the commonest class among known rows with the very same bytes."""
    hashes = row_hashes(sent)
    # Releases that link no known row to an asked one share a cell, which keeps the table small.
    linking = torch.isin(hashes, hashes[rows.fit]) & torch.isin(hashes, hashes[torch.cat(rows[1:])])
    cells, codes = (hashes * linking).unique(return_inverse=True)
    return label_only(Labels(codes, ("",) * len(cells)), sensitive, rows)


def likelihood_attack(
    releases: Releases, sensitive: Labels, rows: AttackRows, *, repeats: int = 1, seed: int
) -> Guesses:
    """Bayes' rule on the known rows' Gaussians, from `repeats` releases of each scored row."""
    if releases.scale is None:
        raise ValueError("The likelihood attacker needs a Gaussian encoder.")
    known = _sample(rows.fit, MAX_COMPONENTS, seed)
    mean, scale = releases.mean, releases.scale
    mixture = Mixture(mean[known], scale[known], sensitive.codes[known], len(sensitive.classes))
    rng = np.random.default_rng(seed)

    def observed(chunk: Tensor) -> Observations:
        if isinstance(releases, Intercepted) and repeats == 1:
            sent = releases.sent[chunk].double()
            return Observations(sent, torch.zeros_like(sent), torch.zeros_like(sent), 1)
        return observe(mean[chunk], scale[chunk], repeats, rng)

    posteriors = [mixture.posteriors(observed(c)) for c in torch.cat(rows[1:]).split(4096)]
    return _split(_log(torch.cat(posteriors)), rows)


def _fit_estimator(name: str, features: np.ndarray, codes: np.ndarray, seed: int) -> Any:
    # Slow to import, and most jobs never need it.
    from sklearn.ensemble import HistGradientBoostingClassifier
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression
    from sklearn.neighbors import KNeighborsClassifier

    if name == "logistic":
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            return LogisticRegression(max_iter=200).fit(features, codes)
    if name == "neighbours":
        features, codes = features[:MAX_NEIGHBOURS], codes[:MAX_NEIGHBOURS]
        count = max(1, min(50, round(len(codes) ** 0.5 / 2)))
        return KNeighborsClassifier(count, algorithm="brute").fit(features, codes)
    # Its own stopping split is stratified, and fails on a class of one row.
    held = np.arange(len(codes)) % 10 == 9
    held &= np.isin(codes, codes[~held])
    stopping = {"X_val": features[held], "y_val": codes[held]} if held.any() else {}
    trees = HistGradientBoostingClassifier(
        learning_rate=0.15,
        max_iter=150,
        max_bins=63,
        l2_regularization=1.0,
        early_stopping=bool(stopping),
        n_iter_no_change=6,
        random_state=seed,
    )
    return trees.fit(features[~held], codes[~held], **stopping)


def classical_attacks(
    releases: Releases,
    sensitive: Labels,
    rows: AttackRows,
    names: Sequence[Classical],
    *,
    seed: int,
) -> dict[str, Guesses]:
    """The named attackers that apply to this encoder."""
    guesses = {}
    if "likelihood" in names and releases.scale is not None:
        guesses["likelihood"] = likelihood_attack(releases, sensitive, rows, seed=seed)
    known, asked = _sample(rows.fit, MAX_FIT_ROWS, seed), torch.cat(rows[1:])
    codes = sensitive.codes[known].numpy()
    if len(np.unique(codes)) < 2:
        return guesses
    if isinstance(releases, Intercepted):
        # These learn from one release of each row, so it may as well be the real one.
        releases = Releases(releases.sent)
    whitened = attacker_view(releases, rows.fit, whiten=True)
    for name in (name for name in names if name != "likelihood"):
        # Trees split on single columns, and whitening would blend those.
        draw = releases.draw if name == "trees" else whitened
        with seeded("classical", seed):
            estimator = _fit_estimator(name, draw(known).numpy(), codes, seed)
            found = [estimator.predict_proba(draw(part).numpy()) for part in asked.split(16_384)]
        probabilities = np.zeros((len(asked), len(sensitive.classes)))
        probabilities[:, estimator.classes_] = np.concatenate(found)
        guesses[name] = _split(_log(torch.from_numpy(probabilities)), rows)
    return guesses
