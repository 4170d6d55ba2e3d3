"""How `fit` and a sweep search one method's hyperparameters."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from infocensor.data.dataset import Dataset
from infocensor.leakage.certificate import Metric
from infocensor.models.release import Release
from infocensor.models.search import Search, Trial, bisect
from infocensor.models.task import Task
from infocensor.models.tilt import TiltConfig
from infocensor.support.spec import Spec

if TYPE_CHECKING:
    from infocensor.models.methods.base import Method


class SearchStrategy:
    """The default search: it brackets the goal with the method's strength, and then bisects.

    A method that needs another search names a subclass as its `Strategy`.
    """

    # Where `fit` starts its search. A sweep spans a factor of ten on each side of it.
    usual_strength: ClassVar[float] = 0.5
    # Keys that the method's `adjust` can change in a trained model.
    late_keys: ClassVar[tuple[str, ...]] = ()
    # Sets of keys that `fit --recipe` picks from.
    recipes: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    # `fit` multiplies the batch size by this.
    batch_factor: ClassVar[float] = 1

    def __init__(self, method: "type[Method[Any]]") -> None:
        self.method = method

    @property
    def has_strength(self) -> bool:
        """Whether the method's `Config` has the key that its `strength_key` names."""
        fields = self.method.Config.model_fields
        return self.method.strength_key in [field.alias or name for name, field in fields.items()]

    def at_strength(self, strength: float) -> Spec:
        """Returns the config for this strength."""
        keys = {self.method.strength_key: strength} if self.has_strength else {}
        config: Spec = self.method.Config(**keys)
        return config

    def sweep_ranges(self, task: type[Task]) -> dict[str, tuple[float, float]]:
        """Returns what a sweep searches: the method's `ranges`, and any learning rate."""
        method, ranges = self.method, {}
        if method.trains_further and method.has_steps(task):
            ranges["schedule.lr"] = (5e-4, 1e-2)
        if self.has_strength and not method.ranges:
            ranges[method.strength_key] = (self.usual_strength / 10, self.usual_strength * 10)
        return ranges | dict(method.ranges)

    def usual_keys(self, rows: int, metrics: Sequence[Metric]) -> dict[str, Any]:
        """Returns the config keys that `fit` sets for this many rows and the goal's metrics."""
        return {}

    def propose(self, search: Search) -> None:
        """Tries candidates for the search's goal. `fit` then takes the best of them."""
        search.strengths(self.usual_strength)

    def attempt(self, search: Search, strength: float) -> Trial:
        """Returns the trial at this strength. A method may tune its other keys here."""
        return search.measure(strength)

    def strength_keeping(self, search: Search, score: float) -> float:
        """Returns the greatest strength that keeps this score, to compare with another method."""
        if not self.has_strength:
            return 0.0
        return bisect(lambda strength: search.score(strength) >= score, 0.01, 30, 8)

    def shortcut(
        self, base: "Method[Any]", data: Dataset, seed: int, metrics: Sequence[Metric]
    ) -> Callable[[float], Release] | None:
        """Returns a function from a strength to every row's release, or None.

        A method has one if those releases follow from its trained `base` with no further training.
        """
        return None


class TiltSearch(SearchStrategy):
    """The search for a method with a tilt, which is aimed at the metrics of the goal."""

    def usual_keys(self, rows: int, metrics: Sequence[Metric]) -> dict[str, Any]:
        return TiltConfig.keys_for(metrics)
