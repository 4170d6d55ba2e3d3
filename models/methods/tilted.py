"""The predicted class, tilted away from what would give the attribute away."""

from torch import Tensor

from infocensor.models.censor import Censor
from infocensor.models.layers import Head
from infocensor.models.methods.base import Batch
from infocensor.models.methods.prediction import ClassMethod
from infocensor.models.tilt import TiltConfig, Tilts
from infocensor.support.spec import Spec


class TiltedConfig(TiltConfig):
    pass


class Tilted(ClassMethod[TiltedConfig]):
    Config = TiltedConfig
    usual_strength = 1.0
    trains_further = False
    borrowed = False

    @classmethod
    def base(cls, config: Spec) -> str | None:
        return "prediction"

    def start_from(self, censor: Censor, head: Head) -> None:
        super().start_from(censor, head)
        self.problem, self.borrowed = self.problem._replace(network=self.classifier.committee), True

    def complete(self, training: Batch) -> None:
        if not self.borrowed:
            super().complete(training)

    def rule(self, tilts: Tilts) -> Tensor:
        return tilts.rule(self.config.lambda_, self.config.metrics)
