"""The controller as the protocol shows it: messages come in with their time, and replies go out.

Every message is checked in full, against the limits too, before anything changes.
"""

import math
from collections.abc import Iterable
from typing import Final

from offramp.v1 import node_pb2, operator_pb2, terminal_pb2
from offramp.v1.terminal_pb2 import DecideResponse
from offramp_controller.core import limits
from offramp_controller.core.controller import Controller, Listener
from offramp_controller.core.decision.result import Assignment
from offramp_controller.core.enums import Placement
from offramp_controller.core.events import NodeSpec, Reports, TaskKey, TaskRequest
from offramp_controller.errors import BadRequest, LimitReached
from offramp_controller.policies import NamedPolicy
from offramp_controller.service import decoding, encoding
from offramp_controller.service.decoding import DecideCall
from offramp_controller.settings import Settings

# One of so many heartbeats lists every task, which restores any that the controller had no room
# for or has lost. Nodes take turns.
FULL_LIST_EVERY: Final = 100


def _reported_keys(reports: Reports) -> list[TaskKey]:
    return [report.key for report in reports.reports]


def _add_keys(keys: list[TaskKey], call: DecideCall) -> list[TaskKey]:
    """Of all that a call may make the controller remember."""
    keys.append(call.request.key)
    if call.request.step is not None:
        keys.append(call.request.step.pipeline)
    if call.reports is not None:
        keys += _reported_keys(call.reports)
    return keys


def configured_spec(message: node_pb2.NodeSpec) -> NodeSpec:
    return decoding.nested(f"node {message.name!r}", message, decoding.node_spec)


class Frontend:
    def __init__(
        self,
        settings: Settings,
        policy: NamedPolicy,
        configured: Iterable[node_pb2.NodeSpec] = (),
        listener: Listener | None = None,
        epoch: int = 0,
    ) -> None:
        self.settings = settings
        self.epoch = f"{epoch:08x}"
        self.policy = policy
        self.controller = Controller(settings, listener or Listener(), epoch, [])
        self.site = self.controller.site
        self.use_policy(policy)
        for message in configured:
            spec = configured_spec(message)
            self.site.nodes.check_room(spec)
            self.controller.configured.add(spec, 0.0)

    def use_policy(self, policy: NamedPolicy) -> None:
        self.policy = policy
        self.controller.use_policy(policy.policy, policy.revision, policy.weights)

    def reconfigure(
        self, settings: Settings, policy: NamedPolicy, nodes: list[NodeSpec], now_s: float
    ) -> None:
        self.controller.configured.check_room(nodes)
        self.settings = settings
        self.controller.change_settings(settings, now_s)
        self.use_policy(policy)
        self.controller.reconfigure(nodes, now_s)

    # Terminals

    def check_room(self, keys: list[TaskKey]) -> int:
        """Returns how many of the keys are new. Retries and reports of known tasks always fit."""
        known = self.site.tasks.by_key
        new = len({key for key in keys if key not in known})
        if new and len(known) + self.controller.reserved_tasks + new > limits.REMEMBERED_TASKS:
            raise LimitReached(f"the controller remembers {limits.REMEMBERED_TASKS} tasks already")
        return new

    def check_retry(self, request: TaskRequest, first: TaskRequest) -> None:
        """A retry repeats the task. `first` is the first request with its key in the same call."""
        task = self.site.tasks.by_key.get(request.key)
        before = first.service, first.size_bytes, first.work_cycles
        if task is not None and task.assignment is not None:
            before = task.service, task.size_bytes, task.declared_cycles
        if before != (request.service, request.size_bytes, request.work_cycles):
            problem = "was used for a task with another service, size or work"
            raise BadRequest("task_id", f"{request.key.task_id!r} {problem}")

    def decide(self, call: DecideCall, now_s: float) -> Assignment:
        self.check_room(_add_keys([], call))
        self.check_retry(call.request, call.request)
        return self.decide_checked(call, now_s)

    def decide_checked(self, call: DecideCall, now_s: float) -> Assignment:
        if call.reports is not None:
            self.controller.report(call.reports, now_s)
        return self.controller.decide(call.request, now_s)

    def reply(
        self, response: DecideResponse, assignment: Assignment, reports: Reports | None
    ) -> DecideResponse:
        """Fill in a new `response`, which acknowledges the reports that came with the request."""
        encoding.write_assignment(response, assignment, self.epoch)
        if reports is not None:
            response.acknowledged.extend([report.sequence for report in reports.reports])
        return response

    def report(self, message: terminal_pb2.Reports, now_s: float) -> list[int]:
        """Returns the sequence numbers to acknowledge."""
        reports = decoding.nested("reports", message, decoding.reports)
        self.check_room(_reported_keys(reports))
        self.controller.report(reports, now_s)
        return [report.sequence for report in reports.reports]

    # Nodes

    def register(
        self, request: node_pb2.RegisterRequest, now_s: float
    ) -> node_pb2.RegisterResponse:
        spec = decoding.nested("node", request.node, decoding.node_spec)
        interval_s = decoding.number("heartbeat_interval_s", request.heartbeat_interval_s)
        self.site.nodes.check_room(spec)
        node = self.controller.register(spec, now_s, request.instance, interval_s)
        return node_pb2.RegisterResponse(
            incarnation=node.incarnation, heartbeat_interval_s=node.interval_s, epoch=self.epoch
        )

    def heartbeat(
        self, request: node_pb2.HeartbeatRequest, now_s: float
    ) -> node_pb2.HeartbeatResponse:
        known = self.site.nodes.by_name.get(request.node.name)
        beat = decoding.heartbeat(request, known.spec if known else None)
        if known is not None and beat.spec is not known.spec:
            self.site.nodes.check_room(beat.spec)
        node = self.controller.heartbeat(beat, now_s)
        return node_pb2.HeartbeatResponse(
            acknowledged=node.sequence,
            heartbeat_interval_s=node.interval_s,
            epoch=self.epoch,
            accepts_partial=(node.heartbeats + node.handle + 1) % FULL_LIST_EVERY != 0,
        )

    def leave(self, name: str, incarnation: int, now_s: float) -> None:
        self.controller.leave(decoding.name("node", name), incarnation, now_s)

    # Operators

    def drain(self, name: str, draining: bool, now_s: float) -> None:
        self.controller.drain(decoding.name("node", name), draining, now_s)

    def status(self, now_s: float) -> operator_pb2.StatusResponse:
        loads = self.controller.snapshot(now_s)
        status = encoding.status(self.site.totals, loads)
        status.epoch, status.window_s = self.epoch, self.settings.window_s
        status.policy, status.policy_revision = self.policy.name, self.policy.revision
        status.learned.extend(encoding.learned_services(self.site.run_times))
        status.spent = self.site.spending.total
        if (left := self.site.spending.left(now_s)) < math.inf:
            status.budget_left = max(left, 0.0)
        return status


