"""Train encoders that hide sensitive attributes, attack them, and bound what still leaks."""

import lazy_loader

from infocensor.quiet import switch_off_telemetry
from infocensor.support import VERSION

__version__ = VERSION
# The names stand in __init__.pyi. Each is imported on first use, so commands start without torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

switch_off_telemetry()
