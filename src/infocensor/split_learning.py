"""Split learning: a server trains the head, and clients take turns to train the encoder.

First the clients pre-train the encoder among themselves (the rehearsal), each with a head of its
own, so that it hides s before the server sees anything.

In a step the client then sends z and y. The server updates the head on the task loss, and returns
the gradient for z and the head's weights from before the update. The client works out both
information terms itself, through a frozen copy of that head, so nothing computed from s is sent.
After its turn, a client hands the encoder and its optimiser state straight to the next one.

Messages are plain tensors over torch.distributed, which neither encrypts nor authenticates them.
"""

import copy
import ipaddress
import math
import os
import socket
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import TCPStore  # type: ignore[attr-defined]
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from infocensor.models.censor import Censor, Gaussian
from infocensor.models.loss import InfoCensorLoss
from infocensor.training.trainer import dump_state, restore_state

SERVER = 0
# Each client rehearses for as many epochs as the session has, and for at least this many steps.
REHEARSAL_STEPS = 1000
MAX_BATCH_ROWS = 1 << 20
MAX_HANDOVER_BYTES = 8 << 30

# A batch holds x, y and s.
Batch = tuple[Tensor, Tensor, Tensor | list[Tensor]]
# Maps an epoch's number to this client's batches.
Batches = Callable[[int], Iterable[Batch]]
# Maps p(z|x), the head's logits and s to the information penalty.
Penalty = Callable[[Gaussian, Tensor, Tensor | list[Tensor]], Tensor]


class PeerError(ConnectionError):
    """A peer died, stayed silent for too long or broke the protocol."""


@dataclass(frozen=True)
class Session:
    """The settings that all parties must agree on.

    `timeout` is in seconds, and must be longer than a round of the other clients' turns.
    """

    clients: int
    epochs: int
    port: int
    host: str = "127.0.0.1"
    timeout: float = 600.0


@contextmanager
def _reaching(who: str) -> Iterator[None]:
    """Turns an error of torch.distributed into a `PeerError` that names the peer."""
    try:
        yield
    except RuntimeError as error:
        reason = str(error).splitlines()[0]
        raise PeerError(f"Lost {who}: {reason}") from None


def _name(rank: int) -> str:
    return "the server" if rank == SERVER else f"client {rank}"


def _send(rank: int, *tensors: Tensor) -> None:
    with _reaching(_name(rank)):
        for tensor in tensors:
            dist.send(tensor.detach().cpu().contiguous(), rank)


def _receive(rank: int, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype)
    with _reaching(_name(rank)):
        dist.recv(tensor, rank)
    return tensor


def _receive_count(rank: int, limit: int) -> int:
    """Receives the size of the next message, and checks it before any memory is allocated."""
    count = int(_receive(rank, 1, dtype=torch.int64))
    if not 0 <= count <= limit:
        raise PeerError(f"{_name(rank)} announced a message of size {count}; the limit is {limit}.")
    return count


@contextmanager
def _connected(session: Session, rank: int) -> Iterator[None]:
    """Joins the session's process group as `rank`, and leaves it on exit."""
    size, timeout = session.clients + 1, timedelta(seconds=session.timeout)
    if ipaddress.ip_address(socket.gethostbyname(session.host)).is_loopback:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    # Left to itself, the store would listen on every interface.
    listener = (
        socket.create_server((session.host, session.port)).detach() if rank == SERVER else None
    )
    with _reaching("a peer while connecting"):
        store = TCPStore(
            session.host, session.port, size, rank == SERVER, timeout, master_listen_fd=listener
        )
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)
    try:
        yield
    finally:
        dist.destroy_process_group()


def serve_head(
    session: Session, head: nn.Module, optimiser: torch.optim.Optimizer, dim: int
) -> None:
    """Runs the server, training `head` in place on representations of dimension `dim`."""
    device = next(head.parameters()).device
    with _connected(session, SERVER):
        # The first half of the rounds is the rehearsal, in which a client sends no batches.
        for _ in range(2 * session.epochs):
            for client in range(1, session.clients + 1):
                while rows := _receive_count(client, MAX_BATCH_ROWS):
                    released = _receive(client, rows, dim).to(device).requires_grad_()
                    target = _receive(client, rows, dtype=torch.int64).to(device)
                    optimiser.zero_grad()
                    loss = nn.functional.cross_entropy(head(released), target)
                    torch.autograd.backward(loss)
                    assert released.grad is not None
                    _send(client, released.grad, parameters_to_vector(head.parameters()))
                    optimiser.step()


