"""Hashes the code that the stages run, so that DVC reruns one only if its own code has changed."""

from importlib.resources import files

from infocensor.project.folder import Project
from infocensor.support.files import write_folder
from infocensor.support.fingerprints import NOT_IN_JOBS, code_hash, content_hash

# `Project` can import nearly everything, so imports are not followed through it.
_PROJECT = "infocensor.project.folder"


def _submodules(package: str) -> tuple[str, ...]:
    """Returns the names of a package's modules, for those that are imported only by name."""
    folder = files("infocensor").joinpath(*package.split("."))
    names = sorted(path.name for path in folder.iterdir() if path.name.endswith(".py"))
    return tuple(f"infocensor.{package}.{name[:-3]}" for name in names if name != "__init__.py")


def run(project: Project) -> None:
    """Writes a hash for each group of stages. Comments, docstrings and layout do not count."""
    preprocessing = ("infocensor.stages.preprocess", *_submodules("data.datasets"))
    jobs = ("infocensor.stages.plan", "infocensor.pipelines.study_plan", "infocensor.jobs.wire")
    reports = ("infocensor.stages.aggregate", "infocensor.stages.report")
    report_inputs = ("page.html", "paper_results.csv")
    hashes = {
        "preprocess": code_hash(preprocessing, without=(_PROJECT,)),
        "jobs": code_hash(
            (*jobs, *_submodules("models.methods")), without=(_PROJECT, *NOT_IN_JOBS)
        ),
        "report": content_hash(
            [
                code_hash(reports, without=(_PROJECT, "infocensor.serving.client")),
                *(
                    (files("infocensor") / "report" / name).read_text("utf-8")
                    for name in report_inputs
                ),
            ]
        ),
    }
    contents = {f"{name}.txt": f"{digest}\n".encode() for name, digest in hashes.items()}
    write_folder(project.root / "artifacts" / "code", contents)
