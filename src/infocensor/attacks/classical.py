"""Attackers of other kinds than the MLP.

scikit-learn is imported where it is used: it is slow to load, and most jobs never need it.
"""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from pydantic import AfterValidator
from torch import Tensor

from infocensor.attacks.attacker import MAX_FIT_ROWS, Attacker, Case, Logits, attacker_view
from infocensor.attacks.counts import Lookup, counts_suffice, may_count
from infocensor.attacks.inversion import Distillation, Inversion
from infocensor.attacks.linear import Linear
from infocensor.leakage.certificate import Mixture, Observations, observe
from infocensor.models.release import GaussianRelease, Release
from infocensor.support.plugins import Plugin
from infocensor.support.randomness import seeded
from infocensor.support.spec import suggest

# How far each class's covariance is drawn towards that of all rows. The validation rows choose.
SHRINKAGES = (0.01, 0.3, 0.6, 0.85)
# Each class costs the cube of the width. Past this in all, only the leading classes get their own.
MAX_WORK = 1e11


# These attackers compare every scored row with every known one, so the known ones are capped.
MAX_NEIGHBOURS = 20_000
MAX_COMPONENTS = 8_000

KERNEL_ROWS, LANDMARKS = 10_000, 384
# The kernel's width as a share of the usual squared distance, and its ridges.
KERNEL_WIDTHS, RIDGES = (2.0, 0.2), (0.1, 3.0, 30.0)


def _log_densities(members: Tensor, asked: Tensor, curved: bool) -> Tensor:
    """(shrinkages, asked rows), for whitened rows of one class."""
    centre = members.mean(0)
    offsets, variances = asked - centre, torch.ones(members.shape[1])
    if curved:
        centred = (members - centre).double()
        found, axes = torch.linalg.eigh(centred.T @ centred / len(members))
        offsets, variances = offsets @ axes.float(), found.clamp_min(0).float()
    shrunk = torch.lerp(variances, torch.ones(()), torch.tensor(SHRINKAGES)[:, None])
    return -(shrunk.reciprocal() @ offsets.square().T + shrunk.log().sum(1, keepdim=True)) / 2


class Quadratic(Attacker):
    def attack(self, case: Case) -> list[Logits]:
        known, classes = case.known(MAX_FIT_ROWS), len(case.labels.classes)
        with seeded("quadratic", case.seed):
            draw = attacker_view(case.releases.pin(case.asked), case.rows.train, whiten=True)
            fitted, asked = draw(known), draw(case.asked)
        codes, width = case.labels.codes[known], fitted.shape[1]
        counts = codes.bincount(minlength=classes)
        curved = counts.argsort(descending=True)[: max(2, int(MAX_WORK / width**3))].tolist()
        scores = torch.full((len(SHRINKAGES), len(asked), classes), -torch.inf)
        for code in counts.nonzero()[:, 0].tolist():
            density = _log_densities(fitted[codes == code], asked, code in curved)
            scores[:, :, code] = density + counts[code].log()
        stop = case.rows.validation
        hits = (scores[:, : len(stop)].argmax(2) == case.labels.codes[stop]).sum(1)
        return [case.logits(scores[hits.argmax()].softmax(1))]


class Likelihood(Attacker):
    """Bayes' rule on the known rows' Gaussians, from `repeats` releases of each scored row."""

    repeats: int = 1

    def attack(self, case: Case) -> list[Logits]:
        if not isinstance(gaussians := case.releases, GaussianRelease):
            return []
        known, rng = case.known(MAX_COMPONENTS), np.random.default_rng(case.seed)
        classes = len(case.labels.classes)
        mixture = Mixture(
            gaussians.mean[known], gaussians.scale[known], case.labels.codes[known], classes
        )

        def observed(rows: Tensor) -> Observations:
            if gaussians.sent is None or self.repeats > 1:
                return observe(gaussians.mean[rows], gaussians.scale[rows], self.repeats, rng)
            sent = gaussians.sent[rows].double()
            return Observations(sent, torch.zeros_like(sent), torch.zeros_like(sent), 1)

        return [
            case.logits(
                torch.cat([mixture.posteriors(observed(c)) for c in case.asked.split(4096)])
            )
        ]


class Logistic(Attacker):
    def fit(self, released: np.ndarray, codes: np.ndarray, seed: int) -> Any:
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.linear_model import LogisticRegression

        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            return LogisticRegression(max_iter=200).fit(released, codes)


class NearestNeighbours(Attacker):
    def fit(self, released: np.ndarray, codes: np.ndarray, seed: int) -> Any:
        from sklearn.neighbors import KNeighborsClassifier

        released, codes = released[:MAX_NEIGHBOURS], codes[:MAX_NEIGHBOURS]
        count = max(1, min(50, round(len(codes) ** 0.5 / 2)))
        return KNeighborsClassifier(count, algorithm="brute").fit(released, codes)


class BoostedTrees(Attacker):
    # Trees split on single columns, and whitening would blend those.
    whiten = False
    bins: ClassVar[int] = 63

    def fit(self, released: np.ndarray, codes: np.ndarray, seed: int) -> Any:
        from sklearn.ensemble import HistGradientBoostingClassifier

        # Its own stopping split is stratified, and fails on a class of one row.
        held = np.arange(len(codes)) % 10 == 9
        held &= np.isin(codes, codes[~held])
        stopping = {"X_val": released[held], "y_val": codes[held]} if held.any() else {}
        trees = HistGradientBoostingClassifier(
            learning_rate=0.15,
            max_iter=150,
            max_bins=self.bins,
            l2_regularization=1.0,
            early_stopping=bool(stopping),
            n_iter_no_change=6,
            random_state=seed,
        )
        return trees.fit(released[~held], codes[~held], **stopping)


