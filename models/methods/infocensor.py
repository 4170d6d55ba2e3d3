"""InfoCensor: a Gaussian release, trained against I(z;s) and I(ŷ;s)."""

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import nn

from infocensor.models.censor import Censor
from infocensor.models.layers import Head
from infocensor.models.loss import Estimator, InfoCensorLoss
from infocensor.models.methods.base import Batch, Losses, Method, Problem
from infocensor.models.strategy import SearchStrategy
from infocensor.support.settings import shipped
from infocensor.support.spec import Spec

# The keys in which the default recipe departs from the authors'.
_RECIPE_KEYS = ("estimator", "warm_up", "compression")
_SHIPPED = shipped()["methods"]["infocensor"] | shipped()["methods"]["infocensor"]["defaults"]


class InfoCensorConfig(Spec):
    # The weight of I(z;s), which hides the attribute in the release.
    lambda_: NonNegativeFloat = Field(default=0.5, alias="lambda")
    # The weight of I(ŷ;s), which makes the predictions fairer.
    kappa: NonNegativeFloat = 0.5
    # The estimator of I(z;s). The shipped file sets `sampled`, and the authors use `released`.
    estimator: Estimator = "released"
    # The weight of I(x;z). A warm-up needs a little, or the noise vanishes.
    compression: NonNegativeFloat = 0.0
    # The number of alternating updates in the variational bound on I(z;s).
    alternations: PositiveInt = 10
    # The temperature of the Gumbel-softmax sample of ŷ.
    temperature: PositiveFloat = 0.1
    # The share of the epochs over which λ and κ rise to their values, so the task is learnt first.
    warm_up: float = Field(default=0.0, ge=0, le=1)
    # Whether to start from the trained standard model, which helps if the task is slow to learn.
    from_standard: bool = False


class InfoCensorSearch(SearchStrategy):
    """Varies λ and κ together."""

    # "default" trains as the shipped profile does, and "authors" as the paper's authors did.
    recipes = {
        "default": {key: _SHIPPED[key] for key in _RECIPE_KEYS},
        "authors": {},
    }

    def at_strength(self, strength: float) -> Spec:
        # κ falls with λ, since it alone could cost more accuracy than the user allows.
        config: Spec = self.method.Config(**{"lambda": strength, "kappa": min(strength, 0.5)})
        return config


class InfoCensor(Method[InfoCensorConfig]):
    """Minimises the task loss + λ · I(z;s) + κ · I(ŷ;s): the paper's Eq. 4 and Algorithm 3."""

    Strategy = InfoCensorSearch
    Config = InfoCensorConfig
    capturable = True
    ranges = {"lambda": (0.03, 3.0), "kappa": (0.03, 1.0)}
    release = "sample"

    @classmethod
    def base(cls, config: Spec) -> str | None:
        return "standard" if isinstance(config, InfoCensorConfig) and config.from_standard else None

    def __init__(self, config: InfoCensorConfig, problem: Problem) -> None:
        super().__init__(config, problem)
        self.penalty = InfoCensorLoss(
            config.lambda_,
            config.kappa,
            single_output="value",
            **config.model_dump(
                include={"estimator", "compression", "alternations", "temperature"}
            ),
        )

    def start_from(self, censor: Censor, head: Head) -> None:
        super().start_from(censor, head)
        self.censor.release = self.release
        for weights in self.censor.log_variance.parameters():
            nn.init.zeros_(weights)

    def begin_epoch(self, progress: float) -> None:
        share = min(1.0, progress / self.config.warm_up) if self.config.warm_up else 1.0
        self.penalty.lambda_ = share * self.config.lambda_
        self.penalty.kappa = share * self.config.kappa

    def step(self, batch: Batch) -> Losses:
        gaussian = self.censor.distribution(batch.inputs)
        released = gaussian.sample()
        logits = self.head(released)
        task = self.task.loss(logits, batch.target)
        penalties = self.penalty.terms(gaussian, released, logits, batch.sensitive)
        self.descend(sum(penalties.values(), task))
        return {"task_loss": task, **penalties}
