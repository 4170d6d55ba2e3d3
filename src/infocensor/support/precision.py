"""Where training's products take bfloat16. Weights, scoring and releases never do."""

import os
from contextlib import AbstractContextManager, nullcontext

import torch

FLOAT32_VARIABLE = "INFOCENSOR_FLOAT32"


def product_type(device: torch.device) -> torch.dtype:
    """bfloat16 on a processor with instructions for it. Without them it would be slower."""
    wanted = device.type == "cpu" and not os.environ.get(FLOAT32_VARIABLE)
    return torch.bfloat16 if wanted and torch.cpu._is_avx512_bf16_supported() else torch.float32


def training_products(training: bool, device: torch.device) -> AbstractContextManager[object]:
    """For convolutions and LSTMs. Small dense layers would lose in casts what they gain."""
    quick = training and product_type(device) == torch.bfloat16
    return torch.autocast("cpu", torch.bfloat16) if quick else nullcontext()
