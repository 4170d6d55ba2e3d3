"""Creating our pools, deployments, schedule and automation on a Prefect server. Safe to repeat."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from uuid import UUID

from prefect import Flow
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.actions import DeploymentScheduleCreate, WorkPoolCreate, WorkPoolUpdate
from prefect.client.schemas.objects import WorkPool
from prefect.client.schemas.schedules import CronSchedule
from prefect.exceptions import ObjectNotFound
from prefect.workers.process import ProcessWorker
from pydantic import ValidationError

import infocensor
from infocensor.pipelines import DEFAULT_PODS, HEARTBEAT_SECONDS, driver_pool, entrypoints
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
    client: SyncPrefectClient,
    name: str,
    kubernetes_template: dict[str, Any] | None = None,
    limit: int | None = None,
) -> WorkPool:
    """Creates the work pool if it is missing, and returns it.

    An existing pool keeps its settings, such as a pause, except for a template or limit given here.
    """
    kind = "process" if kubernetes_template is None else "kubernetes"
    try:
        pool = client.read_work_pool(name)
    except ObjectNotFound:
        # We use the client, because `prefect work-pool create` would make the server call GitHub.
        template = kubernetes_template or ProcessWorker.get_default_base_job_template()
        pool = client.create_work_pool(
            WorkPoolCreate(name=name, type=kind, base_job_template=template)
        )
    if kubernetes_template and pool.type != kind:
        raise InputError(
            f"The pool '{name}' is of type {pool.type}. Choose another name with --pool."
        )
    changes: dict[str, Any] = {}
    if kubernetes_template:
        changes["base_job_template"] = kubernetes_template
    if limit or (kubernetes_template and pool.concurrency_limit is None):
        # Prefect's Kubernetes worker would otherwise create a pod for every queued job at once.
        changes["concurrency_limit"] = limit or DEFAULT_PODS
    client.update_work_pool(name, WorkPoolUpdate(**changes))
    return client.read_work_pool(name)


def _deploy(
    client: SyncPrefectClient, flow: Flow[..., Any], name: str, pool: str, **options: Any
) -> UUID:
    """Creates or updates a deployment of this flow on a pool, and returns its id.

    A deployment or a schedule that the user has paused stays paused.
    """
    with suppress(ObjectNotFound):
        existing = client.read_deployment_by_name(f"{flow.name}/{name}")
        options["paused"] = existing.paused
        if existing.global_concurrency_limit:
            options["concurrency_limit"] = existing.global_concurrency_limit.limit
        for schedule in options.get("schedules", ()):
            schedule.active = all(earlier.active for earlier in existing.schedules)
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


def _describe(pool: WorkPool) -> str:
    notes = [pool.type]
    if pool.concurrency_limit is not None:
        notes.append(f"concurrency limit {pool.concurrency_limit}")
    if pool.is_paused:
        notes.append("paused")
    return f"pool        {pool.name} ({', '.join(notes)})"


def deploy(
    pool: str,
    sweep: Sweep | None,
    *,
    dead_after: int,
    kubernetes_template: Path | None,
    concurrency_limit: int | None = None,
) -> list[str]:
    """Sets up the pools, automations and deployments, and returns a line that describes each.

    A run that sends no heartbeat for `dead_after` seconds will be marked as crashed.
    """
    template = _read_template(kubernetes_template) if kubernetes_template else None
    name, schedules = (read_spec(sweep.spec).name, _schedules(sweep)) if sweep else ("", [])
    check_server()
    with get_client(sync_client=True) as client:
        pools = [
            _ensure_pool(client, pool, template, concurrency_limit),
            _ensure_pool(client, driver_pool(pool)),
        ]
        ensure_queues(pool)
        for each in pools:
            watch_for_dead_workers(client, each.name, each.type, dead_after)
        watch_for_dead_drivers(client, dead_after)
        _deploy(client, entrypoints.job_flow, pool, pool)
        lines = [_describe(each) for each in pools]
        lines.append(f"automation  marks a run as Crashed after {dead_after} s without a heartbeat")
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
