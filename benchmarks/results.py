"""`make results`: copies a finished run's figures to docs/results/, and redraws what shows them.

The run's tasks replace their earlier rows, and other tasks keep theirs. So each dataset can be run
by itself. With no run, it only redraws.
"""

import argparse
from pathlib import Path

import pandas as pd

from benchmarks.pages import FOLDER, STUDIES, pictures, read_results, texts
from infocensor.jobs.ledger import Ledger, Plan, read_ledger
from infocensor.pipelines.plan import project_plan, project_sources
from infocensor.pipelines.study_plan import study_plan
from infocensor.project.folder import Project
from infocensor.project.params import parse_params
from infocensor.project.profiles import STUDY_SEEDS
from infocensor.report.outputs import study_data
from infocensor.report.paper_tables import csv_bytes
from infocensor.report.summary import summary_frame
from infocensor.support.errors import InputError
from infocensor.support.files import write_files
from infocensor.support.settings import shipped


def check_defaults(project: Project) -> None:
    """Only the data, the tasks, the studies that are on and the machine may be the run's own."""
    given, usual = project.params, shipped("studies")
    run = shipped()["run"] | {"datasets": given.run.datasets, "tasks": given.run.tasks}
    listed = {
        group: {name: keys for name, keys in usual[group].items() if name in given.studies.listed()}
        for group in usual
    }
    document = shipped() | {"run": run | {"seeds": list(range(STUDY_SEEDS))}, "studies": listed}
    wanted = parse_params(document, "the defaults", project.root)
    for section in [name for name, value in given if value != getattr(wanted, name)]:
        if section != "compute":
            raise InputError(
                f"params.yaml: `{section}` is not as shipped, with the seeds 0, 1 and 2. "
                "Published figures come from the defaults."
            )


def _current(path: Path, plan: Plan) -> Ledger:
    if (ledger := read_ledger(path)).entries != plan.entries:
        raise InputError(f"{path} is from other code or settings. Run `dvc repro` again.")
    if not all(entry.published_data for entry in ledger.entries):
        raise InputError(f"{path} is not of the paper's datasets.")
    return ledger


def finished_frames(project: Project) -> dict[str, pd.DataFrame]:
    studies = [name for name in STUDIES if project.study_ledger(name).exists()]
    if not (studies or project.ledger_file.exists()):
        return {}
    check_defaults(project)
    sources, frames = project_sources(project), {}
    if project.ledger_file.exists():
        frames["summary"] = summary_frame(_current(project.ledger_file, project_plan(project)))
    for name in studies:
        plan = study_plan(project.params, sources, name)
        frames[name] = study_data(name, _current(project.study_ledger(name), plan))
    return frames


def merged(earlier: pd.DataFrame | None, fresh: pd.DataFrame) -> pd.DataFrame:
    """With the columns of `fresh`, and the tasks in the order of params.yaml."""
    kept = [] if earlier is None else [earlier[~earlier["task"].isin(fresh["task"])]]
    order = list(parse_params(shipped(), "the defaults", Path()).known_tasks())
    rows = pd.concat([*kept, fresh], ignore_index=True)[fresh.columns]
    return rows.sort_values("task", key=lambda tasks: tasks.map(order.index), kind="stable")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("project", nargs="?", type=Path, default=Path(), help="where the run is")
    try:
        fresh = finished_frames(Project.find(parser.parse_args().project))
    except InputError as error:
        parser.error(str(error))
    root, earlier = Path(), read_results(Path())
    files = {f"{name}.csv": csv_bytes(merged(earlier.get(name), fresh[name])) for name in fresh}
    write_files(root / FOLDER, files)
    write_files(root, texts(root) | pictures(root))
    print(f"Took {', '.join(fresh) or 'nothing'} from the run, and redrew the pages.")


if __name__ == "__main__":
    main()
