"""The two kinds of report that `fit` stores with a model."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from infocensor.auditing.render import audit_html
from infocensor.fitting.geometry_report import GeometryReport
from infocensor.fitting.report import FitReport
from infocensor.serving.folder import REPORT_FILES
from infocensor.serving.model import Model
from infocensor.support.files import json_bytes

Report = FitReport | GeometryReport


def read_report(document: Mapping[str, Any]) -> Report:
    return (GeometryReport if "mode" in document else FitReport).model_validate(document)


def with_report(model: Model, report: Report) -> Model:
    contents = (
        json_bytes(report.model_dump(mode="json")),
        audit_html(report.audit).encode(),
        report.plot(),
    )
    return replace(model, report_files=dict(zip(REPORT_FILES, contents, strict=True)))


def with_leak(model: Model, leak: str | None) -> Model:
    return replace(model, record=model.record.model_copy(update={"known_leak": leak}))
