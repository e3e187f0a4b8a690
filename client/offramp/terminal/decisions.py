"""Gets a decision from the controller, or makes one when the controller does not answer."""

import asyncio
import time
from collections import deque

from offramp import words
from offramp.errors import ControllerUnavailable, DeadlineMissed
from offramp.terminal.controller_link import ControllerLink
from offramp.terminal.held_tasks import HeldTasks
from offramp.terminal.reach import Reach
from offramp.terminal.results import LOCAL, Decision, Place
from offramp.terminal.task import Task
from offramp.terminal.timing import Timing
from offramp.v1 import task_pb2
from offramp.v1.terminal_pb2 import DecideRequest, DecideResponse, Fallback

_LONGEST_WAIT_S = 1.0
_RETRY_S = 0.05
_MAX_KNOWN_NODES = 8  # for each service
_MAX_SERVICES = 1024
_DEFAULT_PRIORITY = 0.5
# What a controller answers while it has not heard from its nodes. Any other refusal stands.
_DOUBTFUL_REFUSALS = (
    task_pb2.MASK_REASON_UNSPECIFIED,
    task_pb2.MASK_REASON_SERVICE,
    task_pb2.MASK_REASON_SILENT,
)


def _place(message: DecideResponse | Fallback) -> Place | None:
    if message.placement == task_pb2.PLACEMENT_EDGE:
        return Place(message.node, message.address)
    return LOCAL if message.placement == task_pb2.PLACEMENT_LOCAL else None


class DecisionSource:
    """`patience` is the fraction of a deadline spent waiting for the controller."""

    def __init__(
        self, link: ControllerLink, held: HeldTasks, reach: Reach, patience: float
    ) -> None:
        self._link = link
        self._held = held
        self._reach = reach
        self._patience = patience
        self._nodes: dict[str, deque[Place]] = {}  # by service, the most recent first

    def _remember(self, service: str, places: list[Place]) -> None:
        if nodes := [place for place in places if not place.is_local]:
            names = {place.node for place in nodes}
            older = [place for place in self._nodes.pop(service, ()) if place.node not in names]
            self._nodes[service] = deque([*nodes, *older][:_MAX_KNOWN_NODES])
            if len(self._nodes) > _MAX_SERVICES:
                del self._nodes[next(iter(self._nodes))]

    def _known_nodes(self, service: str) -> list[Place]:
        return [place for place in self._nodes.get(service, ()) if place in self._reach]

    def _places_without_controller(self, request: DecideRequest) -> list[Place]:
        """The terminal itself if it can run the task, and the known nodes in round-robin order."""
        if nodes := self._known_nodes(request.service):
            known = self._nodes[request.service]
            known.rotate(-1 - known.index(nodes[0]))
        return [LOCAL, *nodes] if request.can_run_locally else nodes

    def _can_go_on_alone(self, request: DecideRequest) -> bool:
        known = self._nodes.get(request.service, ())
        return request.can_run_locally or any(place in self._reach for place in known)

    async def _ask(
        self, request: DecideRequest, due_s: float, patience_s: float
    ) -> DecideResponse | None:
        link = self._link
        if self._can_go_on_alone(request):
            wait_s = min(patience_s, due_s - time.monotonic())
            return None if link.down else await link.ask(request, due_s, wait_s)
        # With nowhere else to go, the task loses nothing by waiting.
        while (left_s := due_s - time.monotonic()) > 0.0:
            if (response := await link.ask(request, due_s, left_s)) is not None:
                return response
            await asyncio.sleep(min(_RETRY_S, due_s - time.monotonic()))
        raise ControllerUnavailable(
            f"no controller answered at {link.target} before the deadline, no node in reach is "
            f"known for {request.service!r}, and the task cannot run locally"
        )

    async def _wait_for_release(self, task: Task, patience_s: float) -> DecideResponse | None:
        request, due_s = task.request, task.due_s
        while True:
            leave_after_s = patience_s if self._can_go_on_alone(request) else None
            response = await self._held.wait(request, due_s, leave_after_s)
            if response is None and time.monotonic() >= due_s:
                missed = f"missed its {due_s - task.arrived_s:.3g} s waiting for a server"
                raise DeadlineMissed(f"{request.service!r} {missed}")
            response = response or await self._ask(request, due_s, patience_s)
            if response is None or response.placement != task_pb2.PLACEMENT_DEFERRED:
                return response

    async def _ask_until_released(self, task: Task) -> DecideResponse | None:
        patience_s = min(self._patience * (task.due_s - task.arrived_s), _LONGEST_WAIT_S)
        try:
            response = await self._ask(task.request, task.due_s, patience_s)
        finally:
            answered_s = time.monotonic()
            task.timing = Timing(answered_s - task.arrived_s)
        if task.request.hold and response and response.placement == task_pb2.PLACEMENT_DEFERRED:
            try:
                return await self._wait_for_release(task, patience_s)
            finally:
                task.timing += Timing(waiting_s=time.monotonic() - answered_s)
        return response

    async def _places(self, task: Task) -> tuple[DecideResponse | None, list[Place]]:
        """Where to try the task, in order; and the controller's answer, if that is followed."""
        request, places = task.request, []
        response = await self._ask_until_released(task)
        if response is not None and (first := _place(response)) is not None:
            places = [first, *filter(None, map(_place, response.fallbacks))]
            self._remember(request.service, places)
        elif response is None or (
            self._link.is_recovering and response.refusal in _DOUBTFUL_REFUSALS
        ):
            response, places = None, self._places_without_controller(request)
        elif task.is_step:
            return response, []  # its pipeline could no longer finish
        if request.can_run_locally and LOCAL not in places:
            places.append(LOCAL)
        sent_back = response is not None and task.timing.waiting_s and places[:1] == [LOCAL]
        if request.local_is_last_resort and not sent_back:  # an older daemon does not know of it
            places.sort(key=lambda place: place.is_local)
        return response, places

    async def decide(self, task: Task) -> Decision:
        request = task.request
        response, places = (None, [LOCAL]) if task.pinned else await self._places(task)
        task.reserved_s = response.reserved_s if response else 0.0
        own_priority = request.priority if request.HasField("priority") else _DEFAULT_PRIORITY
        return Decision(
            place=places[0] if places else None,
            fallbacks=tuple(places[1:]),
            service=request.service,
            size_bytes=request.size_bytes,
            cpu_share=(response.cpu_share if response else 0.0) or 1.0,
            priority=response.priority if response else own_priority,
            predicted_delay_s=response.predicted_delay_s if response else None,
            at_risk=response.at_risk if response else False,
            by_controller=response is not None,
            key=task.key,
            arrived_s=task.arrived_s,
            timing=task.timing,
            refusal=words.MASK_REASONS.get(response.refusal) if response and not places else None,
        )
