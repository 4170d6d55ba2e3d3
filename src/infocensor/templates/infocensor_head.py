"""Loads an exported head for MLflow. It is copied into the export, and needs no infocensor."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from safetensors.numpy import load_file


class ServedHead:
    """The server's linear head, in NumPy."""

    def __init__(self, folder: Path) -> None:
        weights = load_file(folder / "head.safetensors")
        self.weight, self.bias = weights["linear.weight"], weights["linear.bias"]
        self.classes = json.loads((folder / "classes.json").read_bytes())
        # Each class in the target's own type.
        self.predictions = json.loads((folder / "predictions.json").read_bytes())
        # The mean and standard deviation of a regression target.
        self.units = json.loads((folder / "units.json").read_bytes())

    def predict(self, model_input: Any) -> pd.DataFrame:
        """Returns each release's prediction and, for a classifier, its class probabilities."""
        names = [f"z_{index}" for index in range(self.weight.shape[1])]
        if isinstance(model_input, pd.DataFrame) and set(names) <= set(model_input.columns):
            model_input = model_input[names]
        released = np.asarray(model_input, dtype=np.float32)
        if released.shape[1:] != (len(names),) or not np.isfinite(released).all():
            raise ValueError(
                f"Send rows of {len(names)} finite numbers: z_0 to {names[-1]}. A row of NaN is "
                "the release of a blank text, which has no prediction."
            )
        logits = released @ self.weight.T + self.bias
        if self.units:
            values = logits[:, 0].astype(np.float64) * self.units[1] + self.units[0]
            return pd.DataFrame({"prediction": values})
        weights = np.exp(logits - logits.max(1, keepdims=True))
        columns = [f"p_{name}" for name in self.classes]
        output = pd.DataFrame(weights / weights.sum(1, keepdims=True), columns=columns)
        output.insert(0, "prediction", np.array(self.predictions)[logits.argmax(1)])
        return output


def _load_pyfunc(data_path: str) -> ServedHead:
    """Loads the head. MLflow calls this function by its name."""
    return ServedHead(Path(data_path))
