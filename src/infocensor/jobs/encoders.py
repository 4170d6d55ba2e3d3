"""The jobs that make an encoder, and the one that runs it over its dataset."""

import math
from functools import partial
from typing import Any, Literal

import torch
from pydantic import Field

from infocensor.attacks.releases import Releases
from infocensor.baselines import AnyBaseline, Noise
from infocensor.checkpoint import dump_state, dump_tensors, restore_state
from infocensor.data.dataset import Labels
from infocensor.data.variety import column_variety
from infocensor.evaluation import (
    encode_all,
    fairness_figures,
    hit_rate,
    majority_rate,
    model_status,
    predict_rows,
)
from infocensor.jobs.base import Context, DataRef, Job, Output
from infocensor.membership import row_hashes
from infocensor.model_files import ModelParts, ModelRecord, dump_model, load_parts
from infocensor.models.methods import METHODS
from infocensor.models.networks import Network
from infocensor.progress import progress_bar
from infocensor.seeding import seeded
from infocensor.training import Schedule, build_method, diverged, train_epochs

RELEASES_FILE = "releases.safetensors"


class TrainJob(Job):
    code = ("jobs/encoders.py", "model_files.py", "data/variety.py")

    kind: Literal["train"] = "train"
    data: DataRef
    method: str
    config: dict[str, Any]
    sensitive: tuple[str, ...]
    network: Network
    schedule: Schedule
    seed: int

    @property
    def stochastic(self) -> bool:
        return METHODS[self.method].release == "sample"

    def label(self) -> str:
        return f"{'_'.join([self.data.name, *self.sensitive])}-{self.method} seed {self.seed}"

    def run(self, context: Context) -> Output:
        whole, dataset = context.dataset(self.data)
        data = whole.hiding(self.sensitive).to(context.device)
        config = METHODS[self.method].Config.model_validate(self.config)
        method = build_method(self.method, config, self.network, self.schedule, data, self.seed)
        saved = context.checkpoint
        history = restore_state(method, method.optimisers, saved) if saved else []
        rows, validation = data.rows("train"), data.rows("validation")
        epochs = train_epochs(
            method,
            data,
            self.schedule,
            rows=rows,
            validation=validation,
            seed=self.seed,
            start=len(history),
        )
        with progress_bar(
            self.label(), self.schedule.epochs, "epoch", done=len(history), shown=context.progress
        ) as bar:
            for metrics in epochs:
                history.append(metrics)
                if not diverged(history):
                    context.save_checkpoint(dump_state(method, method.optimisers, history))
                bar.update()
        record = ModelRecord(
            method=self.method,
            config=self.config,
            inputs=dataset.inputs,
            network=self.network,
            release=method.release,
            target=dataset.target,
            classes=data.target.classes,
            sensitive=self.sensitive,
            bin_edges=dataset.bin_edges,
            private_columns=dataset.private_columns,
            variety=column_variety(dataset.inputs, whole.inputs[rows]),
        )
        seen = row_hashes(whole.inputs[torch.cat([rows, validation])]).sort().values
        finite = [{k: v for k, v in metrics.items() if math.isfinite(v)} for metrics in history]
        return Output(
            {"history": finite, "diverged": diverged(history)},
            dump_model(ModelParts(record, method.censor, method.head, seen)),
        )


class BaselineJob(Job):
    code = ("baselines.py",)

    kind: Literal["baseline"] = "baseline"
    standard: TrainJob
    baseline: AnyBaseline
    attribute: str

    @property
    def data(self) -> DataRef:
        return self.standard.data

    @property
    def seed(self) -> int:
        return self.standard.seed

    @property
    def stochastic(self) -> bool:
        return isinstance(self.baseline, Noise)

    def label(self) -> str:
        return f"{self.data.name}_{self.attribute}-{self.baseline.kind} seed {self.seed}"

    def run(self, context: Context) -> Output:
        if context.summary(self.standard)["diverged"]:
            return Output({"history": [], "diverged": True})
        data, _ = context.dataset(self.data)
        standard = load_parts(partial(context.file, self.standard), self.standard.label())
        rows, labels = data.rows("train"), data.sensitive[self.attribute]
        with seeded("baseline", self.seed):
            censor, head = self.baseline.derive(
                standard,
                data.inputs[rows],
                data.target.codes[rows],
                Labels(labels.codes[rows], labels.classes),
            )
        changes = {
            "method": self.baseline.kind,
            "config": self.baseline.model_dump(exclude={"kind"}),
            "network": standard.record.network.model_copy(update={"dim": censor.dim}),
            "release": censor.release,
            "sensitive": (self.attribute,),
        }
        parts = ModelParts(
            standard.record.model_copy(update=changes), censor, head, standard.training_rows
        )
        return Output({"history": [], "diverged": False}, dump_model(parts))


class EncodeJob(Job):
    """Encodes every row once, for all attacks, and scores the model on the test rows."""

    code = ("evaluation.py", "fairness.py")

    kind: Literal["encode"] = "encode"
    model: TrainJob | BaselineJob = Field(discriminator="kind")

    def label(self) -> str:
        return f"{self.model.label()} encode"

    def run(self, context: Context) -> Output:
        if context.summary(self.model)["diverged"]:
            return Output({"status": "diverged"})
        data, dataset = context.dataset(self.model.data)
        parts = load_parts(partial(context.file, self.model), self.model.label())
        releases = encode_all(parts.censor.to(context.device), data.inputs)
        test, classes = data.rows("test"), len(data.target.classes)
        predictions, target = (
            predict_rows(parts.head, releases, test, self.model.seed),
            data.target.codes[test],
        )
        status = model_status(releases, predictions, target)
        if status == "diverged":
            return Output({"status": status})
        summary = {
            "status": status,
            "accuracy": hit_rate(predictions, target),
            "task_majority": majority_rate(target),
            "test_groups": len(data.independent(test)),
            "fairness": {
                name: fairness_figures(predictions, labels, test, classes)
                for name, labels in data.sensitive.items()
                if name not in dataset.identifying
            },
        }
        tensors = {name: value for name, value in vars(releases).items() if value is not None}
        return Output(summary, {RELEASES_FILE: dump_tensors(tensors)})

    def releases(self, context: Context) -> Releases | None:
        """For the jobs that need this one. A model that diverged has none."""
        if context.summary(self)["status"] == "diverged":
            return None
        return Releases(**context.tensors(self, RELEASES_FILE))
