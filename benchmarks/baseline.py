"""The stated baseline: fair, plain PyTorch, as the paper describes it.

A DataLoader, the encoder run on every batch, one setting at a time, and an estimator that loops
over classes. It has the same sizes, batch size and process settings as our code.
"""

from collections.abc import Callable, Iterable
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, gumbel_softmax, mse_loss
from torch.utils.data import DataLoader, TensorDataset

from infocensor.attacks.attacker import Setting

DIM = 128


def blocks(widths: list[int], dropout: float) -> nn.Sequential:
    layers: list[nn.Module] = []
    for fan_in, width in pairwise(widths):
        layers += [nn.Linear(fan_in, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(dropout)]
    return nn.Sequential(*layers)


class Encoder(nn.Module):
    def __init__(self, features: int) -> None:
        super().__init__()
        self.body = blocks([features, 256, 128], 0.1)
        self.mean, self.log_variance = nn.Linear(128, DIM), nn.Linear(128, DIM)

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        hidden = self.body(inputs)
        mean, variance = self.mean(hidden), self.log_variance(hidden).exp()
        return mean + variance.sqrt() * torch.randn_like(mean), mean, variance


def _train(
    columns: list[Tensor],
    parameters: Iterable[nn.Parameter],
    setting: Setting,
    loss: Callable[..., Tensor],
    epochs: int,
) -> None:
    optimiser = torch.optim.Adam(parameters, setting.lr, weight_decay=setting.weight_decay)
    loader = DataLoader(TensorDataset(*columns), batch_size=128, shuffle=True, drop_last=True)
    for _ in range(epochs):
        for batch in loader:
            optimiser.zero_grad()
            loss(*batch).backward()
            optimiser.step()


def attack(
    encode: Callable[[Tensor], Tensor],
    inputs: Tensor,
    sensitive: Tensor,
    setting: Setting,
    epochs: int,
) -> None:
    attacker = nn.Sequential(
        blocks([DIM, 256, 256], setting.dropout), nn.Linear(256, int(sensitive.max()) + 1)
    )
    frozen = torch.no_grad()(encode)
    _train(
        [inputs, sensitive],
        attacker.parameters(),
        setting,
        lambda x, s: cross_entropy(attacker(frozen(x)), s),
        epochs,
    )


def decensor(
    encode: Callable[[Tensor], Tensor],
    inputs: Tensor,
    sensitive: Tensor,
    setting: Setting,
    epochs: int,
) -> None:
    """The three phases of the paper's Algorithm 2, each for `epochs`."""
    auxiliary = nn.Sequential(
        blocks([inputs.shape[1], 256, 128], setting.dropout), nn.Linear(128, DIM)
    )
    classifier = nn.Sequential(auxiliary, nn.Linear(DIM, int(sensitive.max()) + 1))
    _train(
        [inputs, sensitive],
        classifier.parameters(),
        setting,
        lambda x, s: cross_entropy(classifier(x), s),
        epochs,
    )
    auxiliary.eval()
    transformer = nn.Sequential(blocks([DIM, 256], 0), nn.Linear(256, DIM))
    frozen = torch.no_grad()(encode)
    wanted: Callable[[Tensor], Tensor] = torch.no_grad()(auxiliary)
    _train(
        [inputs],
        transformer.parameters(),
        setting,
        lambda x: mse_loss(transformer(frozen(x)), wanted(x)),
        epochs,
    )
    transformer.eval()
    attack(lambda x: transformer(encode(x)), inputs, sensitive, setting, epochs)


def _penalties(mean: Tensor, variance: Tensor, logits: Tensor, sensitive: Tensor) -> Tensor:
    """I(z;s) in the authors' form plus I(ŷ;s), class by class."""
    predictions, rows, terms = gumbel_softmax(logits, tau=0.1), len(mean), []
    for value in sensitive.unique():
        members = sensitive == value
        size = int(members.sum())
        ratios = (variance[members, None] + (mean[members, None] - mean).square()) / variance
        divergence = (0.5 * (ratios.sum(2) - DIM)).clamp_min(0)
        with torch.no_grad():
            kernel, alpha = torch.exp(-divergence), torch.full((size, rows), 1 / (size * rows))
            for _ in range(10):
                weighted = alpha / (rows * alpha.sum(0) + 1e-30) * kernel
                alpha = weighted / (size * weighted.sum(1, keepdim=True) + 1e-30)
        within, overall = predictions[members].mean(0) + 1e-12, predictions.mean(0) + 1e-12
        terms.append((alpha * divergence).sum() + (within * (within / overall).log()).sum())
    return torch.stack(terms).mean()


def train_infocensor(inputs: Tensor, target: Tensor, sensitive: Tensor, epochs: int) -> None:
    encoder, head = Encoder(inputs.shape[1]), nn.Sequential(nn.Dropout(0.1), nn.Linear(DIM, 2))

    def loss(x: Tensor, y: Tensor, s: Tensor) -> Tensor:
        released, mean, variance = encoder(x)
        logits = head(released)
        return cross_entropy(logits, y) + 0.5 * _penalties(mean, variance, logits, s)

    parameters = [*encoder.parameters(), *head.parameters()]
    _train([inputs, target, sensitive], parameters, Setting(weight_decay=5e-4), loss, epochs)
