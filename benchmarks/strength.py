"""Today's attacks on the models that an earlier release trained, beside its own attacks on them."""

from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from infocensor.attacks.grid import accuracy
from infocensor.attacks.lineup import LINEUP, Attackers
from infocensor.data.storage import read_dataset
from infocensor.serving.model import load
from infocensor.serving.noise import trial_noise
from infocensor.support.processes import side_by_side
from infocensor.support.runtime import flushed_denormals


@flushed_denormals()
def attacks_on_the_same_models(project: Path) -> dict[str, Any]:
    """The paper's two, each as its best setting, on `health_age` under the `whole` split."""
    data = read_dataset(project / "data/processed/health.parquet")
    labels, rows = data.sensitive["age"], data.attack_rows("whole")
    theirs = pd.read_csv(project / "reports/summary.csv")
    trained = [path.name.partition("-")[2] for path in (project / "artifacts/models").iterdir()]
    theirs = theirs[theirs["method"].isin(trained)].query(
        "split == 'whole' and task == 'health_age'"
    )

    def attacked(row: dict[Any, Any]) -> dict[str, Any]:
        model = load(project / f"artifacts/models/health_age-{row['method']}")
        attackers, releases = Attackers(labels, rows, 0), model.sent(data.inputs, trial_noise(0))
        found = {
            "basic": attackers.mlps(releases, LINEUP.grid.settings()),
            "decensor": attackers.with_inputs(releases, data.inputs, model.record)[0],
        }
        truth = labels.codes[rows.score]
        return {
            name: {
                "release": row[name],
                "ours": max(accuracy(g.score, truth) or 0 for g in attempts),
            }
            for name, attempts in ((name, attempts.values()) for name, attempts in found.items())
        }

    results = side_by_side([partial(attacked, row) for row in theirs.to_dict("records")])
    return dict(zip(theirs["method"], results, strict=True))
