"""A project folder: where its parameters, outputs and caches lie."""

import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from infocensor.project.provenance import origin
from infocensor.support.errors import InputError
from infocensor.support.settings import read_yaml

if TYPE_CHECKING:
    from infocensor.jobs.store import Store
    from infocensor.project.params import Params
    from infocensor.tracking.mirror import Mirror


@dataclass(frozen=True)
class Project:
    """The paths, parameters, job store and MLflow mirror of the project at `root`."""

    root: Path

    @classmethod
    def find(cls, start: Path) -> "Project":
        """Returns the project in the nearest folder, from `start` upwards, with a params.yaml."""
        for folder in (start.resolve(), *start.resolve().parents):
            if (folder / "params.yaml").is_file():
                return cls(folder)
        raise InputError(
            f"{start} is not in a project: it has no params.yaml. Run `infocensor init DIR`."
        )

    @property
    def params_file(self) -> Path:
        return self.root / "params.yaml"

    @cached_property
    def params(self) -> "Params":
        """The validated params.yaml, which is read once."""
        from infocensor.project.params import parse_params  # Imports torch.

        return parse_params(read_yaml(self.params_file), "params.yaml", self.root)

    @property
    def home(self) -> Path:
        """The folder that holds the caches and MLflow's database.

        It is `root`, except in DVC's temporary copy for an experiment, which shares them with the
        original project.
        """
        parts = self.root.parts
        for at in range(len(parts) - 3):
            if parts[at : at + 3] == (".dvc", "tmp", "exps"):
                return Path(*parts[:at])
        return self.root

    @property
    def state(self) -> Path:
        """The folder for this machine's caches and locks."""
        return self.home / ".infocensor"

    @cached_property
    def store(self) -> "Store":
        """The job cache: `compute.store`, or by default a folder in `state`."""
        from infocensor.jobs.store import Store

        url = self.params.compute.store or str(self.state / "store")
        return Store(url if "://" in url else str(self.home / Path(url).expanduser()))

    @cached_property
    def mirror(self) -> "Mirror":
        """The MLflow mirror, at the configured tracking URI or in the project's own database."""
        from infocensor.tracking.mirror import Mirror  # Imports MLflow.

        uri = self.params.compute.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI") or None
        return Mirror(uri, self.home, self.store, is_workspace=self.root == self.home)

    @cached_property
    def origin(self) -> dict[str, str]:
        """The git commit, our version and any DVC experiment that this run comes from."""
        return origin(self.root)

    def mark_current(self) -> None:
        """Tells MLflow which runs to compare: those of the results that the project holds now.

        A sweep counts until `dvc repro` next writes its results.
        """
        from infocensor.jobs.ledger import read_ledger

        if self.root != self.home:
            return
        last_run = self.ledger_file.stat().st_mtime if self.ledger_file.is_file() else 0
        sweeps = (p for p in self.sweep_ledgers.glob("*.json") if p.stat().st_mtime >= last_run)
        paths = [self.ledger_file, *map(self.study_ledger, self.params.studies.listed()), *sweeps]
        self.mirror.try_mark_current([read_ledger(path) for path in paths if path.is_file()])

    def processed(self, dataset: str) -> Path:
        """Returns the path of the preprocessed dataset."""
        return self.root / "data" / "processed" / f"{dataset}.parquet"

    def model_folder(self, task: str, method: str) -> Path:
        """Returns the folder that holds a method's trained models for a task."""
        group = "baselines" if method in self.params.run.baselines else "models"
        return self.root / "artifacts" / group / f"{task}-{method}"

    def split_ledger(self, split: str) -> Path:
        """Returns the path of the attacks' results under one auxiliary split."""
        return self.root / "artifacts" / "attacks" / f"{split}.json"

    def split_ledgers(self) -> list[Path]:
        """Returns the result files of all `attack` stages that have run."""
        return sorted(self.split_ledger("*").parent.glob("*.json"))

    @property
    def ledger_file(self) -> Path:
        """The results of the main run."""
        return self.root / "artifacts" / "results.json"

    def adopt_models(self) -> None:
        """Copies the models in artifacts/ into the job store, which lacks them after `dvc pull`."""
        from infocensor.jobs.store import RESULT_FILE

        for exported in (self.root / "artifacts").glob(f"*/*/seed-*/{RESULT_FILE}"):
            self.store.adopt(exported.parent)
        self.record_refutations()

    def adopt_results(self) -> None:
        """Copies the models and results that `dvc pull` fetched into the job store.

        Damaged files are skipped, so their jobs run again.
        """
        from infocensor.jobs.ledger import read_ledger

        with suppress(InputError, FileNotFoundError):
            self.adopt_models()
        for path in (self.ledger_file, *self.split_ledgers(), *self.study_ledgers()):
            with suppress(InputError):
                for key, result in read_ledger(path).results.items():
                    if (stored := self.store.record(key)) is None or stored.digest != result.digest:
                        self.store.put_result(result)

    def record_refutations(self) -> None:
        """Marks the folder of each model whose certificate an attack of the last run beat."""
        from infocensor.jobs.ledger import read_ledger
        from infocensor.report.summary import refutation_of
        from infocensor.serving.folder import ENCODER, record_refutation

        for path in (self.ledger_file, *self.split_ledgers()):
            with suppress(InputError):
                ledger = read_ledger(path)
                for entry in ledger.entries:
                    if reason := refutation_of(ledger, entry):
                        encoder = ledger.results[entry.model].files[ENCODER]
                        place = f"artifacts/*/{entry.task}-{entry.method}/{entry.folder}"
                        for folder in self.root.glob(place):
                            record_refutation(folder, encoder, reason)

    def study_ledgers(self) -> list[Path]:
        """Returns the result files of all studies that have run."""
        return sorted(self.study_ledger("*").parent.glob("*.json"))

    def ledgers(self) -> list[Path]:
        """Returns the existing result files of `dvc repro`, its studies and every sweep."""
        sweeps = sorted(self.sweep_ledgers.glob("*.json"))
        return [p for p in (self.ledger_file, *self.study_ledgers(), *sweeps) if p.is_file()]

    def study_ledger(self, study: str) -> Path:
        """Returns the path of a study's result file."""
        return self.root / "artifacts" / "studies" / f"{study}.json"

    @property
    def sweep_ledgers(self) -> Path:
        """The folder that holds the sweeps' result files."""
        return self.root / "artifacts" / "sweeps"

    @property
    def reports(self) -> Path:
        return self.root / "reports"
