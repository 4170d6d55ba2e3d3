"""LEACE (Belrose et al., 2023): the smallest change after which no linear probe predicts s."""

from torch import Tensor

from infocensor.models.methods.base import Batch
from infocensor.models.methods.edit import Edit
from infocensor.support.spec import Spec


class Leace(Edit[Spec]):
    """Folds the LEACE eraser into the last layer of a standard model."""

    uses_sensitive = True
    capturable = True

    def edit(self, released: Tensor, training: Batch) -> None:
        from concept_erasure import LeaceEraser  # Slow to import, and only this needs it.

        # The defaults shrink the covariance and skip weak directions, and so erase only roughly.
        exact = {"shrinkage": False, "constrain_cov_trace": False, "svd_tol": 1e-6}
        eraser = LeaceEraser.fit(
            released.double(), self.one_hot_sensitive(training).double(), **exact
        )
        self.append_affine(eraser.P, eraser.bias - eraser.P @ eraser.bias)
