"""The training loop that every method and every kind of input shares."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import safetensors.torch
import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.optim import Optimizer

from infocensor.data.dataset import Dataset
from infocensor.models.censor import Censor, add_noise
from infocensor.models.layers import Adam, Head
from infocensor.models.methods import METHODS
from infocensor.models.methods.base import Batch, Method, Problem
from infocensor.models.networks.base import Architecture
from infocensor.models.task import TASKS
from infocensor.support.cuda_graphs import StepGraph, is_capturable
from infocensor.support.randomness import seeded
from infocensor.support.runtime import default_device, on_device
from infocensor.support.spec import Share, Spec

History = list[dict[str, float]]


def dump_tensors(tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    """Serialises tensors in the safetensors format."""
    # The copy also separates a GPU LSTM's weights, which share one buffer.
    return safetensors.torch.save(
        {name: value.detach().to("cpu", copy=True).contiguous() for name, value in tensors.items()},
        metadata,
    )


def dump_state(
    network: nn.Module, optimisers: Mapping[str, Optimizer], history: History | None = None
) -> bytes:
    """Serialises a checkpoint: the weights, the optimisers' states and the history."""
    tensors = {f"weights/{name}": value for name, value in network.state_dict().items()}
    for player, optimiser in optimisers.items():
        for index, state in optimiser.state_dict()["state"].items():
            tensors |= {f"{player}/{index}/{name}": value for name, value in state.items()}
    tensors["history"] = torch.tensor(list(json.dumps(history or []).encode()), dtype=torch.uint8)
    return dump_tensors(tensors)


def restore_state(
    network: nn.Module, optimisers: Mapping[str, Optimizer], content: bytes
) -> History:
    """Loads the weights and optimiser states, and returns the history of the finished epochs."""
    tensors = safetensors.torch.load(content)
    history: History = json.loads(bytes(tensors.pop("history").tolist()))
    groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, value in tensors.items():
        owner, name = key.split("/", 1)
        groups[owner][name] = value.clone()
    network.load_state_dict(groups["weights"])
    for player, optimiser in optimisers.items():
        state: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for key, value in groups[player].items():
            index, name = key.split("/")
            state[int(index)][name] = value
        optimiser.load_state_dict({**optimiser.state_dict(), "state": dict(state)})
    return history


class Schedule(Spec):
    """The settings of training: its length, batch size, optimiser and image augmentation."""

    # The number of passes over the training rows.
    epochs: PositiveInt = 20
    # The number of rows in a step.
    batch_size: int = Field(default=128, ge=2)
    # Adam's learning rate.
    lr: PositiveFloat = 1e-3
    # Adam's weight decay.
    weight_decay: NonNegativeFloat = 5e-4
    # Shares of the epochs after which the rate is cut tenfold.
    lr_cuts: tuple[Share, ...] = (0.5, 0.75)
    # Each training image is moved by up to this many pixels.
    shift: NonNegativeInt = 0
    # Whether half of the training images are mirrored.
    flip: bool = False


def rate_factor(epoch: int, epochs: int, cuts: tuple[float, ...]) -> float:
    """Returns the factor on the learning rate in this epoch: 0.1 for each cut that has passed."""
    return 0.1 ** sum(epoch >= share * epochs for share in cuts)


