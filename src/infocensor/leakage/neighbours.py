"""Retrieval quality of releases: k-NN recall, self-retrieval recall and the recall of queries."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from infocensor.data.membership import row_hashes
from infocensor.support.spec import Spec

NEAREST, WIDE_NEAREST = 10, 100
# A person has few records, so a search among those uses a smaller k.
OWN_NEAREST = 3
# The most rows that are searched. Recall falls as the pool grows, so it depends on this number.
MAX_POOL = 10_000


class Neighbours(Spec):
    """The k-NN recall@10 of a release, and related retrieval metrics.

    `kept` is the share of a row's ten nearest raw rows, by centred cosine, that are also among its
    ten nearest released rows. With `own`, only the same person's rows are searched, for the three
    nearest by plain cosine.
    """

    kept: float
    # The share of the raw ten nearest that are among the released hundred nearest.
    within_hundred: float | None
    # The number of rows that were searched.
    pool: int
    # For each attribute, the recall when only rows of the same class are searched.
    within_class: dict[str, float] = {}
    own: bool = False
    # Self-retrieval recall@10: the share of rows that a fresh release of themselves retrieves.
    found: float | None = None
    # Recall@10 of the user's own queries, against their results on the raw rows.
    queries: float | None = None


def _shuffled_pool(rows: int) -> Tensor:
    """Returns the rows to search, shuffled so that ties cannot follow a sorted file's order."""
    return torch.randperm(rows, generator=torch.Generator().manual_seed(0))[:MAX_POOL]


def top_rows(queries: Tensor, pool: Tensor, count: int = NEAREST) -> Tensor:
    """Returns each query's `count` nearest rows of `pool`, as a cosine index would."""
    unit = normalize(pool.float(), dim=1)
    parts = queries.float().split(1024)
    return torch.cat([(part @ unit.T).topk(min(count, len(pool))).indices for part in parts])


def nearest_rows(
    vectors: Tensor, count: int, codes: Tensor | None = None, *, centred: bool = True
) -> Tensor:
    """Returns each row's `count` nearest other rows, by cosine.

    With `codes`, rows of its own class come before all others.
    """
    if centred:
        vectors = vectors - vectors.mean(0)
    unit, neighbours = normalize(vectors.float(), dim=1), []
    for rows in torch.arange(len(unit)).split(1024):
        cosines = unit[rows] @ unit.T
        if codes is not None:
            # Cosines lie in [-1, 1], so this ranks every other class below the row's own.
            cosines -= 4 * (codes[rows, None] != codes)
        cosines[torch.arange(len(rows)), rows] = -torch.inf
        neighbours.append(cosines.topk(min(count, len(unit) - 1)).indices)
    return torch.cat(neighbours)


def returned(raw: Tensor, before: Tensor, after: Tensor) -> Tensor:
    """Returns each query's recall: the share of the rows `before` that are also in `after`.

    An exact duplicate of a raw row counts as that row.
    """
    hashes = row_hashes(raw)
    return (hashes[before][:, :, None] == hashes[after][:, None]).any(2).double().mean(1)


def neighbours_kept(
    raw: Tensor, released: Tensor, classes: Mapping[str, Tensor] = {}
) -> Neighbours:
    """Returns the k-NN recall when both the queries and the searched rows are released.

    `classes` holds each attribute's codes. A code of -1 is a class like any other.
    """
    pool = _shuffled_pool(len(raw))

    def recall_by_rank(codes: Tensor | None, count: int) -> Tensor:
        """Returns what each of a row's `count` released neighbours adds to its recall."""
        before = nearest_rows(raw[pool], NEAREST, codes)
        after = nearest_rows(released[pool], count, codes)
        return (before[:, :, None] == after[:, None]).any(1).double() / before.shape[1]

    recall = recall_by_rank(None, WIDE_NEAREST)
    return Neighbours(
        kept=float(recall[:, :NEAREST].sum(1).mean()),
        within_hundred=float(recall.sum(1).mean()),
        pool=len(pool),
        within_class={
            name: float(recall_by_rank(codes[pool], NEAREST).sum(1).mean())
            for name, codes in classes.items()
        },
    )


def self_retrieval_recall(raw: Tensor, released: Tensor, again: Tensor) -> float:
    """Returns self-retrieval recall@10, where `again` is a second release of the same rows."""
    pool = _shuffled_pool(len(raw))
    itself = torch.arange(len(pool))[:, None]
    return float(returned(raw[pool], itself, top_rows(again[pool], released[pool])).mean())


def query_recall(
    raw: Tensor, released: Tensor, raw_queries: Tensor, released_queries: Tensor
) -> Tensor:
    """Returns each query's recall@10 on the released rows, against its results on the raw rows."""
    pool = _shuffled_pool(len(raw))
    return returned(
        raw[pool], top_rows(raw_queries, raw[pool]), top_rows(released_queries, released[pool])
    )


def rows_by_person(people: Tensor) -> dict[int, Tensor]:
    """Returns each person's row numbers, in their original order."""
    names, sizes = people.unique(return_counts=True)
    parts = people.argsort(stable=True).split(sizes.tolist())
    return dict(zip(names.tolist(), parts, strict=True))


def own_neighbours(raw: Tensor, released: Tensor, people: Tensor) -> Neighbours:
    """Returns the k-NN recall when each person searches only their own rows.

    It takes people in order until it has MAX_POOL rows. People with one or two records are skipped,
    since their neighbours cannot change.
    """
    recalls, self_recalls = [], []
    for person_rows in rows_by_person(people).values():
        if len(person_rows) <= 2:
            continue
        rows = person_rows[:MAX_POOL]
        count = min(OWN_NEAREST, len(rows) - 2)
        nearest = (nearest_rows(v[rows], count, centred=False) for v in (raw, released))
        recalls += returned(raw[rows], *nearest).tolist()
        self_recalls += [self_retrieval_recall(raw[rows], released[rows], released[rows])] * len(
            rows
        )
        if len(recalls) >= MAX_POOL:
            break
    shares = {"kept": np.mean(recalls or [1]), "found": np.mean(self_recalls or [1])}
    return Neighbours.model_validate(
        shares | {"within_hundred": None, "pool": len(recalls), "own": True}
    )
