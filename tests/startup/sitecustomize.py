"""Python runs this first in each process that a test starts, since conftest puts it on the path."""

import atexit
import gc

# DVC, Prefect and MLflow would search their imports for garbage, as they start and as they end.
gc.set_threshold(200_000)
atexit.register(gc.freeze)
