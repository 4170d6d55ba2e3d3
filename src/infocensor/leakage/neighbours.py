"""How many of each row's nearest neighbours a release keeps."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import normalize

from infocensor.support.spec import Spec

NEAREST, WIDER = 10, 100
# Neighbours are sought among no more rows than this. Among more, fewer are kept.
MAX_POOL = 10_000


class Neighbours(Spec):
    """The share of a row's ten nearest rows, by centred cosine, that are still among them."""

    kept: float
    # Those that are still among its hundred nearest.
    within_hundred: float
    pool: int
    # By attribute: the share kept when only rows of the same class are searched.
    within_class: dict[str, float] = {}


def nearest_rows(vectors: Tensor, count: int, codes: Tensor | None = None) -> Tensor:
    unit, found = normalize((vectors - vectors.mean(0)).float(), dim=1), []
    for rows in torch.arange(len(unit)).split(1024):
        similar = unit[rows] @ unit.T
        if codes is not None:
            similar -= 4 * (codes[rows, None] != codes)
        similar[torch.arange(len(rows)), rows] = -torch.inf
        found.append(similar.topk(min(count, len(unit) - 1)).indices)
    return torch.cat(found)


def neighbours_kept(
    raw: Tensor, released: Tensor, classes: Mapping[str, Tensor] = {}
) -> Neighbours:
    """With both sides released, as in an index. A code of -1 is a class like any other."""
    # Shuffled, so that ties cannot follow the order of a sorted file.
    pool = torch.randperm(len(raw), generator=torch.Generator().manual_seed(0))[:MAX_POOL]

    def places(codes: Tensor | None, count: int) -> Tensor:
        before, after = (
            nearest_rows(raw[pool], NEAREST, codes),
            nearest_rows(released[pool], count, codes),
        )
        return (before[:, :, None] == after[:, None]).any(1).double() / before.shape[1]

    found = places(None, WIDER)
    return Neighbours(
        kept=float(found[:, :NEAREST].sum(1).mean()),
        within_hundred=float(found.sum(1).mean()),
        pool=len(pool),
        within_class={n: float(places(c[pool], NEAREST).sum(1).mean()) for n, c in classes.items()},
    )