def _row_statistics(rows: Tensor, centre: Tensor) -> Tensor:
    # Low bits are empty in a value that was once stored in half precision.
    counted = rows > 0, rows == 0, rows.view(torch.int32) & 0x1FFF == 0
    values = rows.double()
    offsets = values - values.mean(1, keepdim=True)
    squares = offsets.square()
    summed = values, values.abs(), values.square(), (values - centre).square()
    moments = squares, squares * offsets, squares.square()
    found = [part.sum(1).double() for part in (*summed, *moments, *counted)]
    return torch.stack([*found, values.amin(1), values.amax(1), values.abs().amax(1)], 1).asinh()


class Statistics(BoostedTrees):
    """Trees on a row's length and the like, which no single column shows."""

    bins = 255

    def attack(self, case: Case) -> list[Logits]:
        with seeded("statistics", case.seed):
            sent = case.releases.unscaled().float()
        centre = sent[case.known(KERNEL_ROWS)].double().mean(0)
        found = torch.cat([_row_statistics(part, centre) for part in sent.split(256)])
        # Centred, so that float32 keeps the smallest differences.
        found -= found[case.rows.train].median(0).values
        return super().attack(replace(case, releases=Release(found.float())))


class Rounding(BoostedTrees):
    """Trees on how a table's numbers were rounded, and on how often each value occurs."""

    bins = 255

    def attack(self, case: Case) -> list[Logits]:
        if (features := case.releases.rounding()) is None:
            return []
        return super().attack(replace(case, releases=Release(features)))


class Kernel(Attacker):
    """Ridge regression with a Gaussian kernel, centred on a sample of the known rows."""

    def attack(self, case: Case) -> list[Logits]:
        with seeded("kernel", case.seed):
            known, sent = case.known(KERNEL_ROWS), case.releases.once()
        centre, spread = sent[known].mean(0), sent[known].std(0).nan_to_num()
        scale = (
            torch.where(spread > 0, 1 / spread, 0) / (2 * (spread > 0).sum().clamp_min(1)) ** 0.5
        )
        landmarks = (sent[known[:LANDMARKS]] - centre) * scale

        def distances(rows: Tensor) -> Tensor:
            return torch.cdist((sent[rows] - centre) * scale, landmarks).square_()

        truth = torch.eye(len(case.labels.classes))[case.labels.codes[known]].double()
        prior, near, settings = truth.mean(0), distances(known), []
        for width in KERNEL_WIDTHS:
            features = (near / -width).exp().double()
            among_landmarks = features[: len(landmarks)] + 1e-4 * torch.eye(len(landmarks))
            features -= (usual := features.mean(0))
            moments, targets = features.T @ features, features.T @ truth
            for ridge in RIDGES:
                weights = torch.linalg.solve(moments + ridge * among_landmarks, targets)
                settings.append((width, weights.float(), (prior - usual @ weights).float()))

        def guessed(near: Tensor, width: float, weights: Tensor, bias: Tensor) -> Tensor:
            return (near / -width).exp() @ weights + bias

        near = distances(case.rows.validation)
        truth = torch.eye(len(prior))[case.labels.codes[case.rows.validation]]
        best = min(settings, key=lambda s: float((guessed(near, *s) - truth).square().sum()))
        found = torch.cat([guessed(distances(part), *best) for part in case.asked.split(4096)])
        # A regression's values can fall under zero.
        return [case.logits(torch.nn.functional.softplus(found, beta=50))]


ATTACKERS: dict[str, type[Attacker]] = {
    "logistic": Logistic,
    "linear": Linear,
    "trees": BoostedTrees,
    "neighbours": NearestNeighbours,
    "likelihood": Likelihood,
    "lookup": Lookup,
    "quadratic": Quadratic,
    "statistics": Statistics,
    "rounding": Rounding,
    "kernel": Kernel,
    "inversion": Inversion,
    "reading": Distillation,
}


def _known(name: str) -> str:
    if name not in ATTACKERS:
        raise ValueError(f"unknown attacker '{name}'. {suggest(name, ATTACKERS)}")
    return name


Classical = Annotated[str, AfterValidator(_known)]


def run_attackers(case: Case, named: Sequence[str | Plugin]) -> dict[str, Logits]:
    """Each attacker's guesses, under its name. Several settings of one are numbered."""
    found: dict[str, Logits] = {}
    if may_count(case.schedule, type(case.releases)):
        # No network can recover an input from a class.
        named = [name for name in named if isinstance(name, Plugin) or not ATTACKERS[name].uses_gpu]
    if counts_suffice(case):
        counted = any(isinstance(name, str) for name in named)
        plugins = [entry for entry in named if isinstance(entry, Plugin)]
        named = ["lookup", *plugins] if counted else plugins
    for entry in named:
        attacker = ATTACKERS[entry]() if isinstance(entry, str) else entry.build(Attacker)
        name = entry if isinstance(entry, str) else entry.name
        for logits in attacker.attack(case):
            number = 1 + sum(other.split()[0] == name for other in found)
            found[f"{name} {number}" if number > 1 else name] = logits
    return found
