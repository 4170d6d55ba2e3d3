"""Switches off our dependencies' telemetry and compilers. It must run before they are imported."""

import os

QUIET = {
    "DVC_NO_ANALYTICS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
}
# On a GPU, torch would send an outer product to Triton, which needs a C compiler.
NO_COMPILER = {"TORCH_DISABLE_NATIVE_JIT": "1"}


def switch_off_telemetry() -> None:
    """Sets the environment variables above, except those that the user has already set."""
    for name, value in (QUIET | NO_COMPILER).items():
        os.environ.setdefault(name, value)
