"""The job that estimates the least leak that any encoder could have at each accuracy."""

from typing import Any, Literal

from infocensor.data.dataset import Dataset
from infocensor.jobs.base import Context
from infocensor.jobs.measures import MeasureJob
from infocensor.models.release import Release
from infocensor.models.task import hit_rate
from infocensor.models.tilt import LIMIT_STRENGTHS, tilted_releases


class LimitJob(MeasureJob):
    """From the classifier of a `prediction` model, on the test rows."""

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
        return {"limit": points}
