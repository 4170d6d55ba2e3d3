"""Split learning: a server trains the head, and clients take turns to train the encoder.

In a step the client sends z and y. The server updates the head on the task loss, and returns the
gradient for z and the head's weights from before the update. The client works out both
information terms itself, through a frozen copy of that head, so nothing computed from s is sent.
After its turn, a client hands the encoder and its optimiser state straight to the next one.

Messages are plain tensors over torch.distributed, which neither encrypts nor authenticates them.
"""

import ipaddress
import os
import socket
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import TCPStore  # type: ignore[attr-defined]
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from infocensor.models.censor import Censor
from infocensor.models.loss import InfoCensorLoss
from infocensor.training.checkpoint import dump_state, restore_state

SERVER = 0
MAX_BATCH_ROWS = 1 << 20
MAX_HANDOVER_BYTES = 8 << 30

# An epoch's number to this client's batches of (x, y, s).
Batches = Callable[[int], Iterable[tuple[Tensor, Tensor, Tensor | list[Tensor]]]]


class PeerError(ConnectionError):
    """A peer died, stayed silent for too long or broke the protocol."""


@dataclass(frozen=True)
class Session:
    """What all parties agree on. `timeout` must outlast a round of the other clients' turns."""

    clients: int
    epochs: int
    port: int
    host: str = "127.0.0.1"
    timeout: float = 600.0


@contextmanager
def _reaching(who: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise PeerError(f"Lost {who}: {str(error).splitlines()[0]}") from None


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
    count = int(_receive(rank, 1, dtype=torch.int64))
    if not 0 <= count <= limit:
        raise PeerError(f"{_name(rank)} announced a message of size {count}; the limit is {limit}.")
    return count


@contextmanager
def _connected(session: Session, rank: int) -> Iterator[None]:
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
    """Runs the server, training `head` in place on representations of width `dim`."""
    device = next(head.parameters()).device
    with _connected(session, SERVER):
        for _ in range(session.epochs):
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

    `head` needs only the server's shape: it becomes the frozen copy. The noise comes from torch's
    generator, whose seed the server must not know.
    """
    if not 1 <= number <= session.clients:
        raise ValueError(f"Clients are numbered from 1 to {session.clients}, not {number}.")
    head.eval().requires_grad_(False)
    optimisers, last = {"encoder": optimiser}, session.clients

    def hand_to(rank: int) -> None:
        state = torch.frombuffer(bytearray(dump_state(censor, optimisers)), dtype=torch.uint8)
        _send(rank, torch.tensor([len(state)]), state)

    def take_from(rank: int) -> None:
        state = _receive(rank, _receive_count(rank, MAX_HANDOVER_BYTES), dtype=torch.uint8)
        restore_state(censor, optimisers, state.numpy().tobytes())

    with _connected(session, number):
        for epoch in range(session.epochs):
            if last > 1 and (epoch, number) != (0, 1):
                take_from(number - 1 or last)
            censor.train()
            for inputs, target, sensitive in batches(epoch):
                _client_step(censor, head, optimiser, penalty, inputs, target, sensitive)
            _send(SERVER, torch.tensor([0]))
            if last > 1 and (epoch, number) != (session.epochs - 1, last):
                hand_to(number % last + 1)
        if number == last:
            for other in range(1, last):
                hand_to(other)
        else:
            take_from(last)


def _client_step(
    censor: Censor,
    head: nn.Module,
    optimiser: torch.optim.Optimizer,
    penalty: InfoCensorLoss,
    inputs: Tensor,
    target: Tensor,
    sensitive: Tensor | list[Tensor],
) -> None:
    gaussian = censor.distribution(inputs)
    released = gaussian.sample()
    if not len(released) or target.shape != released.shape[:1]:
        raise ValueError("Each batch needs at least one row, and one class code in y per row.")
    _send(SERVER, torch.tensor([len(released)]), released.float(), target.long())
    gradient = _receive(SERVER, *released.shape).to(released)
    weights = _receive(SERVER, sum(parameter.numel() for parameter in head.parameters()))
    vector_to_parameters(weights.to(released), head.parameters())
    optimiser.zero_grad()
    # The first term has the task loss's gradient, though not its value.
    loss = (released * gradient).sum() + penalty(gaussian, released, head(released), sensitive)
    loss.backward()
    optimiser.step()
