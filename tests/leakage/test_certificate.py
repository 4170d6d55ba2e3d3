import numpy as np
import pytest
import torch
from scipy.stats import binom, chi2, norm

from infocensor import InputError, certify
from infocensor.leakage.certificate import Mixture, certify_classes, certify_codes, observe
from infocensor.support.statistics import (
    bounded_mean_upper_bound,
    grouped_interval,
    wilson_interval,
)


def shifted(rng, rows, releases):
    """Unequal classes whose means are spread about 0 and 1.5."""
    secret = rng.random(rows) < 0.3
    mean = np.stack([1.5 * secret + 0.6 * rng.normal(size=rows), rng.normal(size=rows)], 1)
    spread = np.sqrt(0.36 + 1 / releases)
    cut = 0.75 + spread**2 * np.log(0.7 / 0.3) / 1.5
    return mean, 1.0, secret, 0.7 * norm.cdf(cut / spread) + 0.3 * norm.sf((cut - 1.5) / spread)


def widened(rng, rows, releases):
    """Equal means: only the spread of the releases leaks."""
    secret = rng.integers(2, size=rows)
    cut = 2 * releases * np.log(2) / (1 - 1 / 4)
    best = (chi2.cdf(cut, releases) + chi2.sf(cut / 4, releases)) / 2
    return np.zeros((rows, 1)), (1.0 + secret)[:, None], secret, best


CASES = pytest.mark.parametrize(
    ("population", "releases"), [(shifted, 1), (shifted, 4), (widened, 1), (widened, 8)]
)


@CASES
@pytest.mark.parametrize("confidence", [0.95, 0.5])
def test_the_bound_fails_no_more_often_than_its_confidence_allows(population, releases, confidence):
    failures = 0
    for trial in range(200):
        mean, scale, secret, best = population(np.random.default_rng(trial), 150, releases)
        found = certify(
            mean, scale, secret, confidence=confidence, releases=releases, draws=1000, seed=trial
        )
        failures += found.upper_bound < best
    assert failures <= 200 * (1 - confidence)


def balanced_truth(population, releases):
    if population is widened:
        return widened(np.random.default_rng(0), 1, releases)[3]
    return norm.cdf(0.75 / np.sqrt(0.36 + 1 / releases))


def two_points(rng, rows, share, flip):
    """The release shows one bit without error, so the rows' luck is all there is to bound."""
    secret = rng.random(rows) < share
    return 50.0 * (secret ^ (rng.random(rows) < flip))[:, None], 1.0, secret


@pytest.mark.parametrize("metric", ["accuracy", "balanced"])
@pytest.mark.parametrize("case", ["even bit", "rare bit", "shifted", "widened"])
def test_over_1000_simulations_each_bound_fails_no_more_often_than_it_says(metric, case):
    failures, confidence = 0, 0.8
    for trial in range(1000):
        rng, releases = np.random.default_rng(trial), 4 if case == "widened" else 1
        if case.endswith("bit"):
            share, flip = (0.5, 0.3) if case == "even bit" else (0.1, 0.05)
            (*rows,), truth = two_points(rng, 120, share, flip), 1 - flip
        else:
            population = shifted if case == "shifted" else widened
            *rows, truth = population(rng, 120, releases)
            truth = truth if metric == "accuracy" else balanced_truth(population, releases)
        mean, scale = torch.from_numpy(rows[0]), torch.as_tensor(rows[1]).double()
        found = certify_codes(
            mean,
            scale.expand_as(mean),
            torch.from_numpy(rows[2]).long(),
            2,
            metric=metric,
            confidence=confidence,
            releases=releases,
            draws=2000,
            seed=trial,
        )
        failures += found.upper_bound < truth
    assert failures <= 1000 * (1 - confidence)


@pytest.mark.parametrize(("rows", "truth"), [(30, 0.5), (200, 0.2), (1000, 0.95)])
def test_the_row_margin_is_exactly_safe_in_the_worst_case_and_beats_hoeffding(rows, truth):
    limits = np.array([bounded_mean_upper_bound(k / rows, rows, 0.05) for k in range(rows + 1)])
    assert 0.005 < binom.pmf(np.arange(rows + 1), rows, truth)[limits < truth].sum() <= 0.05
    assert limits[round(truth * rows)] < truth + np.sqrt(np.log(20) / (2 * rows))


def test_the_balanced_bound_sees_a_rare_class_and_gives_up_an_absent_one():
    secret = np.arange(4000) % 20 == 0
    plain, balanced = (certify(2.0 * secret, 1, secret, metric=m) for m in ("accuracy", "balanced"))
    assert plain.upper_bound < 0.975
    assert balanced.estimate == pytest.approx(norm.cdf(1), abs=0.005)
    assert balanced.upper_bound < norm.cdf(1) + 0.05
    same = torch.zeros(4000, 1), torch.ones(4000, 1), torch.arange(4000) % 2
    assert 2 / 3 < certify_codes(*same, 3, metric="balanced").upper_bound < 0.7


