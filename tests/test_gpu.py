"""The quick profile on a GPU and on the CPU, with generated data."""

import pandas as pd
import pytest
from generated import health_table
from harness import edit_params, run

from infocensor.jobs.ledger import read_ledger
from infocensor.project.folder import Project
from infocensor.project.scaffold import create_project

pytestmark = pytest.mark.gpu

FIGURES = ["accuracy", "attack", "certified"]
# A GPU draws other random numbers, so its figures differ as other seeds' do: by up to 0.013.
TOLERANCE = 0.03


def quick_run(root, device):
    create_project(root, "quick")
    health_table(4000).to_csv(root / "health.csv", index=False)
    small = {"run.datasets.health": "health.csv", "run.tasks": ["health_gender"]}
    edit_params(root, small | {"compute.device": device})
    (root / "all.yaml").write_text("seeds: [0, 1, 2]\nsplits: [whole]")
    run("infocensor", "sweep", "all.yaml", cwd=root)
    results = read_ledger(Project(root).sweep_ledgers / "all.json").results.values()
    assert {result.device == "cpu" for result in results} == {device == "cpu"}
    return pd.read_csv(root / "reports/sweeps/all/summary.csv").groupby("method")[FIGURES].mean()


@pytest.fixture(scope="module")
def on_gpu(tmp_path_factory):
    return quick_run(tmp_path_factory.mktemp("gpu"), "cuda")


def test_a_gpu_gives_the_figures_of_the_cpu(on_gpu, tmp_path):
    on_cpu = quick_run(tmp_path, "cpu")
    print("\n", pd.concat({"GPU": on_gpu, "CPU": on_cpu}, axis=1).round(3).to_string())
    pd.testing.assert_frame_equal(on_gpu, on_cpu, rtol=0, atol=TOLERANCE)


def test_a_gpu_repeats_itself(on_gpu, tmp_path):
    pd.testing.assert_frame_equal(quick_run(tmp_path, "cuda"), on_gpu, check_exact=True)
