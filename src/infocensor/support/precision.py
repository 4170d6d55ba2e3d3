"""Where training's products take bfloat16. Weights, scoring and releases never do."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

import torch
from pydantic import PositiveInt

from infocensor.support.defaults import means_off
from infocensor.support.spec import Spec

FLOAT32_VARIABLE = "INFOCENSOR_FLOAT32"


_of_the_job: ContextVar[bool | None] = ContextVar("float32", default=None)


def wants_float32() -> bool:
    if (fixed := _of_the_job.get()) is not None:
        return fixed
    return not means_off(os.environ.get(FLOAT32_VARIABLE) or "off")


class Arithmetic(Spec):
    """The user's settings that change the rounding. The kind of machine is not among them."""

    float32: bool = False
    threads: PositiveInt = 1

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Whatever this machine's own environment says. A worker's threads are set as it starts."""
        token = _of_the_job.set(self.float32)
        try:
            yield
        finally:
            _of_the_job.reset(token)


def product_type(device: torch.device) -> torch.dtype:
    """bfloat16 on a processor with instructions for it. Without them it would be slower."""
    wanted = device.type == "cpu" and not wants_float32()
    return torch.bfloat16 if wanted and torch.cpu._is_avx512_bf16_supported() else torch.float32


def training_products(training: bool, device: torch.device) -> AbstractContextManager[object]:
    """For convolutions and LSTMs. Small dense layers would lose in casts what they gain."""
    quick = training and product_type(device) == torch.bfloat16
    return torch.autocast("cpu", torch.bfloat16) if quick else nullcontext()
