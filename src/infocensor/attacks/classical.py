"""The attackers other than the paper's MLPs, and the registry of their names.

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
from infocensor.attacks.combined import Combined
from infocensor.attacks.counts import Lookup, counts_suffice
from infocensor.attacks.inversion import Distillation, Inversion
from infocensor.attacks.linear import Linear
from infocensor.leakage.certificate import Mixture, Observations, observe
from infocensor.models.release import GaussianRelease, Release
from infocensor.support.plugins import Plugin
from infocensor.support.randomness import seeded
from infocensor.support.spec import suggest

# How far each class's covariance is shrunk towards that of all rows. The validation rows choose.
SHRINKAGES = (0.01, 0.3, 0.6, 0.85)
# A class's own covariance costs the cube of the dimension. Past this total cost, only the largest
# classes get their own.
MAX_WORK = 1e11

# These attackers compare every test row with every training row, so the training rows are capped.
MAX_NEIGHBOURS = 20_000
MAX_COMPONENTS = 8_000

SMALL_TABLE_ROWS = 5_000

KERNEL_ROWS, LANDMARKS = 10_000, 384
# The kernel's bandwidths, as multiples of the mean squared distance, and the ridge penalties.
KERNEL_WIDTHS, RIDGES = (2.0, 0.2), (0.1, 3.0, 30.0)


def _log_densities(members: Tensor, queries: Tensor, own_covariance: bool) -> Tensor:
    """Returns the log-densities of `queries` under one class's Gaussian, as (shrinkages, rows).

    `members` are that class's whitened rows. Without `own_covariance`, its covariance is the
    identity.
    """
    centre = members.mean(0)
    offsets, variances = queries - centre, torch.ones(members.shape[1])
    if own_covariance:
        centred = (members - centre).double()
        eigenvalues, axes = torch.linalg.eigh(centred.T @ centred / len(members))
        offsets, variances = offsets @ axes.float(), eigenvalues.clamp_min(0).float()
    shrunk = torch.lerp(variances, torch.ones(()), torch.tensor(SHRINKAGES)[:, None])
    return -(shrunk.reciprocal() @ offsets.square().T + shrunk.log().sum(1, keepdim=True)) / 2


class Quadratic(Attacker):
    """Quadratic discriminant analysis. The validation rows choose its shrinkage."""

    def attack(self, case: Case) -> list[Logits]:
        train_rows, classes = case.training_sample(MAX_FIT_ROWS), len(case.labels.classes)
        with seeded("quadratic", case.seed):
            draw = attacker_view(
                case.releases.pin(case.evaluation_rows), case.rows.train, whiten=True
            )
            train_releases, queries = draw(train_rows), draw(case.evaluation_rows)
        codes, dimension = case.labels.codes[train_rows], train_releases.shape[1]
        counts = codes.bincount(minlength=classes)
        with_own_covariance = counts.argsort(descending=True)[
            : max(2, int(MAX_WORK / dimension**3))
        ].tolist()
        scores = torch.full((len(SHRINKAGES), len(queries), classes), -torch.inf)
        for code in counts.nonzero()[:, 0].tolist():
            density = _log_densities(
                train_releases[codes == code], queries, code in with_own_covariance
            )
            scores[:, :, code] = density + counts[code].log()
        validation = case.rows.validation
        hits = (scores[:, : len(validation)].argmax(2) == case.labels.codes[validation]).sum(1)
        return [case.logits(scores[hits.argmax()].softmax(1))]


class Likelihood(Attacker):
    """Bayes' rule on the training rows' Gaussians, from `repeats` releases of each test row."""

    repeats: int = 1

    def attack(self, case: Case) -> list[Logits]:
        if not isinstance(gaussians := case.releases, GaussianRelease):
            return []
        train_rows, rng = case.training_sample(MAX_COMPONENTS), np.random.default_rng(case.seed)
        classes = len(case.labels.classes)
        mixture = Mixture(
            gaussians.mean[train_rows],
            gaussians.scale[train_rows],
            case.labels.codes[train_rows],
            classes,
        )

        def observed(rows: Tensor) -> Observations:
            if gaussians.sent is None or self.repeats > 1:
                return observe(gaussians.mean[rows], gaussians.scale[rows], self.repeats, rng)
            sent = gaussians.sent[rows].double()
            return Observations(sent, torch.zeros_like(sent), torch.zeros_like(sent), 1)

        chunks = [mixture.posteriors(observed(rows)) for rows in case.evaluation_rows.split(4096)]
        return [case.logits(torch.cat(chunks))]


class Logistic(Attacker):
    """Logistic regression on whitened releases."""

    def fit(self, released: np.ndarray, codes: np.ndarray, seed: int) -> Any:
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.linear_model import LogisticRegression

        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            return LogisticRegression(max_iter=200).fit(released, codes)


class NearestNeighbours(Attacker):
    """A k-NN classifier on whitened releases, with k growing as the root of the rows, up to 50."""

    def fit(self, released: np.ndarray, codes: np.ndarray, seed: int) -> Any:
        from sklearn.neighbors import KNeighborsClassifier

        released, codes = released[:MAX_NEIGHBOURS], codes[:MAX_NEIGHBOURS]
        count = max(1, min(50, round(len(codes) ** 0.5 / 2)))
        return KNeighborsClassifier(count, algorithm="brute").fit(released, codes)


class BoostedTrees(Attacker):
    """Gradient-boosted trees, which stop early on a tenth of their training rows."""

    # Trees split on single columns, and whitening would blend those.
    whiten = False
    bins: ClassVar[int] = 63
    leaves: ClassVar[int] = 31
    patience: ClassVar[int] = 6

    def fit(self, released: np.ndarray, codes: np.ndarray, seed: int) -> Any:
        from sklearn.ensemble import HistGradientBoostingClassifier

        # scikit-learn's own validation split is stratified, and fails on a class of one row.
        held_out = np.arange(len(codes)) % 10 == 9
        held_out &= np.isin(codes, codes[~held_out])
        stopping = {"X_val": released[held_out], "y_val": codes[held_out]} if held_out.any() else {}
        trees = HistGradientBoostingClassifier(
            learning_rate=0.15,
            max_iter=150,
            max_bins=self.bins,
            l2_regularization=1.0,
            early_stopping=bool(stopping),
            n_iter_no_change=self.patience,
            max_leaf_nodes=self.leaves,
            random_state=seed,
        )
        return trees.fit(released[~held_out], codes[~held_out], **stopping)


class ShallowTrees(BoostedTrees):
    """Trees with few leaves, for small tables, on which larger ones overfit at once."""

    leaves = 6
    patience = 10

    def attack(self, case: Case) -> list[Logits]:
        return super().attack(case) if len(case.rows.train) <= SMALL_TABLE_ROWS else []


def _row_statistics(rows: Tensor, centre: Tensor) -> Tensor:
    """Returns summary statistics of each row's entries: sums, moments, counts and extremes."""
    # Low bits are empty in a value that was once stored in half precision.
    counted = rows > 0, rows == 0, (rows.view(torch.int32) & 0x1FFF) == 0
    values = rows.double()
    offsets = values - values.mean(1, keepdim=True)
    squares = offsets.square()
    summed = values, values.abs(), values.square(), (values - centre).square()
    moments = squares, squares * offsets, squares.square()
    sums = [part.sum(1).double() for part in (*summed, *moments, *counted)]
    return torch.stack([*sums, values.amin(1), values.amax(1), values.abs().amax(1)], 1).asinh()


