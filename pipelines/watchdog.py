"""Crashing the runs of a worker or a driver that died, and so can no longer say so itself."""

import time
from datetime import timedelta
from typing import Any
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowFilter, FlowRunFilter
from prefect.client.schemas.objects import State, StateType
from prefect.events.actions import ChangeFlowRunState
from prefect.events.filters import EventFilter, EventResourceFilter
from prefect.events.schemas.automations import AutomationCore, EventTrigger, Posture
from prefect.events.schemas.events import ResourceSpecification
from prefect.states import Crashed

from infocensor.pipelines import FAN_OUT_FLOW, HEARTBEAT_SECONDS, SWEEP_FLOW

_NAME, _MESSAGE = "{}: crash runs whose worker died", "its process stopped sending heartbeats"
# In place of a pool's name. A driver that is started by hand belongs to none.
DRIVERS, _DRIVER_FLOWS = "infocensor's drivers", [SWEEP_FLOW, FAN_OUT_FLOW]


def _watch(
    client: SyncPrefectClient, name: str, related: Any, signs: list[str], seconds: int
) -> None:
    automation = AutomationCore(
        name=_NAME.format(name),
        trigger=EventTrigger(
            match=ResourceSpecification({"prefect.resource.id": "prefect.flow-run.*"}),
            match_related=related,
            after={f"prefect.flow-run.{sign}" for sign in ("heartbeat", "Running", *signs)},
            expect={"prefect.flow-run.*"},
            for_each={"prefect.resource.id"},
            posture=Posture.Proactive,
            threshold=1,
            within=timedelta(seconds=seconds),
        ),
        actions=[
            ChangeFlowRunState(name=None, force=False, state=StateType.CRASHED, message=_MESSAGE)
        ],
    )
    if existing := client.read_automations_by_name(automation.name):
        client.update_automation(existing[0].id, automation)
    else:
        client.create_automation(automation)


def watch_for_dead_workers(client: SyncPrefectClient, pool: str, kind: str, seconds: int) -> None:
    related = {"prefect.resource.role": "work-pool", "prefect.resource.name": pool}
    # A pod may rightly wait a long time for a GPU; a process that has not started is lost.
    _watch(client, pool, related, ["Pending", "Submitting"] * (kind == "process"), seconds)


def watch_for_dead_drivers(client: SyncPrefectClient, seconds: int) -> None:
    related = {"prefect.resource.role": "flow", "prefect.resource.name": _DRIVER_FLOWS}
    # Nothing waits for this verdict, so it can allow for a late heartbeat more.
    _watch(client, DRIVERS, related, [], seconds + HEARTBEAT_SECONDS)


def running_drivers(client: SyncPrefectClient) -> dict[UUID, State | None]:
    runs = client.read_flow_runs(
        flow_filter=FlowFilter.model_validate({"name": {"any_": _DRIVER_FLOWS}}),
        flow_run_filter=FlowRunFilter.model_validate({"state": {"type": {"any_": ["RUNNING"]}}}),
    )
    return {run.id: run.state for run in runs}


class Watchdog:
    """It applies an automation's rule too: a busy or restarted server misses runs."""

    def __init__(self, client: SyncPrefectClient, pool: str) -> None:
        found = client.read_automations_by_name(_NAME.format(pool))
        trigger = next((automation.trigger for automation in found if automation.enabled), None)
        self._rule = trigger if isinstance(trigger, EventTrigger) else None
        self._last_signs: dict[UUID, tuple[UUID, UUID]] = {}
        self._next_round = 0.0

    def is_due(self) -> bool:
        return self._rule is not None and time.monotonic() >= self._next_round

    def look(self, client: SyncPrefectClient, states: dict[UUID, State | None]) -> None:
        if self._rule is None or not self.is_due():
            return
        signs = {}
        for run, state in states.items():
            if state is None or f"prefect.flow-run.{state.name}" not in self._rule.after:
                continue
            about = EventFilter(resource=EventResourceFilter(id=[f"prefect.flow-run.{run}"]))
            # An outage may have lost every event of a run.
            latest = (event.id for event in client.read_events(about, limit=1).events)
            signs[run] = state.id, next(latest, state.id)
            if signs[run] == self._last_signs.get(run):
                client.set_flow_run_state(run, Crashed(message=_MESSAGE))
        self._last_signs = signs
        self._next_round = time.monotonic() + self._rule.within.total_seconds()
