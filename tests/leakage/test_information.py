import math

import pytest
import torch
from scipy import integrate, stats

from infocensor.leakage.information import (
    accuracy_bound,
    largest_disparity,
    monte_carlo_information,
)
from infocensor.support.statistics import mean_interval


def test_the_monte_carlo_estimate_matches_an_integral():
    codes = (torch.arange(400) % 4 == 0).long()
    found = monte_carlo_information(
        2.0 * codes[:, None], torch.ones(400, 1), codes, draws=20_000, seed=0
    )

    def surprise(z):
        density = 0.75 * stats.norm.pdf(z) + 0.25 * stats.norm.pdf(z, 2)
        return -density * math.log(density)

    exact = integrate.quad(surprise, -10, 12)[0] - stats.norm.entropy()
    assert found.information == pytest.approx(exact, abs=4 * found.standard_error)
    assert found.standard_error < 0.003
    assert (found.entropy, found.classes) == (pytest.approx(stats.entropy([3, 1])), 2)


def test_it_runs_from_nothing_to_the_entropy():
    codes, mean = torch.arange(90) % 3, torch.randn(90, 4)
    for scale, expected in ((1e4, 0), (1e-4, math.log(3))):
        found = monte_carlo_information(mean, torch.full((90, 4), scale), codes, draws=200, seed=0)
        assert found.information == pytest.approx(expected, abs=1e-6)


def test_the_bounds_are_the_papers_formulas():
    assert accuracy_bound(0, 2) == 0.5
    assert accuracy_bound(math.log(2) / 2, 2) == pytest.approx((1 + math.sqrt(0.75)) / 2)
    assert accuracy_bound(0.2, 9) == pytest.approx((0.2 + math.log(2)) / math.log(9))
    assert accuracy_bound(0.2, 9, 2.0) == pytest.approx(1 + (0.2 + math.log(2) - 2) / math.log(9))
    assert accuracy_bound(5, 9) == accuracy_bound(5, 2) == 1


def test_only_the_non_uniform_bound_covers_a_skewed_attribute():
    assert accuracy_bound(0, 2) < 0.9 < accuracy_bound(0, 2, stats.entropy([9, 1]))


def test_both_sides_of_the_disparity_theorem():
    groups = torch.tensor([0, 0, 1, 1])
    assert largest_disparity(groups, groups) == pytest.approx((1, math.sqrt(4 * math.log(2))))
    assert largest_disparity(torch.tensor([0, 1, 0, 1]), groups) == (0, 0)


def test_the_interval_over_seeds_is_students():
    assert mean_interval([1, 2, 3]) == pytest.approx((2 - 2.4841, 2 + 2.4841), abs=1e-4)
    assert all(map(math.isnan, mean_interval([1])))
