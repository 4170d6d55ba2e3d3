"""The registry of training methods."""

from typing import Any

from infocensor.models.methods.adversarial import Adversarial
from infocensor.models.methods.base import Method
from infocensor.models.methods.infocensor import InfoCensor
from infocensor.models.methods.standard import Standard
from infocensor.models.methods.tiprdc import Tiprdc
from infocensor.models.methods.vae import Vae

METHODS: dict[str, type[Method[Any]]] = {
    "standard": Standard,
    "adversarial": Adversarial,
    "tiprdc": Tiprdc,
    "vae": Vae,
    "infocensor": InfoCensor,
}
