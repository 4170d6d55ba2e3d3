"""Reading a curve of accuracy against leak."""

from collections.abc import Iterable
from itertools import product


def least_leak(points: Iterable[tuple[float, float]], accuracy: float) -> float | None:
    """The least leak that these (accuracy, leak) points offer at this accuracy or better.

    Between two models it is read off the straight line, which is what sending each record through
    one of the two at random would give.
    """
    known = list(points)
    leaks = [leak for reached, leak in known if reached >= accuracy]
    for (low, less), (high, more) in product(known, repeat=2):
        if low < accuracy <= high:
            leaks.append(less + (more - less) * (accuracy - low) / (high - low))
    return min(leaks, default=None)
