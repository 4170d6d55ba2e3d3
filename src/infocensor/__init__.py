"""Train encoders that hide sensitive attributes, attack them, and bound what still leaks."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from infocensor.moved import MOVED, OldPaths
from infocensor.quiet import switch_off_telemetry
from infocensor.support import VERSION

if TYPE_CHECKING:
    from infocensor.auditing.api import audit
    from infocensor.auditing.findings import Audit
    from infocensor.exporting.package import export_model as export_model
    from infocensor.fitting.api import fit
    from infocensor.fitting.transformer import CensorTransformer
    from infocensor.leakage.certificate import Certificate, certify
    from infocensor.model.api import Model, load
    from infocensor.model.own_censor import wrap
    from infocensor.models.censor import Censor
    from infocensor.models.loss import InfoCensorLoss
    from infocensor.support.errors import InputError

__version__ = VERSION
__all__ = [
    "Audit",
    "Censor",
    "CensorTransformer",
    "Certificate",
    "InfoCensorLoss",
    "InputError",
    "Model",
    "audit",
    "certify",
    "export_model",
    "fit",
    "load",
    "wrap",
]

# Imported on first use, so that the command line starts without torch.
_MODULES = {
    "Audit": "auditing.findings",
    "Censor": "models.censor",
    "Certificate": "leakage.certificate",
    "InfoCensorLoss": "models.loss",
    "InputError": "support.errors",
    "Model": "model.api",
    "audit": "auditing.api",
    "certify": "leakage.certificate",
    "export_model": "exporting.package",
    "fit": "fitting.api",
    "CensorTransformer": "fitting.transformer",
    "wrap": "model.own_censor",
    "load": "model.api",
}

switch_off_telemetry()
sys.meta_path.insert(0, OldPaths())


def __getattr__(name: str) -> Any:
    if name in MOVED:
        return import_module(f"infocensor.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module 'infocensor' has no attribute {name!r}")
    return getattr(import_module(f"infocensor.{_MODULES[name]}"), name)
