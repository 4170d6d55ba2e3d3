"""Searches a FAISS index of censored embeddings. docs/embeddings.md walks through it.

python examples/censored_index.py MODEL Z.parquet "a query"
"""

import sys

import faiss
import numpy as np
import pandas as pd

import infocensor


def search(model_folder: str, released_file: str, query: str, count: int = 5) -> list[object]:
    """The ids of the nearest records. `released_file` is what `encode --id id` wrote."""
    # On the server, which sees only releases.
    released = pd.read_parquet(released_file)
    vectors = np.ascontiguousarray(released.drop(columns="id").to_numpy(), np.float32)
    faiss.normalize_L2(vectors)
    index = faiss.IndexFlatIP(vectors.shape[1])
    index.add(vectors)

    # On the client. A query goes through the same encoder, and is censored like any record.
    model = infocensor.load(model_folder)
    asked = model.encode({str(model.record.inputs.column): [query]})
    faiss.normalize_L2(asked)

    _, rows = index.search(asked, count)
    return list(released["id"].iloc[rows[0]])


if __name__ == "__main__":
    print(*search(sys.argv[1], sys.argv[2], sys.argv[3]), sep="\n")
