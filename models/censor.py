"""The client-side encoder: any backbone, and the layers that decide what leaves the device."""

from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor, nn

from infocensor.models.dense import LOG_VARIANCE_LIMIT
from infocensor.support.errors import InputError
from infocensor.support.randomness import system_normal

ReleaseKind = Literal["sample", "mean", "label", "measured", "centroid", "turned"]


def add_noise(mean: Tensor, scale: Tensor, normal: Tensor) -> Tensor:
    """Returns `mean + scale * normal`, summed in float64 and rounded once.

    This is the one definition of a noisy release. `normal` must be float64. A float32 sum has low
    bits that reveal the mean (Mironov, CCS 2012).
    """
    return (mean.double() + scale.double() * normal).to(mean.dtype)


# This acts as torch.compiler.disable does, without its two seconds of imports.
@torch._disable_dynamo  # type: ignore[attr-defined]
def _system_normal(*shape: int) -> Tensor:
    return torch.from_numpy(system_normal(*shape))


class Gaussian(NamedTuple):
    """p(z|x) for a batch: one diagonal Gaussian per row."""

    mean: Tensor
    log_variance: Tensor

    @property
    def scale(self) -> Tensor:
        """The standard deviation of each entry."""
        return torch.exp(0.5 * self.log_variance)

    def sample(self) -> Tensor:
        """Returns a reparameterised sample from torch's generator, for training.

        Anything that leaves a client must come from `release` instead.
        """
        return self.mean + self.scale * torch.randn_like(self.mean)

    def release(self) -> Tensor:
        """Returns a sample that is safe to send, with noise from the system's secure generator.

        Its low bits reveal no more than its value does, and no seed can repeat it.
        """
        if torch.compiler.is_exporting() or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            raise InputError(
                "A Censor cannot be traced directly, because the traced graph would add the "
                "same noise for ever. Export it with "
                "infocensor.export_model(infocensor.wrap(censor, rows), folder)."
            )
        # Apple's GPUs have no float64.
        mean, scale = (part.cpu() if part.is_mps else part for part in (self.mean, self.scale))
        normal = _system_normal(*mean.shape).to(mean.device)
        return add_noise(mean, scale, normal).to(self.mean.device)


class Censor(nn.Module):
    """The client-side encoder. Calling it returns the release, noise included.

    Deploy it in eval mode. Sending `distribution(x).mean` voids the protection and its certificate.

    Args:
        backbone: Any module that maps a batch to (rows, `features`).
        features: The dimension of the backbone's output.
        dim: The dimension of the release.
        release: What is sent. "sample" is a draw from p(z|x), and "measured" is such a draw with
            too little noise to certify. "mean" is a deterministic vector, and "label" is the
            one-hot argmax of that vector. "centroid" is for `CentroidCensor`. "turned" is a vector
            that `encode` must still rotate with its person's key.

    Example:
        censor = infocensor.Censor(backbone, features=384, dim=32)
        z = censor.eval()(x)
    """

    def __init__(
        self, backbone: nn.Module, features: int, dim: int = 128, *, release: ReleaseKind = "sample"
    ) -> None:
        super().__init__()
        if release not in get_args(ReleaseKind):
            raise ValueError(f"release must be one of {get_args(ReleaseKind)}, not {release!r}.")
        self.backbone = backbone
        self.mean = nn.Linear(features, dim)
        self.log_variance = nn.Linear(features, dim)
        self.release: ReleaseKind = release

    @property
    def dim(self) -> int:
        """The dimension of the release."""
        return self.mean.out_features

    @property
    def stochastic(self) -> bool:
        """Whether the release includes Gaussian noise."""
        return self.release in ("sample", "measured")

    def distribution(self, *inputs: Tensor) -> Gaussian:
        """Returns p(z|x) for a batch of inputs."""
        features = self._features(*inputs)
        # `hardtanh` clamps, and its gradient takes one pass where that of `clamp` takes four.
        limits = -LOG_VARIANCE_LIMIT, LOG_VARIANCE_LIMIT
        return Gaussian(
            self.mean(features), nn.functional.hardtanh(self.log_variance(features), *limits)
        )

    def forward(self, *inputs: Tensor) -> Tensor:
        if self.stochastic:
            gaussian = self.distribution(*inputs)
            return gaussian.sample() if self.training else gaussian.release()
        mean: Tensor = self.mean(self._features(*inputs))
        if self.release == "label":
            return nn.functional.one_hot(mean.argmax(1), self.dim).to(mean.dtype)
        return mean

    def _features(self, *inputs: Tensor) -> Tensor:
        """Returns the backbone's output, after checking its shape."""
        features = self.backbone(*inputs)
        expected = self.mean.in_features
        if not isinstance(features, Tensor) or features.shape[1:] != (expected,):
            actual = tuple(features.shape) if isinstance(features, Tensor) else type(features)
            raise ValueError(
                f"The backbone returned {actual}, but Censor needs one (rows, {expected}) tensor. "
                "Pool or flatten its output, and pass its dimension as `features`."
            )
        return features


class CentroidCensor(Censor):
    """An encoder that releases whichever of `count` fixed centroids `mean` scores highest."""

    def __init__(self, backbone: nn.Module, features: int, dim: int, count: int) -> None:
        super().__init__(backbone, features, count, release="centroid")
        self.centroids = nn.Buffer(torch.zeros(count, dim))

    @property
    def dim(self) -> int:
        return self.centroids.shape[1]

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.centroids[self.mean(self._features(*inputs)).argmax(1)]
