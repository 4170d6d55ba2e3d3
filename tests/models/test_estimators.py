import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Independent, Normal, kl_divergence

from infocensor import InfoCensorLoss
from infocensor.leakage import information as fairness
from infocensor.models import loss as estimators
from infocensor.models.censor import Gaussian

class_codes = st.lists(st.sampled_from([0, 2, 3, 7]), min_size=2, max_size=10).map(torch.tensor)


def random_gaussian(rows, dim=3):
    generator = torch.Generator().manual_seed(rows)
    mean, log_variance = 0.6 * torch.randn(2, rows, dim, generator=generator, dtype=torch.float64)
    return Gaussian(mean.requires_grad_(), log_variance.requires_grad_())


def normal(gaussian, row):
    return Independent(Normal(gaussian.mean[row], gaussian.scale[row]), 1)


def literal_kl(gaussian, i, n):
    return kl_divergence(normal(gaussian, i), normal(gaussian, n))


def literal_released(gaussian, i, n):
    mean, variance = gaussian.mean, gaussian.log_variance.exp()
    total = (variance[i] / variance[n]).sum() + ((mean[i] - mean[n]) ** 2 / variance[n]).sum()
    return (0.5 * (total - mean.shape[1])).clamp_min(0)


def matrix(term, gaussian, rows):
    everyone = range(len(gaussian.mean))
    return torch.stack([torch.stack([term(gaussian, i, n) for n in everyone]) for i in rows])


def literal_equation_23(gaussian, sensitive, term):
    rows, values = len(sensitive), []
    for value in sensitive.unique():
        members = (sensitive == value).nonzero().flatten()
        divergence = matrix(term, gaussian, members)
        alpha = torch.full_like(divergence, 1 / (len(members) * rows))
        for _ in range(10):
            beta = alpha / (rows * alpha.sum(0))
            weighted = beta * torch.exp(-divergence.detach())
            alpha = weighted / (len(members) * weighted.sum(1, keepdim=True))
        values.append(
            (torch.xlogy(alpha, alpha) - torch.xlogy(alpha, beta) + alpha * divergence).sum()
        )
    return torch.stack(values).mean()


def assert_same_value_and_gradient(ours, literal, inputs):
    torch.testing.assert_close(ours, literal, atol=1e-8, rtol=1e-6)
    gradients = [torch.autograd.grad(value, inputs, retain_graph=True) for value in (ours, literal)]
    torch.testing.assert_close(*gradients, atol=1e-8, rtol=1e-6)


def test_pairwise_kl_matches_torch_distributions():
    gaussian = random_gaussian(7)
    literal = matrix(literal_kl, gaussian, range(7))
    torch.testing.assert_close(estimators.pairwise_kl(gaussian), literal)
    assert_same_value_and_gradient(estimators.input_information(gaussian), literal.mean(), gaussian)


def test_input_information_of_two_unit_gaussians():
    gaussian = Gaussian(torch.tensor([[0.0], [2.0]]), torch.zeros(2, 1))
    assert estimators.input_information(gaussian) == pytest.approx(1.0)


@pytest.mark.parametrize(("exact", "term"), [(True, literal_kl), (False, literal_released)])
@given(sensitive=class_codes)
def test_variational_forms_match_the_literal_equation(exact, term, sensitive):
    gaussian = random_gaussian(len(sensitive))
    divergence = estimators.pairwise_kl(gaussian, log_determinants=exact)
    ours = estimators.variational_information(divergence, sensitive)
    assert_same_value_and_gradient(ours, literal_equation_23(gaussian, sensitive, term), gaussian)


@given(sensitive=class_codes)
def test_sampled_form_matches_a_literal_loop(sensitive):
    gaussian = random_gaussian(len(sensitive))
    released, by_class = gaussian.sample(), {}
    for row, value in enumerate(sensitive.tolist()):
        density = torch.stack(
            [normal(gaussian, n).log_prob(released[row]).exp() for n in range(len(sensitive))]
        )
        by_class.setdefault(value, []).append(
            (density[sensitive == value].mean() / density.mean()).log()
        )
    literal = torch.stack([torch.stack(terms).mean() for terms in by_class.values()]).mean()
    ours = estimators.sampled_information(gaussian, released, sensitive)
    assert_same_value_and_gradient(ours, literal, gaussian)


