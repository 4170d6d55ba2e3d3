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
_USUAL = shipped("studies")["figures"]


class Study(Spec):
    """Without `tasks` and `seeds`, a table takes all under `run`."""

    tasks: Annotated[tuple[Name, ...], Field(min_length=1)] | None = None
    seeds: Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)] | None = None


class FigureStudy(Study):
    """A figure takes each dataset's first task and the first seed, and the paper's one setting."""

    attacks: tuple[PaperAttack, ...] = Field(default=("basic",), min_length=1)
    grid: Grid = Grid(lr=(1e-3,), dropout=(0.0,), weight_decay=(0.0,))


class SweepStudy(FigureStudy):
    """Figures 5 to 9, which also take the paper's tasks."""


class Projection(FigureStudy):
    points: int = Field(default=_USUAL["figure3"]["points"], ge=20, le=20_000)


class Histogram(FigureStudy):
    bins: int = Field(default=_USUAL["figure4"]["bins"], ge=2, le=10_000)


class WeightSweep(SweepStudy):
    """Each weight in turn, as multiples of the task's own, with the other one left as it is."""

    lambda_factors: Weights = tuple(map(float, _USUAL["figure5"]["lambda_factors"]))
    kappa_factors: Weights = tuple(map(float, _USUAL["figure5"]["kappa_factors"]))


class InformationSweep(WeightSweep):
    draws: int = Field(default=_USUAL["figure5"]["draws"], ge=2, le=1_000_000)


class Dimensions(SweepStudy):
    dims: Annotated[tuple[PositiveInt, ...], _LENGTH] = tuple(_USUAL["figure8"]["dims"])


class Budgets(SweepStudy):
    shares: Annotated[tuple[Share, ...], _LENGTH] = tuple(_USUAL["figure9"]["shares"])


class Curve(Spec):
    """A method or baseline with `set` applied, and its key `vary` at each multiple of its value."""

    method: Name
    vary: str
    factors: Weights = Field(min_length=1)
    set: dict[str, Any] = {}


class Frontier(FigureStudy):
    attacks: tuple[PaperAttack, ...] = Field(default=("basic", "decensor"), min_length=1)
    grid: Grid = Grid(lr=(1e-3,), dropout=(0.1,), weight_decay=(0.0,))
    curves: dict[Name, Curve] = {"infocensor": Curve(**_USUAL["frontier"]["curves"]["infocensor"])}

    @field_validator("curves")
    @classmethod
    def _own_names(cls, curves: dict[str, Curve]) -> dict[str, Curve]:
        for name in curves.keys() & {"standard", "prediction", "default"}:
            raise ValueError(f"'{name}' is a point that is always drawn. Rename this curve.")
        return curves


class _Group(Spec):
    @model_validator(mode="before")
    @classmethod
    def _a_bare_name_means_its_defaults(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {name: {} if value is None else value for name, value in values.items()}


class Tables(_Group):
    table2: Study | None = None
    table3: Study | None = None


class Figures(_Group):
    figure3: Projection | None = None
    figure4: Histogram | None = None
    figure5: InformationSweep | None = None
    figure6: WeightSweep | None = None
    figure7: WeightSweep | None = None
    figure8: Dimensions | None = None
    figure9: Budgets | None = None
    frontier: Frontier | None = None


class Studies(_Group):
    tables: Tables = Tables()
    figures: Figures = Figures()

    def listed(self) -> dict[str, Study]:
        return {name: study for name, study in (*self.tables, *self.figures) if study is not None}
