"""Train encoders that hide sensitive attributes, attack them, and bound what still leaks."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from infocensor.quiet import switch_off_telemetry

if TYPE_CHECKING:
    from infocensor.auditing.api import audit
    from infocensor.auditing.findings import Audit
    from infocensor.certificate import Certificate, certify
    from infocensor.errors import InputError
    from infocensor.fitting.api import fit
    from infocensor.model import Model, load
    from infocensor.models.censor import Censor
    from infocensor.models.loss import InfoCensorLoss

__version__ = "0.3.0"
__all__ = [
    "Audit",
    "Censor",
    "Certificate",
    "InfoCensorLoss",
    "InputError",
    "Model",
    "audit",
    "certify",
    "fit",
    "load",
]

# Imported on first use, so that the command line starts without torch.
_MODULES = {
    "Audit": "auditing.findings",
    "Censor": "models.censor",
    "Certificate": "certificate",
    "InfoCensorLoss": "models.loss",
    "InputError": "errors",
    "Model": "model",
    "audit": "auditing.api",
    "certify": "certificate",
    "fit": "fitting.api",
    "load": "model",
}

switch_off_telemetry()


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'infocensor' has no attribute {name!r}")
    return getattr(import_module(f"infocensor.{_MODULES[name]}"), name)
