"""Marks the runs of a dead worker or driver as crashed, since it cannot report that itself."""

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
# DRIVERS stands in for a pool's name, because a driver that is started by hand belongs to no pool.
DRIVERS, _DRIVER_FLOWS = "infocensor's drivers", [SWEEP_FLOW, FAN_OUT_FLOW]


def _watch(
    client: SyncPrefectClient, name: str, related: Any, extra_events: list[str], seconds: int
) -> None:
    """Creates or updates the automation that marks silent runs as crashed.

    A run is silent if no event follows within `seconds` of a heartbeat, of its start, or of one of
    `extra_events`. `related` selects the runs.
    """
    automation = AutomationCore(
        name=_NAME.format(name),
        trigger=EventTrigger(
            match=ResourceSpecification({"prefect.resource.id": "prefect.flow-run.*"}),
            match_related=related,
            after={
                f"prefect.flow-run.{event}" for event in ("heartbeat", "Running", *extra_events)
            },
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
    """Makes the server mark a run on this pool as crashed after `seconds` of silence."""
    related = {"prefect.resource.role": "work-pool", "prefect.resource.name": pool}
    # A pod may rightly wait a long time for a GPU; a process that has not started is lost.
    extra_events = ["Pending", "Submitting"] if kind == "process" else []
    _watch(client, pool, related, extra_events, seconds)


def watch_for_dead_drivers(client: SyncPrefectClient, seconds: int) -> None:
    """Makes the server mark a driver's run as crashed when its heartbeats stop."""
    related = {"prefect.resource.role": "flow", "prefect.resource.name": _DRIVER_FLOWS}
    # Nothing waits for a driver to be marked as crashed, so we allow one more late heartbeat.
    _watch(client, DRIVERS, related, [], seconds + HEARTBEAT_SECONDS)


def running_drivers(client: SyncPrefectClient) -> dict[UUID, State | None]:
    """Returns the states of the drivers' flow runs that are marked as running, by id."""
    runs = client.read_flow_runs(
        flow_filter=FlowFilter.model_validate({"name": {"any_": _DRIVER_FLOWS}}),
        flow_run_filter=FlowRunFilter.model_validate({"state": {"type": {"any_": ["RUNNING"]}}}),
    )
    return {run.id: run.state for run in runs}


class Watchdog:
    """Applies a pool's automation from the client too, as a busy or restarted server misses runs.

    It does nothing if the automation is missing or disabled.
    """

    def __init__(self, client: SyncPrefectClient, pool: str) -> None:
        automations = client.read_automations_by_name(_NAME.format(pool))
        trigger = next(
            (automation.trigger for automation in automations if automation.enabled), None
        )
        self._rule = trigger if isinstance(trigger, EventTrigger) else None
        # The ids of each run's state and of its latest event, as of the last check.
        self._last_activity: dict[UUID, tuple[UUID, UUID]] = {}
        self._next_check = 0.0

    def is_due(self) -> bool:
        """Returns whether the automation's time limit has passed since the last check."""
        return self._rule is not None and time.monotonic() >= self._next_check

    def check(self, client: SyncPrefectClient, states: dict[UUID, State | None]) -> None:
        """If a check is due, marks as crashed each run that has been silent since the last one."""
        if self._rule is None or not self.is_due():
            return
        activity = {}
        for run, state in states.items():
            if state is None or f"prefect.flow-run.{state.name}" not in self._rule.after:
                continue
            run_filter = EventFilter(resource=EventResourceFilter(id=[f"prefect.flow-run.{run}"]))
            # An outage may have lost every event of a run.
            latest = (event.id for event in client.read_events(run_filter, limit=1).events)
            activity[run] = state.id, next(latest, state.id)
            if activity[run] == self._last_activity.get(run):
                client.set_flow_run_state(run, Crashed(message=_MESSAGE))
        self._last_activity = activity
        self._next_check = time.monotonic() + self._rule.within.total_seconds()
