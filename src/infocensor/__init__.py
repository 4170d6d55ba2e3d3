"""Train encoders that hide sensitive attributes, attack them, and bound what still leaks."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from infocensor.quiet import switch_off_telemetry
from infocensor.support import VERSION

if TYPE_CHECKING:
    from infocensor.auditing.api import audit
    from infocensor.auditing.findings import Audit
    from infocensor.exporting.package import export_model as export_model
    from infocensor.fitting.api import fit
    from infocensor.fitting.transformer import CensorTransformer
    from infocensor.leakage.certificate import Certificate, certify
    from infocensor.models.censor import Censor
    from infocensor.models.loss import InfoCensorLoss
    from infocensor.serving.model import Model, load
    from infocensor.serving.wrapping import wrap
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
    "Model": "serving.model",
    "audit": "auditing.api",
    "certify": "leakage.certificate",
    "export_model": "exporting.package",
    "fit": "fitting.api",
    "CensorTransformer": "fitting.transformer",
    "wrap": "serving.wrapping",
    "load": "serving.model",
}

switch_off_telemetry()


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'infocensor' has no attribute {name!r}")
    return getattr(import_module(f"infocensor.{_MODULES[name]}"), name)
