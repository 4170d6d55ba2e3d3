"""The job that runs a trained encoder over its dataset, and scores it."""

from typing import Any, Literal

import numpy as np
import torch

from infocensor.data.dataset import Dataset
from infocensor.evaluation.evaluator import Evaluator, search_rows
from infocensor.jobs.base import Context, Job, Output, network_resource
from infocensor.jobs.training import TrainJob
from infocensor.models.networks import Mlp
from infocensor.models.release import Release
from infocensor.models.task import majority_rate
from infocensor.serving.model import Model
from infocensor.serving.noise import trial_noise
from infocensor.support.estimates import tally
from infocensor.support.randomness import seeded
from infocensor.support.resources import Resource
from infocensor.training.trainer import dump_tensors

RELEASES_FILE = "releases.safetensors"
# The validation attack learns from at most this many training rows.
KNOWN_ROWS = 6000


def _validation_attack(releases: Release, data: Dataset, attribute: str, seed: int) -> float:
    """Returns a light attack's accuracy on the validation rows, and at least the baseline."""
    labels, rng = data.sensitive[attribute], np.random.default_rng(seed)
    known = rng.permutation(data.rows("train").numpy())[:KNOWN_ROWS]
    rows = search_rows(data, labels, known, rng)
    evaluator = Evaluator(labels, rows, data.people(), seed)
    attack = evaluator.aggregator.by_row.headline(evaluator.attack("tuning", releases))
    return max(majority_rate(labels.codes[rows.test]), attack.accuracy)


class EncodeJob(Job):
    """Encodes every row once, for all attacks."""

    scratch = True
    kind: Literal["encode"] = "encode"
    model: TrainJob
    # A search's trial is scored on the validation rows alone, and keeps no releases.
    trial: bool = False

    def label(self) -> str:
        return f"{self.model.label()} {'validate' if self.trial else 'encode'}"

    def resource(self) -> Resource:
        # One pass through an MLP takes less time than moving the rows to a GPU.
        return (
            "cpu" if isinstance(self.model.network, Mlp) else network_resource(self.model.network)
        )

    def _scored(
        self, model: Model, releases: Release, data: Dataset, role: str
    ) -> tuple[dict[str, Any], torch.Tensor]:
        """Returns the status and task metrics on the rows of a role, and its predictions."""
        rows, task = data.rows(role), model.task
        predictions = task.predict(model.head, releases, rows, self.model.seed)
        truth = task.truth(data.inputs[rows], data.target.codes[rows])
        found: dict[str, Any] = {"status": task.status(releases, predictions, truth)}
        if found["status"] != "diverged":
            found["accuracy"] = task.score(predictions, truth)
            found["task_majority"] = task.baseline_score(truth)
        if found["status"] != "diverged" and data.keeps == "classes":
            found["tally"] = tally((predictions == truth).numpy(), data.people()[rows.numpy()])
        return found, predictions

    def _validation(self, model: Model, releases: Release, data: Dataset) -> dict[str, Any]:
        found, _ = self._scored(model, releases, data, "validation")
        names = () if found["status"] == "diverged" else self.model.sensitive or data.sensitive
        with seeded("validation", seed := self.model.seed):
            attacks = {name: _validation_attack(releases, data, name, seed) for name in names}
        figures = {"validation_accuracy": found.get("accuracy"), "validation_attacks": attacks}
        return figures | {"status": found["status"]}

    def run(self, context: Context) -> Output:
        data, dataset = context.dataset(self.model.data)
        summary: dict[str, Any] = {"status": "diverged", "keeps": data.keeps}
        if context.summary(self.model)["diverged"]:
            return Output(summary)
        model = self.model.model(context)
        model.censor.to(context.device)
        releases = model.sent(data.inputs, trial_noise(self.model.seed), contents=data.contents)
        if len(data.rows("validation")):
            summary |= self._validation(model, releases, data)
        if self.trial:
            return Output(summary)
        found, predictions = self._scored(model, releases, data, "test")
        if (summary := summary | found)["status"] == "diverged":
            return Output(summary)
        summary["test_groups"] = len(data.independent(test := data.rows("test")))
        summary["fairness"] = {
            name: model.task.fairness(predictions, labels, test)
            for name, labels in data.sensitive.items()
            if name not in dataset.identifying
        }
        return Output(summary, {RELEASES_FILE: dump_tensors(releases.tensors())})

    def releases(self, context: Context) -> Release | None:
        """Returns the stored releases of every row, or None if the model diverged."""
        if context.summary(self)["status"] == "diverged":
            return None
        return self.model.release(**context.tensors(self, RELEASES_FILE))
