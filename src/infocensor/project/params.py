"""The typed schema of params.yaml."""

import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self
from urllib.parse import urlsplit

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from infocensor.attacks.attacker import Attacker
from infocensor.data.dataset import AuxiliarySplit
from infocensor.data.datasets import AnyDataset
from infocensor.data.datasets.base import ImageDataset
from infocensor.data.datasets.declared import Name
from infocensor.evaluation.auxiliary import AUXILIARY_SCHEDULE, TRANSFORMER
from infocensor.evaluation.suites import AttackParams
from infocensor.models.methods import METHODS, method_class, methods_only_for
from infocensor.models.networks import Cnn, Network
from infocensor.models.networks.plugin import PluginNetwork
from infocensor.models.task import TASKS
from infocensor.project.migration import FORMAT_VERSION
from infocensor.project.overrides import merged, overridden_keys, per_task_sections, resolve
from infocensor.project.studies import Frontier, Studies
from infocensor.support.files import check_format
from infocensor.support.plugins import Plugin
from infocensor.support.runtime import Arithmetic, DeviceChoice, wants_float32
from infocensor.support.settings import shipped
from infocensor.support.spec import Spec, explained, suggest
from infocensor.training.trainer import Schedule

_NETWORKS_FOR = {
    "vector": ["mlp", "conv1d"],
    "image": ["cnn"],
    "tokens": ["lstm", "bag"],
    "geometry": ["residual"],
}
# The baselines that can be run without a block under `baselines` in params.yaml.
BASELINES = {"noise", "leace", "prediction", *methods_only_for("geometry")}


class Run(Spec):
    """The `run` section: which datasets, tasks, methods, splits and seeds the pipeline runs."""

    # The datasets that are switched on, and where each one's source lies.
    datasets: dict[Name, str]
    # The tasks, each named `<dataset>_<attribute>`.
    tasks: tuple[Name, ...] = Field(min_length=1)
    # The methods to train, from those under `methods`.
    methods: tuple[Name, ...]
    # The extra baselines to train.
    baselines: tuple[Name, ...] = ()
    # Which rows the attacker knows: part of all rows (`whole`), or of the training rows (`train`).
    splits: tuple[AuxiliarySplit, ...] = Field(default=("whole", "train"), min_length=1)
    # Every model is trained once with each seed.
    seeds: tuple[NonNegativeInt, ...] = Field(default=(0,), min_length=1)

    @field_validator("tasks", "methods", "baselines", "splits", "seeds")
    @classmethod
    def _distinct(cls, values: tuple[Any, ...]) -> tuple[Any, ...]:
        for value, count in Counter(values).items():
            if count > 1:
                raise ValueError(f"'{value}' is listed twice.")
        return values


class Training(Spec):
    """A dataset's block under `train`: the networks and schedules of its models and attacks."""

    # The encoder's network. Its `kind` says which keys it has.
    network: Network
    # How the encoder is trained.
    schedule: Schedule = Schedule()
    # How the de-censoring attack's auxiliary model is trained.
    auxiliary: Schedule = AUXILIARY_SCHEDULE
    # By default the auxiliary model is built as `network` is.
    auxiliary_network: Network | None = None
    # The hidden layers of the de-censoring attack's transformer.
    transformer: tuple[PositiveInt, ...] = Field(default=TRANSFORMER, min_length=1)


class Overrides(Spec):
    """The keys under a method that change its dataset's `train` block."""

    # The dimension of this method's release.
    dim: PositiveInt | None = None
    # With a `kind`, this replaces the network. Without one, it changes single keys.
    network: dict[str, Any] = {}
    # Keys of the dataset's `schedule` that are changed for this method.
    schedule: dict[str, Any] = {}

    def apply(self, training: Training) -> Training:
        """Returns `training` with these overrides applied."""
        inherited = {} if "kind" in self.network else training.network.model_dump()
        network = inherited | self.network
        if self.dim:
            network["dim"] = self.dim
        schedule = training.schedule.model_dump() | self.schedule
        return Training.model_validate(vars(training) | {"network": network, "schedule": schedule})


class Recipe(NamedTuple):
    """The settings that a method is trained with."""

    config: Spec
    # Replaces the network's `dim`.
    dim: int | None


