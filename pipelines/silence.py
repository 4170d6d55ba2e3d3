"""A run whose worker died would stay Running for ever. Crashed, it is resubmitted."""

import time
from datetime import timedelta
from typing import Any
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import State, StateType
from prefect.events.actions import ChangeFlowRunState
from prefect.events.filters import EventFilter, EventResourceFilter
from prefect.events.schemas.automations import AutomationCore, EventTrigger, Posture
from prefect.events.schemas.events import ResourceSpecification
from prefect.states import Crashed

_NAME, _MESSAGE = "{}: crash runs whose worker died", "its worker stopped sending heartbeats"


def watch_for_dead_workers(client: SyncPrefectClient, pool: str, kind: str, seconds: int) -> None:
    # A pod may rightly wait a long time for a GPU; a process that has not started is lost.
    signs = ["heartbeat", "Running", *(["Pending", "Submitting"] if kind == "process" else [])]
    related: Any = {"prefect.resource.role": "work-pool", "prefect.resource.name": pool}
    automation = AutomationCore(
        name=_NAME.format(pool),
        trigger=EventTrigger(
            match=ResourceSpecification({"prefect.resource.id": "prefect.flow-run.*"}),
            match_related=related,
            after={f"prefect.flow-run.{sign}" for sign in signs},
            expect={"prefect.flow-run.*"},
            for_each={"prefect.resource.id"},
            posture=Posture.Proactive,
            threshold=1,
            within=timedelta(seconds=seconds),
        ),
        actions=[
            ChangeFlowRunState(
                name=None,
                force=False,
                state=StateType.CRASHED,
                message=_MESSAGE,
            )
        ],
    )
    if existing := client.read_automations_by_name(automation.name):
        client.update_automation(existing[0].id, automation)
    else:
        client.create_automation(automation)


class Watchdog:
    """The driver applies the automation's rule too: a busy or restarted server misses runs."""

    def __init__(self, client: SyncPrefectClient, pool: str) -> None:
        found = client.read_automations_by_name(_NAME.format(pool))
        trigger = next((own.trigger for own in found if own.enabled), None)
        self._rule = trigger if isinstance(trigger, EventTrigger) else None
        self._last_signs: dict[UUID, tuple[UUID, UUID]] = {}
        self._next_round = 0.0

    def look(self, client: SyncPrefectClient, states: dict[UUID, State | None]) -> None:
        if self._rule is None or time.monotonic() < self._next_round:
            return
        signs = {}
        for run, state in states.items():
            if state is None or f"prefect.flow-run.{state.name}" not in self._rule.after:
                continue
            about = EventFilter(resource=EventResourceFilter(id=[f"prefect.flow-run.{run}"]))
            for latest in client.read_events(about, limit=1).events:
                signs[run] = state.id, latest.id
                if signs[run] == self._last_signs.get(run):
                    client.set_flow_run_state(run, Crashed(message=_MESSAGE))
        self._last_signs = signs
        self._next_round = time.monotonic() + self._rule.within.total_seconds()
