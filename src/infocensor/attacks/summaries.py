"""Person-level features of releases: their number, mean, spread and pairwise geometry."""

from collections.abc import Iterator

import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import normalize

from infocensor.models.release import Release
from infocensor.support.randomness import seeded

# Pairs are formed among this many of a person's records, the first ones.
MAX_PAIRED_RECORDS = 64
CHUNK_CELLS = 1 << 21
# Trees are run on a release of at most this many dimensions. They are slow on each column, and in
# a larger release no single column leaks much.
TREE_COLUMNS = 32


def _pair_statistics(pairs: Tensor) -> list[Tensor]:
    """Returns statistics of each person's pairwise similarities, such as their mean and extremes.

    `pairs` is (people, records, records), and a larger value means nearer.
    """
    upper = pairs[:, *torch.triu_indices(pairs.shape[1], pairs.shape[1], 1)]
    nearest = (pairs - torch.eye(pairs.shape[1]) * 1e30).amax(2).mean(1)
    consecutive = pairs.diagonal(1, 1, 2).mean(1)
    mean, spread = upper.mean(1), upper.std(1, correction=0)
    order_statistics = upper.amin(1), upper.median(1).values, upper.amax(1)
    return [mean, spread, *order_statistics, nearest, consecutive, consecutive - mean]


def _geometry_features(sent: Tensor, unscaled: Tensor) -> Tensor:
    """Returns features of the cosines, distances and norms among each person's records.

    Both inputs are (people, records, dimension).
    """
    lengths = unscaled.double().norm(dim=2)
    unit = normalize(unscaled / lengths.float().clamp_min(1e-30)[:, :, None], dim=2)
    centred = sent - sent.mean(1, keepdim=True)
    products = centred @ centred.mT
    squares = products.diagonal(0, 1, 2)
    distances = (squares[:, None] + squares[:, :, None] - 2 * products).clamp_min(0).sqrt()
    flatness = products.square().sum((1, 2)) / squares.sum(1).square()
    length_statistics = lengths.mean(1), lengths.std(1)
    features = [
        *_pair_statistics(unit @ unit.mT),
        *_pair_statistics(-distances),
        flatness,
        *length_statistics,
    ]
    return torch.stack([column.float() for column in features], 1).nan_to_num().asinh()


def _geometry_by_person(sent: Tensor, unscaled: Tensor, rows: Tensor, sizes: Tensor) -> Tensor:
    """Returns `_geometry_features` for people with any numbers of records.

    A person with only one record gets zeros.
    """
    starts, paired = sizes.cumsum(0) - sizes, sizes.clamp_max(MAX_PAIRED_RECORDS)
    dummy = torch.ones(1, 2, 1)
    feature_count = _geometry_features(dummy, dummy).shape[1]
    features = torch.zeros(len(sizes), feature_count)
    for size in paired[paired > 1].unique().tolist():
        people_per_chunk = 1 + CHUNK_CELLS // (size * max(size, sent.shape[1]))
        for people in (paired == size).nonzero()[:, 0].split(people_per_chunk):
            records = rows[starts[people, None] + torch.arange(size)]
            features[people] = _geometry_features(sent[records], unscaled[records])
    # The mean cosine needs no pairs, so it is taken over all of a person's records.
    for person in (sizes > MAX_PAIRED_RECORDS).nonzero()[:, 0].tolist():
        count = int(sizes[person])
        total = normalize(unscaled[rows[starts[person] :][:count]].double(), dim=1).sum(0)
        features[person, 0] = ((total.square().sum() - count) / (count * (count - 1))).asinh()
    return features


def summarise(
    releases: Release, rows: Tensor, sizes: Tensor, contents: Tensor | None, seed: int, *, few: bool
) -> Iterator[tuple[str, Tensor, tuple[str, ...]]]:
    """Yields each person-level view: its name, each person's features and the attackers to run.

    The `rows` come person by person, and `sizes` counts each person's. `contents` holds the hashes
    of their inputs, if noise hides which ones are equal. With `few`, there are fewer views and
    attackers.
    """
    with seeded("summaries", seed):
        sent, unscaled = releases.once(), releases.unscaled()
    person, counts = torch.repeat_interleave(sizes), sizes[:, None].float()
    if len(sizes.unique()) > 1 and not few:
        yield "the number of records", counts, ("trees",)
    if contents is not None:
        distinct = pd.Series(contents).groupby(person.numpy()).nunique()
        counts = torch.cat([counts, counts - torch.tensor(distinct.to_numpy())[:, None]], 1)
    units = releases.directions()
    paired = (sent, unscaled) if units is None else (units, units)
    geometry = torch.cat([counts.log1p(), _geometry_by_person(*paired, rows, sizes)], 1)
    yield "a person's cosines", geometry, ("logistic",) if few else ("logistic", "trees", "kernel")
    if not sent.any():
        return

    def mean_of(values: Tensor) -> Tensor:
        return (
            torch.zeros(len(sizes), values.shape[1]).index_add_(0, person, values) / counts[:, :1]
        )

    records = sent[rows]
    mean = mean_of(records)
    yield "a person's mean", mean, ("kernel",) if few else ("kernel", "logistic", "linear")
    if not few:
        spread = mean_of(records.sub_(mean[person]).square_()).sqrt()
        yield "a person's spread", spread, ("kernel", "logistic")
        if sent.shape[1] <= TREE_COLUMNS:
            yield "a person's summary", torch.cat([mean, spread, geometry], 1), ("trees", "kernel")
