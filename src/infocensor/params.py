"""The typed schema of params.yaml."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Self
from urllib.parse import urlsplit

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from infocensor.attacks.classical import Classical
from infocensor.attacks.config import AttackSchedule, Grid
from infocensor.baselines import Leace, Noise, Prediction
from infocensor.data.dataset import AuxiliarySplit
from infocensor.data.recipes import AnyRecipe
from infocensor.data.recipes.base import ImageRecipe
from infocensor.data.recipes.declared import Name
from infocensor.errors import explain
from infocensor.files import check_format
from infocensor.models.methods import METHODS
from infocensor.models.networks import Cnn, Network
from infocensor.models.spec import Spec, suggest
from infocensor.runtime import DeviceChoice
from infocensor.studies import Frontier, Studies
from infocensor.training import Schedule

FORMAT_VERSION = 1
_NETWORK_FOR = {"vector": "mlp", "image": "cnn", "tokens": "lstm"}


class Run(Spec):
    # The datasets that are switched on, and where each one's source lies.
    datasets: dict[Name, str]
    tasks: tuple[Name, ...] = Field(min_length=1)
    methods: tuple[Name, ...]
    baselines: tuple[Name, ...] = ()
    splits: tuple[AuxiliarySplit, ...] = Field(default=("whole", "train"), min_length=1)
    seeds: tuple[NonNegativeInt, ...] = Field(default=(0,), min_length=1)

    @field_validator("tasks", "methods", "baselines", "splits", "seeds")
    @classmethod
    def _distinct(cls, values: tuple[Any, ...]) -> tuple[Any, ...]:
        for value, count in Counter(values).items():
            if count > 1:
                raise ValueError(f"'{value}' is listed twice.")
        return values


class Training(Spec):
    network: Network
    schedule: Schedule = Schedule()
    auxiliary: Schedule = Schedule(weight_decay=0)
    transformer: tuple[PositiveInt, ...] = Field(default=(256,), min_length=1)


class Width(Spec):
    """The one key under a method that belongs to its network."""

    dim: PositiveInt | None = None


class Baselines(Spec):
    noise: Noise = Noise()
    leace: Leace = Leace()
    prediction: Prediction = Prediction()


class Attack(Spec):
    grid: Grid = Grid()
    schedule: AttackSchedule = AttackSchedule()
    auxiliary_patience: PositiveInt | None = 3
    settings_per_job: PositiveInt = 8
    classical: tuple[Classical, ...] = ()


class Certification(Spec):
    enabled: bool = True
    confidence: float = Field(default=0.95, gt=0, lt=1)
    draws: int = Field(default=10_000, ge=2)


class Compute(Spec):
    device: DeviceChoice = "auto"
    workers: PositiveInt | None = None
    threads: PositiveInt = 1
    resubmissions: NonNegativeInt = 2
    pool: str | None = None
    store: str | None = None
    tracking_uri: str | None = None

    @field_validator("store", "tracking_uri")
    @classmethod
    def _without_secrets(cls, url: str | None) -> str | None:
        if url and "://" in url and ("@" in urlsplit(url).netloc or urlsplit(url).query):
            raise ValueError("this URL holds credentials. Give those in the environment instead.")
        return url


class Recipe(NamedTuple):
    config: Spec
    # Replaces the network's `dim`.
    dim: int | None


class Params(Spec):
    format_version: int = FORMAT_VERSION
    profile: Literal["quick", "cpu", "paper"] = "cpu"
    run: Run
    preprocess: dict[Name, AnyRecipe]
    train: dict[Name, Training]
    methods: dict[Name, dict[str, Any]]
    baselines: Baselines = Baselines()
    attack: Attack = Attack()
    certificate: Certification = Certification()
    studies: Studies = Studies()
    compute: Compute = Compute()

    def known_tasks(self) -> dict[str, tuple[str, str]]:
        """Each task is named `<dataset>_<attribute>`."""
        return {
            f"{dataset}_{attribute}": (dataset, attribute)
            for dataset, recipe in self.preprocess.items()
            for attribute in recipe.attributes()
        }

    def recipe(self, method: str, task: str, changes: Mapping[str, Any] = {}) -> Recipe:
        """A method's or a baseline's keys for this task, with `changes` on top."""
        if method not in METHODS:
            baseline = getattr(self.baselines, method)
            return Recipe(baseline.model_validate(baseline.model_dump() | dict(changes)), None)
        keys = dict(self.methods[method])
        keys |= keys.pop("per_task", {}).get(task, {}) | dict(changes)
        width = Width(dim=keys.pop("dim", None))
        return Recipe(METHODS[method].Config.model_validate(keys), width.dim)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        tasks = self.known_tasks()
        if not self.run.methods + self.run.baselines:
            raise ValueError("run.methods: name at least one.")
        _check_names("run.tasks", self.run.tasks, tasks)
        _check_names("run.datasets", self.run.datasets, self.preprocess)
        _check_names("methods", self.methods, METHODS)
        _check_names("run.methods", self.run.methods, self.methods)
        _check_names("run.baselines", self.run.baselines, Baselines.model_fields)
        _check_names("train", self.train, self.preprocess)
        for task in self.run.tasks:
            if (dataset := tasks[task][0]) not in self.run.datasets:
                raise ValueError(
                    f"run.tasks: {task} has no data. Run `infocensor data add {dataset} PATH`."
                )
        if self.run.baselines and "standard" not in self.methods:
            raise ValueError(
                "run.baselines: these are made from `standard`, which `methods` lacks."
            )
        for dataset in self.run.datasets:
            self._check_network(dataset)
        for method in self.methods:
            self._check_method(method)
        self._check_studies()
        return self

    def _check_studies(self) -> None:
        for name, study in self.studies.listed().items():
            _check_names(f"studies: {name}.tasks", study.tasks or (), self.run.tasks)
            _check_names(f"studies: {name} needs methods", ("standard", "infocensor"), self.methods)
            for label, curve in study.curves.items() if isinstance(study, Frontier) else ():
                where = f"studies: {name}.curves.{label}"
                _check_names(where, [curve.method], [*self.methods, *Baselines.model_fields])
                try:
                    keys = self.recipe(curve.method, "", curve.set).config.model_dump()
                except ValidationError as error:
                    raise ValueError(str(explain(error, f"{where}.set"))) from None
                weights = [key for key, value in keys.items() if isinstance(value, float)]
                _check_names(f"{where}.vary", [curve.vary], weights)

    def _check_network(self, dataset: str) -> None:
        recipe, training = self.preprocess[dataset], self.train.get(dataset)
        wanted = _NETWORK_FOR[recipe.input_kind]
        if training is None or training.network.kind != wanted:
            raise ValueError(f"train.{dataset}: this dataset needs `network: {{kind: {wanted}}}`.")
        network = training.network
        if (
            isinstance(recipe, ImageRecipe)
            and isinstance(network, Cnn)
            and network.output_side(recipe.side) < 1
        ):
            raise ValueError(f"preprocess.{dataset}.side: {recipe.side} is too small for this CNN.")

    def _check_method(self, method: str) -> None:
        per_task = self.methods[method].get("per_task", {})
        if not isinstance(per_task, dict) or not all(
            isinstance(v, dict) for v in per_task.values()
        ):
            raise ValueError(f"methods.{method}.per_task: give a mapping of keys for each task.")
        _check_names(f"methods.{method}.per_task", per_task, self.known_tasks())
        for task in ("", *per_task):
            try:
                self.recipe(method, task)
            except ValidationError as error:
                where = f"methods.{method}" + (f".per_task.{task}" if task else "")
                raise ValueError(str(explain(error, where))) from None


def _check_names(key: str, names: Any, known: Any) -> None:
    for name in names:
        if name not in known:
            raise ValueError(f"{key}: unknown name '{name}'. {suggest(name, known)}")


def parse_params(document: Any, source: object) -> Params:
    check_format(document, FORMAT_VERSION, source)
    try:
        return Params.model_validate(document)
    except ValidationError as error:
        raise explain(error, str(source)) from None
