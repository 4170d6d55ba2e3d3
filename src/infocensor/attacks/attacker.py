"""What an attacker is: it fits on known releases, and guesses the attribute of others."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from infocensor.attacks.config import AttackSchedule, Setting
from infocensor.attacks.grid import Decensoring, Guesses, attack_grid
from infocensor.attacks.whitening import attacker_view
from infocensor.data.dataset import AttackRows, Labels
from infocensor.models.release import Release
from infocensor.support.randomness import seeded
from infocensor.support.runtime import default_device
from infocensor.support.spec import Spec

# An estimator gets no more known rows than this.
MAX_FIT_ROWS = 200_000


@dataclass(frozen=True)
class Case:
    """An attacker may learn from the labels of `rows.fit` and `rows.stop`, and of no others."""

    releases: Release
    labels: Labels
    rows: AttackRows
    seed: int
    settings: tuple[Setting, ...] = ()
    schedule: AttackSchedule = field(default_factory=AttackSchedule)
    decensoring: Decensoring | None = None
    # Each row's vector before it was censored. Those of the scored rows are not the attacker's.
    raw: Tensor | None = None
    # What an attacker has learnt from `raw`, which serves for any release of the same rows.
    learnt: dict[str, Any] = field(default_factory=dict)

    @property
    def asked(self) -> Tensor:
        return torch.cat([self.rows.stop, self.rows.score])

    def known(self, limit: int) -> Tensor:
        with seeded("known rows", self.seed):
            return self.rows.fit[torch.randperm(len(self.rows.fit))[:limit]]

    def guesses(self, posteriors: Tensor) -> Guesses:
        """From each class's probability on the `asked` rows."""
        scores = posteriors.clamp_min(1e-30).log().float()
        return Guesses(scores[: len(self.rows.stop)], scores[len(self.rows.stop) :])


class Attacker(Spec):
    """Write `fit`, or for full control `attack`. The fields are its settings."""

    whiten: ClassVar[bool] = True

    def fit(self, released: np.ndarray, codes: np.ndarray, seed: int) -> Any:
        """A fitted classifier, with scikit-learn's `predict_proba` and `classes_`."""
        raise NotImplementedError

    def attack(self, case: Case) -> list[Guesses]:
        """One for each setting that it tries, and none where it does not apply."""
        known = case.known(MAX_FIT_ROWS)
        if len((codes := case.labels.codes[known]).unique()) < 2:
            return []
        with seeded("classical", case.seed):
            draw = attacker_view(Release(case.releases.once()), case.rows.fit, whiten=self.whiten)
            fitted = self.fit(draw(known).numpy(), codes.numpy(), case.seed)
            found = [fitted.predict_proba(draw(part).numpy()) for part in case.asked.split(16_384)]
        probabilities = np.zeros((len(case.asked), len(case.labels.classes)))
        probabilities[:, fitted.classes_] = np.concatenate(found)
        return [case.guesses(torch.from_numpy(probabilities))]


class Mlps(Attacker):
    """The paper's basic attack, or with the case's auxiliary features its de-censoring attack."""

    def attack(self, case: Case) -> list[Guesses]:
        device, helper = default_device(), case.decensoring
        return attack_grid(
            case.releases.pin(case.asked).to(device),
            case.labels.to(device),
            case.rows,
            case.settings,
            case.schedule,
            seed=case.seed,
            decensoring=helper and Decensoring(helper.features.to(device), helper.hidden),
        )
