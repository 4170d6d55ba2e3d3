import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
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
# Where `encode --id` keeps its key.
os.environ["XDG_DATA_HOME"] = (_DATA_HOME := tempfile.TemporaryDirectory()).name
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# Test processes run side by side, and would fight over the cores.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
STARTUP = str(Path(__file__).parent / "startup")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), STARTUP]))


LONGEST = (
    "cluster pipeline dvc_graph live_runs manual backbones pipeline_datasets plugins "
    "javascript simulated_gpu people "
    "no_target fit inputs tilted comparing jobs training split_learning client_graph verdicts "
    "safe_defaults certificate studies serving transformer"
)
FIRST = [f"test_{name}.py" for name in LONGEST.split()]


def pytest_collection_modifyitems(items):
    """The longest files start first, so that the rest run beside them."""
    items.sort(key=lambda item: [*FIRST, item.path.name].index(item.path.name))


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(config):
    """A whole run shares a Prefect server, which saves each of its flows 20 seconds."""
    from cluster import Cluster

    cluster = Cluster(Path(folder := tempfile.mkdtemp()))
    cluster.callback(shutil.rmtree, folder)
    config.add_cleanup(cluster.close)
    cluster.start_prefect("--no-services", wait=False)
    os.environ["SHARED_PREFECT"] = cluster.api


@pytest.fixture
def shared_prefect(monkeypatch):
    from harness import shared_settings

    for name, value in shared_settings().items():
        monkeypatch.setenv(name, value)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Seeds a test and its fixtures. A release's noise is the system's only in a new process."""
    from infocensor.support import randomness

    torch.manual_seed(0)
    randomness.os = SimpleNamespace(urandom=np.random.default_rng(0x5EED).bytes)


@pytest.fixture(autouse=True)
def seeded_torch():
    """Again, since a shared fixture may or may not have just been made."""
    torch.manual_seed(0)


def narrow(monkeypatch):
    """Small tables need no large attackers, nor slow ones that would run to their last epoch."""
    from infocensor.attacks.attacker import AttackSchedule, Grid
    from infocensor.evaluation.suites import SUITES

    schedule = AttackSchedule(hidden=(32, 32), epochs=12, batch_size=192, patience_steps=12)
    grid = Grid(lr=(5e-3,), weight_decay=(0.0,))
    for name, suite in SUITES.items():
        if name != "tuning":
            settings = grid.settings()[-len(suite.settings) :] if suite.settings else ()
            monkeypatch.setitem(SUITES, name, replace(suite, schedule=schedule, settings=settings))
    monkeypatch.setattr("infocensor.attacks.inversion.train_attribute_classifiers", quick_readers)
    monkeypatch.setattr("infocensor.models.networks.ensemble.PATIENCE", 3)


def quick_readers(*arguments):
    from infocensor.models.networks import embeddings as readers

    with mock.patch.multiple(readers, BATCH=64, ROUND_STEPS=30, MAX_ROUNDS=8):
        return readers.train_attribute_classifiers(*arguments)


@pytest.fixture
def quick_readers_everywhere(monkeypatch):
    monkeypatch.setattr("infocensor.models.networks.embeddings.ROUND_STEPS", 1)


@pytest.fixture
def narrow_attackers(monkeypatch):
    narrow(monkeypatch)


@pytest.fixture(scope="session")
def fitted(tmp_path_factory):
    """A table of generated loans, and the folder of a model that hides `sex` in it."""
    from generated import loans

    folder = tmp_path_factory.mktemp("fitted")
    loans(1500).to_csv(folder / "loans.csv", index=False)
    options = {"target": "repaid", "sensitive": "sex", "drop": "id", "strength": 1.0}
    with pytest.MonkeyPatch.context() as patch:
        narrow(patch)
        model = infocensor.fit(folder / "loans.csv", epochs=25, dim=8, **options)
    model.save(folder / "model")
    return folder / "loans.csv", folder / "model"


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    """Built through an sdist, as a release is, and from a copy, since two workers may ask."""
    from harness import copy_checkout

    folder = copy_checkout(tmp_path_factory.mktemp("wheel"))
    build = [sys.executable, "-m", "build", "--no-isolation", folder]
    subprocess.run(build, capture_output=True, check=True)
    return next((folder / "dist").glob("*.whl"))


@pytest.fixture
def page():
    from harness import HOST
    from playwright.sync_api import sync_playwright

    program = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert program, "Install Chromium, or name its program in CHROMIUM."
    names = f"--host-resolver-rules=MAP {HOST} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=program, args=[names, "--no-proxy-server"])
        page = browser.new_page(viewport={"width": 1900, "height": 1000})
        page.set_default_timeout(45_000)
        yield page
        browser.close()
