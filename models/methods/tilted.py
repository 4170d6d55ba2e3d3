"""Releases the predicted class, tilted away from the choices that would leak the attribute."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from infocensor.data.dataset import Dataset
from infocensor.leakage.certificate import Metric
from infocensor.models.censor import Censor
from infocensor.models.layers import Head
from infocensor.models.methods.base import Batch, Method
from infocensor.models.methods.prediction import ClassMethod, EnsembleSearch
from infocensor.models.release import Release
from infocensor.models.strategy import TiltSearch
from infocensor.models.tilt import TiltConfig, Tilts, tilted_releases
from infocensor.support.spec import Spec


class TiltedConfig(TiltConfig):
    pass


class TiltedSearch(TiltSearch, EnsembleSearch):
    """Tries every strength on one trained ensemble."""

    usual_strength = 1.0

    def shortcut(
        self, base: Method[Any], data: Dataset, seed: int, metrics: Sequence[Metric]
    ) -> Callable[[float], Release]:
        return tilted_releases(base.censor.backbone, data, seed, metrics)


class Tilted(ClassMethod[TiltedConfig]):
    """Applies the tilted rule to the ensemble that `prediction` trains."""

    Strategy = TiltedSearch
    Config = TiltedConfig
    capturable = True
    trains_further = False
    # Whether the ensemble comes from a base model, and so already has its trees and calibration.
    borrowed = False

    @classmethod
    def base(cls, config: Spec) -> str | None:
        return "prediction"

    def start_from(self, censor: Censor, head: Head) -> None:
        super().start_from(censor, head)
        self.problem = self.problem._replace(network=self.classifier.committee)
        self.borrowed = True

    def complete(self, training: Batch) -> None:
        if not self.borrowed:
            super().complete(training)

    def rule(self, tilts: Tilts) -> Tensor:
        return tilts.rule(self.config.lambda_, self.config.metrics)