class Statistics(BoostedTrees):
    """Trees on each row's norm and other summary statistics, which no single column shows."""

    bins = 255

    def attack(self, case: Case) -> list[Logits]:
        with seeded("statistics", case.seed):
            sent = case.releases.unscaled().float()
        centre = sent[case.training_sample(KERNEL_ROWS)].double().mean(0)
        features = torch.cat([_row_statistics(part, centre) for part in sent.split(256)])
        # They are centred so that float32 keeps the smallest differences.
        features -= features[case.rows.train].median(0).values
        return super().attack(replace(case, releases=Release(features.float())))


class Rounding(BoostedTrees):
    """Trees on how a table's numbers were rounded, and on how often each value occurs."""

    bins = 255

    def attack(self, case: Case) -> list[Logits]:
        if (features := case.releases.rounding()) is None:
            return []
        return super().attack(replace(case, releases=Release(features)))


class Kernel(Attacker):
    """Gaussian kernel ridge regression, with a sample of the training rows as landmarks."""

    def attack(self, case: Case) -> list[Logits]:
        with seeded("kernel", case.seed):
            train_rows, sent = case.training_sample(KERNEL_ROWS), case.releases.once()
        centre, spread = sent[train_rows].mean(0), sent[train_rows].std(0).nan_to_num()
        scale = (
            torch.where(spread > 0, 1 / spread, 0) / (2 * (spread > 0).sum().clamp_min(1)) ** 0.5
        )
        landmarks = (sent[train_rows[:LANDMARKS]] - centre) * scale

        def distances(rows: Tensor) -> Tensor:
            return torch.cdist((sent[rows] - centre) * scale, landmarks).square_()

        truth = torch.eye(len(case.labels.classes))[case.labels.codes[train_rows]].double()
        prior, squared_distances, settings = truth.mean(0), distances(train_rows), []
        for bandwidth in KERNEL_WIDTHS:
            features = (squared_distances / -bandwidth).exp().double()
            among_landmarks = features[: len(landmarks)] + 1e-4 * torch.eye(len(landmarks))
            feature_means = features.mean(0)
            features -= feature_means
            moments, targets = features.T @ features, features.T @ truth
            for ridge in RIDGES:
                weights = torch.linalg.solve(moments + ridge * among_landmarks, targets)
                settings.append(
                    (bandwidth, weights.float(), (prior - feature_means @ weights).float())
                )

        def predict(
            squared_distances: Tensor, bandwidth: float, weights: Tensor, bias: Tensor
        ) -> Tensor:
            return (squared_distances / -bandwidth).exp() @ weights + bias

        squared_distances = distances(case.rows.validation)
        truth = torch.eye(len(prior))[case.labels.codes[case.rows.validation]]
        best = min(
            settings,
            key=lambda setting: float(
                (predict(squared_distances, *setting) - truth).square().sum()
            ),
        )
        predictions = torch.cat(
            [predict(distances(part), *best) for part in case.evaluation_rows.split(4096)]
        )
        # A regression's values can fall under zero.
        return [case.logits(torch.nn.functional.softplus(predictions, beta=50))]


