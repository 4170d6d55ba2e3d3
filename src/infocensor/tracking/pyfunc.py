"""The loader of the pipeline's models, which `mlflow.pyfunc.load_model` imports by this name."""

from typing import Any

import pandas as pd

from infocensor.serving.model import Model, load, predict_releases


class EncoderAndHead:
    """Runs both halves of a model: the client's encoder, and then the server's head."""

    def __init__(self, model: Model) -> None:
        self.model = model

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> pd.DataFrame:
        """Returns each raw row's release as z_0, z_1, …, after its prediction if there is one."""
        model = self.model
        releases = pd.DataFrame(model.encode(model_input)).add_prefix("z_")
        if not model.task.predicts:
            return releases
        answers = predict_releases(model.record, model.head, model.encoder_hash, releases, "input")
        answers["prediction"] = model.record.typed(answers["prediction"])
        return pd.concat([answers, releases], axis=1)

    def get_raw_model(self) -> Model:
        """Returns the `infocensor.Model`, which also has keyed noise and `predict` on releases."""
        return self.model


def _load_pyfunc(path: str, model_config: dict[str, Any] | None = None) -> EncoderAndHead:
    """Loads the model in this folder. MLflow calls this function by its name."""
    return EncoderAndHead(load(path, trust_code=bool((model_config or {}).get("trust_code"))))
