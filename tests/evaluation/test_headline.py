"""One rule picks the headline attack, wherever attacks are scored."""

import pytest
import torch
from generated import labels
from harness import small_project
from safetensors.torch import load

from infocensor.attacks.attacker import Logits
from infocensor.data.dataset import AttackRows
from infocensor.data.storage import read_dataset
from infocensor.evaluation import stored
from infocensor.evaluation.evaluator import Evaluator
from infocensor.evaluation.suites import SUITES
from infocensor.jobs.base import run_job
from infocensor.pipelines.plan import project_plan
from infocensor.project.folder import Project
from infocensor.report.summary import summary_row
from infocensor.stages import preprocess

ROWS = AttackRows(*torch.arange(1220).split([200, 20, 1000]))
TRUTH = torch.arange(1220) % 2
EVALUATOR = Evaluator(labels(TRUTH), ROWS, torch.arange(1220).numpy(), seed=0)


def attacker(validation_accuracy, test_accuracy):
    """Returns logits that are right on exactly these shares of the rows."""

    def logits(rows, accuracy):
        is_right = torch.arange(len(rows)) < round(accuracy * len(rows))
        return torch.eye(2)[torch.where(is_right, TRUTH[rows], 1 - TRUTH[rows])]

    return Logits(logits(ROWS.validation, validation_accuracy), logits(ROWS.test, test_accuracy))


@pytest.mark.parametrize(("other", "expected"), [(0.62, 0.6), (0.8, 0.8)])
def test_the_validation_winner_stands_unless_another_is_significantly_better(other, expected):
    predictions = {"winner": attacker(0.9, 0.6), "other": attacker(0.7, other)}
    scorer = EVALUATOR.aggregator.scorer
    in_ledger = stored.headline_columns(
        [scorer.result(*pair) for pair in predictions.items()], 1000
    )
    in_audit = EVALUATOR.headline(predictions)
    assert in_audit.accuracy == pytest.approx(expected)
    assert (in_ledger["attack"], in_ledger["chosen_low"]) == (in_audit.accuracy, in_audit.low)


@pytest.mark.parametrize(("bound", "refuted"), [(0.7, 0.7), (0.79, None)])
def test_a_balanced_certificate_is_tested_against_the_balanced_attack(bound, refuted):
    finalists = EVALUATOR.aggregator.scorer.finalists({"a": attacker(0.8, 0.8)}, "balanced")
    assert stored.refuted_bound([{"balanced": finalists}], {"balanced": bound}, 1000) == refuted


def test_the_pipelines_jobs_give_the_attack_that_an_audits_evaluator_gives(tmp_path, monkeypatch):
    changes = {"run.methods": ["infocensor"], "run.baselines": [], "run.splits": ["train"]}
    project = Project(small_project(tmp_path, changes))
    preprocess.run(project, "health")
    plan = project_plan(project)
    results = {key: run_job(job, project.store) for key, job in plan.jobs.items()}
    (entry,) = plan.entries
    # De-censoring needs the raw inputs and an auxiliary network, which an audit chooses itself.
    split = entry.splits["train"]
    keys = tuple(key for key in split.attacks if plan.jobs[key].attack != "decensor")
    assert all(results[key].summary["balanced"] for key in keys if results[key].summary["cells"])
    splits = {"train": split.model_copy(update={"attacks": keys})}
    row = summary_row(plan.ledger(results), entry.model_copy(update={"splits": splits}), "train")

    data = read_dataset(project.processed("health"))
    tensors = load(project.store.blob(results[entry.encoding].files["releases.safetensors"]))
    releases = plan.jobs[entry.model].release(**tensors)
    monkeypatch.setitem(SUITES, "full", project.params.attack.suite())
    rows = data.attack_rows("train")
    evaluator = Evaluator(data.sensitive["gender"], rows, data.people(), 0, inputs=data.inputs)
    (attack,) = evaluator.evaluate("full", releases, ["accuracy"])
    assert (row["attack"], row["chosen_low"], row["chosen_high"]) == (
        attack.accuracy,
        attack.low,
        attack.high,
    )