class Certification(Spec):
    """The `certificate` section: whether and how precisely certificates are computed."""

    # Whether to certify the models that allow it.
    enabled: bool = True
    # The probability with which a certificate holds.
    confidence: float = Field(default=0.95, gt=0, lt=1)
    # The number of Monte Carlo draws. More of them tighten the bound a little.
    draws: int = Field(default=10_000, ge=2)


class Compute(Spec):
    """The `compute` section: where jobs run, and where their results are stored and tracked."""

    # Where networks run. `auto` takes a GPU if there is one.
    device: DeviceChoice = "auto"
    # The number of worker processes. By default there is one for each core.
    workers: PositiveInt | None = None
    # The threads of each worker. Changing it changes the rounding, so all jobs run again.
    threads: PositiveInt = 1
    # How often a job is tried again after its process has died.
    resubmissions: NonNegativeInt = 2
    # How long a job that a worker has taken may wait to start while no other job runs.
    start_minutes: PositiveFloat = 60
    # The Prefect work pool that runs the jobs. By default they run on this machine.
    pool: str | None = None
    # The job cache: a folder or an s3:// URL. By default it is .infocensor/store.
    store: str | None = None
    # An MLflow server. By default it is MLFLOW_TRACKING_URI, or else the project's mlflow.db.
    tracking_uri: str | None = None

    @field_validator("store", "tracking_uri")
    @classmethod
    def _without_secrets(cls, url: str | None) -> str | None:
        if url and "://" in url and ("@" in urlsplit(url).netloc or urlsplit(url).query):
            raise ValueError("this URL holds credentials. Give those in the environment instead.")
        return url

    def arithmetic(self) -> Arithmetic:
        """Returns the settings of precision and threads that jobs compute with."""
        return Arithmetic(float32=wants_float32(), threads=self.threads)