class DecisionBatch:
    """Calls that are accepted or refused together, and then decided in order.

    Other events may come between them, so their room is reserved until `close`.
    """

    def __init__(self, frontend: Frontend, calls: list[DecideCall]) -> None:
        firsts: dict[TaskKey, TaskRequest] = {}
        keys: list[TaskKey] = []
        for index, call in enumerate(calls):
            try:
                frontend.check_retry(
                    call.request, firsts.setdefault(call.request.key, call.request)
                )
            except BadRequest as error:
                raise error.within(f"requests[{index}]") from None
            _add_keys(keys, call)
        self.response = terminal_pb2.DecideBatchResponse()
        self._frontend = frontend
        self._calls = calls
        self._decided: list[Assignment] = []
        self._reserved = frontend.check_room(keys)
        self._busy_s: dict[str, float] = {}  # until the last task placed on each terminal ends
        frontend.controller.reserved_tasks += self._reserved

    def decide(self, most: int, now_s: float) -> bool:
        """Decide the next calls, up to so many. False: that was the last of them."""
        for call in self._calls[len(self._decided) : len(self._decided) + most]:
            self._decided.append(self._decide(call, now_s))
        return len(self._decided) < len(self._calls)

    def answer(self) -> list[tuple[Assignment, DecideResponse]]:
        """Add the replies to the calls decided so far to `response`. Returns the deferred ones.

        The model and protobuf crowd each other out of the processor's caches, so it is quicker to
        decide many calls before answering any.
        """
        deferred, add = [], self.response.responses.add
        for index in range(len(self.response.responses), len(self._decided)):
            assignment = self._decided[index]
            response = self._frontend.reply(add(), assignment, self._calls[index].reports)
            if assignment.placement is Placement.DEFERRED:
                deferred.append((assignment, response))
        return deferred

    def _decide(self, call: DecideCall, now_s: float) -> Assignment:
        state, terminal = call.request.terminal, call.request.key.terminal
        if state.queue_s is not None and terminal in self._busy_s:
            state.has_queue, state.free_share, state.queue_s = True, 0.0, self._busy_s[terminal]
        assignment = self._frontend.decide_checked(call, now_s)
        if state.queue_s is not None and assignment.placement is Placement.LOCAL:
            self._busy_s[terminal] = assignment.predicted_delay_s
        return assignment

    def close(self) -> None:
        self._frontend.controller.reserved_tasks -= self._reserved
