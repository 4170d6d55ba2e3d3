"""The manual's examples run as written, on the real sample data, and print what it shows."""

import pandas as pd
import pytest
from harness import ROOT, cli

import infocensor
from docs.tools import reference
from docs.tools.examples import match_output, run_page
from infocensor.pipelines.sweep import read_spec
from infocensor.support.settings import TEMPLATES, read_yaml

SLOW = ["tutorials/audit", "tutorials/pipeline", "ci", "own-data", "ship", "training-loop"]
SLOW += ["private-search", "embeddings", "sweeps"]


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/tutorials/protect.md",
        *(pytest.param(f"docs/{name}.md", marks=pytest.mark.slow) for name in SLOW),
    ],
)
def test_a_page_runs_and_prints_what_it_shows(page, tmp_path):
    lines = run_page(ROOT / page, tmp_path)
    assert [line for line in lines if not line.agrees] == []
    assert lines or not ("tutorials" in page or "README" in page)


@pytest.mark.parametrize(
    ("real", "agrees"),
    [("FAIL at 81.0%", True), ("FAIL at 60.0%", False), ("PASS at 79.5%", False)],
)
def test_other_words_or_a_far_number_would_be_noticed(real, agrees):
    (line,) = match_output("…\nFAIL at 79.5%", f"Loading\n{real}")
    assert line.agrees == agrees


def test_the_reference_is_that_of_todays_code():
    for name, text in reference.pages().items():
        assert (ROOT / "docs" / name).read_text("utf-8") == text, "Run `make docs`."


def test_the_citation_has_todays_version():
    assert read_yaml(ROOT / "CITATION.cff")["version"] == infocensor.__version__


def test_the_example_sweep_is_that_of_a_new_project_and_fans_out_eight_settings():
    spec = read_spec(ROOT / "examples/sweep.yaml")
    assert spec == read_spec(TEMPLATES / "sweep.yaml")
    assert spec.set["attack.settings_per_job"] == 1


def test_sample_data_has_no_names_of_speakers_and_replaces_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "Scattertext" in cli("example", "speeches").stdout
    speeches = pd.read_csv("speeches.csv")
    assert speeches["speech"].nunique() == 189
    assert not speeches["text"].str.contains(r"\(|[A-Z]{4} [A-Z]{4,}:").any()
    assert cli("example", "speeches").exit_code == 0
    (tmp_path / "speeches.csv").write_text("mine")
    assert cli("example", "speeches").exit_code == 2
    assert (tmp_path / "speeches.csv").read_text() == "mine"
