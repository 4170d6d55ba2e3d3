import copy
import math
from contextlib import ExitStack

import pytest
import split_party
import torch
from harness import background, free_port
from safetensors.torch import load_file
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from split_party import CLIENTS, EPOCHS, PENALTY, batches, networks
from torch import nn
from torch.nn.functional import cross_entropy, linear

from infocensor import Censor, InfoCensorLoss, split_learning


def penalty(gaussian, logits, sensitive):
    average = gaussian._replace(log_variance=gaussian.log_variance - math.log(EPOCHS))
    return PENALTY(average, average.sample(), logits, sensitive)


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
    sent = [torch.tensor([0])] * EPOCHS * CLIENTS
    heads = [copy.deepcopy(head) for _ in range(CLIENTS)]
    rehearsing = [(copied, torch.optim.Adam(copied.parameters())) for copied in heads]
    for epoch in range(EPOCHS):
        for client, (private, optimiser) in enumerate(rehearsing, 1):
            for inputs, target, sensitive in batches(client, epoch):
                gaussian = censor.distribution(inputs)
                logits = private(gaussian.sample())
                censor.zero_grad(), private.zero_grad()
                (cross_entropy(logits, target) + penalty(gaussian, logits, sensitive)).backward()
                optimisers[0].step(), optimiser.step()
    for epoch in range(EPOCHS):
        for client in range(1, CLIENTS + 1):
            for inputs, target, sensitive in batches(client, epoch):
                gaussian = censor.distribution(inputs)
                released = gaussian.sample()
                frozen = linear(released, head.weight.detach(), head.bias.detach())
                for optimiser in optimisers:
                    optimiser.zero_grad()
                (
                    cross_entropy(head(released), target) + penalty(gaussian, frozen, sensitive)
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


def transcript(monkeypatch, x, y, s, epochs):
    """All that one client sends, by epoch, and its final encoder. The wire is a mock."""
    censor = Censor(nn.Sequential(nn.Linear(8, 64), nn.ReLU()), features=64, dim=16)
    head, seen, replies = nn.Linear(16, 2), [], []
    server = torch.optim.Adam(head.parameters())

    def send(_rank, _count, z=None, target=None):
        if z is not None:
            seen.append(z := z.detach().requires_grad_())
            server.zero_grad()
            cross_entropy(head(z), target).backward()
            replies.extend([z.grad, nn.utils.parameters_to_vector(head.parameters()).detach()])
            server.step()

    monkeypatch.setattr(split_learning, "_send", send)
    monkeypatch.setattr(split_learning, "_receive", lambda *_: replies.pop(0))
    monkeypatch.setattr(split_learning, "_connected", lambda *_: ExitStack())
    parts = [(x[rows], y[rows], s[rows]) for rows in torch.arange(len(x)).split(128)]
    given = censor, nn.Linear(16, 2), torch.optim.Adam(censor.parameters())
    session = split_learning.Session(1, epochs, 0)
    split_learning.train_client(
        session, 1, *given, penalty=InfoCensorLoss(), batches=lambda _: parts
    )
    return torch.cat(seen).detach().view(epochs, len(x), -1), censor.eval(), head


def test_the_whole_transcript_leaks_little_more_than_the_final_encoder(monkeypatch):
    s, x = torch.randint(2, (8000,)), torch.randn(8000, 8)
    x[:, 1:3] += 3 * (s[:, None] - 0.5)
    y = (x[:, 0] > 0).long()
    sent, censor, head = transcript(monkeypatch, x, y, s, 10)

    def attack(seen):
        attackers = LogisticRegression(max_iter=500), HistGradientBoostingClassifier(max_iter=20)
        return max(a.fit(seen[::2], s[::2]).score(seen[1::2], s[1::2]) for a in attackers)

    final = censor(x).detach()
    views = sent[0], sent.transpose(0, 1).flatten(1), torch.cat([sent.mean(0), sent.std(0)], 1)
    assert max(map(attack, views)) < attack(final) + 0.03 < 0.6 < 0.95 < attack(x)
    assert (head(final).argmax(1) == y).float().mean() > 0.95


def test_no_seed_repeats_what_a_client_sends(monkeypatch):
    monkeypatch.setattr(split_learning, "REHEARSAL_STEPS", 1)

    def sent():
        torch.manual_seed(0)
        return transcript(monkeypatch, torch.randn(64, 8), *torch.randint(2, (2, 64)), 1)[0]

    assert (sent() != sent()).all()


def test_a_client_with_one_class_sends_nothing(monkeypatch):
    with pytest.raises(ValueError, match="cannot learn to hide"):
        transcript(monkeypatch, torch.randn(64, 8), torch.randint(2, (64,)), torch.ones(64), 1)
