"""Plans of jobs, running them on this machine or on a work pool, and our names in Prefect.

A driver is the process that has the project, plans its jobs and waits for their results.
"""

JOB_FLOW = "infocensor-job"
SWEEP_FLOW = "infocensor-sweep"
FAN_OUT_FLOW = "infocensor-jobs"
# This is the shortest interval between heartbeats that Prefect allows.
HEARTBEAT_SECONDS = 30
# Prefect shows this many unfinished jobs at a time. Each costs the driver a thread.
OPEN_TASKS = 256
# A Kubernetes job template sets this to the number of GPUs that the pod was given.
GPUS_VARIABLE = "INFOCENSOR_GPUS"
# How many pods a Kubernetes pool has at a time, unless the user says otherwise.
DEFAULT_PODS = 8
DEFAULT_POOL = "infocensor"
# A pool has a work queue for each resource that a job may need. Prefect makes the first itself.
WORK_QUEUES = {"gpu": "default", "small-gpu": "small-gpu", "cpu": "cpu"}


def driver_pool(pool: str) -> str:
    """Returns the name of the pool that runs the sweeps whose jobs go to `pool`.

    Sweeps get a pool of their own, because on the jobs' pool a waiting sweep would hold a GPU.
    """
    return f"{pool}-driver"
