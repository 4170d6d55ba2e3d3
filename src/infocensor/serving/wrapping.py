"""A `Censor` from a user's own training loop, as a model to audit, save and export."""

import copy
from typing import Any

import torch
from torch import nn

from infocensor.data.backbone import Backbone
from infocensor.data.membership import row_hashes
from infocensor.data.raw import TENSOR_ROW
from infocensor.data.schema import InputFormat
from infocensor.models.censor import Censor
from infocensor.models.layers import NoHead
from infocensor.models.networks.bare import Bare
from infocensor.serving.files import ModelRecord
from infocensor.serving.model import Model
from infocensor.support.errors import InputError


def wrap(censor: Censor, rows: Any, *, trained_on: bool = True) -> Model:
    """A copy of a trained `Censor` as a `Model`, which takes tensors shaped as `rows` are.

    `rows` must be all those that played a part in training or tuning, so that audits can leave them
    out of the certificate. With `trained_on=False` they are only an example.
    """
    if any(
        getattr(type(censor), n, None) is not getattr(Censor, n)
        for n in ("forward", "distribution")
    ):
        raise InputError(
            f"A {type(censor).__name__} is not a plain infocensor.Censor, so what it releases is "
            "unknown. Audit its outputs instead, with no model."
        )
    backbone, width = Backbone.of(censor.backbone, rows), censor.mean.in_features
    seen = None
    if trained_on:
        seen = row_hashes(backbone.hashes(backbone.rows_of(rows))).sort().values
    record = ModelRecord(
        method="own",
        config={},
        inputs=InputFormat(kind="vector", size=width, column=TENSOR_ROW, backbone=backbone),
        network=Bare(dim=censor.dim, hidden=(width,)),
        release=censor.release,
        target=None,
        keeps="geometry",
        classes=(),
        sensitive=(),
        private_columns=(),
    )
    with torch.random.fork_rng(devices=[]):
        last = Censor(nn.Identity(), width, censor.dim, release=censor.release)
    last.mean, last.log_variance = copy.deepcopy((censor.mean, censor.log_variance))
    return Model(record, last.cpu().float().eval(), NoHead(), seen)
