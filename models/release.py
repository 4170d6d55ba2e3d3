"""What leaves the client for a batch of rows: a vector, a Gaussian or a class."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from infocensor.data.dataset import Labels
from infocensor.data.membership import number_runs, row_hashes
from infocensor.leakage.certificate import (
    VACUOUS,
    Certificate,
    PersonRecords,
    certify_classes,
    certify_codes,
)
from infocensor.models.censor import Censor, add_noise
from infocensor.support.randomness import seeded

# A bound over several records of a person is usually vacuous. This many draws suffice to show it.
PILOT_DRAWS = 200


@dataclass(frozen=True)
class Release:
    """A deterministic release: one vector for each row, the same every time.

    Subclasses add noise, or restrict the vector to a few values.
    """

    mean: Tensor
    noisy: ClassVar[bool] = False
    # Whether the columns of `once` are scaled differently from those of `unscaled`.
    rescaled: ClassVar[bool] = False
    # The reason why this kind of release has no certificate, or None if it can have one.
    no_certificate: ClassVar[str | None] = "it cannot apply to a deterministic encoder"

    def tensors(self) -> dict[str, Tensor]:
        """Returns the fields that are set, by name."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def to(self, device: torch.device | str) -> Self:
        """Returns a copy on that device."""
        return replace(self, **{name: t.to(device) for name, t in self.tensors().items()})

    def take(self, rows: Tensor | slice) -> Self:
        """Returns the releases of these rows only."""
        return replace(self, **{name: t[rows] for name, t in self.tensors().items()})

    def draw(self, rows: Tensor) -> Tensor:
        """Returns a fresh sample of these rows, for training an attacker or scoring a head.

        It uses torch's fast generator, so it is not what a client would send.
        """
        return self.mean[rows]

    def variance(self, rows: Tensor) -> Tensor:
        """Returns the variance of the noise in each entry of these rows, in float64."""
        return torch.zeros_like(self.mean[rows], dtype=torch.float64)

    def send(self, normal: Callable[[], Tensor]) -> Self:
        """Returns these releases with the values that a client really sends fixed.

        `normal` supplies standard normal noise, and is called only if the release is noisy.
        """
        return self

    def once(self) -> Tensor:
        """Returns one release of each row: the one fixed by `send`, if that was called."""
        return self.mean

    def unscaled(self) -> Tensor:
        """Returns one release of each row, with its original lengths and angles."""
        return self.once()

    def rounding(self) -> Tensor | None:
        """Returns features that say how each row's numbers were rounded, where that is known."""
        return None

    def directions(self) -> Tensor | None:
        """Returns unit vectors whose cosines within a person the server sees, or None.

        The server does not get the vectors themselves.
        """
        return None

    def seen_with(self, known: Tensor) -> "Release":
        """Returns the server's view of each row, if it knows that everyone has the `known` rows."""
        return self

    def withholding(self, rows: Tensor) -> "Release":
        """Returns these releases with the marked rows moved far from all others.

        This models a blank text: `encode` sends NaN for it, which a server can distinguish from
        every release.
        """
        marked = {}
        for name in self.tensors().keys() & {"mean", "sent"}:
            values = getattr(self, name)
            far = values.max() + 3 * (values.max() - values.min()) + 1
            marked[name] = torch.where(rows[:, None], far, values)
        return replace(self, **marked)

    def averaged(self, count: int, seed: int) -> Self:
        """Returns the mean of `count` releases of each row, of which the first is the sent one.

        Its values are fixed. If each attacker drew its own, one that combines them would hold more
        releases than the threat model allows.
        """
        return self

    def pin(self, rows: Tensor) -> Self:
        """Returns releases whose `draw` gives what was sent for these rows, not a fresh sample."""
        return self

    def certify(self, labels: Labels, rows: Tensor, **options: Any) -> Certificate:
        """Returns an upper bound on any attacker's accuracy, computed from these held-out rows.

        Call it only if `no_certificate` is None. The options are those of `infocensor.certify`.
        """
        raise NotImplementedError

    def certify_people(
        self, labels: Labels, rows: Tensor, people: PersonRecords, **options: Any
    ) -> Certificate:
        """Returns the bound of `certify` for an attacker who holds all of a person's `rows`."""
        raise NotImplementedError


@dataclass(frozen=True)
class RescaledRelease(Release):
    """A table's vectors, with each column rescaled separately."""

    original: Tensor
    # Features that say how the table's numbers were rounded, if any appear to be.
    digits: Tensor | None = None
    rescaled = True

    def rounding(self) -> Tensor | None:
        return self.digits

    def unscaled(self) -> Tensor:
        return self.original


@dataclass(frozen=True)
class ClassRelease(Release):
    """One class for each row, as a one-hot vector."""

    no_certificate = None

    def classes(self, rows: Tensor) -> Tensor:
        """Returns an integer for each row that identifies the released class."""
        return self.mean[rows].argmax(1)

    def withholding(self, rows: Tensor) -> Release:
        # Withheld rows form an extra class, so the vectors are no longer one-hot.
        return CentroidRelease(super().withholding(rows).mean)

    def certify(self, labels: Labels, rows: Tensor, **options: Any) -> Certificate:
        return certify_classes(
            self.classes(rows), labels.codes[rows], len(labels.classes), **options
        )

    def certify_people(
        self, labels: Labels, rows: Tensor, people: PersonRecords, **options: Any
    ) -> Certificate:
        """Returns the bound for people, each of whom releases the count of each class."""
        classes, person = self.classes(rows), torch.repeat_interleave(people.sizes)
        histogram_ids = number_runs(classes[np.lexsort((classes, person))], people.sizes)
        codes = labels.codes[rows[people.sizes.cumsum(0) - 1]]
        return certify_classes(histogram_ids, codes, len(labels.classes), **options)


