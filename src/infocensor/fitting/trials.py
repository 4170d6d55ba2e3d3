"""Training one candidate model and measuring it, without touching the test rows."""

import copy
import math
from dataclasses import dataclass
from statistics import mean
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from infocensor.attacks.releases import Releases
from infocensor.auditing.attackers import Attackers
from infocensor.auditing.holdout import STOP_SHARE, one_per_group, stratified_parts
from infocensor.auditing.scoring import Judge
from infocensor.certificate import certify
from infocensor.data.dataset import AttackRows, Dataset, Labels
from infocensor.evaluation import encode_all, hit_rate, majority_rate, model_status, predict_rows
from infocensor.fitting.search import Trial
from infocensor.models.methods import METHODS
from infocensor.models.methods.base import Method
from infocensor.models.networks import Mlp
from infocensor.models.spec import Spec
from infocensor.runtime import default_device
from infocensor.training import Schedule, build_method, train_epochs

# Accuracy is averaged over this many releases, so that noise does not steer the search.
RELEASES = 16
CONFIDENCE = 0.95


def mean_accuracy(method: Method[Any], releases: Releases, target: Tensor, rows: Tensor) -> float:
    repeats = RELEASES if method.censor.stochastic else 1
    return mean(
        hit_rate(predict_rows(method.head, releases, rows, r), target[rows]) for r in range(repeats)
    )


@dataclass(frozen=True)
class Bench:
    data: Dataset
    groups: NDArray[np.intp]
    network: Mlp
    schedule: Schedule
    seed: int

    def train(self, name: str, config: Spec) -> Method[Any]:
        """The undefended model keeps its best epoch, so that overfitting cannot lower the bar."""
        data = self.data.to(default_device())
        method = build_method(name, config, self.network, self.schedule, data, self.seed)
        rows, validation = data.rows("train"), data.rows("validation")
        best, lowest = None, math.inf
        for metrics in train_epochs(
            method, data, self.schedule, rows=rows, validation=validation, seed=self.seed
        ):
            if not METHODS[name].uses_sensitive and metrics["validation_loss"] < lowest:
                best, lowest = copy.deepcopy(method.state_dict()), metrics["validation_loss"]
        if best is not None:
            method.load_state_dict(best)
        return method.cpu().eval()

    def measure(self, method: Method[Any], strength: float) -> Trial:
        releases, rows = encode_all(method.censor, self.data.inputs), self.data.rows("validation")
        target = self.data.target.codes
        status = model_status(releases, predict_rows(method.head, releases, rows, 0), target[rows])
        if status == "diverged":
            return Trial(strength=strength, status=status)
        attributes = list(self.data.sensitive.values())
        leaks, bounds = zip(
            *(self._leak(releases, labels, rows) for labels in attributes), strict=True
        )
        return Trial(
            strength=strength,
            status=status,
            accuracy=mean_accuracy(method, releases, target, rows),
            leak=mean(leaks),
            leak_bound=mean(bounds),
            excess=max(b - majority_rate(a.codes) for b, a in zip(bounds, attributes, strict=True)),
        )

    def _leak(self, releases: Releases, labels: Labels, rows: Tensor) -> tuple[float, float]:
        """An estimate of the best attacker's accuracy, and a bound above it."""
        rng = np.random.default_rng(self.seed)
        single = one_per_group(rows, self.groups, rng)
        if releases.scale is not None and len(labels.codes[single].unique()) > 1:
            found = certify(
                releases.mean[single], releases.scale[single], labels.codes[single], max_rows=10_000
            )
            return found.estimate, found.upper_bound
        known = self.data.rows("train").numpy()
        stop, fit = stratified_parts(known, labels.codes.numpy(), self.groups, [STOP_SHARE], rng)
        split = AttackRows(fit, stop, rows)
        attack = Judge(labels, split, self.groups, CONFIDENCE).best(
            Attackers(labels, split, self.seed).quick(releases)
        )
        return attack.accuracy, attack.high
