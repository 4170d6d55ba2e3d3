"""What a search over releases still finds: neighbours, a record itself, and a query's results."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from infocensor.data.membership import row_hashes
from infocensor.support.spec import Spec

NEAREST, WIDER = 10, 100
# A person has few records, so fewer of those count as near.
OWN_NEAREST = 3
# Neighbours are sought among no more rows than this. Among more, fewer are kept.
MAX_POOL = 10_000


class Neighbours(Spec):
    """The share of a row's ten nearest rows, by centred cosine, that are still among them.

    With `own`, it is that of the three nearest among its person's rows, by plain cosine.
    """

    kept: float
    # Those that are still among its hundred nearest.
    within_hundred: float | None
    pool: int
    # By attribute: the share kept when only rows of the same class are searched.
    within_class: dict[str, float] = {}
    own: bool = False
    # The share of rows that are in the top ten when they are released again, as a query.
    found: float | None = None
    # The share of each real query's raw top ten that the release returns.
    queries: float | None = None


def _shuffled_pool(rows: int) -> Tensor:
    """Shuffled, so that ties cannot follow the order of a sorted file."""
    return torch.randperm(rows, generator=torch.Generator().manual_seed(0))[:MAX_POOL]


def top_rows(queries: Tensor, pool: Tensor, count: int = NEAREST) -> Tensor:
    """As a cosine index returns them."""
    unit = normalize(pool.float(), dim=1)
    parts = queries.float().split(1024)
    return torch.cat([(part @ unit.T).topk(min(count, len(pool))).indices for part in parts])


def nearest_rows(
    vectors: Tensor, count: int, codes: Tensor | None = None, *, centred: bool = True
) -> Tensor:
    unit, found = normalize((vectors - vectors.mean(0) * centred).float(), dim=1), []
    for rows in torch.arange(len(unit)).split(1024):
        similar = unit[rows] @ unit.T
        if codes is not None:
            similar -= 4 * (codes[rows, None] != codes)
        similar[torch.arange(len(rows)), rows] = -torch.inf
        found.append(similar.topk(min(count, len(unit) - 1)).indices)
    return torch.cat(found)


def returned(raw: Tensor, before: Tensor, after: Tensor) -> Tensor:
    """For each query, the share of the rows `before` that are among those `after`, or a copy is."""
    hashes = row_hashes(raw)
    return (hashes[before][:, :, None] == hashes[after][:, None]).any(2).double().mean(1)


def neighbours_kept(
    raw: Tensor, released: Tensor, classes: Mapping[str, Tensor] = {}
) -> Neighbours:
    """With both sides released, as in an index. A code of -1 is a class like any other."""
    pool = _shuffled_pool(len(raw))

    def places(codes: Tensor | None, count: int) -> Tensor:
        before = nearest_rows(raw[pool], NEAREST, codes)
        after = nearest_rows(released[pool], count, codes)
        return (before[:, :, None] == after[:, None]).any(1).double() / before.shape[1]

    found = places(None, WIDER)
    return Neighbours(
        kept=float(found[:, :NEAREST].sum(1).mean()),
        within_hundred=float(found.sum(1).mean()),
        pool=len(pool),
        within_class={n: float(places(c[pool], NEAREST).sum(1).mean()) for n, c in classes.items()},
    )


def found_again(raw: Tensor, released: Tensor, again: Tensor) -> float:
    pool = _shuffled_pool(len(raw))
    itself = torch.arange(len(pool))[:, None]
    return float(returned(raw[pool], itself, top_rows(again[pool], released[pool])).mean())


def queries_kept(raw: Tensor, released: Tensor, asked: Tensor, sent: Tensor) -> Tensor:
    """For each query, which is `asked` of the `raw` rows and `sent` to the `released` ones."""
    pool = _shuffled_pool(len(raw))
    return returned(raw[pool], top_rows(asked, raw[pool]), top_rows(sent, released[pool]))


def rows_by_person(people: Tensor) -> dict[int, Tensor]:
    names, sizes = people.unique(return_counts=True)
    parts = people.argsort(stable=True).split(sizes.tolist())
    return dict(zip(names.tolist(), parts, strict=True))


def own_neighbours(raw: Tensor, released: Tensor, people: Tensor) -> Neighbours:
    """Of the first people, until there are rows enough. Two records cannot lose each other."""
    kept, found = [], []
    for rows in (r[:MAX_POOL] for r in rows_by_person(people).values() if len(r) > 2):
        count = min(OWN_NEAREST, len(rows) - 2)
        nearest = (nearest_rows(v[rows], count, centred=False) for v in (raw, released))
        kept += returned(raw[rows], *nearest).tolist()
        found += [found_again(raw[rows], released[rows], released[rows])] * len(rows)
        if len(kept) >= MAX_POOL:
            break
    shares = {"kept": np.mean(kept or [1]), "found": np.mean(found or [1])}
    return Neighbours.model_validate(
        shares | {"within_hundred": None, "pool": len(kept), "own": True}
    )
