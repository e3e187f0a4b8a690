"""Keeps the bookings true to what nodes and terminals report.

The rules that it keeps:

- A heartbeat that omits a task frees it only if that node listed it before, or says that
  it ended. Otherwise it may still be uploading.
- An attempt that has ended is never booked again.
- A task that turns up on a node is booked there, and nowhere else.
- The terminal's report decides the outcome. A node's does so only for a terminal that
  said it would not report, and only if the reply named that node.
- A heartbeat is never refused for lack of room; the tasks that do not fit are passed over.
- A run time is learnt from once: from the node's report, or from the terminal's where there
  is no agent.
"""

from collections.abc import Iterable

from offramp.v1 import node_pb2, task_pb2, terminal_pb2
from offramp.words import OUTCOMES
from offramp_controller.core import limits
from offramp_controller.core.kernels import decision, reconcile
from offramp_controller.core.learning import Learner
from offramp_controller.core.nodes import Node, Nodes
from offramp_controller.core.refusals import LimitReached
from offramp_controller.core.tasks import Key, Task, Tasks, key_of
from offramp_controller.core.totals import OTHER_SERVICE, Totals
from offramp_controller.core.work_curve import Run
from offramp_controller.settings import Settings

_GRACE_BEATS = 3  # a node cannot report sooner than its heartbeats come
_ATTEMPTS = 16  # the ended attempts remembered for one task
_TIMED = (task_pb2.OUTCOME_ON_TIME, task_pb2.OUTCOME_MISSED)  # these say how long a task takes


def _size_bytes(
    task: Task, message: terminal_pb2.Report | node_pb2.HeldTask | node_pb2.EndedAttempt
) -> float | None:
    """The size that the task was asked with, which later estimates will be asked for too."""
    if task.asked is not None:
        return task.asked[1]
    return message.size_bytes if message.HasField("size_bytes") else None


def _was_named(task: Task, node: Node) -> bool:
    reply = task.response()
    return node.spec.name in (reply.node, *(fallback.node for fallback in reply.fallbacks))