class Params(Spec):
    """The whole of params.yaml, validated."""

    # The version of this file's format. `infocensor upgrade` migrates an older file.
    format_version: int = FORMAT_VERSION
    # The profile that was last applied. To change it, run `infocensor profile`.
    profile: Literal["quick", "cpu", "paper"] = "cpu"
    # What the pipeline runs.
    run: Run
    # A block for each dataset, by its name. Its `kind` says which keys it has.
    preprocess: dict[Name, AnyDataset]
    # A block for each dataset, by its name.
    train: dict[Name, Training]
    # A block for each method, by its name. It holds that method's keys (see Methods), any
    # Overrides, `per_task` and `defaults`, and for a plug-in `class`.
    methods: dict[Name, dict[str, Any]]
    # The same for the extra baselines.
    baselines: dict[Name, dict[str, Any]] = {}
    # The attacks on every model.
    attack: AttackParams = AttackParams()
    # The bound on any attack.
    certificate: Certification = Certification()
    # The paper's other tables, and its figures.
    studies: Studies = Studies()
    # Where the work runs.
    compute: Compute = Compute()

    def known_tasks(self) -> dict[str, tuple[str, str]]:
        """Returns each task's dataset and attribute, by its name `<dataset>_<attribute>`."""
        return {
            f"{dataset}_{attribute}": (dataset, attribute)
            for dataset, spec in self.preprocess.items()
            for attribute in spec.attributes()
        }

    @property
    def blocks(self) -> dict[str, dict[str, Any]]:
        """The settings of every method and baseline, by name.

        `standard` is always included, since other methods start from it.
        """
        known: dict[str, Any] = {name: {} for name in ("standard", *sorted(BASELINES))}
        return known | self.baselines | self.methods

    def plugin(self, method: str) -> Plugin | None:
        """Returns the user's class that implements the method, or None for a built-in one."""
        return self.blocks[method].get("class")

    def applies(self, method: str, task: str) -> bool:
        """Returns whether the method suits the task. Some need a target, and some need none."""
        keeps = self.preprocess[self.known_tasks()[task][0]].keeps
        return keeps in method_class(method, self.plugin(method)).serves

    def _method_settings(
        self, method: str, task: str, changes: Mapping[str, Any]
    ) -> tuple[dict[str, Any], Overrides]:
        """Returns a method's own settings for a task, and its overrides of the `train` block.

        `changes`, which come from a study or a search, win over all of params.yaml.
        """
        dataset, _ = self.known_tasks().get(task, ("", ""))
        keys = merged(resolve(self.blocks[method], dataset, task), changes)
        # Version 0.2.0 allowed a baseline to repeat its name as its `kind`.
        if keys.get("kind") == method:
            del keys["kind"]
        if method not in self.methods and "dim" not in keys:
            keys["dim"] = None
            if method != "standard":
                # A baseline post-processes the standard model, so it has the same dimension.
                keys["dim"] = self._method_settings("standard", task, {})[1].dim
        return keys, Overrides(**{k: keys.pop(k) for k in Overrides.model_fields if k in keys})

    def section(self, method: str) -> str:
        """Returns the dotted key of the method's block."""
        return f"{'methods' if method in self.methods else 'baselines'}.{method}"

    def overridden(self, method: str, task: str) -> set[str]:
        """Returns the method's own keys that `per_task` overrides for this task."""
        return overridden_keys(self.blocks[method], self.known_tasks()[task][0], task)

    def unread_keys(self) -> list[str]:
        """Returns the dotted keys of the run's methods that `per_task` overrides for every task."""
        unread = []
        for method in self.run.methods + self.run.baselines:
            tasks = [task for task in self.run.tasks if self.applies(method, task)]
            if tasks:
                names = set.intersection(*(self.overridden(method, task) for task in tasks))
                unread += [f"{self.section(method)}.{name}" for name in sorted(names)]
        return unread

    def recipe(self, method: str, task: str, changes: Mapping[str, Any] = {}) -> Recipe:
        """Returns a method's validated settings for this task, with `changes` applied.

        By default a baseline has the dimension of `standard`.
        """
        keys, overrides = self._method_settings(method, task, changes)
        kind = method_class(method, self.plugin(method))
        return Recipe(kind.Config.model_validate(keys), overrides.dim)

    def training(
        self, method: str, task: str, changes: Mapping[str, Any] = {}
    ) -> tuple[Network, Schedule]:
        """Returns the network and schedule that the method is trained with on this task."""
        _, overrides = self._method_settings(method, task, changes)
        dataset, _ = self.known_tasks()[task]
        training = overrides.apply(self.train[dataset])
        return training.network, training.schedule

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        """Checks that the sections agree: names exist, and methods and networks suit the data."""
        tasks = self.known_tasks()
        if not self.run.methods + self.run.baselines:
            raise ValueError("run.methods: name at least one.")
        _check_names("run.tasks", self.run.tasks, tasks)
        _check_names("run.datasets", self.run.datasets, self.preprocess)
        _check_names("methods", [name for name in self.blocks if not self.plugin(name)], METHODS)
        _check_names("run.methods", self.run.methods, self.methods)
        _check_names("run.baselines", self.run.baselines, self.blocks.keys() - self.run.methods)
        _check_names("train", self.train, self.preprocess)
        for task in self.run.tasks:
            if (dataset := tasks[task][0]) not in self.run.datasets:
                raise ValueError(
                    f"run.tasks: {task} has no data. Run `infocensor data add {dataset} PATH`."
                )
        for dataset in self.run.datasets:
            network = self.train[dataset].network if dataset in self.train else None
            self._check_network(dataset, network, f"train.{dataset}")
            if auxiliary := self.train[dataset].auxiliary_network:
                self._check_network(dataset, auxiliary, f"train.{dataset}.auxiliary_network")
        for method in self.blocks:
            self._check_method(method)
        for task in self.run.tasks:
            if not any(self.applies(m, task) for m in self.run.methods + self.run.baselines):
                raise ValueError(
                    f"run.methods: none suits {task}. {', '.join(methods_only_for('geometry'))} "
                    "are for a dataset with no target, and most others for one that has a target."
                )
        self._check_studies()
        return self

    def tasks_with_target(self) -> list[str]:
        """Returns the tasks under `run` whose dataset has a target to predict."""
        return [task for task in self.run.tasks if self.applies("prediction", task)]

    def _check_studies(self) -> None:
        for name, study in self.studies.listed().items():
            _check_names(f"studies: {name}.tasks", study.tasks or (), self.tasks_with_target())
            _check_names(f"studies: {name} needs methods", ("standard", "infocensor"), self.methods)
            if not isinstance(study, Frontier):
                continue
            for label, curve in study.curves.items():
                where = f"studies: {name}.curves.{label}"
                _check_names(where, [curve.method], self.blocks)
                with explained(f"{where}.set"):
                    keys = self.recipe(curve.method, "", curve.set).config.model_dump()
                weights = [key for key, value in keys.items() if isinstance(value, float)]
                _check_names(f"{where}.vary", [curve.vary], weights)

    def _check_network(self, dataset: str, network: Network | None, where: str) -> None:
        """Raises a ValueError if the network does not suit the dataset's inputs."""
        spec = self.preprocess[dataset]
        input_kind = spec.network_input() if TASKS[spec.keeps].predicts else spec.keeps
        allowed = _NETWORKS_FOR[input_kind]
        if network is None or network.kind not in (*allowed, "own"):
            raise ValueError(f"{where}: this dataset needs `network: {{kind: {allowed[0]}}}`.")
        side = spec.side if isinstance(spec, ImageDataset) else None
        if side and isinstance(network, Cnn) and network.output_side(side) < 1:
            raise ValueError(f"preprocess.{dataset}.side: {side} is too small for this CNN.")

    def _check_method(self, method: str) -> None:
        """Validates a method's block: alone, with each `per_task` entry, and on each task."""
        section, block, places = self.section(method), self.blocks[method], dict[str, str]()
        if not isinstance(block.get("defaults") or {}, dict):
            raise ValueError(f"{section}.defaults: give a mapping of keys.")
        # The shipped entries may outlive a dataset that the user has deleted.
        shipped_block = shipped()[section.partition(".")[0]].get(method, {})
        shipped_entries = {name for _, found in per_task_sections(shipped_block) for name in found}
        known = sorted({*self.known_tasks(), *self.preprocess})
        for name, per_task in per_task_sections(block):
            if not isinstance(per_task, dict) or not all(
                isinstance(entry, dict) for entry in per_task.values()
            ):
                raise ValueError(f"{section}.{name}: give a mapping of keys for each task.")
            _check_names(f"{section}.{name}", per_task.keys() - shipped_entries, known)
            for task, entry in per_task.items():
                if any(value is not None for value in entry.values()):
                    places.setdefault(task, f"{section}.{name}.{task}")
        for task in ("", *places, *self.run.tasks):
            where = places.get(task, section)
            with explained(where):
                self.recipe(method, task)
                if task in self.run.tasks and self.applies(method, task):
                    network, _ = self.training(method, task)
                    self._check_network(self.known_tasks()[task][0], network, f"{where}, {task}")


