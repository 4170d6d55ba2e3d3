"""What MLflow's UI shows of our experiments: their descriptions, a saved view, and links."""

import json
from contextlib import suppress

from mlflow import MlflowClient

from infocensor.report.paper_tables import METHOD_KEY, METRIC_KEY

PREFIX, VIEW, REPORTS = "infocensor/", "methods", "reports"
# Without this, a link opens on MLflow's pages for language models.
WORKFLOW = "workflowType=machine_learning"
_VIEW_TAG, _NOTE_TAG = f"mlflow.sharedViewState.{VIEW}", "mlflow.note.content"
_METRICS = ["accuracy", "attack", "majority", "certified", "attack_whole", "attack_train"]
_METRICS += ["basic_whole", "decensor_whole"]
# The saved view's timestamp, in milliseconds. MLflow changes it when a user edits the view.
_VIEW_DATE = 1_798_329_600_000


def _description(holds_models: bool) -> str:
    """Returns the Markdown that MLflow shows for an experiment of models, or of reports."""
    if not holds_models:
        return (
            "A run for each set of results. Its **Artifacts** hold the tables and figures: start "
            "with `table1.md`, or `index.html` for all of them."
        )
    lines = [
        "This task's models, each with its attacks under it. The view **Methods side by side** "
        "lists the current ones, with the least leak first. Earlier ones have the tag "
        "`current = no`.\n",
        *(f"- `{metric}`: {text}." for metric, text in METRIC_KEY.items()),
        "\nMethods:\n",
        *(f"- `{method}`: {text}." for method, text in METHOD_KEY.items()),
    ]
    return "\n".join(lines)


def experiment_tags(*, with_view: bool) -> dict[str, str]:
    """Returns an experiment's tags: its description, and optionally a view comparing methods."""
    tags = {"mlflow.experimentKind": "custom_model_development", _NOTE_TAG: _description(with_view)}
    columns = [f"metrics.`{metric}`" for metric in _METRICS]
    state = {
        "selectedColumns": [*columns, "tags.`status`", "attributes.`Models`"],
        "searchFilter": "tags.kind = 'model' and tags.current = 'yes'",
        "orderByKey": "metrics.`attack`",
        "orderByAsc": True,
    }
    dates = dict.fromkeys(["createdAt", "updatedAt"], _VIEW_DATE)
    view = {"name": "Methods side by side", **dates, "state": json.dumps(state)}
    if with_view:
        tags[_VIEW_TAG] = json.dumps(view)
    return tags


def _is_users_view(saved: str) -> bool:
    """Returns whether a user has edited this saved view. One with no `state` is not listed."""
    with suppress(ValueError, TypeError, KeyError):
        view = json.loads(saved)
        return "state" in view and view["updatedAt"] != _VIEW_DATE
    return False


def outdated_tags(wanted: dict[str, str], present: dict[str, str]) -> dict[str, str]:
    """Returns the wanted tags that an experiment must be given. A user's edits are kept."""
    outdated = {name: value for name, value in wanted.items() if name not in present}
    saved = present.get(_VIEW_TAG, "")
    if _VIEW_TAG in wanted and saved != wanted[_VIEW_TAG] and not _is_users_view(saved):
        outdated[_VIEW_TAG] = wanted[_VIEW_TAG]
    return outdated


def run_link(base: str, experiment: str, run: str, *, artifacts: bool = False) -> str:
    """Returns the URL of a run, or of its artifacts, in the UI at `base`."""
    tab = "/artifacts" if artifacts else ""
    return f"{base}/#/experiments/{experiment}/runs/{run}{tab}?{WORKFLOW}"


def view_links(client: MlflowClient, base: str) -> dict[str, str]:
    """Returns a URL per experiment: its saved view, or for reports the current one's files."""
    links = {}
    for experiment in client.search_experiments(order_by=["name"]):
        name, experiment_id = experiment.name, experiment.experiment_id
        if _VIEW_TAG in experiment.tags:
            links[name] = (
                f"{base}/#/experiments/{experiment_id}/runs?{WORKFLOW}&viewStateShareKey={VIEW}"
            )
        elif name == PREFIX + REPORTS:
            runs = client.search_runs([experiment_id], "tags.current = 'yes'")
            # The report of `dvc repro` comes before a sweep's, and that before a study's.
            runs.sort(key=lambda run: ("study" in run.data.tags, "page" not in run.data.tags))
            if runs:
                links[name] = run_link(base, experiment_id, runs[0].info.run_id, artifacts=True)
    return links
