"""A model's loss on each audited row, which the membership attack reads."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from infocensor.auditing.inputs import AuditInput
from infocensor.data.dataset import Labels, encode_labels
from infocensor.models.networks.ensemble import Posteriors
from infocensor.serving.record import ModelRecord
from infocensor.tables.frames import fold
from infocensor.tables.labels import bin_values, clean_labels
from infocensor.tables.selection import CONTINUOUS_TARGET_BINS, Selection
from infocensor.tables.values import column_mark, is_number, to_numbers


def _as_numbers(column: pd.Series, table: Selection) -> pd.Series:
    """Returns the column as numbers, whatever its decimal mark. Other cells count as missing."""
    if table.amounts is not None and table.amounts.name == column.name:
        return table.amounts
    if pd.api.types.is_numeric_dtype(column):
        return column.astype("float64")
    cells = column.dropna().astype(str)
    cells = cells[cells.map(is_number).astype(bool)]
    numbers = to_numbers(cells, column_mark(cells) or ".", table.source)
    return pd.Series(numbers, column.index, "float64", column.name)


def target_labels(table: Selection, record: ModelRecord) -> pd.Series | None:
    """Returns each row's value of the model's target, or None if the table does not have it.

    A class that the model does not know counts as missing.
    """
    name = next((name for name in table.whole if fold(name) == fold(str(record.target))), None)
    if name is None:
        return None
    column = table.whole[name]
    if not record.classes:
        return _as_numbers(column, table)
    readings = [clean_labels(column)]
    if table.target is not None and table.target.name == name:
        readings.append(table.target)
    if edges := record.bin_edges.get(str(record.target)):
        numbers = _as_numbers(column, table).to_numpy(float)
        readings.append(bin_values(column, numbers, edges, table.source)[0])
    known = [
        labels.where(encode_labels(labels, record.classes).codes.numpy() >= 0)
        for labels in readings
    ]
    return max(known, key=pd.Series.count)


@torch.no_grad()
def model_losses(audited: AuditInput, target: pd.Series) -> tuple[list[Tensor], Labels]:
    """Returns the losses that someone with the weights can compute, and the target as classes."""
    encoder = audited.encoder
    assert encoder is not None and encoder.head is not None
    record, outputs = encoder.record, encoder.head.eval()(audited.releases.mean)
    if not record.classes:
        values = target.to_numpy(np.float64)
        errors = record.task.predictions(outputs) - torch.tensor(values)
        return [errors.abs()], encode_labels(
            bin_values(target, values, CONTINUOUS_TARGET_BINS, "")[0]
        )
    labels = encode_labels(target, record.classes)
    if not isinstance(encoder.backbone, Posteriors):
        return [cross_entropy(outputs, labels.codes, reduction="none")], labels
    # A client that sends a class holds classifiers of the target and of each attribute.
    ensemble = encoder.backbone.eval()
    posteriors = torch.cat(
        [ensemble(part.to(ensemble.blend.device)).cpu() for part in encoder.inputs.split(1024)]
    )
    of_target, *of_attributes = posteriors[:, : sum(ensemble.outputs)].split(ensemble.outputs, 1)
    task_loss = _log_loss(of_target, labels.codes)
    total = task_loss.clone()
    for name, of_attribute in zip(record.sensitive, of_attributes, strict=False):
        column = audited.table.sensitive.get(name)
        attribute = None if column is None or column.hasnans else encode_labels(column)
        if attribute is not None and len(attribute.classes) == of_attribute.shape[1]:
            total += _log_loss(of_attribute, attribute.codes)
        else:
            # Without the label, its confidence still shows which rows it has memorised.
            total += _log_loss(of_attribute, of_attribute.argmax(1))
    return [task_loss, total], labels


def _log_loss(probabilities: Tensor, codes: Tensor) -> Tensor:
    return -probabilities.gather(1, codes[:, None])[:, 0].clamp_min(1e-30).log()
