"""Measures TPR − FPR at a 1% false positive rate, for each class.

An attacker can be nearly sure of a few people while its accuracy stays at chance. This shows it.
"""

from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from infocensor.attacks.attacker import Logits
from infocensor.evaluation.results import Exposure
from infocensor.evaluation.scoring import Scorer
from infocensor.evaluation.selection import COMPARISONS
from infocensor.support.statistics import weighted_sum

FALSE_POSITIVE_RATE = 0.01
# A difference of this many standard errors counts as significant.
SIGNIFICANT_MARGIN = 2.5


def _log_odds(scores: Tensor) -> Tensor:
    """Returns each class's log odds. Unlike probabilities, these still differ near certainty."""
    logs = scores.double().log_softmax(1)
    return (logs - (-logs.expm1()).log()).nan_to_num().clamp(-50, 50)


def _positives_and_negatives(scorer: Scorer, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Returns two (rows, classes) tensors: the weights of each class's rows, and of the others."""
    in_class = scorer.labels.codes[rows, None] == torch.arange(len(scorer.labels.classes))
    weights = scorer.row_weights[rows, None]
    return weights * in_class, weights * ~in_class


def _advantages(scorer: Scorer, rows: Tensor, flags: Iterable[Tensor]) -> Tensor:
    """Returns TPR − FPR as (attackers, classes), from the rows that each attacker flags."""
    positives, negatives = (
        normalize(weights, 1, 0) for weights in _positives_and_negatives(scorer, rows)
    )
    return torch.stack([((positives - negatives) * flagged).sum(0) for flagged in flags])


def exposures(scorer: Scorer, predictions: Mapping[str, Logits]) -> tuple[Exposure, ...]:
    """Returns each class's exposure. Its attacker and threshold are chosen on validation rows."""
    validation, test = scorer.rows.validation, scorer.rows.test
    classes = torch.arange(len(scorer.labels.classes))
    # A tiny random number for each person breaks ties, as among people who send the same class.
    drawn = np.random.default_rng(0x107).random(scorer.groups.max() + 1)
    jitter = torch.from_numpy(1e-9 * drawn[scorer.groups, None])
    positives, negatives = _positives_and_negatives(scorer, validation)
    negative_shares = normalize(negatives, 1, 0)

    def flags(name: str) -> tuple[Tensor, Tensor]:
        """Returns which validation and test rows this attacker flags as each class."""
        odds = _log_odds(predictions[name].validation) + jitter[validation]
        falling, order = odds.sort(0, descending=True)
        false_positive_rates = negative_shares.gather(0, order).cumsum(0)
        threshold = falling[(false_positive_rates > FALSE_POSITIVE_RATE).byte().argmax(0), classes]
        return odds > threshold, _log_odds(predictions[name].test) + jitter[test] > threshold

    names = sorted(predictions, key=lambda name: scorer.validation(predictions[name])["stop_loss"])
    validation_flags, test_flags = zip(*map(flags, names), strict=True)
    on_validation = _advantages(scorer, validation, validation_flags)
    # The highest TPR often comes from a lucky threshold, whose FPR on other rows is far too high.
    # So the attacker with the lowest loss wins, unless another is significantly better.
    inside, outside = positives.sum(0), negatives.sum(0)
    standard_error = ((FALSE_POSITIVE_RATE + 1 / outside) * (1 / inside + 1 / outside)).sqrt()
    good_enough = on_validation >= on_validation.amax(0) - SIGNIFICANT_MARGIN * standard_error
    winners = good_enough.byte().argmax(0)
    challengers = _advantages(scorer, test, test_flags).argmax(0)

    def measured(code: int, attacker: int, comparisons: int) -> Exposure:
        in_class, flagged = scorer.labels.codes[test] == code, test_flags[attacker][:, code]
        sides = in_class, ~in_class
        # Any one class can fail a gate, so the classes share the chance of a false alarm.
        adjusted = scorer.adjusted_for(comparisons * len(classes))
        rates = [scorer.rate(flagged[side], test[side]) for side in sides]
        adjusted_rates = [adjusted.rate(flagged[side], test[side]) for side in sides]
        return Exposure(
            label=scorer.labels.classes[code],
            name=names[attacker],
            found=rates[0].value,
            wrongly_picked=rates[1].value,
            low=weighted_sum(adjusted_rates, (1, -1)).low,
            high=weighted_sum(rates, (1, -1)).high,
            validation=float(on_validation[attacker, code]),
        )

    def headline(code: int) -> Exposure:
        """Applies the rule of `select_headline` to one class."""
        winner = measured(code, int(winners[code]), 1)
        challenger = measured(code, int(challengers[code]), COMPARISONS)
        return challenger if challenger.low > max(0, winner.advantage) else winner

    return tuple(map(headline, classes.tolist()))