def shuffled_batches(rows: Tensor, batch_size: int) -> Tensor:
    """Returns the shuffled row indices as (batches, batch size), without the last, short batch."""
    size = min(batch_size, len(rows))
    order = torch.randperm(len(rows), device="cpu")[: len(rows) // size * size]
    return rows.cpu()[order].view(-1, size)


def build_method(
    name: str | type[Method[Any]],
    config: Spec,
    network: Architecture,
    schedule: Schedule,
    data: Dataset,
    seed: int,
    base: tuple[Censor, Head] | None = None,
) -> Method[Any]:
    """Builds an untrained method on the data's device, to hide every attribute in `data`.

    `base` is the trained encoder and head of the method that it starts from, if any.
    """
    task = TASKS[data.keeps].of(data)
    classes = tuple(len(labels.classes) for labels in data.sensitive.values())
    problem = Problem(
        network.suited(data), data.input_size, len(data.target.classes), classes, task
    )
    with seeded("initialise", seed):
        method = (METHODS[name] if isinstance(name, str) else name)(config, problem)
        if base is not None:
            method.start_from(*base)
        method.to(data.inputs.device)
        if base is None and not task.predicts:
            method.problem.network.start(method.censor, data)
        method.prepare(data, seed)
    method.attach_optimisers(
        lambda parameters: Adam(
            parameters, lr=schedule.lr, betas=method.betas(), weight_decay=schedule.weight_decay
        )
    )
    return method


def train_epoch(
    method: Method[Any], data: Dataset, batches: Tensor, schedule: Schedule | None = None
) -> dict[str, Tensor]:
    """Trains on these batches and returns the mean of each loss, which stays on the device."""
    method.train()

    def step(inputs: Tensor, rows: Tensor) -> dict[str, Tensor]:
        if data.kind == "image" and schedule and (schedule.shift or schedule.flip):
            inputs = jitter(inputs, schedule.shift, schedule.flip)
        method.rows = rows
        sensitive = tuple(labels.codes[rows] for labels in data.sensitive.values())
        losses = method.step(Batch(inputs, data.target.codes[rows], sensitive))
        return {name: value.detach() for name, value in losses.items()}

    # Each epoch has its own graph, since the learning rate and the loss weights may have changed.
    graphed = data.inputs.is_cuda and is_capturable(method) and method.problem.network.can_capture()
    graph = StepGraph[dict[str, Tensor]](enabled=graphed)
    sums: dict[str, Tensor] = {}
    for inputs, rows in data.batches(batches, same_length=graphed):
        for name, value in graph.run(step, inputs, rows).items():
            sums[name] = sums.get(name, 0) + value
    return {name: total / len(batches) for name, total in sums.items()}


def _repeatable_release(censor: Censor, inputs: Tensor) -> Tensor:
    """Returns a release whose noise comes from torch's seeded generator.

    In eval mode the encoder would take its noise from the system, which differs from run to run.
    """
    if not censor.stochastic:
        return censor.forward(inputs)
    gaussian = censor.distribution(inputs)
    normal = torch.randn_like(gaussian.mean, dtype=torch.float64)
    return add_noise(gaussian.mean, gaussian.scale, normal)


@torch.no_grad()
def _validate(method: Method[Any], data: Dataset, rows: Tensor) -> dict[str, float]:
    """Returns the task's validation metrics on these rows."""
    method.eval()
    batches = data.batches(rows.split(256))
    logits = torch.cat([method.head(_repeatable_release(method.censor, x)) for x, _ in batches])
    truth = method.task.truth(data.inputs[rows], data.target.codes[rows])
    return method.task.validation(logits, truth)


def train_epochs(
    method: Method[Any],
    data: Dataset,
    schedule: Schedule,
    *,
    rows: Tensor,
    validation: Tensor,
    seed: int,
    start: int = 0,
) -> Iterator[dict[str, float]]:
    """Trains, yielding each epoch's metrics. It ends early if one of them is not finite.

    Each epoch has its own random stream, so a run resumed at `start` gives the same result.
    """
    if not method.has_steps(method.task):
        return
    for epoch in range(start, schedule.epochs):
        lr = schedule.lr * rate_factor(epoch, schedule.epochs, schedule.lr_cuts)
        for optimiser in method.optimisers.values():
            optimiser.param_groups[0]["lr"] = lr
        method.begin_epoch((epoch + 1) / schedule.epochs)
        with seeded("epoch", seed, epoch):
            losses = train_epoch(
                method, data, shuffled_batches(rows, schedule.batch_size), schedule
            )
            metrics = {name: float(value) for name, value in losses.items()}
            if len(validation):
                metrics |= _validate(method, data, validation)
        yield metrics
        if diverged([metrics]):
            return


def finish(method: Method[Any], data: Dataset, seed: int) -> Method[Any]:
    """Runs the method's `finish`, and returns it as it is stored: on the CPU, in eval mode."""
    rows, data = data.rows("train"), data.to("cpu")
    sensitive = tuple(labels.codes[rows] for labels in data.sensitive.values())
    method.rows = rows
    with seeded("baseline", seed):
        method.cpu().eval().finish(Batch(data.inputs[rows], data.target.codes[rows], sensitive))
    return method.eval()


@on_device()
def train(
    kind: type[Method[Any]],
    config: Spec,
    network: Architecture,
    schedule: Schedule,
    data: Dataset,
    seed: int,
    *,
    base: tuple[Censor, Head] | None = None,
    validate: bool = True,
    checkpoint: bytes | None = None,
    after_epoch: Callable[[Method[Any], History], None] = lambda *_: None,
) -> tuple[Method[Any], History]:
    """Trains a model from start to finish, and returns it with each epoch's metrics.

    Both `fit` and the pipeline use this. A model that diverges is returned as it is at that point.
    """
    placed = data.remembered("placed", lambda: data.to(default_device()))
    method = build_method(kind, config, network, schedule, placed, seed, base)
    history = restore_state(method, method.optimisers, checkpoint) if checkpoint else []
    if base and not all(weights.isfinite().all() for weights in base[0].parameters()):
        return method.cpu().eval(), history
    if base is None or kind.trains_further:
        rows, validation = data.rows("train"), data.rows("validation")
        if not validate:
            validation = validation[:0]
        for metrics in train_epochs(
            method,
            placed,
            schedule,
            rows=rows,
            validation=validation,
            seed=seed,
            start=len(history),
        ):
            history.append(metrics)
            after_epoch(method, history)
    if diverged(history):
        return method.cpu().eval(), history
    return finish(method, data, seed), history


def diverged(history: History) -> bool:
    """Returns whether any metric of any epoch is not finite."""
    return not all(math.isfinite(value) for metrics in history for value in metrics.values())


def jitter(images: Tensor, shift: int, flip: bool) -> Tensor:
    """Shifts each image at random, repeating its edge, and with `flip` mirrors about half.

    `images` has the shape (rows, side, side, 3).
    """
    (count, side), device = images.shape[:2], images.device
    moves = torch.randint(-shift, shift + 1, (2, count, 1), device=device)
    down, across = (torch.arange(side, device=device) + moves).clamp(0, side - 1)
    if flip:
        across = torch.where(torch.rand(count, 1, device=device) < 0.5, across.flip(1), across)
    pixels = (down[:, :, None] * side + across[:, None]).flatten(1)[:, :, None].expand(-1, -1, 3)
    return images.flatten(1, 2).gather(1, pixels).view_as(images)