ATTACKERS: dict[str, type[Attacker]] = {
    "logistic": Logistic,
    "linear": Linear,
    "trees": BoostedTrees,
    "shallow_trees": ShallowTrees,
    "neighbours": NearestNeighbours,
    "likelihood": Likelihood,
    "lookup": Lookup,
    "quadratic": Quadratic,
    "statistics": Statistics,
    "rounding": Rounding,
    "kernel": Kernel,
    "inversion": Inversion,
    "reading": Distillation,
    "combined": Combined,
}


def _check_attacker_name(name: str) -> str:
    """Returns the name if it is that of a built-in attacker, and raises an error otherwise."""
    if name not in ATTACKERS:
        raise ValueError(f"unknown attacker '{name}'. {suggest(name, ATTACKERS)}")
    return name


Classical = Annotated[str, AfterValidator(_check_attacker_name)]


def run_attackers(case: Case, named: Sequence[str | Plugin]) -> dict[str, Logits]:
    """Runs these attackers, and returns each one's logits by name.

    If an attacker tries several settings, its later ones are numbered. Where counting suffices,
    `lookup` replaces all the built-in attackers.
    """
    results: dict[str, Logits] = {}
    if counts_suffice(case):
        has_built_in = any(isinstance(name, str) for name in named)
        plugins = [entry for entry in named if isinstance(entry, Plugin)]
        named = ["lookup", *plugins] if has_built_in else plugins
    for entry in sorted(named, key=lambda entry: entry == "combined"):
        attacker = ATTACKERS[entry]() if isinstance(entry, str) else entry.build(Attacker)
        name = entry if isinstance(entry, str) else entry.name
        for logits in attacker.attack(replace(case, earlier=tuple(results.values()))):
            number = 1 + sum(other.split()[0] == name for other in results)
            results[f"{name} {number}" if number > 1 else name] = logits
    return results
