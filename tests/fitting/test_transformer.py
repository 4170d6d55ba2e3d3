import numpy as np
import pandas as pd
import pytest
import sklearn
from generated import embeddings
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

from infocensor import CensorTransformer, InputError

# Each compares two outputs for the same rows. scikit-learn itself skips three more of that kind.
RANDOM_OUTPUT = {"check_estimators_pickle", "check_fit_idempotent"}


class WithAttribute(CensorTransformer):
    """The checks know nothing of `sensitive_features`."""

    def fit(self, X, y=None):
        rows = X.shape[0] if hasattr(X, "shape") else len(np.asarray(X))
        return super().fit(X, y, sensitive_features=np.arange(rows) % 2)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("certified", "failing"), [(False, RANDOM_OUTPUT), (True, set())])
def test_it_passes_scikit_learns_checks_except_those_that_noise_must_fail(
    certified, failing, monkeypatch
):
    monkeypatch.setattr("infocensor.models.networks.embeddings.ROUND_STEPS", 1)
    monkeypatch.setattr("infocensor.models.tilt.TEMPERATURES", (0.03,))
    results = check_estimator(
        WithAttribute(certified=certified, epochs=None if certified else 1), on_fail=None
    )
    failed = {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"}
    assert set(failed) == failing, failed
    assert sum(r["status"] == "passed" for r in results) > 30


def test_a_grid_search_routes_the_attribute_to_it():
    table, new = embeddings(1200), embeddings(1000, seed=1)
    x, fresh = np.stack(table["e"]), np.stack(new["e"])
    pipeline = make_pipeline(CensorTransformer(epochs=50, random_state=0), LogisticRegression())
    search = GridSearchCV(pipeline, {"censortransformer__noise": [0.25, 10.0]}, cv=2)
    with sklearn.config_context(enable_metadata_routing=True):
        search.fit(x, table["topic"], sensitive_features=table["s"])
    assert search.best_params_ == {"censortransformer__noise": 0.25}
    assert search.score(fresh, new["topic"]) > 0.9

    def leak(rows):
        return (
            LogisticRegression().fit(rows[:500], new["s"][:500]).score(rows[500:], new["s"][500:])
        )

    assert leak(fresh) > 0.9 and leak(search.best_estimator_[0].transform(fresh)) < 0.62
    with pytest.raises(InputError, match="enable_metadata_routing"):
        pipeline.fit(x, table["topic"])


def test_several_attributes_follow_a_frames_index():
    table = embeddings(300).set_index("id").rename_axis(None).set_axis(np.arange(300) * 2)
    x = pd.DataFrame(np.stack(table["e"]), table.index).add_prefix("x")
    first, second = (
        CensorTransformer(certified=True, random_state=0)
        .set_output(transform="pandas")
        .fit(x, sensitive_features=s)
        for s in (table[["s", "topic"]], table[["s", "topic"]][::-1])
    )
    assert first.model_.record.sensitive == ("s", "topic")
    pd.testing.assert_frame_equal(first.transform(x), second.transform(x))
