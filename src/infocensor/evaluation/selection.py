"""The one rule that picks the headline attack, for audits, for `fit` and for the pipeline."""

from collections.abc import Iterable, Sequence

from infocensor.evaluation.results import AttackResult

# An attacker that is picked by its test score gets a bound that allows for this many comparisons.
COMPARISONS = 50
# The attackers that combine others, on people and on single records.
COMBINED_ON_PEOPLE, COMBINED = "combined, with summaries", "combined"


def rank_by_validation(results: Iterable[AttackResult]) -> list[AttackResult]:
    """Returns the results with the best validation accuracy first. Test rows play no part.

    Ties go to the lower validation loss. The best of many attackers is partly the luckiest, so one
    that combines the others comes first if it ties, or is within a standard error of the best.
    Results with no validation rows are left out.
    """
    validated = [result for result in results if result["stop_accuracy"] is not None]
    tied_from = max(
        (result["stop_accuracy"] - result.get("stop_tie", 0) for result in validated), default=0
    )

    best = max((result["stop_accuracy"] for result in validated), default=0)

    def rank(result: AttackResult) -> tuple[bool, float, float]:
        accuracy = result["stop_accuracy"]
        is_near = accuracy >= min(tied_from, best - result.get("stop_error", 0))
        is_preferred = is_near and result["attack"] in (COMBINED_ON_PEOPLE, COMBINED)
        return not is_preferred, -min(accuracy, tied_from), result.get("stop_loss") or 0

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
