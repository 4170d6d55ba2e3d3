"""The job that trains an encoder."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, Literal

from infocensor.jobs.base import Context, DataRef, Job, Output, network_resource
from infocensor.models.methods import METHODS, method_class
from infocensor.models.methods.base import Method
from infocensor.models.networks import Network
from infocensor.models.release import RELEASES, Release
from infocensor.serving.model import Model
from infocensor.support.plugins import Plugin
from infocensor.support.resources import Resource
from infocensor.support.runtime import Arithmetic
from infocensor.training.trainer import (
    History,
    Schedule,
    diverged,
    dump_state,
    train,
)


def strength_label(method: str, config: Mapping[str, Any]) -> str:
    """Returns the method's strength as in `lambda=0.5`, or "" if it has none."""
    key = METHODS[method].strength_key if method in METHODS else Method.strength_key
    return f"{key}={config[key]:g}" if isinstance(config.get(key), int | float) else ""


def _finite(history: History) -> History:
    """Returns the history without the values that JSON cannot hold."""
    return [{k: v for k, v in metrics.items() if math.isfinite(v)} for metrics in history]


class TrainJob(Job):
    """Trains one model: a method on a dataset, with one seed."""

    kind: Literal["train"] = "train"
    data: DataRef
    method: str
    config: dict[str, Any]
    sensitive: tuple[str, ...]
    network: Network
    schedule: Schedule
    seed: int
    arithmetic: Arithmetic
    plugin: Plugin | None = None
    # The model that this one starts from.
    base: "TrainJob | None" = None

    @property
    def release(self) -> type[Release]:
        """The class of what the model releases."""
        return RELEASES[method_class(self.method, self.plugin).release]

    @property
    def stochastic(self) -> bool:
        """Whether the model's releases are random."""
        return self.release.noisy

    def resource(self) -> Resource:
        if self.base and not method_class(self.method, self.plugin).trains_further:
            # It only edits a trained model, which `finish` does on the CPU.
            return "cpu"
        return "gpu" if self.plugin else network_resource(self.network)

    def modules(self) -> list[str]:
        if self.plugin:
            return super().modules()
        return [*super().modules(), METHODS[self.method].__module__]

    def label(self) -> str:
        name = f"{'_'.join([self.data.name, *self.sensitive])}-{self.method}"
        parts = name, strength_label(self.method, self.config), f"seed {self.seed}"
        return " ".join(filter(None, parts))

    def model(self, context: Context) -> Model:
        """Loads the trained model, for a job that needs this one.

        Any plug-in code in the model is trusted, because it is the code that this job ran.
        """
        return Model.from_files(partial(context.file, self), self.label(), trust_code=True)

    def run(self, context: Context) -> Output:
        """Trains the model, with a checkpoint after each epoch, and returns its files.

        The summary holds each epoch's finite metrics, and whether this model or its base diverged.
        """
        context.progress.write()
        dataset, schema = context.dataset(self.data)
        data, method_type = dataset.hiding(self.sensitive), method_class(self.method, self.plugin)
        base = self.base.model(context) if self.base else None

        def after_epoch(method: Method[Any], history: History) -> None:
            if not diverged(history):
                context.save_checkpoint(dump_state(method, method.optimisers, history))
            context.progress.write(_finite(history))

        method, history = train(
            method_type,
            method_type.Config.model_validate(self.config),
            self.network,
            self.schedule,
            data,
            self.seed,
            base=(base.censor, base.head) if base else None,
            checkpoint=context.checkpoint,
            after_epoch=after_epoch,
        )
        has_diverged = diverged(history) or bool(
            self.base and context.summary(self.base)["diverged"]
        )
        model = Model.of(self.method, method, data, schema)
        return Output({"history": _finite(history), "diverged": has_diverged}, model.files())
