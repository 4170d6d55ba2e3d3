"""Train encoders that hide sensitive attributes, attack them, and bound what still leaks."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from infocensor.quiet import switch_off_telemetry

if TYPE_CHECKING:
    from infocensor.certificate import Certificate, certify
    from infocensor.errors import InputError
    from infocensor.models.censor import Censor
    from infocensor.models.loss import InfoCensorLoss

__version__ = "0.1.0"
__all__ = ["Censor", "Certificate", "InfoCensorLoss", "InputError", "certify"]

# Imported on first use, so that the command line starts without torch.
_MODULES = {
    "Censor": "models.censor",
    "Certificate": "certificate",
    "InfoCensorLoss": "models.loss",
    "InputError": "errors",
    "certify": "certificate",
}

switch_off_telemetry()


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'infocensor' has no attribute {name!r}")
    return getattr(import_module(f"infocensor.{_MODULES[name]}"), name)
