"""What the trainer asks of a method: its networks, their optimisers and one step."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from infocensor.data.dataset import Dataset, Keeps
from infocensor.leakage.certificate import Metric
from infocensor.models.censor import Censor, ReleaseKind
from infocensor.models.layers import Adam, Head
from infocensor.models.networks.base import Architecture
from infocensor.models.release import Release
from infocensor.models.search import Search, Trial, bisect
from infocensor.models.task import Classification, Task
from infocensor.support.spec import Spec

ConfigT = TypeVar("ConfigT", bound=Spec)
Losses = dict[str, Tensor]


class Batch(NamedTuple):
    inputs: Tensor
    target: Tensor
    sensitive: tuple[Tensor, ...]


class Problem(NamedTuple):
    """The sizes that a method's networks are built for."""

    network: Architecture
    input_size: int
    target_classes: int
    sensitive_classes: tuple[int, ...]
    # By default, telling `target_classes` classes apart.
    task: Task | None = None


class Method(nn.Module, Generic[ConfigT]):
    """A way to train an encoder. A subclass sets `Config`, adds any helper networks in `__init__`
    and writes `step`. The trainer builds it.

    Args:
        config: An instance of its `Config`, which is a `Spec`.
        problem: The network, the sizes and the task to build `self.censor` and `self.head` for.

    Example:
        class Plain(infocensor.Method):
            def step(self, batch):
                loss = self.task_loss(self.censor(batch.inputs), batch)
                self.descend(loss)
                return {"task_loss": loss}
    """

    Config: ClassVar[Any] = Spec
    release: ClassVar[ReleaseKind] = "mean"
    serves: ClassVar[tuple[Keeps, ...]] = ("classes", "number")
    # A method that ignores the attribute is trained once and serves every task of its dataset.
    uses_sensitive: ClassVar[bool] = True
    # The key of `Config` that trades accuracy for privacy, and where `fit` starts its search.
    strength_key: ClassVar[str] = "lambda"
    usual_strength: ClassVar[float] = 0.5
    # Where a sweep's search looks for its keys. By default, tenfold around `usual_strength`.
    ranges: ClassVar[Mapping[str, tuple[float, float]]] = {}
    # Whether it has epochs of its own after `start_from`, or goes straight to `finish`.
    trains_further: ClassVar[bool] = True
    # Keys that `adjust` can change in a trained model.
    late_keys: ClassVar[tuple[str, ...]] = ()
    # Sets of keys that `fit --recipe` picks from.
    recipes: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    # How much larger its batches are in `fit`.
    batch_factor: ClassVar[float] = 1
    # Whether it has failed if it gets no certificate.
    promises_certificate: ClassVar[bool] = False
    # Whether a GPU may replay `step` as a CUDA graph. See `StepGraph` for what the step must then
    # avoid. A subclass does not inherit this, and says so itself.
    capturable: ClassVar[bool] = False
    # The numbers of the rows that `step` or `finish` is given, for what `prepare` holds on each.
    rows: Tensor

    @classmethod
    def base(cls, config: Spec) -> str | None:
        """The method whose trained model it starts from, if any."""
        return None

    @classmethod
    def has_strength(cls) -> bool:
        return cls.strength_key in [f.alias or n for n, f in cls.Config.model_fields.items()]

    @classmethod
    def at_strength(cls, strength: float) -> Spec:
        config: Spec = cls.Config(**({cls.strength_key: strength} if cls.has_strength() else {}))
        return config

    @classmethod
    def has_steps(cls, task: Task | type[Task]) -> bool:
        return True

    @classmethod
    def searched(cls, task: type[Task]) -> dict[str, tuple[float, float]]:
        """Its `ranges`, and the learning rate if it trains."""
        around = {cls.strength_key: (cls.usual_strength / 10, cls.usual_strength * 10)}
        spans = dict(cls.ranges) or (around if cls.has_strength() else {})
        rate = {"schedule.lr": (5e-4, 1e-2)} if cls.trains_further and cls.has_steps(task) else {}
        return rate | spans

    @classmethod
    def usual_keys(cls, rows: int, metrics: Sequence[Metric]) -> dict[str, Any]:
        """What `fit` sets for so many training rows, and for the metrics that its goal is in."""
        return {}

    @classmethod
    def propose(cls, search: Search) -> None:
        """Tries its candidates for the search's goal. `fit` then takes the best of them."""
        search.strengths(cls.usual_strength)

    @classmethod
    def attempt(cls, search: Search, strength: float) -> Trial:
        return search.measure(strength)

    @classmethod
    def strength_keeping(cls, search: Search, score: float) -> float:
        """The greatest that keeps this score, at which to compare it with another method."""
        if not cls.has_strength():
            return 0.0
        return bisect(lambda strength: search.score(strength) >= score, 0.01, 30, 8)

    @classmethod
    def shortcut(
        cls, base: "Method[Any]", data: Dataset, seed: int, metrics: Sequence[Metric]
    ) -> Callable[[float], Release] | None:
        """From a strength to every row's release, if its `base` can tell that with no training."""
        return None

    def __init__(self, config: ConfigT, problem: Problem) -> None:
        super().__init__()
        self.config, self.problem = config, problem
        self.censor = problem.network.censor(problem.input_size, self.release)
        self.task = problem.task or Classification(tuple(map(str, range(problem.target_classes))))
        self.head = self.task.head(problem.network)
        self.optimisers: dict[str, torch.optim.Optimizer] = {}

    def betas(self) -> tuple[float, float]:
        """Adam's."""
        return 0.9, 0.999

    def adjust(self, config: ConfigT) -> None:
        """`config` differs from its own in the `late_keys` at most."""
        self.config = config

    def start_from(self, censor: Censor, head: Head) -> None:
        self.censor, self.head = copy.deepcopy(censor), copy.deepcopy(head)

    def prepare(self, data: Dataset, seed: int) -> None:
        """Runs once before the first epoch. It may learn from the training rows alone."""

    def players(self) -> dict[str, list[nn.Module]]:
        """The networks that each optimiser updates."""
        return {"model": list(self.children())}

    def attach_optimisers(
        self, make: Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]
    ) -> None:
        self.optimisers = {
            player: make(nn.ModuleList(networks).parameters())
            for player, networks in self.players().items()
        }

    def descend(self, loss: Tensor, player: str = "model") -> None:
        """One update of this player alone. The others' gradients are never computed."""
        if isinstance(optimiser := self.optimisers[player], Adam):
            return optimiser.descend(loss)
        optimiser.zero_grad()
        torch.autograd.backward(loss, inputs=optimiser.param_groups[0]["params"])
        optimiser.step()

    def one_hot_sensitive(self, batch: Batch) -> Tensor:
        pairs = zip(batch.sensitive, self.problem.sensitive_classes, strict=True)
        columns = [s[:, None] == torch.arange(classes, device=s.device) for s, classes in pairs]
        return torch.cat(columns, 1).float()

    def task_loss(self, released: Tensor, batch: Batch) -> Tensor:
        return self.task.loss(self.head(released), self.task.truth(batch.inputs, batch.target))

    def finish(self, training: Batch) -> None:
        """Runs once after the last epoch, on the CPU, with all training rows."""

    def begin_epoch(self, progress: float) -> None:
        """`progress` is the share of training that will be done when this epoch ends."""

    def step(self, batch: Batch) -> Losses:
        """Updates the networks on one batch and returns the losses to log."""
        raise NotImplementedError
