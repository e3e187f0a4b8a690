"""The tasks that a node holds. It does no I/O and reads no clock.

The rules that it keeps:

- A task is refused if its service is not offered, the node is draining, or a queue limit
  would be exceeded.
- Tasks start in the order of the discipline. Ties go in arrival order.
- A waiting task that asks for it is refused once its run no longer fits before its deadline.
- Every attempt ends once, and is listed in heartbeats until each controller acknowledges it.
- Arrivals and ends are numbered, so that a heartbeat can leave out those that were acknowledged.
- A running task is served at its share of the cores, and never by more than one core.
"""

import math
import threading
from collections import deque
from dataclasses import dataclass, field
from itertools import takewhile

from offramp import wire
from offramp.node.run_times import RunTimes
from offramp.node.settings import NodeSettings
from offramp.node.worker import ParameterValue
from offramp.v1 import node_pb2, task_pb2
from offramp.v1.agent_pb2 import RunRequest, RunResponse

_MAX_ENDED = 8192  # attempts kept for heartbeats; through a long outage the oldest are dropped

AttemptKey = tuple[str, int, str]


def attempt_key(key: task_pb2.TaskKey) -> AttemptKey:
    return key.terminal, key.terminal_incarnation, key.task_id


@dataclass(slots=True, eq=False)
class Attempt:
    request: RunRequest
    size_bytes: int  # of all its inputs
    due_s: float
    inputs: tuple[bytes, ...] = ()
    parameters: dict[str, ParameterValue] = field(default_factory=dict)
    served_s: float = 0.0
    number: int = 0  # of its arrival
    waits: bool = False  # it found no worker free
    on_trial: bool = False  # it is kept, though it seems unable to finish
    response: RunResponse = field(default_factory=RunResponse)
    ended: threading.Event = field(default_factory=threading.Event)

    @property
    def key(self) -> AttemptKey:
        return attempt_key(self.request.key)

    @property
    def request_id(self) -> str:
        return wire.request_id(self.request.key.terminal_incarnation, self.request.key.task_id)

    @property
    def share(self) -> float:
        return self.request.cpu_share or 1.0

    @property
    def work_cycles(self) -> float | None:
        return self.request.work_cycles or None


