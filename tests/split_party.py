"""One party of a split-learning session, run as a process by test_split_learning."""

import os
import sys

import torch
from safetensors.torch import save_file
from simulated_gpu import simulated_gpu
from torch import nn

from infocensor import Censor, InfoCensorLoss, split_learning
from infocensor.models.censor import Gaussian

EPOCHS, CLIENTS, DIM = 2, 2, 4
PENALTY = InfoCensorLoss(0.5, 0.5)


def networks():
    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Linear(6, 16, bias=False), nn.BatchNorm1d(16), nn.ReLU())
    censor, head = Censor(backbone, 16, DIM), nn.Linear(DIM, 3)
    return censor, head, *(torch.optim.Adam(n.parameters(), 1e-2, eps=1e-4) for n in (censor, head))


def batches(client, epoch):
    for step in range(3):
        torch.manual_seed(100 * client + 10 * epoch + step)
        yield torch.randn(16, 6), torch.randint(3, (16,)), torch.randint(7, 9, (16,))


@simulated_gpu()
def main(rank, port, out, dying_rank):
    """The last client stays on the CPU, so that a hand-over crosses devices."""
    device = "cpu" if rank == CLIENTS else "cuda"
    split_learning.REHEARSAL_STEPS = 1
    # So that one process can repeat the run.
    Gaussian.release = Gaussian.sample
    session = split_learning.Session(CLIENTS, EPOCHS, port, timeout=120)
    censor, head, encoder_optimiser, head_optimiser = networks()
    censor.to(device), head.to(device)
    received, receive = [], torch.distributed.recv

    def record(tensor, source):
        if rank == dying_rank and len(received) == 8:
            os._exit(9)
        receive(tensor, source)
        received.append(tensor.clone())

    torch.distributed.recv = record
    if rank == 0:
        split_learning.serve_head(session, head, head_optimiser, DIM)
    else:
        split_learning.train_client(
            session,
            rank,
            censor,
            head,
            encoder_optimiser,
            penalty=PENALTY,
            batches=lambda epoch: ([t.to(device) for t in batch] for batch in batches(rank, epoch)),
        )
    save_file((censor if rank else head).state_dict(), f"{out}/{rank}.safetensors")
    save_file({f"{i:03}": tensor for i, tensor in enumerate(received)}, f"{out}/{rank}.received")


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3], int(sys.argv[4]))
