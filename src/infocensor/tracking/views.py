"""A saved view of the MLflow UI, in which a task's methods stand side by side."""

import json

from mlflow import MlflowClient

VIEW = "methods"
_VIEW_TAG = f"mlflow.sharedViewState.{VIEW}"
_METRICS = (
    "accuracy",
    "attack_whole",
    "basic_whole",
    "decensor_whole",
    "certified",
    "majority_whole",
)


def experiment_tags(*, with_view: bool) -> dict[str, str]:
    # Without this tag the UI opens on its pages for language models.
    tags = {"mlflow.experimentKind": "custom_model_development"}
    view = {
        "selectedColumns": [*(f"metrics.`{name}`" for name in _METRICS), "tags.`status`"],
        "searchFilter": "tags.kind = 'model'",
        "orderByKey": "metrics.`attack_whole`",
        "orderByAsc": True,
    }
    return tags | {_VIEW_TAG: json.dumps(view)} if with_view else tags


def view_links(client: MlflowClient, base: str) -> dict[str, str]:
    """The view's address in each experiment that has it."""
    query = f"workflowType=machine_learning&viewStateShareKey={VIEW}"
    return {
        experiment.name: f"{base}/#/experiments/{experiment.experiment_id}/runs?{query}"
        for experiment in client.search_experiments(order_by=["name"])
        if _VIEW_TAG in experiment.tags
    }
