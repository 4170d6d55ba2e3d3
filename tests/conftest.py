import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import infocensor  # Switches telemetry off before anything else is imported.

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# Tests reach only servers that they start, whatever the developer's shell points at.
for name in [*os.environ]:
    if name.startswith(("PREFECT_", "MLFLOW_", "INFOCENSOR_", "AWS_")):
        del os.environ[name]
infocensor.quiet.switch_off_telemetry()
os.environ["INFOCENSOR_CACHE"] = "off"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# Test processes run side by side, and would fight over the cores.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    """The longest file starts first, so that the rest run beside it."""
    items.sort(key=lambda item: item.path.name != "test_pipeline.py")


@pytest.fixture(autouse=True)
def seeded_torch():
    torch.manual_seed(0)


@pytest.fixture
def narrow_attackers(monkeypatch):
    from infocensor.attacks.config import AttackSchedule

    schedule = AttackSchedule(hidden=(32, 32), epochs=40, patience_steps=50)
    monkeypatch.setattr("infocensor.attacks.lineup.SCHEDULE", schedule)


@pytest.fixture(scope="session")
def fitted(tmp_path_factory):
    """A table of generated loans, and the folder of a model that hides `sex` in it."""
    from generated import loans

    folder = tmp_path_factory.mktemp("fitted")
    loans(1500).to_csv(folder / "loans.csv", index=False)
    model = infocensor.fit(
        folder / "loans.csv",
        target="repaid",
        sensitive="sex",
        drop="id",
        strength=1.0,
        epochs=25,
        dim=8,
    )
    model.save(folder / "model")
    return folder / "loans.csv", folder / "model"


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    """Built through an sdist, as a release is, and from a copy, since two workers may ask."""
    folder, root = tmp_path_factory.mktemp("wheel"), Path(__file__).parents[1]
    listed = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listed, cwd=root, text=True).splitlines():
        if (root / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(root / name, folder / name, follow_symlinks=False)
    build = [sys.executable, "-m", "build", "--no-isolation", folder]
    subprocess.run(build, capture_output=True, check=True)
    return next((folder / "dist").glob("*.whl"))
