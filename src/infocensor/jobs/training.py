"""The job that makes an encoder."""

import math
from contextlib import ExitStack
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
from infocensor.support.text import progress_bar
from infocensor.training.trainer import (
    History,
    Schedule,
    diverged,
    dump_state,
    train,
)


class TrainJob(Job):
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
        return RELEASES[method_class(self.method, self.plugin).release]

    @property
    def stochastic(self) -> bool:
        return self.release.noisy

    def resource(self) -> Resource:
        if self.base and not method_class(self.method, self.plugin).trains_further:
            # It only edits a trained model, which `finish` does on the CPU.
            return "cpu"
        return "gpu" if self.plugin else network_resource(self.network)

    def modules(self) -> list[str]:
        return super().modules() + ([] if self.plugin else [METHODS[self.method].__module__])

    def label(self) -> str:
        return f"{'_'.join([self.data.name, *self.sensitive])}-{self.method} seed {self.seed}"

    def model(self, context: Context) -> Model:
        """For the jobs that need this one. Any code in it is the code that made it."""
        return Model.from_files(partial(context.file, self), self.label(), trust_code=True)

    def run(self, context: Context) -> Output:
        whole, schema = context.dataset(self.data)
        data, kind = whole.hiding(self.sensitive), method_class(self.method, self.plugin)
        base = self.base.model(context) if self.base else None

        bars: list[Any] = []

        def after_epoch(method: Method[Any], history: History) -> None:
            if not diverged(history):
                context.save_checkpoint(dump_state(method, method.optimisers, history))
            # Only now is it known where a resumed run stands, and that there are epochs at all.
            if not bars and context.progress:
                bar = progress_bar(self.label(), self.schedule.epochs, "epoch", done=len(history))
                bars.append(stack.enter_context(bar))
            for bar in bars:
                bar.update(len(history) - bar.n)

        with ExitStack() as stack:
            method, history = train(
                kind,
                kind.Config.model_validate(self.config),
                self.network,
                self.schedule,
                data,
                self.seed,
                base=(base.censor, base.head) if base else None,
                checkpoint=context.checkpoint,
                after_epoch=after_epoch,
            )
        broken = diverged(history) or bool(self.base and context.summary(self.base)["diverged"])
        model = Model.of(self.method, method, data, schema)
        finite = [{k: v for k, v in metrics.items() if math.isfinite(v)} for metrics in history]
        return Output({"history": finite, "diverged": broken}, model.files())
