"""What the trainer asks of a method: its networks, their optimisers and one step."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from infocensor.models.censor import Release
from infocensor.models.networks.base import Architecture
from infocensor.models.spec import Spec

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


class Method(nn.Module, Generic[ConfigT]):
    """Subclasses set `Config`, add their helper networks in `__init__` and write `step`."""

    Config: ClassVar[Any]
    release: ClassVar[Release] = "mean"
    # A method that ignores the attribute is trained once and serves every task of its dataset.
    uses_sensitive: ClassVar[bool] = True
    # Where `fit` starts its search.
    usual_strength: ClassVar[float] = 0.5

    @classmethod
    def at_strength(cls, strength: float) -> Spec:
        """The config in which the weight that trades accuracy for privacy is `strength`."""
        config: Spec = cls.Config(lambda_=strength) if cls.uses_sensitive else cls.Config()
        return config

    def __init__(self, config: ConfigT, problem: Problem) -> None:
        super().__init__()
        self.config, self.problem = config, problem
        self.censor = problem.network.censor(problem.input_size, self.release)
        self.head = problem.network.head(problem.target_classes)
        self.optimisers: dict[str, torch.optim.Optimizer] = {}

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
        optimiser = self.optimisers[player]
        optimiser.zero_grad()
        torch.autograd.backward(loss, inputs=optimiser.param_groups[0]["params"])
        optimiser.step()

    def one_hot_sensitive(self, batch: Batch) -> Tensor:
        pairs = zip(batch.sensitive, self.problem.sensitive_classes, strict=True)
        columns = [s[:, None] == torch.arange(classes, device=s.device) for s, classes in pairs]
        return torch.cat(columns, 1).float()

    def begin_epoch(self, progress: float) -> None:
        """`progress` is the share of training that will be done when this epoch ends."""

    def step(self, batch: Batch) -> Losses:
        """Updates the networks on one batch and returns the losses to log."""
        raise NotImplementedError
