"""The gateway as a terminal: it asks for each request's place, and reports how the request ended.

Every task that is submitted is either withdrawn or given one outcome. The calls to the controller
from one turn of the event loop are made together, since it and aiohttp crowd each other out of the
processor's caches.
"""

import asyncio
import itertools
import secrets
import threading
from collections.abc import Iterable
from contextlib import suppress

from librt.vecs import vec

from offramp import words
from offramp.wire import TURNAROUND_S, request_id
from offramp_controller.core.decision.result import Assignment
from offramp_controller.core.enums import MaskReason, Outcome, Placement
from offramp_controller.core.events import (
    Report,
    Reports,
    TaskKey,
    TaskRequest,
    TerminalState,
    Timing,
    Uplinks,
)
from offramp_controller.core.nodes.node import NodeState
from offramp_controller.errors import LimitReached
from offramp_controller.gateway.errors import GatewayError
from offramp_controller.service.daemon import Daemon
from offramp_controller.service.ending import Split

_LINK_BITS_PER_S = 1e15  # so that the transfer is learned as part of the run time
_REFRESH_S = 1.0
_PATIENCE_S = 5.0  # for a late reply, which tells more of a server than a bare miss
_SENDER = "gateway"


def _links(names: list[str]) -> Uplinks:
    return Uplinks(names, vec[float]([_LINK_BITS_PER_S] * len(names)))


class Tasks:
    """`servers` names the nodes that the gateway can call."""

    def __init__(self, daemon: Daemon, servers: Iterable[str]) -> None:
        self.daemon = daemon
        self.loop = asyncio.get_running_loop()
        self.thread = threading.get_ident()
        self.exchanges = 0  # in progress. The task of a lone one need not wait for others
        self._servers = list(servers)
        self._incarnation = secrets.randbits(62)
        self._ids, self._sequence = itertools.count(1), itertools.count(1)
        self._terminal = TerminalState()
        self._links = _links([])
        self.resent: dict[TaskKey, tuple[Uplinks, list[str]]] = {}  # while waiting, with the tried
        self._refresh_s = 0.0
        self._unsubmitted: list[GatewayTask] = []
        self._unsent: list[Report] = []
        self._will_flush = False

    def use_servers(self, servers: Iterable[str]) -> None:
        self._servers = list(servers)
        self._refresh_links(self.loop.time())

    def _refresh_links(self, now_s: float) -> None:
        """Leave out any server whose name an agent has taken. Held requests share the links."""
        self._refresh_s = now_s + _REFRESH_S
        with self.daemon.locked() as (frontend, _):
            nodes = frontend.site.nodes.by_name
            names = [n for n in self._servers if n not in nodes or not nodes[n].incarnation]
            if names != self._links.nodes:
                self._links.nodes, self._links.rates = names, _links(names).rates
                for links, tried in self.resent.values():
                    others = self.links_but(tried)
                    links.nodes, links.rates = others.nodes, others.rates

    def links_but(self, tried: list[str]) -> Uplinks:
        return _links([name for name in self._links.nodes if name not in tried])

    def new(
        self, tenant: str, service: str, size_bytes: int, due_s: float, priority: float | None
    ) -> "GatewayTask":
        if (now_s := self.loop.time()) >= self._refresh_s:
            self._refresh_links(now_s)
        key = TaskKey(tenant, self._incarnation, str(next(self._ids)))
        left_s = max(due_s - now_s, 1e-6)
        request = TaskRequest(key, service, float(size_bytes), left_s, self._terminal, self._links)
        request.hold, request.can_run_locally, request.priority = True, False, priority
        request.place_only, request.round_trip_s = True, TURNAROUND_S
        return GatewayTask(self, request)

    def new_report(self, request: TaskRequest, outcome: Outcome) -> Report:
        return Report(next(self._sequence), request.key, request.service, outcome)

    def submit(self, task: "GatewayTask") -> None:
        self._unsubmitted.append(task)
        if self.exchanges == 1:
            self.flush()
        else:
            self._flush_soon()

    def send(self, report: Report) -> None:
        self._unsent.append(report)
        self._flush_soon()

    def _flush_soon(self) -> None:
        if not self._will_flush:
            self._will_flush = True
            self.loop.call_soon(self.flush)

    def flush(self) -> None:
        self._will_flush = False
        reports, self._unsent = self._unsent, []
        if reports:
            self.daemon.report(Reports(_SENDER, self._incarnation, reports))
        if self._unsubmitted:
            tasks, self._unsubmitted = self._unsubmitted, []
            answers = [(task, task.submit()) for task in tasks]
            with self.daemon.locked():  # another thread may be filling in a deferred one
                for task, assignment in answers:
                    if assignment is not None and assignment.placement is not Placement.DEFERRED:
                        task.receive(assignment)

    def _health(self, service: str, tried: list[str]) -> dict[NodeState, MaskReason]:
        """Of the other servers that offer a service. Every server offers ""."""
        with self.daemon.locked() as (frontend, now_s):
            nodes = [frontend.site.nodes.by_name[n] for n in self._servers if n not in tried]
            return {
                node: node.health(now_s)
                for node in nodes
                if (service in node.offers or not service) and not node.incarnation
            }

    def has_other_node(self, service: str, tried: list[str]) -> bool:
        return MaskReason.ELIGIBLE in self._health(service, tried).values()

    def ready_node(self, service: str, tried: list[str]) -> NodeState:
        """For a request that needs no slot. Raises GatewayError if there is none."""
        healths = self._health(service, tried)
        for node, health in healths.items():
            if health is MaskReason.ELIGIBLE:
                return node
        raise _refusal(service, next(iter(healths.values()), MaskReason.SERVICE), 0.0)


