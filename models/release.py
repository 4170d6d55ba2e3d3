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
    Holdings,
    certify_classes,
    certify_codes,
)
from infocensor.models.censor import Censor, add_noise

# So many draws show that a bound on several records will be vacuous, as it mostly is.
PILOT_DRAWS = 200


@dataclass(frozen=True)
class Release:
    """A vector for each row, the same every time."""

    mean: Tensor
    noisy: ClassVar[bool] = False
    # Whether `once` has other scales than `unscaled`.
    rescaled: ClassVar[bool] = False
    no_certificate: ClassVar[str | None] = "it cannot apply to a deterministic encoder"

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def to(self, device: torch.device | str) -> Self:
        return replace(self, **{name: t.to(device) for name, t in self.tensors().items()})

    def take(self, rows: Tensor | slice) -> Self:
        return replace(self, **{name: t[rows] for name, t in self.tensors().items()})

    def draw(self, rows: Tensor) -> Tensor:
        """A quick, fresh sample of these rows, for training an attacker or scoring a head."""
        return self.mean[rows]

    def variance(self, rows: Tensor) -> Tensor:
        return torch.zeros_like(self.mean[rows], dtype=torch.float64)

    def send(self, normal: Callable[[], Tensor]) -> Self:
        """Fixes the bytes that really leave, with this standard normal noise if any is needed."""
        return self

    def once(self) -> Tensor:
        """One release of each row: the one that was sent, if any was."""
        return self.mean

    def unscaled(self) -> Tensor:
        """The same with its true lengths and angles."""
        return self.once()

    def rounding(self) -> Tensor | None:
        """Returns features that say how each row's numbers were rounded, where that is known."""
        return None

    def directions(self) -> Tensor | None:
        """Vectors that the server does not get, but whose cosines within a person it sees."""
        return None

    def seen_with(self, known: Tensor) -> "Release":
        """What the server has of each row, if it knows the `known` ones to be in every account."""
        return self

    def withholding(self, rows: Tensor) -> "Release":
        """Returns these releases with the marked rows far from all others.

        `encode` sends NaN for a blank text, which a server can tell from every release.
        """
        marked = {}
        for name in self.tensors().keys() & {"mean", "sent"}:
            values = getattr(self, name)
            far = values.max() + 3 * (values.max() - values.min()) + 1
            marked[name] = torch.where(rows[:, None], far, values)
        return replace(self, **marked)

    def averaged(self, count: int) -> Self:
        """The mean of that many fresh releases of each row."""
        return self

    def pin(self, rows: Tensor) -> Self:
        """From now on, these rows draw only what was sent."""
        return self

    def certify(self, labels: Labels, rows: Tensor, **options: Any) -> Certificate:
        """Unless `no_certificate` gives a reason. The options are those of `certify`."""
        raise NotImplementedError

    def certify_people(
        self, labels: Labels, rows: Tensor, people: Holdings, **options: Any
    ) -> Certificate:
        """The same for an attacker who holds all of a person's `rows`."""
        raise NotImplementedError


@dataclass(frozen=True)
class RescaledRelease(Release):
    """A table's vectors, whose columns were each given a scale of their own."""

    original: Tensor
    # How the table's numbers were rounded, if any seem to be.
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
        return self.mean[rows].argmax(1)

    def withholding(self, rows: Tensor) -> Release:
        # A withheld row is one class more, and so no longer one-hot.
        return CentroidRelease(super().withholding(rows).mean)

    def certify(self, labels: Labels, rows: Tensor, **options: Any) -> Certificate:
        return certify_classes(
            self.classes(rows), labels.codes[rows], len(labels.classes), **options
        )

    def certify_people(
        self, labels: Labels, rows: Tensor, people: Holdings, **options: Any
    ) -> Certificate:
        """A person's release is the count of each class."""
        classes, person = self.classes(rows), torch.repeat_interleave(people.sizes)
        counts = number_runs(classes[np.lexsort((classes, person))], people.sizes)
        codes = labels.codes[rows[people.sizes.cumsum(0) - 1]]
        return certify_classes(counts, codes, len(labels.classes), **options)


@dataclass(frozen=True)
class GaussianRelease(Release):
    scale: Tensor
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

    def averaged(self, count: int) -> Self:
        return self if count == 1 else type(self)(self.mean, self.scale / count**0.5)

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
        self, labels: Labels, rows: Tensor, people: Holdings, **options: Any
    ) -> Certificate:
        gaussians = (
            self.mean[rows],
            self.scale[rows],
            labels.codes[rows[people.sizes.cumsum(0) - 1]],
        )
        bound = partial(certify_codes, *gaussians, len(labels.classes), people=people)
        quick: dict[str, Any] = options | {"draws": PILOT_DRAWS}
        pilot = bound(**quick)
        return pilot if pilot.estimate >= VACUOUS else bound(**options)


@dataclass(frozen=True)
class CentroidRelease(ClassRelease):
    """One of a few vectors for each row. Which one is all that it tells."""

    def classes(self, rows: Tensor) -> Tensor:
        return row_hashes(self.mean[rows])


@dataclass(frozen=True)
class MeasuredRelease(GaussianRelease):
    no_certificate = "a release that keeps neighbours tells rows apart, so it can only be measured"


@dataclass(frozen=True)
class RotatedRelease(Release):
    """Vectors before their person's rotation, which keeps only the cosines among them."""

    no_certificate = "what a person's cosines tell can only be measured"

    def seen_with(self, known: Tensor) -> Release:
        units = normalize(self.mean, dim=1)
        return Cosines(units @ units[known].T if len(known) else units[:, :1] * 0, units)


@dataclass(frozen=True)
class Cosines(Release):
    """Each turned row's cosines with the known records. With none, it is blank."""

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
    """What the encoder would release for each row, on the CPU."""
    device = censor.eval().mean.weight.device
    batches = (batch.to(device) for batch in inputs.split(256))
    if not censor.stochastic:
        return RELEASES[censor.release](torch.cat([censor(batch).cpu() for batch in batches]))
    gaussians = (censor.distribution(batch) for batch in batches)
    means, scales = zip(*((g.mean.cpu(), g.scale.cpu()) for g in gaussians), strict=True)
    kind = MeasuredRelease if censor.release == "measured" else GaussianRelease
    return kind(torch.cat(means), torch.cat(scales))