@pytest.mark.parametrize("metric", ["accuracy", "balanced"])
def test_the_bound_on_a_released_class_fails_no_more_often_than_it_says(metric):
    bounds = []
    for trial in range(1000):
        mean, _, secret = two_points(np.random.default_rng(trial), 200, 0.4, 0.3)
        observed = torch.from_numpy(mean[:, 0]).long(), torch.from_numpy(secret).long()
        bounds.append(certify_classes(*observed, 2, metric=metric, confidence=0.8).upper_bound)
    assert np.mean(np.array(bounds) < 0.7) <= 0.2
    assert np.mean(bounds) < 0.76


@CASES
def test_the_bound_is_within_four_points_at_5000_rows(population, releases):
    mean, scale, secret, best = population(np.random.default_rng(0), 5000, releases)
    found = certify(mean, scale, secret, releases=releases)
    assert best <= found.upper_bound <= best + 0.04
    assert found.estimate == pytest.approx(best, abs=0.012)
    assert not found.vacuous


def test_tiny_noise_gives_a_bound_shown_as_vacuous():
    rng = np.random.default_rng(0)
    found = certify(rng.normal(size=(300, 4)), 1e-9, rng.integers(2, size=300), draws=500)
    assert found.upper_bound == 1
    assert "vacuous" in str(found)


def test_precision_holds_when_sigma_is_tiny_beside_the_means():
    """Two clusters, 10¹⁰ σ apart; in each, the classes lie 2σ apart."""
    secret, far = np.arange(200) % 2, np.arange(200) // 100
    found = certify(1e4 * far + 2e-6 * secret, 1e-6, secret, draws=4000)
    assert found.estimate == pytest.approx(norm.cdf(1), abs=0.01)


def test_posteriors_match_the_product_of_each_releases_density():
    mean = torch.randn(6, 3).double()
    scale = torch.rand(6, 3).double() + 0.5
    codes = torch.arange(6) % 3
    releases = torch.randn(5, 3).double()
    weights = (
        torch.distributions.Normal(mean, scale).log_prob(releases[:, None]).sum((0, 2)).softmax(0)
    )
    seen = observe(mean[:1], scale[:1], 5, np.random.default_rng(0))._replace(
        offset=releases.mean(0, keepdim=True) - mean[:1],
        spread=releases.var(0, correction=0, keepdim=True),
    )
    torch.testing.assert_close(
        Mixture(mean, scale, codes, 3).posteriors(seen)[0], codes.bincount(weights)
    )


def test_tensors_and_word_labels_give_the_same_bound():
    mean, secret = np.random.default_rng(0).normal(size=(100, 2)), np.arange(100) % 2
    words = [("Male ", "female", "MALE", "Female")[index % 4] for index in range(100)]
    assert certify(torch.tensor(mean), torch.ones(100, 2), words, draws=100) == certify(
        mean, 1, secret, draws=100
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scale": 0}, "cannot apply to a deterministic encoder"),
        ({"scale": None}, "cannot apply to a deterministic encoder"),
        ({"scale": -1}, "not negative"),
        ({"scale": np.ones(3)}, "does not fit"),
        ({"mean": np.full((4, 2), np.nan)}, "finite"),
        ({"sensitive": [0, 1]}, r"sensitive \(rows,\)"),
        ({"sensitive": [1, 1, 1, 1]}, "fewer than two classes"),
        ({"confidence": 95}, "between 0 and 1"),
        ({"releases": 0}, "whole number"),
    ],
)
def test_bad_arguments_are_explained(changes, message):
    with pytest.raises(InputError, match=message):
        certify(**{"mean": np.zeros((4, 2)), "scale": 1, "sensitive": [0, 1, 0, 1]} | changes)


def test_wilson_interval_has_the_textbook_value():
    assert wilson_interval(0.5, 100) == pytest.approx((0.4038, 0.5962), abs=1e-4)


def test_grouped_intervals_cover_where_row_intervals_do_not():
    rng, groups = np.random.default_rng(0), np.arange(1000) // 20
    misses = np.zeros(2)
    for _ in range(200):
        hits = (rng.random(50) < 0.6)[groups]
        intervals = grouped_interval(hits, groups), grouped_interval(hits, np.arange(1000))
        misses += [not low <= 0.6 <= high for low, high in intervals]
    assert misses[0] <= binom.ppf(0.99, 200, 0.05) < misses[1]
