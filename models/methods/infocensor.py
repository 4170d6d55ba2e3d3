"""InfoCensor: a Gaussian release, trained against I(z;s) and I(ŷ;s)."""

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch.nn.functional import cross_entropy

from infocensor.models.estimators import Estimator
from infocensor.models.loss import InfoCensorLoss
from infocensor.models.methods.base import Batch, Losses, Method, Problem
from infocensor.models.spec import Spec


class InfoCensorConfig(Spec):
    lambda_: NonNegativeFloat = Field(default=0.5, alias="lambda")
    kappa: NonNegativeFloat = 0.5
    estimator: Estimator = "released"
    compression: NonNegativeFloat = 0.0
    alternations: PositiveInt = 10
    temperature: PositiveFloat = 0.1


class InfoCensor(Method[InfoCensorConfig]):
    Config = InfoCensorConfig
    release = "sample"

    @classmethod
    def at_strength(cls, strength: float) -> Spec:
        # κ falls with λ, since it alone could cost more accuracy than the user allows.
        return InfoCensorConfig.model_validate({"lambda": strength, "kappa": min(strength, 0.5)})

    def __init__(self, config: InfoCensorConfig, problem: Problem) -> None:
        super().__init__(config, problem)
        self.penalty = InfoCensorLoss(**dict(config))

    def step(self, batch: Batch) -> Losses:
        gaussian = self.censor.distribution(batch.inputs)
        released = gaussian.sample()
        logits = self.head(released)
        task = cross_entropy(logits, batch.target)
        penalties = self.penalty.terms(gaussian, released, logits, batch.sensitive)
        self.descend(sum(penalties.values(), task))
        return {"task_loss": task, **penalties}
