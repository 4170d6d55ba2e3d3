"""The `studies` section of params.yaml. A study is switched on by being listed there."""

from typing import Annotated, Any

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    field_validator,
    model_validator,
)

from infocensor.attacks.attacker import Grid, PaperAttack
from infocensor.data.datasets.declared import Name
from infocensor.support.settings import shipped
from infocensor.support.spec import Share, Spec

Weights = Annotated[tuple[NonNegativeFloat, ...], Field(max_length=100)]
_LENGTH = Field(min_length=1, max_length=100)
# The paper draws Figures 5 and 6 for these: on health_gender both terms are always near zero.
DRAWN_TASKS = ("health_age", "utkface_gender", "utkface_race", "twitter_identity", "twitter_gender")
_DEFAULTS = shipped("studies")["figures"]


class Study(Spec):
    """An experiment beyond the main run.

    A table's tasks and seeds default to all of those under `run`.
    """

    # The study's tasks. By default they come from `run`.
    tasks: Annotated[tuple[Name, ...], Field(min_length=1)] | None = None
    # The study's seeds. By default they come from `run`.
    seeds: Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)] | None = None


class FigureStudy(Study):
    """A study that produces a figure.

    By default it uses each dataset's first task, the first seed and the paper's one attack setting.
    """

    # Which of the paper's attacks to run.
    attacks: tuple[PaperAttack, ...] = Field(default=("basic",), min_length=1)
    # The attacks' settings. By default there is one.
    grid: Grid = Grid(lr=(1e-3,), dropout=(0.0,), weight_decay=(0.0,))


class SweepStudy(FigureStudy):
    """A study for Figures 5 to 9, which by default also uses the paper's `DRAWN_TASKS`."""


class Projection(FigureStudy):
    """Figure 3: a t-SNE plot of this many `points`."""

    # The number of rows to draw.
    points: int = Field(default=_DEFAULTS["figure3"]["points"], ge=20, le=20_000)


class Histogram(FigureStudy):
    """Figure 4: a histogram of the representation's elements."""

    # The number of bins.
    bins: int = Field(default=_DEFAULTS["figure4"]["bins"], ge=2, le=10_000)


class WeightSweep(SweepStudy):
    """Figures 6 and 7: a sweep of λ and then of κ, each with the other held fixed.

    The values are multiples of the task's configured weight.
    """

    # Multiples of the task's own λ.
    lambda_factors: Weights = tuple(map(float, _DEFAULTS["figure5"]["lambda_factors"]))
    # Multiples of the task's own κ.
    kappa_factors: Weights = tuple(map(float, _DEFAULTS["figure5"]["kappa_factors"]))


class InformationSweep(WeightSweep):
    """Figure 5: a sweep of the weights, with I(z;s) estimated from Monte Carlo `draws`."""

    # The number of Monte Carlo draws.
    draws: int = Field(default=_DEFAULTS["figure5"]["draws"], ge=2, le=1_000_000)


class Dimensions(SweepStudy):
    """Figure 8: a sweep of the representation's dimension."""

    # The dimensions to try.
    dims: Annotated[tuple[PositiveInt, ...], _LENGTH] = tuple(_DEFAULTS["figure8"]["dims"])


class Budgets(SweepStudy):
    """Figure 9: a sweep of the share of its training rows that the attacker gets."""

    # The shares to try.
    shares: Annotated[tuple[Share, ...], _LENGTH] = tuple(_DEFAULTS["figure9"]["shares"])


class Curve(Spec):
    """One curve of the frontier study.

    It runs `method` with the settings in `set`, and multiplies the setting `vary` by each of
    `factors`.
    """

    # The method to train.
    method: Name
    # The key that is varied.
    vary: str
    # The multiples of that key's configured value.
    factors: Weights = Field(min_length=1)
    # Keys of the method that are changed for the whole curve.
    set: dict[str, Any] = {}


class Frontier(FigureStudy):
    """The privacy-utility curves: each method swept over its own strength."""

    attacks: tuple[PaperAttack, ...] = Field(default=("basic", "decensor"), min_length=1)
    grid: Grid = Grid(lr=(1e-3,), dropout=(0.1,), weight_decay=(0.0,))
    # The curves, by name.
    curves: dict[Name, Curve] = {
        "infocensor": Curve(**_DEFAULTS["frontier"]["curves"]["infocensor"])
    }

    @field_validator("curves")
    @classmethod
    def _no_reserved_names(cls, curves: dict[str, Curve]) -> dict[str, Curve]:
        for name in curves:
            if name in ("standard", "prediction", "default"):
                raise ValueError(
                    f"'{name}' is the name of a point that is always drawn. Rename this curve."
                )
        return curves


class _Group(Spec):
    """A group of studies, in which a name with no settings gets its defaults."""

    @model_validator(mode="before")
    @classmethod
    def _a_bare_name_means_its_defaults(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {name: {} if value is None else value for name, value in values.items()}


class Tables(_Group):
    """The studies that produce a table. Those that are left out are switched off."""

    table2: Study | None = None
    table3: Study | None = None


class Figures(_Group):
    """The studies that produce a figure. Those that are left out are switched off."""

    figure3: Projection | None = None
    figure4: Histogram | None = None
    figure5: InformationSweep | None = None
    figure6: WeightSweep | None = None
    figure7: WeightSweep | None = None
    figure8: Dimensions | None = None
    figure9: Budgets | None = None
    frontier: Frontier | None = None


class Studies(_Group):
    """The `studies` section."""

    tables: Tables = Tables()
    figures: Figures = Figures()

    def listed(self) -> dict[str, Study]:
        """Returns the studies that are switched on, by name."""
        return {name: study for name, study in (*self.tables, *self.figures) if study is not None}
