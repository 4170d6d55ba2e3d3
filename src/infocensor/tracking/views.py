"""What makes the MLflow UI readable: descriptions, a saved view, and links that open well."""

import json

from mlflow import MlflowClient

from infocensor.report.key import FIGURE_KEY, METHOD_KEY

VIEW, REPORTS = "methods", "reports"
# Without this, a link opens on MLflow's pages for language models.
WORKFLOW = "workflowType=machine_learning"
_VIEW_TAG = f"mlflow.sharedViewState.{VIEW}"
_METRICS = (
    "accuracy",
    "attack_whole",
    "basic_whole",
    "decensor_whole",
    "certified",
    "majority_whole",
)
# The view is the same in every database, and so is the day that it claims, in milliseconds.
_VIEW_DATE = 1_798_329_600_000


def _description(of_models: bool) -> str:
    if not of_models:
        return (
            "A run for each set of results. Its **Artifacts** hold the tables and figures: start "
            "with `table1.md`, or `index.html` for all of them."
        )
    lines = [
        "This task's models, each with its attacks under it. **Views** has them side by side, "
        "and **Override saved view** keeps its columns when you go back or reload.\n",
        *(f"- `{figure}`: {text}." for figure, text in FIGURE_KEY.items()),
        "\nMethods:\n",
        *(f"- `{method}`: {text}." for method, text in METHOD_KEY.items()),
    ]
    return "\n".join(lines)


def experiment_tags(*, with_view: bool) -> dict[str, str]:
    tags = {
        "mlflow.experimentKind": "custom_model_development",
        "mlflow.note.content": _description(with_view),
    }
    state = {
        "selectedColumns": [*(f"metrics.`{own}`" for own in _METRICS), "tags.`status`"],
        "searchFilter": "tags.kind = 'model'",
        "orderByKey": "metrics.`attack_whole`",
        "orderByAsc": True,
    }
    dates = dict.fromkeys(["createdAt", "updatedAt"], _VIEW_DATE)
    view = {"name": "Methods side by side", **dates, "state": json.dumps(state)}
    return tags | {_VIEW_TAG: json.dumps(view)} if with_view else tags


def missing_tags(wanted: dict[str, str], present: dict[str, str]) -> dict[str, str]:
    """What a user has edited stays. A bare view, which the UI does not list, is replaced."""
    bare = {_VIEW_TAG} if '"state"' not in present.get(_VIEW_TAG, "") else set()
    return {k: own for k, own in wanted.items() if k not in present or k in bare}


def run_link(base: str, experiment: str, run: str, *, artifacts: bool = False) -> str:
    return f"{base}/#/experiments/{experiment}/runs/{run}{'/artifacts' * artifacts}?{WORKFLOW}"


def view_links(client: MlflowClient, base: str) -> dict[str, str]:
    """The view in each experiment that has it, and the newest report's files."""
    links = {}
    for found in client.search_experiments(order_by=["name"]):
        own = found.experiment_id
        if _VIEW_TAG in found.tags:
            links[found.name] = (
                f"{base}/#/experiments/{own}/runs?{WORKFLOW}&viewStateShareKey={VIEW}"
            )
        elif found.name == f"infocensor/{REPORTS}":
            runs = [run for run in client.search_runs([own]) if "study" not in run.data.tags]
            if runs:
                links[found.name] = run_link(base, own, runs[0].info.run_id, artifacts=True)
    return links