def _refusal(service: str, why: MaskReason, predicted_delay_s: float) -> GatewayError:
    reason = words.MASK_REASONS[why]
    sentence = words.explain_refusal(reason, predicted_delay_s)
    if why is MaskReason.UNREACHABLE:
        sentence = "the nodes that offer it have agents, or no http(s) address"
    return GatewayError(reason, f"no node took {service!r}: {sentence}")


class GatewayTask:
    def __init__(self, tasks: Tasks, request: TaskRequest) -> None:
        self.request = request
        self.request_id = request_id(request.key.incarnation, request.key.task_id)
        self.transfer_s = 0.0  # of its body from the caller, before it became a task
        self.sent_s: float | None = None  # to the server that has it
        self._tasks = tasks
        self._made_s = self._asked_s = tasks.loop.time()
        self._deciding_s = 0.0
        self._submitted_s = 0.0
        self._released: asyncio.Future[Assignment] = tasks.loop.create_future()
        self._given_up: tuple[tuple[str, Outcome], ...] = ()
        self._is_open = False  # the controller waits for its outcome

    def _ask_again(self, tried: list[str]) -> None:
        request, now_s = self.request, self._tasks.loop.time()
        self._asked_s = now_s
        request.links = self._tasks.links_but(tried)
        self._tasks.resent[request.key] = request.links, tried
        request.deadline_s = max(self._submitted_s + request.deadline_s - now_s, 1e-6)
        request.resent, self._released = True, self._tasks.loop.create_future()

    async def place(self, tried: list[str]) -> NodeState:
        """Wait for a slot on a node that it has not tried. Raises GatewayError if it gets none."""
        if tried:
            self._ask_again(tried)
        released = self._released
        self._tasks.submit(self)
        try:
            assignment = await released
        except LimitReached as error:
            raise GatewayError("gateway_full", str(error)) from None
        except asyncio.CancelledError:
            if not released.cancelled() and released.exception() is None:
                self._leave_unused(released.result())
            elif self._tasks.daemon.withdraw(self.request.key):
                self._is_open = False
            raise
        finally:
            if tried:
                del self._tasks.resent[self.request.key]
        if assignment.node is None:
            self.end(Outcome.REFUSED)
            raise _refusal(self.request.service, assignment.refusal, assignment.predicted_delay_s)
        return assignment.node

    def submit(self) -> Assignment | None:
        """None: its caller has left, or has been given the controller's error."""
        if self._released.cancelled():
            if self.request.resent:
                self.end(Outcome.REFUSED)
            return None
        self._submitted_s = self._tasks.loop.time()
        try:
            assignment = self._tasks.daemon.submit(self.request, self._deliver)
        except Exception as error:
            self._released.set_exception(error)
            return None
        self._is_open = True
        self._deciding_s += self._tasks.loop.time() - self._asked_s
        return assignment

    def _deliver(self, assignment: Assignment) -> None:
        """It is called from any thread, under the daemon's lock."""
        loop = self._tasks.loop
        if threading.get_ident() == self._tasks.thread:
            loop.call_soon(self.receive, assignment)
        else:
            with suppress(RuntimeError):  # the gateway has stopped
                loop.call_soon_threadsafe(self.receive, assignment)

    def receive(self, assignment: Assignment) -> None:
        """It may be called twice."""
        if self._released.cancelled():
            self._leave_unused(assignment)
        elif not self._released.done():
            self._released.set_result(assignment)

    def _leave_unused(self, assignment: Assignment) -> None:
        if self._is_open:
            self.end_unjudged(Outcome.REFUSED, assignment.node)

    def give_up(self, node: NodeState, outcome: Outcome) -> None:
        """A node has refused or failed. Its slot is free, and the task may go on elsewhere."""
        self._given_up += ((node.name, outcome),)
        self.sent_s = None
        report = self._tasks.new_report(self.request, Outcome.UNSPECIFIED)
        report.given_up = self._given_up
        self._tasks.send(report)

    def end(self, outcome: Outcome, node: NodeState | None = None, answered: bool = False) -> None:
        """With a node, the outcome and the time taken are evidence about that node."""
        report = self._outcome_report(outcome, node)
        report.answered_late = answered and outcome is Outcome.MISSED
        self._tasks.send(report)

    def miss(self, node: NodeState | None) -> None:
        """Count an overdue task. It keeps its slot until `end`, which counts nothing more."""
        report = self._outcome_report(Outcome.MISSED, node)
        report.still_running = True
        self._tasks.send(report)

    def _outcome_report(self, outcome: Outcome, node: NodeState | None) -> Report:
        self._is_open = False
        report = self._tasks.new_report(self.request, outcome)
        report.delay_s = self._tasks.loop.time() - self._submitted_s
        report.given_up = self._given_up
        timing = report.timing = Timing()
        timing.deciding_s, timing.waiting_s, timing.transfer_s, timing.running_s = self.split()
        if node is not None:
            report.placement, report.node = Placement.EDGE, node.name
        return report

    def split(self) -> Split:
        """So far. Its time at servers that it has left counts as waiting."""
        now_s = self._tasks.loop.time()
        sent_s = now_s if self.sent_s is None else self.sent_s
        waiting_s = max(sent_s - self._made_s - self._deciding_s, 0.0)
        return Split(self._deciding_s, waiting_s, self.transfer_s, now_s - sent_s)

    def end_unjudged(self, outcome: Outcome, node: NodeState | None) -> None:
        """Free the node's slot. How the task ended says nothing of its speed or its health."""
        if node is not None:
            self._given_up += ((node.name, Outcome.UNSPECIFIED),)
        self.end(outcome)

    def overdue_s(self) -> float:
        """When to report a miss without waiting any longer for the server to finish."""
        deadline_s = self.request.deadline_s
        return self._submitted_s + deadline_s + min(deadline_s, _PATIENCE_S)