@dataclass(frozen=True)
class GaussianRelease(Release):
    """A noisy release: a diagonal Gaussian for each row."""

    scale: Tensor
    # The sample that `send` fixed, and a mask of the rows for which `draw` returns that sample.
    sent: Tensor | None = None
    pinned: Tensor | None = None
    noisy = True
    no_certificate: ClassVar[str | None] = None

    def draw(self, rows: Tensor) -> Tensor:
        mean = self.mean[rows]
        fresh = mean.addcmul_(self.scale[rows], torch.randn_like(mean))
        if self.pinned is None or self.sent is None:
            return fresh
        return torch.where(self.pinned[rows, None], self.sent[rows], fresh)

    def variance(self, rows: Tensor) -> Tensor:
        return self.scale[rows].double().square()

    def averaged(self, count: int, seed: int) -> Self:
        with seeded("resends", seed):
            first = self.once()
            if count == 1:
                return replace(self, sent=first)
            later_noise = self.scale * torch.randn_like(self.mean) * (count - 1) ** 0.5
        sent = self.mean + (first - self.mean + later_noise) / count
        return type(self)(self.mean, self.scale / count**0.5, sent)

    def send(self, normal: Callable[[], Tensor]) -> Self:
        return replace(self, sent=add_noise(self.mean, self.scale, normal()))

    def once(self) -> Tensor:
        return self.draw(torch.arange(len(self.mean))) if self.sent is None else self.sent

    def pin(self, rows: Tensor) -> Self:
        pinned = torch.zeros(len(self.mean), dtype=torch.bool).index_fill(0, rows, True)
        return replace(self, pinned=pinned)

    def certify(self, labels: Labels, rows: Tensor, **options: Any) -> Certificate:
        gaussians = self.mean[rows], self.scale[rows], labels.codes[rows]
        return certify_codes(*gaussians, len(labels.classes), **options)

    def certify_people(
        self, labels: Labels, rows: Tensor, people: PersonRecords, **options: Any
    ) -> Certificate:
        """Returns the bound for people. If a short pilot run finds it vacuous, that one is kept."""
        gaussians = (
            self.mean[rows],
            self.scale[rows],
            labels.codes[rows[people.sizes.cumsum(0) - 1]],
        )
        bound = partial(certify_codes, *gaussians, len(labels.classes), people=people)
        pilot_options: dict[str, Any] = options | {"draws": PILOT_DRAWS}
        pilot = bound(**pilot_options)
        return pilot if pilot.estimate >= VACUOUS else bound(**options)


@dataclass(frozen=True)
class CentroidRelease(ClassRelease):
    """One of a few fixed vectors for each row. It reveals nothing but which one was chosen."""

    def classes(self, rows: Tensor) -> Tensor:
        return row_hashes(self.mean[rows])


@dataclass(frozen=True)
class MeasuredRelease(GaussianRelease):
    """A Gaussian release with too little noise to certify, so only attacks measure its leak."""

    no_certificate = (
        "a release that keeps neighbours distinguishes individual rows, so its leak can only be "
        "measured"
    )


@dataclass(frozen=True)
class RotatedRelease(Release):
    """Vectors before their person's rotation, which keeps only the cosines among them."""

    no_certificate = "the leak through the cosines among a person's records can only be measured"

    def seen_with(self, known: Tensor) -> Release:
        units = normalize(self.mean, dim=1)
        return Cosines(units @ units[known].T if len(known) else units[:, :1] * 0, units)


@dataclass(frozen=True)
class Cosines(Release):
    """Each rotated row's cosines with the records that the server knows.

    If it knows none, there is one column of zeros.
    """

    units: Tensor
    no_certificate = RotatedRelease.no_certificate

    def directions(self) -> Tensor:
        return self.units


RELEASES: dict[str, type[Release]] = {
    "mean": Release,
    "label": ClassRelease,
    "sample": GaussianRelease,
    "measured": MeasuredRelease,
    "centroid": CentroidRelease,
    "turned": RotatedRelease,
}


@torch.no_grad()
def encode_all(censor: Censor, inputs: Tensor) -> Release:
    """Runs the encoder in eval mode, and returns every row's release on the CPU."""
    device = censor.eval().mean.weight.device
    batches = (batch.to(device) for batch in inputs.split(256))
    if not censor.stochastic:
        return RELEASES[censor.release](torch.cat([censor(batch).cpu() for batch in batches]))
    gaussians = (censor.distribution(batch) for batch in batches)
    means, scales = zip(*((g.mean.cpu(), g.scale.cpu()) for g in gaussians), strict=True)
    kind = MeasuredRelease if censor.release == "measured" else GaussianRelease
    return kind(torch.cat(means), torch.cat(scales))
