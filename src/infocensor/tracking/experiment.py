"""One MLflow experiment, and the writing of its runs. Writing a run again makes no duplicate."""

import json
import tempfile
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import (
    Dataset,
    DatasetInput,
    InputTag,
    LoggedModelOutput,
    Metric,
    Param,
    Run,
    RunTag,
    ViewType,
)

from infocensor.support.files import write_files
from infocensor.tracking.runs import RunContent
from infocensor.tracking.views import PREFIX, REPORTS, experiment_tags, outdated_tags

IDENTITY_TAG, MODEL_TAG = "infocensor.id", "model_id"
# These tags follow the results. Any other is written once, so that a user's edits stay.
_UPDATED_TAGS = ("mlflow.parentRunId", "base_run")
# These are added to a run that lacks them. Its commit and the like stay as they were first logged.
_ADDED_TAGS = ("current", "mlflow.note.content", "best", "chosen")


class Experiment:
    """The experiment `infocensor/<name>`, which is created or restored if necessary."""

    def __init__(self, client: MlflowClient, name: str, artifacts: str | None) -> None:
        self.client = client
        existing = client.get_experiment_by_name(PREFIX + name)
        tags = experiment_tags(with_view=name != REPORTS)
        if existing is None:
            self.id = client.create_experiment(PREFIX + name, artifacts, tags)
        else:
            self.id = existing.experiment_id
            if existing.lifecycle_stage == "deleted":
                client.restore_experiment(self.id)
            for pair in outdated_tags(tags, existing.tags).items():
                client.set_experiment_tag(self.id, *pair)
        page = client.search_runs([self.id], run_view_type=ViewType.ALL)
        runs = list(page)
        while page.token:
            page = client.search_runs([self.id], run_view_type=ViewType.ALL, page_token=page.token)
            runs += page
        self._deleted = {run.info.run_id for run in runs if run.info.lifecycle_stage == "deleted"}
        self._statuses = {run.info.run_id: run.info.status for run in runs}
        # Of two runs with one identity, the one that is not deleted counts.
        runs.sort(key=lambda run: run.info.run_id not in self._deleted)
        self.runs = {r.data.tags[IDENTITY_TAG]: r for r in runs if IDENTITY_TAG in r.data.tags}
        # The last epoch that this process has logged of each unfinished run.
        self._logged_steps: dict[str, int] = {}

    def status(self, run: Run) -> str:
        """Returns MLflow's status of the run, or DELETED."""
        return "DELETED" if run.info.run_id in self._deleted else self._statuses[run.info.run_id]

    def _existing(self, identity: str) -> Run | None:
        """Returns the run with this identity, and restores it if it was deleted."""
        run = self.runs.get(identity)
        if run and run.info.run_id in self._deleted:
            self.client.restore_run(run.info.run_id)
            self._deleted.remove(run.info.run_id)
        return run

    def _create(self, identity: str, content: RunContent) -> Run:
        tags = content.tags | {IDENTITY_TAG: identity}
        run = self.client.create_run(self.id, int(content.started * 1000), tags, content.name)
        self.runs[identity], self._statuses[run.info.run_id] = run, "RUNNING"
        return run

    def tag(self, run: Run, tags: dict[str, str]) -> None:
        """Sets those of the tags that the run does not have already."""
        if new := {name: value for name, value in tags.items() if run.data.tags.get(name) != value}:
            self.client.log_batch(run.info.run_id, tags=[RunTag(*pair) for pair in new.items()])
            run.data.tags.update(new)

    def _log_values(self, run: Run, content: RunContent) -> None:
        """Logs the parameters, the dataset, and the metrics that this process has not logged."""
        run_id = run.info.run_id
        last_step = self._logged_steps.get(run_id, -1)
        # A point has a fixed timestamp, so logging it again changes nothing.
        points = [Metric(*point) for point in content.points() if point.step > last_step]
        params = [Param(*pair) for pair in content.params.items()] if last_step < 0 else []
        self.client.log_batch(run_id, points, params)
        if last_step < 0:
            self._log_dataset(run, content)
        self._logged_steps[run_id] = max([last_step, 0, *(point.step for point in points)])

    def _log_dataset(self, run: Run, content: RunContent) -> None:
        if data := content.dataset:
            source = json.dumps({"uri": f"data/processed/{data.name}.parquet"})
            profile = json.dumps({"num_rows": data.rows, "sha256": data.sha256})
            dataset = Dataset(data.name, data.sha256[:32], "local", source, profile=profile)
            context = InputTag("mlflow.data.context", "training")
            self.client.log_inputs(run.info.run_id, [DatasetInput(dataset, [context])])

    def _set_status(self, run: Run, status: str, error: str = "", ended: int | None = None) -> None:
        if error:
            self.tag(run, {"error": error})
        elif run.data.tags.pop("error", None):
            self.client.delete_tag(run.info.run_id, "error")
        if status != "RUNNING":
            self.client.set_terminated(run.info.run_id, status, ended)
        elif self.status(run) != status:
            self.client.update_run(run.info.run_id, status)
        self._statuses[run.info.run_id] = status

    def log_unfinished(self, content: RunContent, status: str, error: str = "") -> Run:
        """Logs a training that has no result yet. If it resumes, it goes on in the same run."""
        assert content.live_identity
        run = self._existing(content.live_identity) or self._create(content.live_identity, content)
        self._log_values(run, content)
        self._set_status(run, status, error)
        return run

    def stop(self, run: Run, reason: str) -> None:
        """Marks a run as KILLED."""
        self._set_status(run, "KILLED", reason)
        self.tag(run, {"current": "no"})

    def log_finished(self, content: RunContent) -> Run:
        """Returns the finished run with this content, and logs or completes it if necessary."""
        if content.live_identity in self.runs:
            # The same model may have been trained before. The run that was just watched wins.
            if earlier := self.runs.get(content.identity):
                self._retire(earlier)
            self.runs[content.identity] = self.runs.pop(content.live_identity)
        run = self._existing(content.identity) or self._create(content.identity, content)
        tags = {name: content.tags[name] for name in _UPDATED_TAGS if name in content.tags}
        if "device" in content.tags and "device" not in run.data.tags:
            # An earlier version logged this run, with fewer tags and a shorter name.
            tags = content.tags | run.data.tags | tags | {"mlflow.runName": content.name}
            self._log_dataset(run, content)
        for name in _ADDED_TAGS:
            if name in content.tags and name not in run.data.tags:
                tags[name] = content.tags[name]
        if content.tags["kind"] == "model":
            # It may have been logged first as another model's base.
            tags["kind"] = "model"
        self.tag(run, tags | {IDENTITY_TAG: content.identity})
        if self.status(run) != "FINISHED":
            self.tag(run, {"current": content.tags["current"]})
            self._log_values(run, content)
            self._set_status(run, "FINISHED", ended=int(content.ended * 1000))
        return run

    def _retire(self, run: Run) -> None:
        """Takes a run's identity away, and with it its place in the comparison."""
        if self.status(run) != "DELETED":
            self.tag(run, {"current": "no"})
            self.client.delete_tag(run.info.run_id, IDENTITY_TAG)

    def log_files(self, run: Run, files: dict[str, bytes]) -> None:
        """Uploads files as the run's artifacts."""
        with tempfile.TemporaryDirectory() as folder:
            write_files(Path(folder), files)
            self.client.log_artifacts(run.info.run_id, folder)

    def log_model(self, run: Run, content: RunContent, files: dict[str, bytes]) -> None:
        """Logs a model's files as an MLflow model, at `runs:/<run>/model`."""
        # These are slow to import.
        from mlflow.models import Model as Metadata

        from infocensor.tracking.packaging import save_model

        run_id = run.info.run_id
        tags = {name: run.data.tags[name] for name in ("task", "method", "seed", "job")}
        tags |= {k: v for k, v in run.data.tags.items() if k.startswith("mlflow.source.git")}
        logged = self.client.create_logged_model(self.id, "model", run_id, tags, content.params)
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, "model")
            save_model(files, folder, Metadata(run_id=run_id, model_id=logged.model_id))
            self.client.log_model_artifacts(logged.model_id, str(folder))
        self.client.finalize_logged_model(logged.model_id, "READY")
        self.client.log_outputs(run_id, [LoggedModelOutput(logged.model_id, step=0)])
        self.tag(run, {MODEL_TAG: logged.model_id})

    def add_to_model(self, run: Run, files: dict[str, bytes]) -> None:
        """Adds files to the run's MLflow model."""
        with tempfile.TemporaryDirectory() as folder:
            write_files(Path(folder), files)
            self.client.log_model_artifacts(run.data.tags[MODEL_TAG], folder)