def _check_names(key: str, names: Any, known: Any) -> None:
    """Raises a ValueError, with a suggestion, at the first name that is not in `known`."""
    for name in names:
        if name not in known:
            raise ValueError(f"{key}: unknown name '{name}'. {suggest(name, known)}")


def _resolve_plugins(value: Any, root: Path, key: str = "") -> Any:
    """Returns the document with each class that it names loaded, relative to `root`.

    `key` is the dotted path of `value` in the document.
    """
    if key == "attack.extra" and isinstance(value, list):
        plugins = [Plugin.find(named, root) for named in value]
        # Building each attacker now reports a faulty class before any job runs.
        return [plugin for plugin in plugins if plugin.build(Attacker)]
    if re.fullmatch(r"(methods|baselines)\.\w+\.class", key):
        return Plugin.find(value, root)
    if not isinstance(value, dict):
        return value
    if re.fullmatch(r"train\.\w+\.network", key) and "class" in value:
        return PluginNetwork.of(Plugin.find(value, root))
    return {
        n: _resolve_plugins(inner, root, f"{key}.{n}".lstrip(".")) for n, inner in value.items()
    }


def parse_params(document: Any, source: object, root: Path = Path()) -> Params:
    """Returns the validated contents of a params.yaml.

    `source` names the file in error messages, and plug-ins are looked up relative to `root`.
    """
    check_format(document, FORMAT_VERSION, source)
    with explained(source):
        return Params.model_validate(_resolve_plugins(document, root))
