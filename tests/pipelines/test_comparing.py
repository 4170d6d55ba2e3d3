"""A user's own split, folds, the search, and the comparison that comes of them."""

import io
import re
import runpy
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from harness import ROOT, mlflow_runs, small_project

import infocensor
from infocensor import InputError
from infocensor.data.datasets.declared import DeclaredTable
from infocensor.data.preprocess import prepared_files
from infocensor.data.storage import read_dataset, read_record
from infocensor.jobs.base import run_job
from infocensor.jobs.ledger import read_ledger
from infocensor.jobs.wire import parse_job
from infocensor.leakage.information import fairness_metrics
from infocensor.models.methods import METHODS
from infocensor.models.task import Classification, Retrieval
from infocensor.pipelines import sweep
from infocensor.project.folder import Project
from infocensor.report.comparison import LESS, NOT_SIGNIFICANT, TRADE, _best, _pairs
from infocensor.report.page import Part, page_files
from infocensor.report.paper_tables import metric_cell
from infocensor.support.estimates import estimate, tally
from infocensor.support.settings import read_yaml, write_yaml
from infocensor.tracking.connection import local_uri


def walks(people=24, each=25):
    """Generated windows of two channels. The pace is the target, and the sway leaks gender."""
    rng, person = np.random.default_rng(0), np.repeat(np.arange(people), each)
    pace, gender = rng.integers(2, size=len(person)), person % 2
    wave = np.sin(np.arange(16) * (0.4 + pace[:, None]) + 6 * rng.random((len(person), 1)))
    sway = rng.normal(size=wave.shape) * (1 + 2 * gender[:, None])
    labels = {"activity": pace, "gender": gender, "person": person, "recording": person}
    return {"x": np.stack([wave + 0.3 * rng.normal(size=wave.shape), sway], 1)} | labels


def prepared(tmp_path, arrays, **keys):
    np.savez(source := tmp_path / "walks.npz", **arrays)
    usual = {"target": "activity", "sensitive": {"gender": "gender"}, "group": "person"}
    return prepared_files(
        DeclaredTable(drop=("recording",), **usual | keys), source, tmp_path, "cpu"
    )


def test_each_person_is_tested_in_one_fold_which_is_scaled_without_them(tmp_path):
    paths = prepared(tmp_path, walks(), split={"folds": 4})
    folds = list(map(read_dataset, paths))
    tested = [data.groups[data.rows("test")] for data in folds]
    assert sorted(np.concatenate([np.unique(people) for people in tested])) == list(range(24))
    assert {(people % 2).mean() for people in tested} == {0.5}
    for data, people in zip(folds, tested, strict=True):
        assert data.shape == (2, 16)
        assert not np.isin(data.groups[data.roles["split"] != "test"], people).any()
        assert float(data.inputs[data.rows("train"), 16:].std()) == pytest.approx(1, abs=1e-3)
    assert "4 folds of people" in read_record(paths[3]).protocol


def with_parts(arrays):
    return arrays | {
        "part": np.array(["Train"] * 14 + ["dev"] * 4 + ["test "] * 6)[arrays["person"]]
    }


def test_a_users_own_split_is_kept_and_must_keep_people_apart(tmp_path):
    arrays, split = with_parts(walks()), {"column": "part"}
    data = read_dataset(prepared(tmp_path, arrays, split=split)[0])
    assert list(data.roles["split"][::25]) == ["train"] * 14 + ["validation"] * 4 + ["test"] * 6
    arrays["part"][::5] = "test"
    with pytest.raises(InputError, match="18 people, such as '0', have rows in more than one"):
        prepared(tmp_path, arrays, split=split)
    with pytest.raises(InputError, match="looks like a person's id"):
        prepared(tmp_path, arrays, split=split, group=None)
    (path,) = prepared(tmp_path, arrays, split=split, sensitive={"identity": "person"})
    assert read_record(path).classes["identity"] == 24
    arrays["part"][7] = "tset"
    with pytest.raises(InputError, match="row 8: 'part' is 'tset'"):
        prepared(tmp_path, arrays, split=split)


@pytest.mark.usefixtures("narrow_attackers")
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_fit_keeps_a_series_shape_as_far_as_the_export(tmp_path):
    arrays = walks(300, 1)
    rows, labels = {"x": arrays["x"]}, {"target": arrays["activity"], "sensitive": arrays["gender"]}
    model = infocensor.fit(rows, method="standard", epochs=80, **labels)
    assert (model.record.network.signals, model.report["accuracy"] > 0.95) == (2, True)
    pd.DataFrame({"x": arrays["x"].tolist()}).to_parquet(tmp_path / "nested.parquet")
    np.testing.assert_array_equal(
        sent := model.encode(rows), model.encode(tmp_path / "nested.parquet")
    )
    with pytest.raises(InputError, match=r"shape is \(16, 2\), and was \(2, 16\)"):
        model.encode({"x": arrays["x"].transpose(0, 2, 1)})
    infocensor.export_model(model, tmp_path / "out")
    client = runpy.run_path(str(tmp_path / "out/client.py"))
    np.testing.assert_allclose(client["encode"](rows), sent, atol=1e-4)


