"""The jobs that describe a representation: its certificate, the limit, and the paper's figures."""

from abc import abstractmethod
from dataclasses import asdict
from typing import Any, ClassVar, Literal, get_args

import numpy as np
import torch

from infocensor.data.dataset import Dataset
from infocensor.jobs.attacks import dataset_evaluator
from infocensor.jobs.base import Context, Job, Output
from infocensor.jobs.encoding import EncodeJob
from infocensor.leakage.certificate import Metric
from infocensor.leakage.information import largest_disparity, monte_carlo_information
from infocensor.models.release import GaussianRelease, Release
from infocensor.models.task import hit_rate, majority_rate
from infocensor.models.tilt import LIMIT_STRENGTHS, tilted_releases
from infocensor.support.randomness import seeded

NEIGHBOURS = 15


class MeasureJob(Job):
    """Measures something of a model's releases. A model that diverged gives nothing."""

    subject: ClassVar[str]

    encoding: EncodeJob
    attribute: str

    def label(self) -> str:
        return f"{self.encoding.model.label()} {self.subject} for {self.attribute}"

    def run(self, context: Context) -> Output:
        if (releases := self.encoding.releases(context)) is None:
            return Output({})
        data, _ = context.dataset(self.encoding.model.data)
        with seeded("measure", self.encoding.model.seed):
            return Output(self.measure(releases, data, context))

    @abstractmethod
    def measure(self, releases: Release, data: Dataset, context: Context) -> dict[str, Any]: ...


class InformationJob(MeasureJob):
    """Estimates I(z;s), on the test rows of the `whole` split's attacks."""

    subject = "I(z;s)"

    kind: Literal["information"] = "information"
    draws: int

    def measure(self, releases: Release, data: Dataset, context: Context) -> dict[str, Any]:
        assert isinstance(releases, GaussianRelease)
        rows = data.attack_rows("whole").test
        return monte_carlo_information(
            releases.mean[rows],
            releases.scale[rows],
            data.sensitive[self.attribute].codes[rows],
            draws=self.draws,
            seed=self.encoding.model.seed,
        )._asdict()


class DisparityJob(MeasureJob):
    """Measures the largest disparity, on the predictions that give the accuracy and I(ŷ;s)."""

    subject = "disparity"

    kind: Literal["disparity"] = "disparity"

    def measure(self, releases: Release, data: Dataset, context: Context) -> dict[str, Any]:
        model, test = self.encoding.model, data.rows("test")
        trained = model.model(context)
        predictions = trained.task.predict(trained.head, releases, test, model.seed)
        largest, bound = largest_disparity(predictions, data.sensitive[self.attribute].codes[test])
        return {"largest_disparity": largest, "disparity_bound": bound}


class ProjectionJob(MeasureJob):
    """t-SNE of one release of each of some test rows, and how well its clusters follow labels."""

    subject = "t-SNE"

    kind: Literal["projection"] = "projection"
    points: int

    def measure(self, releases: Release, data: Dataset, context: Context) -> dict[str, Any]:
        # Every worker imports this module, and few need these.
        from sklearn.manifold import TSNE
        from sklearn.neighbors import NearestNeighbors

        test = data.rows("test")
        rows = test[torch.randperm(len(test))[: self.points]]
        released = releases.draw(rows).double().numpy()
        if len(rows) <= NEIGHBOURS or not released.std(0).any():
            return {}
        start: Any = "pca" if released.shape[1] > 1 else "random"
        tsne = TSNE(perplexity=min(30, len(rows) / 3), init=start, random_state=0)
        plane = tsne.fit_transform(released).astype(float)
        nearest = NearestNeighbors(n_neighbors=NEIGHBOURS).fit(plane).kneighbors()[1]
        x, y = ((plane - plane.min(0)) / np.ptp(plane, axis=0).max()).round(4).T
        summary: dict[str, Any] = {"x": x.tolist(), "y": y.tolist()}
        for name, labels in (("attribute", data.sensitive[self.attribute]), ("label", data.target)):
            codes = labels.codes[rows]
            summary[name] = [labels.classes[code] for code in codes.tolist()]
            summary[f"{name}_code"] = codes.tolist()
            summary[f"{name}_neighbours"] = hit_rate(codes[nearest].mode(1).values, codes)
            summary[f"{name}_majority"] = majority_rate(codes)
        return summary


class HistogramJob(MeasureJob):
    """A histogram of the test rows' released values, without the outer 0.05% on each side."""

    subject = "histogram"

    kind: Literal["histogram"] = "histogram"
    bins: int

    def measure(self, releases: Release, data: Dataset, context: Context) -> dict[str, Any]:
        elements = releases.draw(data.rows("test")).double().numpy().ravel()
        low, high = np.quantile(elements, [0.0005, 0.9995]).tolist()
        counts, edges = np.histogram(elements, self.bins, (low, high))
        return {
            "value": ((edges[1:] + edges[:-1]) / 2).tolist(),
            "density": (counts / len(elements) / np.diff(edges)).tolist(),
            "low": low,
            "high": high,
        }


class LimitJob(MeasureJob):
    """Estimates the privacy-utility frontier from a `prediction` model, on the test rows."""

    subject = "limit"

    kind: Literal["limit"] = "limit"

    def measure(self, releases: Release, data: Dataset, context: Context) -> dict[str, Any]:
        job, test, points = self.encoding.model, data.rows("test"), []
        classifier, labels = job.model(context).censor.backbone, data.sensitive[self.attribute]
        release = tilted_releases(classifier, data.hiding(job.sensitive), job.seed, ["accuracy"])
        for lambda_ in LIMIT_STRENGTHS:
            sent = release(lambda_)
            bound = sent.certify(labels, data.independent(test))
            accuracy = hit_rate(sent.mean[test].argmax(1), data.target.codes[test])
            point = {"lambda": lambda_, "accuracy": accuracy}
            points.append(point | {"attack": bound.estimate, "certified": bound.upper_bound})
        return {"limit": points, "people": len(data.independent(test))}


class CertifyJob(MeasureJob):
    """Bounds any attack, from the test rows, which play no part in training or tuning."""

    subject = "certificate"

    kind: Literal["certify"] = "certify"
    confidence: float
    draws: int

    def measure(self, releases: Release, data: Dataset, context: Context) -> dict[str, Any]:
        rows = data.sensitive[self.attribute], data.independent(data.rows("test"))
        seed = self.encoding.model.seed
        asked: dict[str, Any] = {"confidence": self.confidence, "draws": self.draws, "seed": seed}
        plain, balanced = (releases.certify(*rows, metric=m, **asked) for m in get_args(Metric))
        summary = asdict(plain) | {"balanced": asdict(balanced)}
        attack_rows = data.attack_rows("train")
        aggregator = dataset_evaluator(data, self.attribute, attack_rows, seed).aggregator
        if aggregator.pools and not aggregator.no_certificate(releases):
            summary["pooled"] = asdict(aggregator.certify(releases, data.rows("test"), **asked))
        return summary
