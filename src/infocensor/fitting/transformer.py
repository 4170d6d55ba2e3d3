"""`infocensor.CensorTransformer`."""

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


def _attributes(given: Any, data: Any, rows: int) -> dict[str, Any]:
    if given is None:
        raise InputError(
            "fit needs sensitive_features. Inside a Pipeline or a search, first call "
            "sklearn.set_config(enable_metadata_routing=True)."
        )
    frame = given if isinstance(given, pd.DataFrame | pd.Series) else np.asarray(given)
    named = isinstance(given, pd.DataFrame) or getattr(given, "name", None) is not None
    return {
        str(name) if named else f"sensitive_{name}": aligned(
            column if frame is given else column.to_numpy(), "sensitive_features", data, rows
        )[0]
        for name, column in pd.DataFrame(frame).items()
    }


class CensorTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Hides `sensitive_features` in embeddings, and keeps their neighbours. `y` plays no part.

    It trains one model on all rows, and measures nothing: audit `model_` on other rows, or use
    `infocensor.fit`, which searches and audits.

    Args:
        strength: The λ of `geometry`, or the share of rows that `selective` veils.
        method: "geometry" or "selective".
        noise: The standard deviation of `geometry`'s noise.
        certified: Give one of a few centroids, whatever the `method`.
        dim: The output's width.
        epochs: Of `geometry`.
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
        matrix = validate_data(
            self, X, dtype=np.float64, ensure_min_samples=MIN_PEOPLE, ensure_min_features=2
        )
        for name in ("noise", "dim", "epochs"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise InputError(f"{name} must be above 0, not {value}.")
        if self.method not in ("geometry", "selective"):
            raise InputError(f"method is 'geometry' or 'selective', not {self.method!r}.")
        kind = METHODS[name := "centroid" if self.certified else self.method]
        reject_unused_options(
            ("noise", self.noise and "noise" not in kind.late_keys, "geometry"),
            ("epochs", self.epochs and not kind.has_steps(Retrieval), "geometry"),
        )
        attributes = _attributes(sensitive_features, X, len(matrix))
        unset: dict[str, Any] = dict.fromkeys(["target", "group", "bins", "decimal"])
        chosen = load_selection(matrix, attributes, drop=(), **unset)
        options = Options(seed=int(check_random_state(self.random_state).randint(2**31)))
        data, schema = table_dataset(chosen, options.seed, held_out=False)
        context = SearchContext.tuned(data, options, self.dim, self.epochs)
        candidates = HyperparameterSearch(
            context, name, kind, fixed={"width": self.dim, "noise": self.noise}
        )
        strength = kind.usual_strength if self.strength is None else self.strength
        method = candidates.method(candidates.config(strength))
        self.model_ = Model.of(name, method, data, schema)
        self._n_features_out = method.censor.dim
        return self

    def transform(self, X: Any) -> NDArray[np.float32]:
        check_is_fitted(self)
        return self.model_.encode(validate_data(self, X, dtype=np.float64, reset=False))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.non_deterministic = not self.certified
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags
