"""Jobs as JSON, for another process or machine."""

from functools import cache
from typing import Annotated, Any

from pydantic import Field, TypeAdapter

from infocensor.jobs.attacks import AuxiliaryJob, ClassicalJob, GridJob
from infocensor.jobs.base import Job
from infocensor.jobs.encoding import EncodeJob
from infocensor.jobs.measures import (
    CertifyJob,
    DisparityJob,
    HistogramJob,
    InformationJob,
    LimitJob,
    ProjectionJob,
)
from infocensor.jobs.shards import ShardJob
from infocensor.jobs.training import TrainJob

_AnyJob = (
    (TrainJob | EncodeJob | ShardJob)
    | (AuxiliaryJob | GridJob | ClassicalJob | CertifyJob)
    | (InformationJob | DisparityJob | ProjectionJob | HistogramJob | LimitJob)
)


@cache
def _adapter() -> TypeAdapter[Job]:
    return TypeAdapter(Annotated[_AnyJob, Field(discriminator="kind")])


def parse_job(description: dict[str, Any]) -> Job:
    """Rebuilds a job from its JSON description, as the class that its `kind` names."""
    return _adapter().validate_python(description)
