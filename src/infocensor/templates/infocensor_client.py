"""Runs client.onnx with ONNX Runtime and NumPy alone. Run this file to check it."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

HERE = Path(__file__).parent
SESSION = onnxruntime.InferenceSession(HERE / "client.onnx")
*COLUMNS, RANDOM = json.loads((HERE / "inputs.json").read_bytes())["client"]


def _run(columns: Mapping[str, Any], random: Any) -> Any:
    feeds = {"random": np.array(random, np.uint8)}
    for port in COLUMNS:
        values = list(columns[port["name"]])
        if port["type"] == "string":
            feeds[port["name"]] = np.array(["" if v is None else str(v) for v in values], object)
        else:
            feeds[port["name"]] = np.array(values, port["type"])
    return SESSION.run(["z"], feeds)[0]


def encode(columns: Mapping[str, Any]) -> Any:
    """One release of each row. `columns` maps each input's name to its values, a row each."""
    rows, (width,) = len(columns[COLUMNS[0]["name"]]), RANDOM["shape"]
    # New bytes from the system's generator for every row. Never seed, reuse, log or send them.
    return _run(columns, np.frombuffer(os.urandom(rows * width), np.uint8).reshape(rows, width))


if __name__ == "__main__":
    check = json.loads((HERE / "port_check.json").read_bytes())
    released = _run(check["inputs"], check["inputs"]["random"])
    np.testing.assert_allclose(released, check["z"], rtol=1e-5, atol=1e-5)
    print(f"client.onnx gives the expected releases for all {len(released)} rows.")
