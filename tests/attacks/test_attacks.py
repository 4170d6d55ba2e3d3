import numpy as np
import pytest
import torch
from generated import labels, planted
from sklearn.metrics import roc_auc_score
from torch import nn

from infocensor.attacks import grid
from infocensor.attacks.attacker import (
    AttackSchedule,
    Case,
    Decensoring,
    Grid,
    Logits,
    Setting,
    Whitener,
)
from infocensor.attacks.classical import run_attackers
from infocensor.attacks.counts import label_only
from infocensor.attacks.grid import Objective, accuracy, attack_grid
from infocensor.attacks.stack import Stack, run_layers
from infocensor.data.dataset import AttackRows
from infocensor.data.splits import SplitConfig, draw_splits
from infocensor.evaluation.auxiliary import train_auxiliary
from infocensor.evaluation.scoring import Scorer
from infocensor.models.networks import Mlp
from infocensor.models.release import GaussianRelease, Release
from infocensor.training.trainer import Schedule

SETTINGS = Grid().settings()
SMALL = AttackSchedule(hidden=(32, 32), epochs=25, batch_size=64, average_steps=20)
CPU = torch.device("cpu")


def plain_twin(stack, member):
    """An ordinary torch MLP with one member's weights."""
    weights = [parameter[member].detach().clone() for parameter in stack.parameters]
    network = nn.ModuleList()
    for weight, gain, shift in zip(weights[0:-2:3], weights[1:-2:3], weights[2:-2:3], strict=True):
        linear, norm = nn.Linear(*weight.shape[::-1], bias=False), nn.BatchNorm1d(len(weight))
        linear.weight.data, norm.weight.data, norm.bias.data = weight, gain, shift
        network.append(nn.Sequential(linear, norm, nn.ReLU()))
    network.append(nn.Linear(*weights[-2].shape[::-1]))
    network[-1].weight.data, network[-1].bias.data = weights[-2], weights[-1].flatten()
    return network


def test_the_stack_trains_like_separate_torch_models(monkeypatch):
    monkeypatch.setenv("INFOCENSOR_FLOAT32", "1")
    settings = [
        Setting(lr=lr, dropout=rate, weight_decay=decay)
        for lr in (1e-2, 1e-3)
        for rate in (0, 0.3)
        for decay in (0, 0.1)
    ]
    stack = Stack([6, 16, 16, 3], settings, CPU)
    twins = [plain_twin(stack, member) for member in range(8)]
    optimisers = [
        torch.optim.Adam(t.parameters(), s.lr, weight_decay=s.weight_decay)
        for t, s in zip(twins, settings, strict=True)
    ]
    masks, draw_masks = [], stack._draw_masks

    def noted(rows):
        drawn = draw_masks(rows)
        rates = [settings[member].dropout for member in stack.members]
        masks.extend(
            torch.stack([mask if rate else torch.ones(16, 32) for rate in rates]) for mask in drawn
        )
        return drawn

    monkeypatch.setattr(stack, "_draw_masks", noted)
    inputs, objective = torch.randn(32, 6), Objective(torch.randint(3, (32,)), 3)

    for step in range(20):
        if step == 10:
            stack.keep([1, 2, 7])
        stack.step(inputs[None], objective.targets, objective.gradient)
        for position, member in enumerate(stack.members):
            hidden = inputs
            for block, mask in zip(twins[member][:-1], masks[-2:], strict=True):
                hidden = block(hidden) * mask[position].T
            optimisers[member].zero_grad()
            nn.functional.cross_entropy(twins[member][-1](hidden), objective.targets).backward()
            optimisers[member].step()

    dropped = (torch.cat(masks[:20], 2) == 0).float().mean((1, 2))
    assert dropped.tolist() == pytest.approx([s.dropout for s in settings], abs=0.02)
    outputs = run_layers(stack.freeze(inputs[None]), inputs[None])
    for position, member in enumerate(stack.members):
        torch.testing.assert_close(
            outputs[position].T, nn.Sequential(*twins[member])(inputs), atol=2e-4, rtol=1e-3
        )


@pytest.mark.parametrize("targets", [torch.arange(40) % 3, torch.linspace(-2, 2, 120).view(40, 3)])
def test_the_written_out_gradient_is_that_of_the_losses(targets):
    objective, rows = Objective(targets, 3), torch.arange(5, 37)
    outputs = torch.randn(2, 3, len(rows), requires_grad=True)
    objective.losses(outputs, rows).sum().backward()

    torch.testing.assert_close(
        objective.gradient(outputs.detach().clone(), targets[rows]), outputs.grad
    )


def run_grid(attack, data, secret, settings, scale=0.5):
    rows, decensoring = data.attack_rows("whole"), None
    if attack == "decensor":
        known = type(data)(**vars(data) | {"sensitive": {"s": secret}})
        network = Mlp(dim=8, hidden=(16,))
        features, _ = train_auxiliary(
            known, "s", rows, network, Schedule(batch_size=32), patience=3, seed=0
        )
        assert not features[rows.test].any()
        decensoring = Decensoring(features, (32,))
    releases = GaussianRelease(data.inputs, torch.full_like(data.inputs, scale))
    grid = attack_grid(releases, secret, rows, settings, SMALL, seed=0, decensoring=decensoring)
    return grid.attacks


@pytest.mark.parametrize("attack", ["basic", "decensor"])
def test_a_setting_gets_the_same_result_stacked_or_alone(attack):
    data = planted(800)
    together = run_grid(attack, data, data.sensitive["s"], SETTINGS)
    assert len({tuple(logits.curve) for logits in together}) == 8
    for position in (0, 3, 6):
        (alone,) = run_grid(attack, data, data.sensitive["s"], SETTINGS[position : position + 1])
        assert alone.epochs == together[position].epochs
        torch.testing.assert_close(alone.test, together[position].test, atol=0.02, rtol=0)