@given(sensitive=class_codes)
def test_prediction_information_matches_a_literal_loop(sensitive):
    logits = random_gaussian(len(sensitive)).mean
    predictions = logits.softmax(1)
    conditionals = [predictions[sensitive == value].mean(0) for value in sensitive.unique()]
    literal = torch.stack(
        [(p * (p / predictions.mean(0)).log()).sum() for p in conditionals]
    ).mean()
    assert_same_value_and_gradient(
        estimators.prediction_information(predictions, sensitive), literal, logits
    )


@pytest.mark.parametrize("estimator", ["released", "exact", "sampled"])
@pytest.mark.parametrize(("gap", "nats"), [(0, 0), (50, math.log(3))])
def test_known_answers_for_identical_and_separate_classes(estimator, gap, nats):
    sensitive = torch.arange(3).repeat(4)
    gaussian = Gaussian(
        gap * sensitive[:, None].double().expand(-1, 2), torch.zeros(12, 2).double()
    )
    loss = InfoCensorLoss(1, 0, estimator=estimator)(gaussian, gaussian.sample(), None, sensitive)
    assert float(loss) == pytest.approx(nats, abs=1e-6)


def test_sampled_form_approaches_the_capacity_of_a_binary_gaussian_channel():
    sensitive = torch.arange(2).repeat(1500)
    gaussian = Gaussian(2.0 * sensitive[:, None] - 1, torch.zeros(3000, 1))
    found = estimators.sampled_information(gaussian, gaussian.sample(), sensitive)
    assert float(found) == pytest.approx(0.486 * math.log(2), abs=0.03)


@pytest.mark.parametrize("estimator", ["released", "exact", "sampled"])
@pytest.mark.parametrize("log_variance", [-20.0, 20.0])
def test_gradients_stay_finite_at_extreme_scales(estimator, log_variance):
    gaussian = Gaussian(
        (30 * torch.randn(16, 128)).requires_grad_(),
        torch.full((16, 128), log_variance, requires_grad=True),
    )
    released = gaussian.sample()
    loss = InfoCensorLoss(estimator=estimator, compression=1e-3)(
        gaussian, released, released[:, :3], torch.arange(16) % 5
    )
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(loss, gaussian))


def test_several_attributes_are_averaged():
    gaussian, loss = random_gaussian(8), InfoCensorLoss(kappa=0)
    first, second = torch.arange(8) % 2, torch.arange(8) // 3
    alone = [loss(gaussian, gaussian.mean, None, s) for s in (first, second)]
    torch.testing.assert_close(loss(gaussian, gaussian.mean, None, [first, second]), sum(alone) / 2)


def test_fairness_metrics_on_a_worked_example():
    predictions, groups = torch.tensor([1, 1, 1, 0, 0, 0]), torch.tensor([0, 0, 0, 0, 5, 5])
    first = 0.75 * math.log(1.5) + 0.25 * math.log(0.5)
    assert fairness.prediction_information(predictions, groups) == pytest.approx(
        (first + math.log(2)) / 2
    )
    assert fairness.average_spd(predictions, groups, classes=2) == pytest.approx(0.75)
    assert fairness.average_spd(predictions, groups, classes=3) == pytest.approx(0.5)
    one_hot = torch.nn.functional.one_hot(predictions).double()
    assert float(estimators.prediction_information(one_hot, groups)) == pytest.approx(
        (first + math.log(2)) / 2
    )


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
@pytest.mark.parametrize(("low", "high"), [(-9.0, 9.0), (100.0, 200.0), (0.001, 0.002)])
def test_kappa_sees_a_head_with_one_output(shape, low, high):
    secret, z = torch.arange(512) % 2, torch.zeros(512, 2)
    penalty = InfoCensorLoss(lambda_=0, kappa=1)

    def term(codes):
        output = torch.where(codes == 1, high, low).view(shape).requires_grad_()
        value = penalty(Gaussian(z, z), z, output, secret)
        assert torch.autograd.grad(value, output)[0].isfinite().all()
        return float(value.detach())

    assert term(secret) > 0.5
    assert term(torch.arange(512) // 2 % 2) < 0.01
