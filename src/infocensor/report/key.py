"""What the names in the tables mean, for the report and for MLflow."""

import pandas as pd

METHOD_KEY = {
    "standard": "no defence",
    "adversarial": "trained against an attacker",
    "tiprdc": "TIPRDC, which also keeps what it can of the input",
    "vae": "a variational encoder that adds noise",
    "infocensor": "the paper's method, which sends a noisy vector",
    "tilted": "sends only a class, chosen to leak little",
    "prediction": "sends only the predicted class, with no defence",
    "noise": "the standard vector plus noise",
    "leace": "the standard vector after linear erasure",
    "geometry": "a learned map that keeps an embedding's neighbours",
    "selective": "sends a centroid for the rows that tell most",
    "centroid": "sends one of a few centroids",
}
FIGURE_KEY = {
    "accuracy": "of the task, on the test rows",
    "attack_…": "the headline attack, chosen on validation rows and scored once. Lower is better",
    "basic_…, decensor_…": "the paper's two attacks, each at the best of its settings",
    "majority_…": "a blind guess, which is the least that an attacker gets",
    "…_whole, …_train": "the attacker knows part of all rows, or only of the training rows",
    "certified": "a bound on any attack on a new record. It is empty where no bound applies, as "
    "for a vector without noise, and that does not mean safe",
}


def table_key(table: pd.DataFrame) -> str:
    present = set(table["method"])
    return " ".join(f"{name}: {text}." for name, text in METHOD_KEY.items() if name in present)