@pytest.mark.parametrize(
    "attack", ["basic", "decensor", "logistic", "trees", "neighbours", "likelihood"]
)
def test_each_attack_finds_a_planted_leak_and_nothing_in_shuffled_labels(attack):
    data = planted(2400)
    rows, secret = data.attack_rows("whole"), data.sensitive["s"]

    def best(attribute):
        if attack in ("basic", "decensor"):
            found = run_grid(attack, data, attribute, SETTINGS[:2])
        else:
            releases = GaussianRelease(data.inputs, torch.full_like(data.inputs, 0.5))
            found = run_attackers(Case(releases, attribute, rows, 0), [attack]).values()
        return max(accuracy(logits.test, attribute.codes[rows.test]) for logits in found)

    assert best(secret) > 0.9
    assert best(labels(secret.codes[torch.randperm(2400)])) < 0.55


def test_the_attacker_is_scored_on_a_noisy_release_not_on_the_mean():
    data = planted(2400)
    (logits,) = run_grid("basic", data, data.sensitive["s"], SETTINGS[:1], scale=4.0)
    # The classes lie 4 apart with a spread of √17, so the best accuracy is Φ(2/√17).
    truth = data.sensitive["s"].codes[data.attack_rows("whole").test]
    assert accuracy(logits.test, truth) == pytest.approx(0.686, abs=0.04)


def test_averaged_weights_make_a_better_attacker_of_the_same_steps():
    data, losses = planted(2400), []
    releases = GaussianRelease(data.inputs, torch.full_like(data.inputs, 4.0))
    rows, secret = data.attack_rows("whole"), data.sensitive["s"]
    for steps in (0, 100):
        schedule = SMALL.model_copy(
            update={"patience": None, "lr_cuts": (), "average_steps": steps}
        )
        (found,) = attack_grid(releases, secret, rows, [Setting(lr=0.1)], schedule, seed=0).attacks
        losses.append(nn.functional.cross_entropy(found.test, secret.codes[rows.test]))
    assert losses[1] < losses[0]


def test_without_patience_every_epoch_runs():
    data = planted(400)
    schedule = SMALL.model_copy(update={"patience": None, "epochs": 7, "whiten": False})
    found = attack_grid(
        Release(data.inputs),
        data.sensitive["s"],
        data.attack_rows("train"),
        SETTINGS,
        schedule,
        seed=0,
    ).attacks
    assert [logits.epochs for logits in found] == [7] * 8


def test_whitening_keeps_faint_directions_and_drops_empty_ones():
    first, second, faint = torch.randn(3, 2000)
    columns = torch.stack(
        [first, first + 1e-4 * faint, 1e-20 * second, 2 * first, torch.full((2000,), 0.1)], 1
    )
    whitened = Whitener.fit(Release(columns), torch.arange(2000))(columns)
    torch.testing.assert_close(whitened.T.cov(correction=0), torch.eye(3), atol=1e-3, rtol=0)


def test_running_out_of_memory_halves_the_stack(monkeypatch):
    data, sizes, fit_stack = planted(400), [], grid.fit_stack
    expected = run_grid("basic", data, data.sensitive["s"], SETTINGS)

    def cramped(feed, objective, rows, settings, *rest):
        sizes.append(len(settings))
        if len(settings) > 2:
            raise torch.OutOfMemoryError
        return fit_stack(feed, objective, rows, settings, *rest)

    monkeypatch.setattr(grid, "fit_stack", cramped)
    found = run_grid("basic", data, data.sensitive["s"], SETTINGS)
    assert sizes == [8, 4, 2, 2, 4, 2, 2]
    torch.testing.assert_close(
        [g.test for g in found], [g.test for g in expected], atol=0.02, rtol=0
    )


def test_the_label_only_attacker_uses_the_targets_correlation_with_the_attribute():
    data = planted(2000)
    rows, target = data.attack_rows("whole"), data.target.codes
    secret = labels(torch.where(torch.arange(2000) % 5 == 0, target, 1 - target))
    assert accuracy(
        label_only(data.target, secret, rows).test, secret.codes[rows.test]
    ) == pytest.approx(0.8, abs=0.03)


def test_splits_have_their_shares_and_keep_groups_whole():
    roles = draw_splits(np.arange(2000) // 2, SplitConfig())
    counts = {
        column: dict(zip(*np.unique(role, return_counts=True), strict=True))
        for column, role in roles.items()
    }
    assert counts["split"] == {"train": 1440, "validation": 160, "test": 400}
    assert counts["aux_whole"] == {"fit": 900, "stop": 100, "score": 1000}
    assert counts["aux_train"] == {"fit": 720, "stop": 80, "score": 400, "unused": 800}
    assert ((roles["aux_train"] == "score") == (roles["split"] == "test")).all()
    assert all((role[::2] == role[1::2]).all() for role in roles.values())


def test_the_area_under_the_curve_is_scikit_learns_also_with_ties():
    truth, scores = torch.randint(3, (200,)), torch.randint(4, (200, 3)).float()
    rows = torch.arange(200)
    scorer = Scorer(labels(truth), AttackRows(rows, rows, rows), rows.numpy(), 0.95)
    wanted = [roc_auc_score(truth == c, scores.log_softmax(1)[:, c]) for c in range(3)]
    assert scorer.balanced({"a": Logits(scores, scores)})["auc"] == pytest.approx(sum(wanted) / 3)
