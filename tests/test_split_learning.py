from contextlib import ExitStack

import pytest
import split_party
import torch
from harness import background, free_port
from safetensors.torch import load_file
from split_party import CLIENTS, EPOCHS, PENALTY, batches, networks
from torch.nn.functional import cross_entropy, linear


def run_session(folder, dying_rank=-1):
    port = free_port()
    with ExitStack() as stack:
        parties = [
            stack.enter_context(
                background(
                    "python",
                    split_party.__file__,
                    rank,
                    port,
                    folder,
                    dying_rank,
                    log=folder / f"{rank}.log",
                )
            )
            for rank in range(CLIENTS + 1)
        ]
        return [party.wait(timeout=300) for party in parties]


def test_it_matches_one_process_and_the_server_gets_only_z_and_y(tmp_path):
    assert run_session(tmp_path) == [0, 0, 0], (tmp_path / "0.log").read_text()
    censor, head, *optimisers = networks()
    sent = []
    for epoch in range(EPOCHS):
        for client in range(1, CLIENTS + 1):
            for inputs, target, sensitive in batches(client, epoch):
                gaussian = censor.distribution(inputs)
                released = gaussian.sample()
                frozen = linear(released, head.weight.detach(), head.bias.detach())
                for optimiser in optimisers:
                    optimiser.zero_grad()
                (
                    cross_entropy(head(released), target)
                    + PENALTY(gaussian, released, frozen, sensitive)
                ).backward()
                for optimiser in optimisers:
                    optimiser.step()
                sent += [torch.tensor([16]), released.detach(), target]
            sent.append(torch.tensor([0]))

    for rank, network in enumerate((head, censor, censor)):
        torch.testing.assert_close(
            load_file(tmp_path / f"{rank}.safetensors"),
            dict(network.state_dict()),
            atol=1e-5,
            rtol=1e-4,
        )
    received = [tensor for _, tensor in sorted(load_file(tmp_path / "0.received").items())]
    torch.testing.assert_close(received, sent, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dying_rank", [0, 1])
def test_a_dead_peer_gives_every_other_party_an_error(tmp_path, dying_rank):
    statuses = run_session(tmp_path, dying_rank)
    for rank, status in enumerate(statuses):
        if rank != dying_rank:
            assert status == 1
            assert "PeerError: Lost" in (tmp_path / f"{rank}.log").read_text()