@pytest.mark.parametrize("kind", METHODS.values())
def test_every_methods_ranges_are_valid_at_both_ends(kind):
    ranges = kind.strategy().sweep_ranges(Classification if "classes" in kind.serves else Retrieval)
    assert (kind.strength_key in ranges) == kind.strategy().has_strength
    for end in (0, 1):
        kind.Config(**{key: span[end] for key, span in ranges.items() if "." not in key})


def example(root, arrays, methods, **split):
    """The shipped example, cut down."""
    shutil.copy(ROOT / "examples/own_method.py", small_project(root))
    np.savez(root / "motionsense.npz", **arrays)
    spec = read_yaml(ROOT / "examples/motionsense.yaml") | {"methods": methods}
    spec["set"]["preprocess.motion"]["split"] = {"auxiliary": 0.9, "stop": 0.2, **split}
    spec["set"]["train.motion"]["network"]["channels"] = [8]
    spec["set"]["train.motion"]["schedule"] |= {"epochs": 6, "batch_size": 32, "lr": 0.01}
    spec["set"] |= {"attack.classical": ["logistic"], "attack.grid.lr": [0.003]}
    spec["set"] |= {"attack.schedule.epochs": 2, "baselines.prediction.folds": 2}
    write_yaml(root / "example.yaml", spec | {"search": {"trials": 3, "within": 5}})
    return Project(root)


def swept(project, *, dies_after=None, mirrored=False):
    """In this process. Returns the jobs that were computed."""
    computed = []

    def execute(project, _pool, _name, _plan, jobs, arrived):
        for job in jobs:
            if project.store.result(job.key) is None:
                if len(computed) == dies_after:
                    raise KeyboardInterrupt(computed)
                computed.append(job)
            found = run_job(parse_job(job.model_dump(mode="json")), project.store)
            arrived({job.key: found})

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sweep, "execute", execute)
        patch.setattr("prefect.artifacts.create_table_artifact", lambda *_: None)
        if not mirrored:
            patch.setattr("infocensor.tracking.mirror.Mirror.try_update", lambda *_, **__: None)
        sweep.compute_sweep(project, project.root / "example.yaml", None)
    return computed


def read(project, name):
    return pd.read_csv(project.reports / "sweeps/example" / name)


def test_a_search_ignores_the_test_rows_labels_and_resumes(tmp_path):
    arrays, methods = with_parts(walks()), ["standard", "mine"]
    arrays["part"][arrays["part"] == "dev"] = "train"
    first = example(tmp_path / "first", arrays, methods, column="part", validation=0.25)
    whole = swept(first, mirrored=True)
    scored = [job for job in whole if job.kind == "encode" and not job.trial]
    assert (len(scored), sum(job.kind == "train" for job in whole)) == (2, 6)
    runs = [run for run in mlflow_runs(local_uri(first.home)) if "study" in run.data.tags]
    assert ["validation_attack" in run.data.metrics for run in runs] == [True] * 6

    tested = arrays["person"] >= 18
    changed = arrays | {
        n: np.where(tested, 1 - arrays[n], arrays[n]) for n in ("activity", "gender")
    }
    changed["gender"][arrays["person"] == 18] = 0
    second = example(tmp_path / "second", changed, methods, column="part", validation=0.25)
    with pytest.raises(KeyboardInterrupt) as killed:
        swept(second, dies_after=9)
    assert len(killed.value.args[0]) + len(swept(second)) == len(whole)
    pd.testing.assert_frame_equal(trials := read(first, "trials.csv"), read(second, "trials.csv"))
    before, after = (read(project, "summary.csv") for project in (first, second))
    assert list(before["accuracy"]) == pytest.approx(list(1 - after["accuracy"]), abs=1e-5)
    for name in ("validation_accuracy", "validation_attack"):
        assert list(before[name]) == list(trials.loc[trials["chosen"], name])


@pytest.fixture(scope="module")
def folded(tmp_path_factory):
    methods = ["standard", "infocensor", "tilted"]
    swept(
        project := example(
            tmp_path_factory.mktemp("folds"), walks(), methods, folds=3, validation=0.25
        )
    )
    return project


def test_folds_give_a_report_about_the_users_dataset_that_says_what_few_people_cannot(folded):
    assert list(read(folded, "summary.csv")["fold"]) == [0, 1, 2] * 3
    limit = read(folded, "limit.csv")
    assert limit["attack"].isna().all()
    assert set(limit["note"]) == {"8 people are too few for a limit"}
    folder = folded.reports / "sweeps/example"
    assert re.search(r"standard & [^&]*\$\\pm\$", (folder / "comparison.tex").read_text())
    assert "24 people. We cross-validated over 3 folds" in (folder / "protocol.txt").read_text()
    assert "question mark" in (folder / "protocol.txt").read_text()
    assert "On a person" in (markdown := (folder / "comparison.md").read_text())
    assert "From 3 runs the intervals are wide" in markdown
    assert b"/Type3" not in (folder / "tradeoff.pdf").read_bytes()
    files = {path.name: path.read_bytes() for path in folder.glob("*.*")}
    part = Part(read_ledger(folded.sweep_ledgers / "example.json"), files, ("run", "link"))
    page = page_files(part, {}, "")
    assert b"results on motion_gender" in page["index.html"]
    assert b"claims" not in page["index.html"]
    assert pd.read_csv(io.BytesIO(page["claims.csv"])).empty


