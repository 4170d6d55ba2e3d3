"""Training one candidate model and measuring it, without touching the test rows."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import mean
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError
from torch import Tensor

from infocensor.attacks.lineup import Attackers
from infocensor.attacks.scoring import Judge, auditable_joint, majority_for
from infocensor.auditing.options import Options
from infocensor.data.dataset import AttackRows, Dataset
from infocensor.data.membership import row_digests
from infocensor.data.splits import STOP_SHARE, one_per_group, stratified_parts
from infocensor.fitting.search import Trial
from infocensor.leakage.certificate import Metric
from infocensor.models.methods import METHODS
from infocensor.models.methods.base import Method
from infocensor.models.methods.prediction import ClassMethod, PredictionConfig
from infocensor.models.methods.standard import Standard, StandardConfig
from infocensor.models.networks.base import Architecture
from infocensor.models.recipe import config_at
from infocensor.models.release import Release, encode_all
from infocensor.models.tilt import tilted_releases
from infocensor.serving.model import Model
from infocensor.support.errors import explain
from infocensor.support.processes import side_by_side
from infocensor.support.runtime import default_device
from infocensor.support.spec import Spec
from infocensor.tables.labels import Labels
from infocensor.training.evaluation import model_status, predict_rows
from infocensor.training.trainer import Schedule, build_method, diverged, finish, train_epochs

# Accuracy is averaged over this many releases, so that noise does not steer the search.
RELEASES = 16
CONFIDENCE = 0.95
# About this many steps, each with its weight decay. Fewer would not let a defence learn.
SCHEDULES = ((2500, 5e-4), (600, 5e-3), (200, 2e-2))
MIN_EPOCHS, MAX_EPOCHS = 3, 200
LOSS_TIE = 0.01


def mean_accuracy(
    method: Method[Any] | Model, releases: Release, target: Tensor, rows: Tensor
) -> float:
    # A share of neighbours is already a mean of ten for each row.
    repeats = RELEASES if releases.noisy and method.task.keeps != "geometry" else 1
    return mean(
        method.task.score(predict_rows(method.head, releases, rows, r, method.task), target[rows])
        for r in range(repeats)
    )


@dataclass(frozen=True)
class Bench:
    data: Dataset
    groups: NDArray[np.intp]
    network: Architecture
    seed: int
    schedule: Schedule = field(default_factory=Schedule)
    options: Options = field(default_factory=Options)
    trained: dict[Any, tuple[Method[Any], float]] = field(default_factory=dict, init=False)
    # By their labels' hash. What they learn of the raw inputs serves every trial.
    attackers: dict[bytes, Attackers] = field(default_factory=dict, init=False)

    def train(self, name: str | type[Method[Any]], config: Spec) -> tuple[Method[Any], float]:
        """The trained method, and its validation loss. Each is trained once."""
        kind = METHODS[name] if isinstance(name, str) else name
        if (key := (kind, config.model_dump_json())) in self.trained:
            return self.trained[key]
        data = self.data.remembered("placed", lambda: self.data.to(default_device()))
        loss, schedule, start = math.nan, self.schedule, None
        if base := kind.base(config):
            first, _ = self.train(base, METHODS[base].Config())
            start = first.censor, first.head
        rows, validation = data.rows("train"), data.rows("validation")
        if data.keeps == "geometry":
            validation = validation[:0]
        if issubclass(kind, ClassMethod):
            # Each member of a committee learns from two thirds of a batch.
            schedule = schedule.model_copy(update={"batch_size": schedule.batch_size * 3 // 2})
            # Until it is calibrated, its validation loss is slow to get and says nothing.
            validation = validation[:0]
        method = build_method(kind, config, self.network, schedule, data, self.seed, start)
        if (start is None or kind.trains_further) and method.has_steps:
            *_, last = train_epochs(
                method, data, schedule, rows=rows, validation=validation, seed=self.seed
            )
            loss = math.inf if diverged([last]) else last.get("validation_loss", math.nan)
        self.trained[key] = finish(method, self.data, self.seed), loss
        return self.trained[key]

    def at_strength(
        self,
        kind: type[Method[Any]],
        strength: float,
        recipe: str = "default",
        changes: Mapping[str, Any] = {},
    ) -> Method[Any]:
        """Of `changes`, each applies if the method has that key."""
        try:
            config = config_at(kind, recipe, strength, self.metrics)
            own = {key: value for key, value in changes.items() if key in type(config).model_fields}
            return self.train(kind, config.model_copy(update=own))[0]
        except ValidationError as error:
            raise explain(error, f"{kind.__name__.lower()} at strength {strength:g}") from None

    @property
    def metrics(self) -> tuple[Metric, ...]:
        """The first is the one to minimise. A budget must hold in each."""
        return self.options.metrics[: 1 if self.options.budget is None else None]

    def tuned(self, epochs: int | None) -> tuple["Bench", Method[Any]]:
        """The bench with the schedule that suits an undefended model best, and that model.

        Small or wide tables overfit within a few epochs. That would lower the accuracy that a
        defence is held to, and memorised rows would hide nothing about new ones.
        """
        per_epoch = max(1, len(self.data.rows("train")) // self.schedule.batch_size)
        benches = []
        for steps, decay in SCHEDULES:
            usual = min(max(round(steps / per_epoch), MIN_EPOCHS), MAX_EPOCHS)
            schedule = Schedule(epochs=epochs or usual, weight_decay=decay)
            benches.append(replace(self, schedule=schedule))
        trained = side_by_side(
            [partial(own.train, "standard", StandardConfig()) for own in benches]
        )
        tried = [(bench, *own) for bench, own in zip(benches, trained, strict=True)]
        lowest = min(loss for _, _, loss in tried)
        # Defences need steps to learn their noise, so a near tie goes to the longer schedule.
        bench, method, loss = next(own for own in tried if own[2] <= lowest + LOSS_TIE)
        bench.trained[Standard, StandardConfig().model_dump_json()] = method, loss
        return bench, method

    def tilted(self) -> Callable[[float], Trial]:
        """What `tilted` gives at any strength, from one pass of its classifier over the rows."""
        committee, _ = self.train("prediction", PredictionConfig())
        release = tilted_releases(committee.censor.backbone, self.data, self.seed, self.metrics)
        return lambda strength: self._trial(committee, release(strength), strength)

    def measure_inputs(self) -> Trial:
        """With no target: the embedding as it is."""
        return self._trial(self.at_strength(METHODS["standard"], 0), Release(self.data.inputs), 0)

    def measure(self, method: Method[Any], strength: float) -> Trial:
        return self._trial(method, encode_all(method.censor, self.data.inputs), strength)

    def _trial(self, method: Method[Any], releases: Release, strength: float) -> Trial:
        rows, task = self.data.rows("validation"), method.task
        target = task.truth(self.data.inputs, self.data.target.codes)
        predictions = predict_rows(method.head, releases, rows, 0, task)
        status = model_status(releases, predictions, target[rows], task)
        if status == "diverged":
            return Trial(strength=strength, status=status)
        attributes = list(self.data.sensitive.values())
        if (joint := auditable_joint(attributes)) is not None:
            attributes.append(joint)
        bent = method.has_steps and method.uses_sensitive and method.trains_further
        found = np.array(
            [self._leaks(releases, labels, rows, self.metrics, bent) for labels in attributes]
        )
        leaks, bounds, baselines = found.T
        return Trial(
            strength=strength,
            status=status,
            accuracy=mean_accuracy(method, releases, target, rows),
            leak=leaks[0].mean(),
            leak_bound=bounds[0].mean(),
            blind=baselines[0].mean(),
            excess=(bounds - baselines).max(),
        )

    def _leaks(
        self,
        releases: Release,
        labels: Labels,
        rows: Tensor,
        metrics: tuple[Metric, ...],
        bent: bool,
    ) -> list[tuple[float, float, float]]:
        """By metric: an estimate of the best attack, a bound above it, and a blind guess."""
        rng, classes = np.random.default_rng(self.seed), len(labels.classes)
        single = one_per_group(rows, self.groups, rng)
        if not releases.no_certificate and len(labels.codes[single].unique()) > 1:
            rows, asked = single, {"releases": self.options.releases, "max_rows": 10_000}
            bounds = [releases.certify(labels, rows, metric=metric, **asked) for metric in metrics]
            found = [(bound.estimate, bound.upper_bound) for bound in bounds if bound]
        else:
            known, codes = self.data.rows("train").numpy(), labels.codes.numpy()
            stop, fit = stratified_parts(known, codes, self.groups, [STOP_SHARE], rng)
            split = AttackRows(fit, stop, rows)
            judge = Judge(labels, split, self.groups, CONFIDENCE)
            attackers = Attackers(labels, split, self.seed, raw=self.data.inputs)
            if self.data.keeps == "geometry":
                attackers = self.attackers.setdefault(row_digests(labels.codes[None])[0], attackers)
                # The stop rows trained the encoder and would choose badly, so every attack counts.
                tried = [{n: g} for n, g in attackers.searching(releases, bent=bent).items()]
            else:
                tried = [attackers.quick(releases)]
            attacks = [
                max((judge.best(own, metric) for own in tried), key=lambda attack: attack.accuracy)
                for metric in metrics
            ]
            found = [(attack.accuracy, attack.high) for attack in attacks]
        blind = {"accuracy": majority_for(labels, rows), "balanced": 1 / classes}
        return [(*pair, blind[metric]) for pair, metric in zip(found, metrics, strict=True)]
