"""What the trainer asks of a method: its networks, their optimisers and one step."""

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from infocensor.data.dataset import Dataset, Keeps
from infocensor.models.censor import Censor, ReleaseKind
from infocensor.models.layers import Adam, Head
from infocensor.models.networks.base import Architecture
from infocensor.models.search import Search
from infocensor.models.strategy import SearchStrategy
from infocensor.models.task import Classification, Task
from infocensor.support.spec import Spec

ConfigT = TypeVar("ConfigT", bound=Spec)
Losses = dict[str, Tensor]


class Batch(NamedTuple):
    """The rows of one training step.

    Attributes:
        inputs: The inputs x, which `self.censor` takes. The first axis counts the rows.
        target: The class codes of the target y, of shape (rows,). `self.task_loss` reads them.
        sensitive: The class codes of each sensitive attribute s, each of shape (rows,). The codes
            of attribute i are below `self.problem.sensitive_classes[i]`.
    """

    inputs: Tensor
    target: Tensor
    sensitive: tuple[Tensor, ...]


class Problem(NamedTuple):
    """The sizes that a method's networks are built for."""

    network: Architecture
    input_size: int
    target_classes: int
    sensitive_classes: tuple[int, ...]
    # The default is classification with `target_classes` classes.
    task: Task | None = None


class Method(nn.Module, Generic[ConfigT]):
    """A way to train an encoder.

    A subclass sets `Config`, adds any auxiliary networks in `__init__` and writes `step`. The
    trainer builds it.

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
    # The kinds of task that it supports.
    serves: ClassVar[tuple[Keeps, ...]] = ("classes", "number")
    # A method that ignores the attribute is trained once and serves every task of its dataset.
    uses_sensitive: ClassVar[bool] = True
    Strategy: ClassVar[type[SearchStrategy]] = SearchStrategy
    # The key of `Config` that trades accuracy for privacy.
    strength_key: ClassVar[str] = "lambda"
    # The range that a sweep searches for each key. By default only the strength is searched.
    ranges: ClassVar[Mapping[str, tuple[float, float]]] = {}
    # Whether it has epochs of its own after `start_from`, or goes straight to `finish`.
    trains_further: ClassVar[bool] = True
    # Whether a model without a certificate counts as a failure.
    promises_certificate: ClassVar[bool] = False
    # Whether a GPU may replay `step` as a CUDA graph. See `StepGraph` for what the step must then
    # avoid. A subclass does not inherit this, and says so itself.
    capturable: ClassVar[bool] = False
    # The dataset indices of the rows that `step` or `finish` is given. With them, a method can
    # look up what `prepare` computed for each row.
    rows: Tensor

    @classmethod
    def base(cls, config: Spec) -> str | None:
        """Returns the name of the method whose trained model this one starts from, if any."""
        return None

    @classmethod
    def has_steps(cls, task: Task | type[Task]) -> bool:
        """Returns whether the trainer must run epochs of `step` for this task."""
        return True

    @classmethod
    def strategy(cls) -> SearchStrategy:
        """Returns the object that searches this method's hyperparameters."""
        return cls.Strategy(cls)

    @classmethod
    def propose(cls, search: Search) -> None:
        """Tries candidates for the goal of `fit`, which then takes the best of them."""
        cls.strategy().propose(search)

    def __init__(self, config: ConfigT, problem: Problem) -> None:
        super().__init__()
        self.config, self.problem = config, problem
        self.censor = problem.network.censor(problem.input_size, self.release)
        self.task = problem.task or Classification(tuple(map(str, range(problem.target_classes))))
        self.head = self.task.head(problem.network)
        self.optimisers: dict[str, torch.optim.Optimizer] = {}

    def betas(self) -> tuple[float, float]:
        """Returns the β₁ and β₂ of Adam."""
        return 0.9, 0.999

    def adjust(self, config: ConfigT) -> None:
        """Applies `config` to a trained model. Only the strategy's `late_keys` may differ."""
        self.config = config

    def start_from(self, censor: Censor, head: Head) -> None:
        """Replaces the encoder and the head with copies of those of the trained base model."""
        self.censor, self.head = copy.deepcopy(censor), copy.deepcopy(head)

    def prepare(self, data: Dataset, seed: int) -> None:
        """Runs once before the first epoch. It may learn from the training rows alone."""

    def players(self) -> dict[str, list[nn.Module]]:
        """Returns the networks that each optimiser updates, by the optimiser's name."""
        return {"model": list(self.children())}

    def attach_optimisers(
        self, make: Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]
    ) -> None:
        """Creates an optimiser for each entry of `players`, by calling `make` on its parameters."""
        self.optimisers = {
            player: make(nn.ModuleList(networks).parameters())
            for player, networks in self.players().items()
        }

    def descend(self, loss: Tensor, player: str = "model") -> None:
        """Takes one step on `loss` with this player's optimiser.

        The other players' gradients are never computed.
        """
        if isinstance(optimiser := self.optimisers[player], Adam):
            return optimiser.descend(loss)
        optimiser.zero_grad()
        torch.autograd.backward(loss, inputs=optimiser.param_groups[0]["params"])
        optimiser.step()

    def one_hot_sensitive(self, batch: Batch) -> Tensor:
        """Returns the one-hot codes of all sensitive attributes, concatenated."""
        pairs = zip(batch.sensitive, self.problem.sensitive_classes, strict=True)
        columns = [s[:, None] == torch.arange(classes, device=s.device) for s, classes in pairs]
        return torch.cat(columns, 1).float()

    def task_loss(self, released: Tensor, batch: Batch) -> Tensor:
        """Applies the head to `released`, and returns the task's loss."""
        return self.task.loss(self.head(released), self.task.truth(batch.inputs, batch.target))

    def finish(self, training: Batch) -> None:
        """Runs once after the last epoch, on the CPU, with all training rows."""

    def begin_epoch(self, progress: float) -> None:
        """Runs before each epoch. `progress` is the share of training done when it ends."""

    def step(self, batch: Batch) -> Losses:
        """Updates the networks on one batch and returns the losses to log."""
        raise NotImplementedError