def train_client(
    session: Session,
    number: int,
    censor: Censor,
    head: nn.Module,
    optimiser: torch.optim.Optimizer,
    *,
    penalty: InfoCensorLoss,
    batches: Batches,
) -> None:
    """Runs client `number`, counted from 1. Every client ends with the final encoder.

    `head` must have the shape of the server's head. It becomes the frozen copy of that head.
    """
    if not 1 <= number <= session.clients:
        raise ValueError(f"Clients are numbered from 1 to {session.clients}, not {number}.")
    over_all_epochs = partial(_transcript_penalty, penalty, session.epochs)
    rehearsal = _Rehearsal(
        censor, head, optimiser, over_all_epochs, REHEARSAL_STEPS / session.epochs
    )
    head.eval().requires_grad_(False)
    optimisers, last = {"encoder": optimiser}, session.clients

    def hand_to(rank: int) -> None:
        state = torch.frombuffer(bytearray(dump_state(censor, optimisers)), dtype=torch.uint8)
        _send(rank, torch.tensor([len(state)]), state)

    def take_from(rank: int) -> None:
        state = _receive(rank, _receive_count(rank, MAX_HANDOVER_BYTES), dtype=torch.uint8)
        restore_state(censor, optimisers, state.numpy().tobytes())

    with _connected(session, number):
        # The negative epochs are the rehearsal.
        for epoch in range(-session.epochs, session.epochs):
            if last > 1 and (epoch, number) != (-session.epochs, 1):
                take_from(number - 1 if number > 1 else last)
            censor.train()
            if epoch < 0:
                rehearsal.take_turn(partial(batches, epoch + session.epochs))
            else:
                for inputs, target, sensitive in batches(epoch):
                    _client_step(
                        censor, head, optimiser, over_all_epochs, inputs, target, sensitive
                    )
            # A batch of no rows ends the turn.
            _send(SERVER, torch.tensor([0]))
            if last > 1 and (epoch, number) != (session.epochs - 1, last):
                hand_to(number % last + 1)
        if number == last:
            for other in range(1, last):
                hand_to(other)
        else:
            take_from(last)


def _transcript_penalty(
    penalty: InfoCensorLoss,
    epochs: int,
    gaussian: Gaussian,
    logits: Tensor,
    sensitive: Tensor | list[Tensor],
) -> Tensor:
    """Returns the penalty on the average of `epochs` releases of each row.

    The server sees a row once in each epoch, and the average has less noise than one release.
    """
    average = Gaussian(gaussian.mean, gaussian.log_variance - math.log(epochs))
    return penalty.forward(average, average.sample(), logits, sensitive)


def _check_batch(released: Tensor, target: Tensor) -> None:
    if not len(released) or target.shape != released.shape[:1]:
        raise ValueError("Each batch needs at least one row, and one class code in y per row.")


class _Rehearsal:
    """Pre-trains the encoder on the client alone, with a local head."""

    def __init__(
        self,
        censor: Censor,
        head: nn.Module,
        optimiser: torch.optim.Optimizer,
        penalty: Penalty,
        steps: float,
    ) -> None:
        self.censor, self.penalty, self.steps = censor, penalty, steps
        self.head = copy.deepcopy(head).train().requires_grad_()
        self.optimisers = optimiser, torch.optim.Adam(self.head.parameters())

    def take_turn(self, batches: Callable[[], Iterable[Batch]]) -> None:
        """Makes whole passes over the batches, until it has taken at least `steps` steps."""
        taken, saw_several_classes = 0, False
        while taken < self.steps:
            before = taken
            for inputs, target, sensitive in batches():
                self._step(inputs, target, sensitive)
                attributes = [sensitive] if isinstance(sensitive, Tensor) else sensitive
                saw_several_classes = saw_several_classes or all(
                    len(codes.unique()) > 1 for codes in attributes
                )
                taken += 1
            if not (saw_several_classes and taken > before):
                raise ValueError(
                    "This client cannot learn to hide s. `batches` must yield the client's rows "
                    "again on every call, and some batch must hold more than one class of s."
                )

    def _step(self, inputs: Tensor, target: Tensor, sensitive: Tensor | list[Tensor]) -> None:
        gaussian = self.censor.distribution(inputs)
        logits = self.head(released := gaussian.sample())
        _check_batch(released, target)
        task = nn.functional.cross_entropy(logits, target.long())
        for optimiser in self.optimisers:
            optimiser.zero_grad()
        (task + self.penalty(gaussian, logits, sensitive)).backward()
        for optimiser in self.optimisers:
            optimiser.step()


def _client_step(
    censor: Censor,
    head: nn.Module,
    optimiser: torch.optim.Optimizer,
    penalty: Penalty,
    inputs: Tensor,
    target: Tensor,
    sensitive: Tensor | list[Tensor],
) -> None:
    """Sends one batch's z and y, and updates the encoder from the server's reply."""
    gaussian = censor.distribution(inputs)
    released = gaussian.release()
    _check_batch(released, target)
    _send(SERVER, torch.tensor([len(released)]), released.float(), target.long())
    gradient = _receive(SERVER, *released.shape).to(released)
    weights = _receive(SERVER, sum(parameter.numel() for parameter in head.parameters()))
    vector_to_parameters(weights.to(released), head.parameters())
    optimiser.zero_grad()
    # The first term has the task loss's gradient, though not its value.
    loss = (released * gradient).sum() + penalty(gaussian, head(released), sensitive)
    loss.backward()
    optimiser.step()
