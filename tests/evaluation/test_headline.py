"""One rule picks the headline attack, wherever attacks are scored."""

import pytest
import torch
from generated import labels

from infocensor.attacks.attacker import Logits
from infocensor.attacks.combined import combine
from infocensor.data.dataset import AttackRows
from infocensor.evaluation import stored
from infocensor.evaluation.evaluator import Evaluator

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


@pytest.mark.parametrize(("combined", "headline"), [(0.8, "combined"), (0.7, "lucky")])
def test_the_combined_attacker_wins_within_a_standard_error(combined, headline):
    predictions = {"lucky": attacker(0.9, 0.6), "combined": attacker(combined, 0.61)}
    assert EVALUATOR.headline(predictions).name == headline


def test_combining_beats_each_of_several_independent_attackers():
    generator, truth = torch.Generator().manual_seed(0), torch.arange(3000) % 2
    scores = [
        torch.eye(2)[truth] * s + torch.randn(3000, 2, generator=generator) for s in (1, 1, 1, 0)
    ]
    attackers = [Logits(*score.split([300, 2700])) for score in scores]
    together = combine(attackers, torch.tensor([0.5, 0.5]), truth[:300], torch.ones(300))
    best, *others = (
        (a.test.argmax(1) == truth[300:]).float().mean() for a in (together, *attackers)
    )
    assert best > max(others) + 0.08