def test_a_tuned_model_and_its_trials_each_link_to_their_base_in_their_own_experiment(folded):
    ledger = read_ledger(folded.sweep_ledgers / "example.json")
    entries = tuple(e for e in ledger.entries if (e.method, e.fold) == ("tilted", 0))
    folded.mirror.update(ledger.model_copy(update={"entries": entries}))
    runs = {run.info.run_id: run for run in mlflow_runs(local_uri(folded.home))}
    models = [run for run in runs.values() if run.data.tags["kind"] == "model"]
    assert len(models) == 4 and len({run.info.experiment_id for run in models}) == 2
    for run in models:
        base = runs[run.data.tags["base_run"]]
        assert base.data.tags["method"] == "prediction"
        assert base.info.experiment_id == run.info.experiment_id


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="LaTeX is not installed")
def test_the_table_and_the_figure_fit_one_column(folded):
    shutil.copy(ROOT / "examples/paper.tex", folder := folded.reports / "sweeps/example")
    log = subprocess.check_output(
        ["pdflatex", "-halt-on-error", "paper.tex"], cwd=folder, text=True
    )
    assert "Overfull" not in log


def test_a_metric_from_too_few_people_is_shown_as_an_interval_or_left_out():
    row = {"attack": 0.478, "attack_low": 0.23, "attack_high": 0.74, "majority": 0.52}
    assert metric_cell(row | {"raw_input": 0.7}, "attack") == "23–74?"
    assert metric_cell(row | {"raw_input": 0.9}, "attack") == "47.8 ± 26.2"
    data = infocensor.data.dataset.encode_labels(pd.Series(["f", "f", "m"]))
    assert fairness_metrics(data.codes[:2], data, data.codes.new_tensor([0, 1]), 2) == {}


def simulated(rng, people, folds, seeds, methods):
    """People differ, each in their own way under each method, and so do trained models."""
    rows, ease = [], rng.normal(0, 0.1, people)
    for method, (accuracy, attack) in methods.items():
        quirks = ease + rng.normal(0, 0.06, people)
        for fold, seed in np.ndindex(folds, seeds):
            person = np.repeat(np.arange(people)[fold::folds], 20)
            row = {"task": "t", "method": method, "variant": "", "fold": fold, "seed": seed}
            for column, name, rate in (
                ("accuracy", "tally", accuracy),
                ("attack", "attack_tally", attack),
            ):
                hits = rng.random(len(person)) < rate + quirks[person] + rng.normal(0, 0.03)
                row |= {column: hits.mean(), name: tally(hits, person)}
            rows.append(row | {"status": "ok", "data_sha256": ""})
    return pd.DataFrame(rows)


@pytest.mark.parametrize(("people", "folds", "seeds"), [(24, 6, 1), (12, 1, 3), (400, 1, 3)])
def test_two_equal_methods_differ_no_more_often_than_the_level(people, folds, seeds):
    rng, equal = np.random.default_rng(0), dict.fromkeys("ab", (0.8, 0.6))
    found = [_pairs(simulated(rng, people, folds, seeds, equal))["finding"][0] for _ in range(200)]
    assert 1 - found.count(NOT_SIGNIFICANT) / len(found) <= 0.05


def test_undeclared_people_get_no_comparison():
    runs = simulated(np.random.default_rng(0), 60, 6, 1, {"a": (0.8, 0.8), "b": (0.8, 0.5)})
    assert list(_pairs(runs)["finding"]) == [LESS]
    assert _pairs(runs.assign(undeclared="'person' looks like an id.")).empty


def test_a_real_difference_is_found_and_only_a_clear_best_is_marked():
    methods = {"a": (0.8, 0.7), "b": (0.8, 0.7), "hides": (0.83, 0.45), "useless": (0.5, 0.2)}
    pairs = _pairs(simulated(np.random.default_rng(0), 60, 6, 1, methods))
    found = {
        frozenset(pair[:2]): pair[2] for pair in pairs[["first", "second", "finding"]].to_numpy()
    }
    asked = [("a", "b"), ("hides", "a"), ("useless", "hides")]
    assert [found[frozenset(pair)] for pair in asked] == [NOT_SIGNIFICANT, LESS, TRADE]
    assert list(_best(list(methods), pairs)) == []
    assert list(_best(["a", "b", "hides"], pairs[pairs["first"] != "useless"])) == [(2, 2)]
    assert _pairs(simulated(np.random.default_rng(0), 60, 1, 1, methods)).empty


def test_an_error_counts_people_and_not_rows():
    person = np.repeat(np.arange(10), 1000)
    found = estimate([[tally(person < 5, person)]])
    assert found == pytest.approx((0.5, (0.25 / 9) ** 0.5, 9))
