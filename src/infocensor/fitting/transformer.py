"""`infocensor.CensorTransformer`: a censor for embeddings, as a scikit-learn transformer."""

from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from infocensor.auditing.inputs import Options
from infocensor.fitting.loading import table_dataset
from infocensor.fitting.search import HyperparameterSearch, SearchContext
from infocensor.models.methods import METHODS
from infocensor.models.task import Retrieval
from infocensor.serving.model import Model
from infocensor.support.errors import InputError, reject_unused_options
from infocensor.support.runtime import flushed_denormals
from infocensor.support.settings import MIN_PEOPLE
from infocensor.tables.reader import aligned
from infocensor.tables.selection import load_selection


def _attributes(features: Any, data: Any, rows: int) -> dict[str, Any]:
    """Returns each column of `sensitive_features` by name, aligned with the rows of `data`."""
    if features is None:
        raise InputError(
            "fit needs sensitive_features. Inside a Pipeline or a search, first call "
            "sklearn.set_config(enable_metadata_routing=True)."
        )
    has_index = isinstance(features, pd.DataFrame | pd.Series)
    has_names = isinstance(features, pd.DataFrame) or getattr(features, "name", None) is not None
    attributes = {}
    for name, column in pd.DataFrame(features if has_index else np.asarray(features)).items():
        labels = column if has_index else column.to_numpy()
        key = str(name) if has_names else f"sensitive_{name}"
        attributes[key] = aligned(labels, "sensitive_features", data, rows)[0]
    return attributes


class CensorTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Hides `sensitive_features` in embeddings, and keeps their neighbours. `y` plays no part.

    It trains one model on all rows, and measures nothing: audit `model_` on other rows, or use
    `infocensor.fit`, which searches and audits.

    Args:
        strength: The λ of `geometry`, or the share of rows that `selective` replaces with a
            noisy centroid.
        method: "geometry" or "selective".
        noise: The standard deviation of `geometry`'s noise.
        certified: Output one of a few centroids, whatever the `method`.
        dim: The output's dimension.
        epochs: How long `geometry` trains.
        random_state: Fixes the training only. Each `transform` draws fresh noise from the system.

    Example:
        censor = infocensor.CensorTransformer().fit(embeddings, sensitive_features=gender)
        released = censor.transform(new_embeddings)
    """

    __metadata_request__fit = {"sensitive_features": True}

    def __init__(
        self,
        strength: float | None = None,
        *,
        method: str = "geometry",
        noise: float | None = None,
        certified: bool = False,
        dim: int | None = None,
        epochs: int | None = None,
        random_state: Any = None,
    ) -> None:
        self.strength, self.noise, self.certified = strength, noise, certified
        self.method = method
        self.dim, self.epochs, self.random_state = dim, epochs, random_state

    @flushed_denormals()
    def fit(self, X: Any, y: Any = None, *, sensitive_features: Any = None) -> Self:
        """Trains the censor on all rows of `X`, to hide `sensitive_features`."""
        matrix = validate_data(
            self, X, dtype=np.float64, ensure_min_samples=MIN_PEOPLE, ensure_min_features=2
        )
        for name in ("noise", "dim", "epochs"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise InputError(f"{name} must be above 0, not {value}.")
        if self.method not in ("geometry", "selective"):
            raise InputError(f"method is 'geometry' or 'selective', not {self.method!r}.")
        name = "centroid" if self.certified else self.method
        kind = METHODS[name]
        reject_unused_options(
            ("noise", self.noise and "noise" not in kind.strategy().late_keys, "geometry"),
            ("epochs", self.epochs and not kind.has_steps(Retrieval), "geometry"),
        )
        attributes = _attributes(sensitive_features, X, len(matrix))
        table = load_selection(
            matrix, attributes, target=None, group=None, drop=(), bins=None, decimal=None
        )
        options = Options(seed=int(check_random_state(self.random_state).randint(2**31)))
        data, schema = table_dataset(table, options.seed, held_out=False)
        context = SearchContext.tuned(data, options, self.dim, self.epochs)
        candidates = HyperparameterSearch(
            context, name, kind, fixed={"width": self.dim, "noise": self.noise}
        )
        strength = kind.strategy().usual_strength if self.strength is None else self.strength
        method = candidates.method(candidates.config(strength))
        self.model_ = Model.of(name, method, data, schema)
        self._n_features_out = method.censor.dim
        return self

    def transform(self, X: Any) -> NDArray[np.float32]:
        """Returns the release of each row of `X`."""
        check_is_fitted(self)
        return self.model_.encode(validate_data(self, X, dtype=np.float64, reset=False))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.non_deterministic = not self.certified
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags
