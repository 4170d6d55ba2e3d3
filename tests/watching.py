"""Watching a training's MLflow run while it trains, and then using its model."""

import json
import shutil

from harness import ROOT, edit_params, mlflow_runs, run, wait_for
from mlflow import MlflowClient

STAGE = "train@health_gender-watched"
_USE_MODEL = """
import json, sys, mlflow, pandas as pd
mlflow.set_tracking_uri(sys.argv[1])
version = mlflow.register_model(f"runs:/{sys.argv[2]}/model", "ours").version
model = mlflow.pyfunc.load_model(f"models:/ours/{version}")
answers = model.predict(pd.read_csv("health.csv").head(5))
print("\\n" + json.dumps([list(answers), len(answers), model.metadata.signature is not None]))
"""


def add_watched_method(root):
    """Makes it the project's only method. Returns the file that lets its training go on."""
    shutil.copy(ROOT / "tests/watched_method.py", root)
    method = {"class": "watched_method.py:Watched", "signal": str(root / "signal")}
    edit_params(root, {"methods.watched": method, "run.methods": ["watched"]})
    return root / "signal"


def watched_run(uri):
    runs = [r for r in mlflow_runs(uri) if r.data.tags.get("method") == "watched"]
    assert len(runs) <= 1
    return runs[0] if runs else None


def losses(uri, model_run):
    return MlflowClient(uri).get_metric_history(model_run.info.run_id, "epoch/task_loss")


def wait_until_it_waits(uri):
    """Returns the run once it is RUNNING with two epochs."""

    def two_epochs():
        found = watched_run(uri)
        return found and found.info.status == "RUNNING" and len(losses(uri, found)) == 2 and found

    return wait_for(two_epochs, "two epochs in MLflow", seconds=300, pause=0.5)


def assert_finished_and_usable(uri, root, run_id, waited_at):
    """The same run has all epochs with their real times, and its model works in a new process."""
    finished = watched_run(uri)
    assert (finished.info.run_id, finished.info.status) == (run_id, "FINISHED")
    assert "error" not in finished.data.tags and "epoch/acc_x40_1" in finished.data.metrics
    times = {point.step: point.timestamp / 1000 for point in losses(uri, finished)}
    assert len(losses(uri, finished)) == 6 and times[2] < waited_at < times[3]
    output = run("python", "-c", _USE_MODEL, uri, run_id, cwd=root)
    columns, rows, has_signature = json.loads(next(s for s in output.splitlines() if s[:2] == "[["))
    assert {"prediction", "z_0", "z_7"} <= set(columns) and rows == 5 and has_signature
    files = MlflowClient(uri).list_logged_model_artifacts(finished.data.tags["model_id"])
    names = {file.path for file in files}
    assert "encoder.safetensors" in names and "training_rows.safetensors" not in names