class Books:
    def __init__(self, settings: Settings) -> None:
        self.totals = Totals()
        self.reserved_keys = 0  # for the rest of the batches that are being decided
        self.nodes = Nodes(settings)
        self.tasks = Tasks(
            self.totals, max(settings.grace_s, _GRACE_BEATS * settings.heartbeat_interval_s)
        )
        self.learner = Learner(self.nodes, settings.default_speed_hz)

    def _has_room(self, keys: int) -> bool:
        return len(self.tasks.by_key) + self.reserved_keys + keys <= limits.REMEMBERED_TASKS

    def check_room(self, keys: Iterable[Key]) -> int:
        """Returns how many of the keys are new. Retries and reports of known tasks always fit."""
        new = len({key for key in keys if key not in self.tasks.by_key})
        if new and not self._has_room(new):
            raise LimitReached(f"the controller remembers {limits.REMEMBERED_TASKS} tasks already")
        return new

    def _can_remember(self, key: task_pb2.TaskKey) -> bool:
        return self._has_room(1) or key_of(key) in self.tasks.by_key

    def forget_unoffered_services(self, now_s: float) -> None:
        for service in self.nodes.services.forget_unoffered(self.nodes.offered(), now_s):
            self.learner.forget(service)
        self.totals.keep_services(self.nodes.services)

    def remember(self, key: Key, service: str, deadline_s: float, now_s: float) -> Task:
        label = service if service in self.nodes.services else OTHER_SERVICE
        return self.tasks.remember(key, label, deadline_s, now_s)

    def _heard_of(self, key: task_pb2.TaskKey, service: str, now_s: float) -> Task:
        return self.remember(key_of(key), service, 0.0, now_s)

    def _tried(self, task: Task, name: str) -> Node | None:
        """The incarnation of a node that a task went to, which may since have restarted."""
        known = (node for node in (task.node, *task.left) if node and node.spec.name == name)
        return next(known, self.nodes.by_name.get(name))

    def _leave(self, task: Task, node: Node, outcome: int, now_s: float) -> bool:
        """End a task's attempt on a node. False: it had ended already."""
        if node in task.left:
            return False
        task.left = (*task.left[-_ATTEMPTS:], node)
        if task.node is node:
            task.node = None
        if outcome in (task_pb2.OUTCOME_ON_TIME, task_pb2.OUTCOME_FAILED):
            self.nodes.attempted(node, outcome == task_pb2.OUTCOME_FAILED, now_s)
        return True

    def release(self, task: Task, node: Node, now_s: float) -> None:
        if self.nodes.is_current(node):
            reconcile.release(self.nodes.belief, node.handle, task.handle, now_s)

    def apply_reports(self, reports: terminal_pb2.Reports, now_s: float) -> list[int]:
        """Apply those that are new, and return the sequence numbers to acknowledge."""
        sender, incarnation = reports.sender, reports.sender_incarnation
        for report in reports.reports:
            if self.tasks.is_new_report(sender, incarnation, report.sequence):
                self._apply_report(report, now_s)
        return [report.sequence for report in reports.reports]

    def _apply_report(self, report: terminal_pb2.Report, now_s: float) -> None:
        task = self._heard_of(report.key, report.service, now_s)
        for given_up in report.given_up:
            node = self._tried(task, given_up.node)
            if node and self._leave(task, node, given_up.outcome, now_s):
                self.release(task, node, now_s)
        if not report.outcome:
            return
        if self.tasks.count(task, OUTCOMES[report.outcome]):
            self.totals.delays_s.observe(report.delay_s)
            self.totals.energy_j += report.energy_j
            self._learn_from_report(task, report)
        if report.outcome == task_pb2.OUTCOME_MISSED and now_s >= task.due_s:
            return  # its node has cancelled it by now, or cannot, and is still busy with it
        for node in (task.node, self._tried(task, report.node)):
            if node is not None:
                outcome = report.outcome if node.spec.name == report.node else 0
                if self._leave(task, node, outcome, now_s):
                    self.release(task, node, now_s)

    def _learn_from_report(self, task: Task, report: terminal_pb2.Report) -> None:
        size_bytes, run_s = _size_bytes(task, report), report.run_s
        if size_bytes is None or report.outcome not in _TIMED:
            return
        if report.placement == task_pb2.PLACEMENT_LOCAL:
            place, speed_hz = (task_pb2.PLACEMENT_LOCAL, report.key.terminal), task.terminal_hz
        elif (node := self.nodes.by_name.get(report.node)) and not node.incarnation:
            place = task_pb2.PLACEMENT_EDGE, report.node
            speed_hz = node.declared_hz.get(report.service, 0.0)
            if not report.HasField("run_s") and task.unqueued and task.node is node:
                run_s = report.delay_s
        else:
            return
        run = Run(place, size_bytes, run_s, task.asked[2] if task.asked else 0.0, speed_hz)
        self.learner.ran(report.service, run, report.outcome == task_pb2.OUTCOME_ON_TIME)

    def _learn_from_attempt(self, task: Task, node: Node, attempt: node_pb2.EndedAttempt) -> None:
        size_bytes = _size_bytes(task, attempt)
        if size_bytes is None or attempt.outcome not in _TIMED or task.timed_on is node:
            return
        task.timed_on = node
        place = task_pb2.PLACEMENT_EDGE, node.spec.name
        speed_hz = node.declared_hz.get(attempt.service, 0.0)
        run = Run(place, size_bytes, attempt.served_s, attempt.work_cycles, speed_hz)
        self.learner.ran(attempt.service, run, attempt.outcome == task_pb2.OUTCOME_ON_TIME)

    def apply_heartbeat(self, node: Node, beat: node_pb2.HeartbeatRequest, now_s: float) -> None:
        reconcile.begin(self.nodes.belief, node.handle, now_s)
        if beat.node != node.spec:
            self.nodes.describe(node, beat.node)
        for attempt in beat.ended:
            if self._can_remember(attempt.key):
                self._apply_ended(node, attempt, now_s)
        room = limits.ENTRIES_PER_NODE - int(self.nodes.belief.nodes["count"][node.handle])
        for held in beat.held:
            if len(beat.held) > room and not self._has_entry_for(node, held.key):
                continue
            if self._can_remember(held.key):
                self._apply_held(node, held, now_s)
        reconcile.finish(self.nodes.belief, node.handle)

    def _has_entry_for(self, node: Node, key: task_pb2.TaskKey) -> bool:
        """Whether the node's ledger holds the task already, or has room for it."""
        belief = self.nodes.belief
        count, task = belief.nodes["count"][node.handle], self.tasks.by_key.get(key_of(key))
        if count < limits.ENTRIES_PER_NODE:
            return True
        return task is not None and task.handle in belief.held["handle"][node.handle, :count]

    def _apply_ended(self, node: Node, attempt: node_pb2.EndedAttempt, now_s: float) -> None:
        task, belief = self._heard_of(attempt.key, attempt.service, now_s), self.nodes.belief
        if self._leave(task, node, attempt.outcome, now_s) and task.asked is None:
            self.tasks.ended(task)  # a standby never hears its outcome
        reconcile.ended(belief, node.handle, task.handle)
        if attempt.outcome == task_pb2.OUTCOME_ON_TIME and not task.measured:
            task.measured = True
            work_cycles = attempt.work_cycles or self.learner.settled_cycles(
                attempt.service, node, _size_bytes(task, attempt)
            )
            work_cycles = self.nodes.cycles_on(node, attempt.service, work_cycles)
            reconcile.measured(belief, node.handle, work_cycles, attempt.served_s)
        self._learn_from_attempt(task, node, attempt)
        if task.node_decides and _was_named(task, node):
            self.tasks.count(task, OUTCOMES[attempt.outcome])

    def _apply_held(self, node: Node, held: node_pb2.HeldTask, now_s: float) -> None:
        task = self._heard_of(held.key, held.service, now_s)
        if node in task.left:
            return
        if task.asked is None and not task.deadline_s:
            task.deadline_s = max(held.deadline_s + held.served_s, abs(held.deadline_s), 1e-6)
            task.due_s = now_s + max(held.deadline_s, 0.0)
        if task.node is not None and task.node is not node:
            self.release(task, task.node, now_s)
        task.node = node
        if decision.cramped(self.nodes.belief):
            self.nodes.make_room()
        stated = self.nodes.belief.task[0]
        stated["handle"], stated["deadline_s"] = task.handle, task.deadline_s
        work_cycles = held.work_cycles or self.learner.work_cycles(
            held.service, _size_bytes(task, held), task.deadline_s
        )
        stated["work_cycles"] = self.nodes.cycles_on(node, held.service, work_cycles)
        stated["priority"], stated["share"] = held.priority, held.cpu_share or 1.0
        reconcile.listed(self.nodes.belief, node.handle, held.deadline_s, held.served_s)
