"""Released import paths keep working. This table says where their names live now."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

# A path that is gone stands for the first module on its right. A name that this one lacks, or that
# has left a path which still exists, is looked for in them all.
MOVED = {
    "attacks.classical": "attacks.attacker legacy",
    "attacks.releases": "attacks.whitening models.release legacy",
    "auditing.api": "auditing.subject",
    "auditing.attackers": "attacks.lineup",
    "auditing.engine": "auditing.section",
    "auditing.findings": "attacks.scoring",
    "auditing.holdout": "data.splits",
    "auditing.render": "auditing.wording",
    "auditing.scoring": "attacks.scoring",
    "baselines": "legacy",
    "certificate": "leakage.certificate",
    "checkpoint": "training.checkpoint",
    "data.raw": "data.schema",
    "data.recipes": "data.datasets",
    "data.recipes.base": "data.datasets.base legacy",
    "data.recipes.declared": "data.datasets.declared",
    "data.recipes.health": "data.datasets.health",
    "data.recipes.twitter": "data.datasets.twitter",
    "data.recipes.utkface": "data.datasets.utkface",
    "data.datasets": "legacy",
    "data.inputs": "data.schema",
    "errors": "support.errors",
    "evaluation": "training.evaluation leakage.fairness models.release",
    "export": "exporting.package",
    "fairness": "leakage.fairness",
    "files": "support.files",
    "fingerprints": "support.fingerprints",
    "fitting.recipes": "models.recipe",
    "fitting.table": "data.table",
    "information": "leakage.information",
    "intervals": "support.intervals",
    "ledger": "jobs.ledger",
    "membership": "data.membership",
    "mixture": "leakage.mixture",
    "model": "model.api legacy",
    "model_files": "model.files model.folder",
    "models.censor": "legacy",
    "models.methods": "legacy",
    "models.spec": "support.spec",
    "noise": "model.noise",
    "params": "project.params legacy",
    "profiles": "project.profiles support.defaults",
    "progress": "support.progress",
    "project": "project.folder",
    "registration": "project.registration",
    "report.html": "support.html",
    "report.style": "support.plots",
    "report.text": "support.text",
    "runtime": "support.runtime",
    "scaffold": "project.scaffold",
    "seeding": "support.seeding",
    "serving": "model.serving",
    "studies": "project.studies",
    "study_listing": "project.study_listing",
    "tables.loading": "tables.frames",
    "tables.reader": "tables.frames tables.layout",
    "tracking.sync": "project.sync",
    "training": "training.trainer",
    "yaml_files": "support.yaml_files",
}


def homes(module: str) -> list[str]:
    listed = MOVED.get(module.removeprefix("infocensor."), "") if "infocensor." in module else ""
    return [f"infocensor.{home}" for home in listed.split()]


class _Forwarder(Loader):
    """Loads the module itself if it still exists, or else its first home."""

    def __init__(self, own: Loader | None) -> None:
        self.own = own

    def exec_module(self, module: ModuleType) -> None:
        path, places = module.__name__, homes(module.__name__)
        if self.own is None:
            module = sys.modules[path] = import_module(places.pop(0))
        else:
            module.__loader__ = self.own
            self.own.exec_module(module)

        def forward(name: str) -> Any:
            # Python also asks for submodules and dunder names, which must not import anything.
            if not name.startswith("__") and not PathFinder.find_spec(name, folders):
                for home in map(import_module, places):
                    if name in vars(home):
                        return vars(home)[name]
            raise AttributeError(f"module {path!r} has no attribute {name!r}")

        folders = vars(module).get("__path__", [])
        if places:
            vars(module)["__getattr__"] = forward


class OldPaths(MetaPathFinder):
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if not homes(name):
            return None
        # A folder that holds only stale bytecode is found too, but has no loader.
        spec = PathFinder.find_spec(name, path) or ModuleSpec(name, None)
        spec.loader = _Forwarder(spec.loader)
        return spec
