"""The one rule that picks the headline attack, for audits, for `fit` and for the pipeline."""

from collections.abc import Iterable, Sequence

from infocensor.evaluation.results import AttackResult

# An attacker that is picked by its test score gets a bound that allows for this many comparisons.
COMPARISONS = 50


def rank_by_validation(results: Iterable[AttackResult]) -> list[AttackResult]:
    """Returns the results with the best validation accuracy first. Test rows play no part.

    Ties go to the lower validation loss. Results with no validation rows are left out.
    """
    validated = [result for result in results if result["stop_accuracy"] is not None]
    tied_from = max(
        (result["stop_accuracy"] - result.get("stop_tie", 0) for result in validated), default=0
    )

    def rank(result: AttackResult) -> tuple[float, float]:
        return -min(result["stop_accuracy"], tied_from), result.get("stop_loss") or 0

    return sorted(validated, key=rank)


def select_headline(results: Sequence[AttackResult]) -> AttackResult:
    """Returns the best result on the validation rows, unless another is significantly better.

    A few validation rows can pick a weak attacker, which would flatter the defence. So another
    one wins if its Bonferroni-adjusted lower bound on the test rows is above both the winner's
    accuracy and the majority-class baseline. Its interval then starts at that bound.
    """
    winner = (rank_by_validation(results) or results)[0]
    # "sure" is that bound and "blind" the baseline. A stored result may lack them.
    challengers = [result for result in results if "sure" in result]
    challenger = max(challengers, key=lambda result: result["sure"], default=None)
    if challenger and challenger["sure"] > max(winner["accuracy"], challenger["blind"]):
        return challenger | {"low": challenger["sure"]}
    return winner
