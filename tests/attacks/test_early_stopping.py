"""The attack grid saves work by racing its settings and by counting, and stays as strong."""

from itertools import pairwise

import pytest
import torch
from generated import labels, planted
from harness import small_project
from hypothesis import given, strategies

from infocensor.attacks.attacker import Case, Grid
from infocensor.attacks.grid import Mlps, accuracy, attack_grid
from infocensor.attacks.stopping import Curve, validation_steps
from infocensor.data.dataset import AttackRows
from infocensor.evaluation.suites import SHIPPED
from infocensor.jobs.base import run_job
from infocensor.models.release import ClassRelease, Release
from infocensor.pipelines.plan import project_plan
from infocensor.project.folder import Project
from infocensor.project.scaffold import create_project
from infocensor.report.summary import attacks_frame
from infocensor.stages import preprocess

RACED = SHIPPED.schedule.model_copy(update={"hidden": (64, 64)})
FULL = RACED.model_copy(update={"race": False, "count_classes": False})
SIZE = 4600
ROWS = AttackRows(*torch.arange(SIZE).split([2800, 1000, 800]))


def attacked(inputs, secret, settings, schedule):
    """Returns each setting's result, and its accuracy."""
    grid = attack_grid(Release(inputs), labels(secret), ROWS, settings, schedule, seed=0)
    return grid.attacks, [accuracy(found.test, secret[ROWS.test]) for found in grid.attacks]


def test_slow_settings_stop_early_and_the_best_of_eight_stays():
    data = planted(SIZE)
    inputs, secret = data.inputs + torch.randn(SIZE, 8), data.sensitive["s"].codes
    (raced, ours), (full, theirs) = (
        attacked(inputs, secret, Grid().settings(), schedule) for schedule in (RACED, FULL)
    )
    assert [found.eliminated for found in raced] == [False] * 4 + [True] * 4
    assert not any(found.eliminated for found in full)
    assert sum(found.epochs for found in raced[4:]) < 0.7 * sum(found.epochs for found in full[4:])
    assert max(ours) == pytest.approx(max(theirs), abs=0.005)


@pytest.mark.parametrize("easy_share", [0, 0.3])
def test_a_leak_that_only_the_slow_rate_learns_is_found(easy_share):
    """With an easy leak beside it, the slow setting trails the fast one before it pulls ahead."""
    inputs = torch.randn(SIZE, 4)
    secret = (2 * inputs[:, 0]).floor().remainder(2).long()
    inputs[:, 3] = (torch.rand(SIZE) < easy_share) * (2.0 * secret - 1)
    settings = Grid(lr=(10, 3e-3), dropout=(0,), weight_decay=(2e-4,)).settings()
    (fast, slow), (_, in_full) = (
        attacked(inputs, secret, settings, schedule)[1] for schedule in (RACED, FULL)
    )
    assert slow == in_full > fast + 0.15


def test_no_setting_is_eliminated_with_few_validation_rows():
    data, rows = planted(SIZE), ROWS._replace(validation=ROWS.validation[:999])
    releases = Release(data.inputs + torch.randn(SIZE, 8))
    grid = attack_grid(releases, data.sensitive["s"], rows, Grid().settings(), RACED, seed=0)
    assert not any(found.eliminated for found in grid.attacks)


def test_no_result_depends_on_how_the_grid_is_divided_among_jobs(tmp_path, monkeypatch):
    monkeypatch.setattr("infocensor.attacks.grid.MIN_ROWS_FOR_SHORTCUTS", 1)
    changes = {"run.methods": ["standard"], "run.baselines": [], "run.splits": ["whole"]}
    changes |= {"attack.classical": [], "attack.schedule.epochs": 30}
    found = {}
    for size in (8, 3, 1):
        root = small_project(tmp_path / str(size), changes | {"attack.settings_per_job": size})
        preprocess.run(project := Project(root), "health")
        plan = project_plan(project)
        results = {key: run_job(job, project.store) for key, job in plan.jobs.items()}
        cells = attacks_frame(plan.ledger(results))
        found[size] = cells.set_index(["attack", "lr", "dropout", "weight_decay"]).sort_index()
    assert len(found[8]) == 16
    assert found[8]["eliminated"].any()
    assert found[8]["eliminated"].dtype == bool
    assert all(cells.equals(found[8]) for cells in found.values())


def test_a_released_class_is_attacked_as_well_by_counting_as_by_training():
    released = torch.randint(3, (SIZE,))
    secret = torch.where(torch.rand(SIZE) < 0.7, released.eq(1).long(), torch.randint(2, (SIZE,)))
    releases, settings = ClassRelease(torch.eye(3)[released]), Grid().settings()
    counted, trained = (
        Mlps().attack(Case(releases, labels(secret), ROWS, 0, settings, schedule))
        for schedule in (RACED, FULL)
    )
    assert [found.epochs for found in counted] == [0] * 8
    ours, theirs = ([accuracy(g.test, secret[ROWS.test]) for g in x] for x in (counted, trained))
    assert min(ours) == max(theirs) > 0.8


def test_with_few_validation_rows_a_released_class_still_faces_trained_attackers():
    releases = ClassRelease(torch.eye(3)[torch.randint(3, (SIZE,))])
    few = ROWS._replace(validation=ROWS.validation[:999])
    case = Case(releases, labels(torch.randint(2, (SIZE,))), few, 0, Grid().settings()[:1], RACED)
    assert Mlps().attack(case)[0].epochs > 0


def test_the_paper_profile_stops_no_attacker_early(tmp_path):
    create_project(tmp_path, "paper")
    schedule = Project(tmp_path).params.attack.schedule
    assert (schedule.patience, schedule.race, schedule.count_classes) == (None, False, False)


@given(strategies.integers(1, 5000))
def test_the_validation_loss_is_measured_in_order_and_after_the_last_step(epoch):
    steps = validation_steps(SHIPPED.schedule, epoch)
    assert all(0 < later - earlier <= epoch + 30 for earlier, later in pairwise([0, *steps]))
    assert steps[-1] == SHIPPED.schedule.epochs * epoch


def test_a_setting_stays_in_the_race_while_its_last_gain_would_close_the_gap():
    curve = Curve([100, 200, 300], [1.0, 0.8, 0.7])
    assert curve.could_reach(0.61, patience=100)
    assert not curve.could_reach(0.59, patience=100)
    assert curve.could_reach(0.41, patience=200)
    assert curve.could_reach(0.0, patience=300)
