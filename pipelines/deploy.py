"""Creating our pools, deployments, schedule and automation on a Prefect server. Safe to repeat."""

import json
from pathlib import Path
from typing import Any, NamedTuple
from uuid import UUID

from prefect import Flow
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.actions import DeploymentScheduleCreate, WorkPoolCreate
from prefect.client.schemas.schedules import CronSchedule
from prefect.exceptions import ObjectNotFound
from prefect.workers.process import ProcessWorker
from pydantic import ValidationError

import infocensor
from infocensor.pipelines import HEARTBEAT_SECONDS, driver_pool, entrypoints
from infocensor.pipelines.server import check_server, ensure_queues
from infocensor.pipelines.sweep import read_spec
from infocensor.pipelines.watchdog import watch_for_dead_drivers, watch_for_dead_workers
from infocensor.quiet import QUIET
from infocensor.support.errors import InputError


class Sweep(NamedTuple):
    """A sweep to deploy: its project's folder, its file, and optionally a cron schedule."""

    project: Path
    spec: Path
    cron: str | None = None
    timezone: str = "UTC"


def _read_template(path: Path) -> dict[str, Any]:
    """Reads and validates the job template of a Kubernetes work pool."""
    try:
        template: dict[str, Any] = json.loads(path.read_bytes())
        WorkPoolCreate(name="check", type="kubernetes", base_job_template=template)
    except ValueError as error:
        raise InputError(f"{path} is not a work-pool job template: {error}") from None
    return template


def _schedules(sweep: Sweep) -> list[DeploymentScheduleCreate]:
    """Returns the sweep's cron schedule in a list, which is empty if it runs only on demand."""
    if sweep.cron is None:
        return []
    try:
        return [
            DeploymentScheduleCreate(
                schedule=CronSchedule(cron=sweep.cron, timezone=sweep.timezone)
            )
        ]
    except ValidationError:
        raise InputError(
            f"'{sweep.cron}' in '{sweep.timezone}' is not a schedule. Give five cron fields, "
            "such as '0 2 * * *', and a time zone such as Europe/Paris."
        ) from None


def _ensure_pool(
    client: SyncPrefectClient, name: str, kubernetes_template: dict[str, Any] | None
) -> str:
    """Creates the work pool if it is missing, and returns its type.

    An existing pool keeps its settings unless a template is given.
    """
    try:
        existing_kind = client.read_work_pool(name).type
    except ObjectNotFound:
        existing_kind = None
    if existing_kind and kubernetes_template is None:
        return existing_kind
    kind = "process" if kubernetes_template is None else "kubernetes"
    if existing_kind not in (None, kind):
        raise InputError(
            f"The pool '{name}' is of type {existing_kind}. Choose another name with --pool."
        )
    # We use the client, because `prefect work-pool create` would make the server call GitHub.
    template = kubernetes_template or ProcessWorker.get_default_base_job_template()
    client.create_work_pool(
        WorkPoolCreate(name=name, type=kind, base_job_template=template), overwrite=True
    )
    return kind


def _deploy(
    client: SyncPrefectClient, flow: Flow[..., Any], name: str, pool: str, **options: Any
) -> UUID:
    """Creates or updates a deployment of this flow on a pool, and returns its id."""
    return client.create_deployment(
        flow_id=client.create_flow_from_name(flow.name),
        name=name,
        version=infocensor.__version__,
        description=flow.description,
        work_pool_name=pool,
        entrypoint=f"{entrypoints.__name__}.{flow.fn.__name__}",
        parameter_openapi_schema=flow.parameters.model_dump_for_openapi(),
        job_variables={
            "env": QUIET | {"PREFECT_FLOWS_HEARTBEAT_FREQUENCY": str(HEARTBEAT_SECONDS)}
        },
        **options,
    )


def deploy(
    pool: str, sweep: Sweep | None, *, dead_after: int, kubernetes_template: Path | None
) -> list[str]:
    """Sets up the pools, automations and deployments, and returns a line that describes each.

    A run that sends no heartbeat for `dead_after` seconds will be marked as crashed.
    """
    template = _read_template(kubernetes_template) if kubernetes_template else None
    name, schedules = (read_spec(sweep.spec).name, _schedules(sweep)) if sweep else ("", [])
    check_server()
    with get_client(sync_client=True) as client:
        kinds = {
            pool: _ensure_pool(client, pool, template),
            driver_pool(pool): _ensure_pool(client, driver_pool(pool), None),
        }
        ensure_queues(pool)
        for pool_name, kind in kinds.items():
            watch_for_dead_workers(client, pool_name, kind, dead_after)
        watch_for_dead_drivers(client, dead_after)
        _deploy(client, entrypoints.job_flow, pool, pool)
        lines = [f"pool        {pool_name} ({kind})" for pool_name, kind in kinds.items()]
        lines.append(f"automation  crashes runs that are silent for {dead_after} s")
        lines.append(f"deployment  {entrypoints.job_flow.name}/{pool}")
        if sweep is not None:
            parameters = {
                "project": str(sweep.project),
                "spec": str(sweep.spec.resolve()),
                "pool": pool,
            }
            _deploy(
                client,
                entrypoints.sweep_flow,
                f"{pool}-{name}",
                driver_pool(pool),
                parameters=parameters,
                schedules=schedules,
            )
            when = f"'{sweep.cron}' {sweep.timezone}" if sweep.cron else "on demand"
            lines.append(f"deployment  {entrypoints.sweep_flow.name}/{pool}-{name}, {when}")
    return lines
