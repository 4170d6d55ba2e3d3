"""Several attributes as one, whose classes are their combinations."""

import torch

from infocensor.data.dataset import Labels
from infocensor.tables.labels import MAX_CLASSES


def joint_labels(attributes: list[Labels]) -> Labels:
    """Returns a class for each combination of these attributes that occurs."""
    stacked = torch.stack([attribute.codes for attribute in attributes], 1)
    combinations, codes = stacked.unique(dim=0, return_inverse=True)
    names = (
        " & ".join(a.classes[code] for a, code in zip(attributes, row, strict=True))
        for row in combinations.tolist()
    )
    return Labels(codes, tuple(names))


def auditable_joint(attributes: list[Labels]) -> Labels | None:
    """Returns the joint labels, or None for one attribute or too many combinations to learn."""
    joint = joint_labels(attributes)
    is_learnable = len(joint.classes) <= min(MAX_CLASSES, len(joint.codes) / 2)
    return joint if is_learnable and len(attributes) > 1 else None
