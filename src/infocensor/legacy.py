"""Released names whose shape has changed, in terms of today's. Only `moved` refers to these."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from infocensor.attacks.attacker import Case
from infocensor.attacks.classical import Likelihood, run_attackers
from infocensor.attacks.grid import Guesses
from infocensor.attacks.lineup import Lineup as Attack  # noqa: F401
from infocensor.data.dataset import AttackRows
from infocensor.data.datasets import AnyDataset as AnyRecipe  # noqa: F401
from infocensor.data.datasets.base import DatasetSpec as Recipe  # noqa: F401
from infocensor.data.datasets.base import ImageDataset as ImageRecipe  # noqa: F401
from infocensor.data.datasets.base import TextDataset as TextRecipe  # noqa: F401
from infocensor.model.api import head_outputs
from infocensor.model.files import ModelParts
from infocensor.models import release
from infocensor.models.censor import Censor
from infocensor.models.censor import ReleaseKind as Release  # noqa: F401
from infocensor.models.layers import Head
from infocensor.models.methods import METHODS
from infocensor.models.methods.base import Batch, Problem
from infocensor.models.methods.edit import Edit
from infocensor.models.methods.noise import NoiseConfig
from infocensor.models.networks import Mlp
from infocensor.project.params import Overrides as Width  # noqa: F401
from infocensor.support.spec import Spec
from infocensor.tables.labels import Labels

Standard, Adversarial, Tiprdc, Vae, InfoCensor = (
    METHODS[name] for name in ("standard", "adversarial", "tiprdc", "vae", "infocensor")
)


class Releases(release.Release):
    def __new__(cls, mean: Tensor, scale: Tensor | None = None) -> Any:
        return release.Release(mean) if scale is None else release.GaussianRelease(mean, scale)


def classical_attacks(
    releases: release.Release,
    sensitive: Labels,
    rows: AttackRows,
    names: Sequence[str],
    *,
    seed: int,
) -> dict[str, Guesses]:
    return run_attackers(Case(releases, sensitive, rows, seed), names)


def likelihood_attack(
    releases: release.Release, sensitive: Labels, rows: AttackRows, *, repeats: int = 1, seed: int
) -> Guesses:
    return Likelihood(repeats=repeats).attack(Case(releases, sensitive, rows, seed))[0]


def class_probabilities(head: Head, released: Tensor) -> np.ndarray:
    return head_outputs(head, released).softmax(1).numpy()


class _OwnClass(Edit[Spec]):
    """The class that a given standard model predicts."""

    release = "label"

    def edit(self, released: Tensor, training: Batch) -> None:
        self.append_affine(self.head.linear.weight, self.head.linear.bias)

    def refit_head(self, training: Batch) -> None:
        self.head = Head(self.censor.dim, self.censor.dim).eval()
        nn.init.eye_(self.head.linear.weight)
        nn.init.zeros_(self.head.linear.bias)


class Baseline(Spec):
    kind: str

    def derive(
        self, standard: ModelParts, inputs: Tensor, target: Tensor, sensitive: Labels
    ) -> tuple[Censor, Head]:
        kind: Any = _OwnClass if self.kind == "prediction" else METHODS[self.kind]
        problem = Problem(Mlp(), 1, standard.head.linear.out_features, (len(sensitive.classes),))
        method = kind(kind.Config(**self.model_dump(exclude={"kind"})), problem)
        method.start_from(standard.censor, standard.head)
        method.finish(Batch(inputs, target, (sensitive.codes,)))
        return method.censor, method.head


class Noise(Baseline, NoiseConfig):
    kind: str = "noise"


class Leace(Baseline):
    kind: str = "leace"


class Prediction(Baseline):
    kind: str = "prediction"
