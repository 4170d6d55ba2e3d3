"""Plans, the two ways to run them, and the names of our objects on a Prefect server."""

JOB_FLOW = "infocensor-job"
SWEEP_FLOW = "infocensor-sweep"
FAN_OUT_FLOW = "infocensor-jobs"
# The shortest interval that Prefect allows.
HEARTBEAT_SECONDS = 30
DEFAULT_POOL = "infocensor"
# A pool has a work queue for each resource that a job may need. Prefect makes the first itself.
WORK_QUEUES = {"gpu": "default", "small-gpu": "small-gpu", "cpu": "cpu"}


def driver_pool(pool: str) -> str:
    """Sweeps get a pool of their own: on the jobs' pool, a waiting sweep would hold a GPU."""
    return f"{pool}-driver"