class Backlog:
    def __init__(self, node: NodeSettings) -> None:
        self.waiting: dict[AttemptKey, Attempt] = {}
        self.running: dict[AttemptKey, Attempt] = {}
        self.draining = False
        self._node = node
        self._run_times = {service: RunTimes(node.speed_hz) for service in node.handlers}
        self._clock_s = 0.0
        self._ended: deque[tuple[int, node_pb2.EndedAttempt]] = deque()
        self._changes = 0  # the number of the latest arrival or end
        self._dropped = 0  # the number of the latest end that is no longer kept

    def __len__(self) -> int:
        return len(self.waiting) + len(self.running)

    def _credit_run_time(self, now_s: float) -> None:
        """Credit the running tasks with their time on a core since the last event."""
        span_s, self._clock_s = now_s - self._clock_s, now_s
        cores = float(self._node.full_speed_tasks)
        weight = sum(attempt.share for attempt in self.running.values())
        for attempt in sorted(self.running.values(), key=lambda a: -a.share):
            rate = min(1.0, cores * attempt.share / max(weight, attempt.share))
            attempt.served_s += rate * span_s
            cores, weight = max(cores - rate, 0.0), weight - attempt.share

    def _refusal(self, attempt: Attempt, now_s: float) -> str:
        node = self._node
        if attempt.request.service not in node.handlers:
            return f"it does not offer the service {attempt.request.service!r}"
        if self.draining:
            return "it is draining"
        if len(self) >= node.queue_limit_tasks:
            return f"it holds {len(self)} tasks already"
        if node.queue_limit_cycles and node.speed_hz:
            self._credit_run_time(now_s)
            held = (attempt, *self.waiting.values(), *self.running.values())
            left = sum(max(a.request.work_cycles - a.served_s * node.speed_hz, 0.0) for a in held)
            if left > node.queue_limit_cycles:
                return f"its queue would pass {node.queue_limit_cycles:g} cycles"
        return ""

    def admit(self, attempt: Attempt, now_s: float, refusal: str = "") -> None:
        """Queue a task, or end it at once. `refusal` is a reason that the caller has found."""
        if attempt.key in self.waiting or attempt.key in self.running:
            # The first attempt continues, so this duplicate is not reported to the controller.
            attempt.response.outcome = task_pb2.OUTCOME_REFUSED
            attempt.response.error = "it holds this task already"
            attempt.ended.set()
        elif reason := refusal or self._refusal(attempt, now_s):
            self.end(attempt, RunResponse(outcome=task_pb2.OUTCOME_REFUSED, error=reason), now_s)
        else:
            self._changes += 1
            attempt.number = self._changes
            self.waiting[attempt.key] = attempt

    def in_order(self) -> list[Attempt]:
        """The waiting tasks, the next to start first."""
        attempts = list(self.waiting.values())
        if self._node.discipline == "priority":
            attempts.sort(key=lambda attempt: -attempt.request.priority)
        elif self._node.discipline == "deadline":
            attempts.sort(key=lambda attempt: attempt.due_s)
        return attempts

    def give_up_if_late(self, attempt: Attempt, now_s: float) -> float:
        """Refuse a task that has had to wait, if it asks and can no longer finish in time.

        Returns when to look at it again.
        """
        request = attempt.request
        waiting = self.waiting.get(attempt.key) is attempt and now_s < attempt.due_s
        if not (waiting and request.give_up_early) or attempt.on_trial:
            return math.inf
        run_times = self._run_times[request.service]
        run_s = run_times.expected_s(request, attempt.size_bytes, now_s)
        if now_s < attempt.due_s - run_s:
            return attempt.due_s - run_s
        attempt.on_trial = not run_times.may_give_up(now_s)
        if not attempt.on_trial:
            error = f"it could not start in time for a run of {run_s:.3g} s"
            self.end(attempt, RunResponse(outcome=task_pb2.OUTCOME_REFUSED, error=error), now_s)
        return math.inf

    def start(self, attempt: Attempt, now_s: float) -> None:
        self._credit_run_time(now_s)
        self.running[attempt.key] = self.waiting.pop(attempt.key)

    def run_s(self, attempt: Attempt, now_s: float) -> float:
        """A task's time on a core so far."""
        self._credit_run_time(now_s)
        return attempt.served_s

    def end(self, attempt: Attempt, response: RunResponse, now_s: float) -> None:
        if attempt.ended.is_set():
            return
        self._credit_run_time(now_s)
        self.waiting.pop(attempt.key, None)
        on_time = response.outcome == task_pb2.OUTCOME_ON_TIME
        ran = self.running.pop(attempt.key, None) is not None
        if ran and (on_time or response.outcome == task_pb2.OUTCOME_MISSED):
            run_times = self._run_times[attempt.request.service]
            run_times.ran(attempt.request, attempt.size_bytes, attempt.served_s, on_time, now_s)
        ended = node_pb2.EndedAttempt(
            key=attempt.request.key,
            service=attempt.request.service,
            outcome=response.outcome,
            work_cycles=attempt.work_cycles,
            served_s=attempt.served_s,
            size_bytes=attempt.size_bytes,
        )
        self._changes += 1
        self._ended.append((self._changes, ended))
        if len(self._ended) > _MAX_ENDED:
            self._dropped = self._ended.popleft()[0]
        if ran:
            response.run_s = attempt.served_s
        attempt.response = response
        attempt.ended.set()

    def report(self, heartbeat: node_pb2.HeartbeatRequest, acknowledged: int, now_s: float) -> int:
        """Fill in a heartbeat. Returns the next `acknowledged`, if the controller answers.

        One that is marked `partial` stays so only if the changes tell the whole story.
        """
        self._credit_run_time(now_s)
        if self.draining or self._dropped > acknowledged:
            heartbeat.partial = False
        if heartbeat.partial:
            heartbeat.node.CopyFrom(node_pb2.NodeSpec(name=heartbeat.node.name))
        heartbeat.node.draining = self.draining
        ends = list(takewhile(lambda end: end[0] > acknowledged, reversed(self._ended)))
        heartbeat.ended.extend(ended for _, ended in reversed(ends))
        listed = acknowledged if heartbeat.partial else 0
        waiting = list(takewhile(lambda a: a.number > listed, reversed(self.waiting.values())))
        for attempt in (*self.running.values(), *reversed(waiting)):
            heartbeat.held.add(
                key=attempt.request.key,
                service=attempt.request.service,
                work_cycles=attempt.work_cycles,
                served_s=attempt.served_s,
                priority=attempt.request.priority,
                deadline_s=attempt.due_s - now_s,
                cpu_share=attempt.share,
                size_bytes=attempt.size_bytes,
            )
        return self._changes
