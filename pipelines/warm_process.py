"""A process that runs job after job, so that it imports, starts CUDA and reads the data once.

It reads the id of a flow run from each line of its input, and answers with a line.
"""

import os
import sys
import time
from contextlib import suppress
from pathlib import Path
from uuid import UUID

COMPLETED, FAILED, OUTDATED = "completed", "failed", "outdated"


def code_changed_since(moment: float) -> bool:
    """Returns whether the file of any imported module has changed or gone since this time.

    Job keys are computed from the code on disk, so they would no longer describe the code that this
    process runs.
    """
    files = (
        getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())
    )
    paths = (Path(file) for file in files if isinstance(file, str))
    try:
        # Installers preserve a file's modification time, but they cannot preserve its ctime.
        return any(path.stat().st_ctime > moment for path in paths if path.is_absolute())
    except FileNotFoundError:
        return True


def main() -> None:
    """Runs each flow run that is named on standard input, until that ends or the code changes."""
    started = time.time()
    # The real standard output carries only the answers. What jobs print goes to standard error.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    from prefect.client.orchestration import get_client
    from prefect.engine import handle_engine_signals
    from prefect.flow_engine import run_flow_sync

    from infocensor.pipelines.entrypoints import job_flow

    for jobs_done, run_id in enumerate(UUID(line.strip()) for line in sys.stdin):
        if jobs_done > 0 and code_changed_since(started):
            print(OUTDATED, file=answers)
            return
        with handle_engine_signals(run_id), get_client(sync_client=True) as client:
            run = client.read_flow_run(run_id)
            state = run_flow_sync(job_flow, run, run.parameters, return_type="state")
        print(COMPLETED if state and state.is_completed() else FAILED, file=answers)


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        main()
