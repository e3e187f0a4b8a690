"""A task's life in the controller. Only this module changes a task's state or its booking.

    OBSERVED --asked--> DECIDING --> PLACED or REJECTED --outcome, or none in time--> ENDED

An outcome ends a task in any state, and nothing follows ENDED. The rules that it keeps:

- A task is counted once, as it ends. The first outcome stands, whoever reports it.
- A pipeline is a task that is never booked. Its steps are tasks that are never counted.
- A task that was asked about here and has no outcome a grace period after its deadline is
  counted as unreported, or as refused if it was rejected.
- A task is forgotten a grace period after its end or its deadline, whichever is first, unless
  a node still lists it.
- A request that comes after its task was forgotten is for a new task.
- A task is booked on at most one node.
"""

import math
from collections import deque
from enum import Enum
from typing import Final, cast

from librt.vecs import append, vec
from mypy_extensions import mypyc_attr

from offramp_controller.core.billing import Account
from offramp_controller.core.decision.result import Assignment
from offramp_controller.core.enums import Outcome, Placement
from offramp_controller.core.events import Report, TaskKey, TaskRequest
from offramp_controller.core.heap import Heap, Item
from offramp_controller.core.nodes.node import MISSED_HEARTBEATS, NodeState
from offramp_controller.core.queues.queue import Job
from offramp_controller.core.queues.run import advance
from offramp_controller.core.tasks.totals import Totals

_ENDED_ATTEMPTS: Final = 16  # remembered for one task
_EXPIRED_KEYS: Final = 65_536  # remembered, so that a very late report is not counted as well


class TaskState(Enum):
    OBSERVED = 0  # a node or a terminal has mentioned it, but nobody has asked about it here
    DECIDING = 1  # its place is being chosen, or it is held or in a scheduling window
    PLACED = 2
    REJECTED = 3
    ENDED = 4


@mypyc_attr(acyclic=True)
class Task(Item):
    """`label` is the service under which it is counted. As an Item, it ranks by its expiry."""

    def __init__(self, key: TaskKey, label: str, now_s: float) -> None:
        super().__init__(0)
        self.key = key
        self.label = label
        self.state = TaskState.OBSERVED
        self.deadline_s = 0.0  # until it is known
        self.arrival_s = self.due_s = now_s
        # From its request if `assignment` is set, and else from what mentions it:
        self.assignment: Assignment | None = None
        self.service = ""
        self.size_bytes = -1.0  # until it is known
        self.declared_cycles = 0.0
        self.terminal_hz = 0.0  # as declared
        self.will_not_report = self.always_reports = self.is_step = False
        # From its admission:
        self.chance = 0.0  # of being on time; 0 if that was not asked
        self.wait_share = 0.0  # of its deadline
        self.trial = False
        # Its attempts:
        self.node: NodeState | None = None  # where it is booked
        self.job: Job | None = None  # in that node's queue, unless it is believed to have ended
        self.listed_s = -math.inf  # when a heartbeat last listed it,
        self.served_s = 0.0  # and how long it had run by then, or by its attempt's end
        self.started_s = math.inf  # on a plain server,
        self.start_is_known = False  # and whether reports show that, or only estimates
        self.had_free_core = False  # when it was booked
        self.return_s = 0.0  # from its end there until its terminal has the output
        self.account: Account | None = None
        self.ended_on = vec[NodeState]()  # the nodes on which its attempts have ended
        self.timed_on: NodeState | None = None  # the last one whose run time was learned from

    def book(self, node: NodeState, job: Job) -> None:
        self.node, self.job = node, job
        node.queue.add(job)
        self.had_free_core = float(len(node.queue.jobs)) <= node.queue.cores

    def unbook(self) -> None:
        """The job stays in its queue, marked as ended, until `Queue.after_edit`."""
        if self.job is not None:
            self.job.ended = True
        self.node = self.job = None

    def release(self, now_s: float) -> None:
        """Free its booking, if it has one, between heartbeats."""
        if (node := self.node) is not None:
            advance(node.queue, now_s)
            self.unbook()
            node.queue.after_edit()

    def drop_overlong_job(self, now_s: float) -> None:
        """Once it is forgotten nothing could end its job, which may have absurd work."""
        if (node := self.node) is not None and (job := self.job) is not None and not job.ended:
            queue = node.queue
            if job.cancel_s > now_s and job.left_cycles > (now_s - queue.clock_s) * queue.speed_hz:
                job.ended = True
                queue.after_edit()

    def listed(self, now_s: float, left_s: float, served_s: float) -> None:
        """A node holds it. For a task that was only observed, that shows its deadline."""
        self.listed_s, self.served_s = now_s, served_s
        if not self.deadline_s:
            self.deadline_s = max(max(left_s + served_s, abs(left_s)), 1e-6)
            self.due_s = now_s + max(left_s, 0.0)

    def end_attempt(self, node: NodeState) -> bool:
        """False: it was known to have ended on that node."""
        if node in self.ended_on:
            return False
        self.ended_on = append(self.ended_on[-_ENDED_ATTEMPTS:], node)
        return True


@mypyc_attr(allow_interpreted_subclasses=True)
class Observer:
    """What a driver is told of tasks, whichever event brings it about."""

    def ended(self, task: Task, outcome: Outcome, report: Report | None, now_s: float) -> None:
        """A task or a step has its outcome, from this report if any. UNSPECIFIED: none came."""

    def ran(self, task: Task, node: NodeState, run_s: float, finished: bool) -> None:
        """An attempt's time on a core has become known. It may come before or after `ended`."""


class TaskTable:
    def __init__(self, totals: Totals, observer: Observer, grace_s: float) -> None:
        self.by_key: dict[TaskKey, Task] = {}
        self._totals = totals
        self._observer = observer
        self.grace_s = grace_s
        self._expiries = Heap()
        # Hashes of keys, which take far less memory; and the same, oldest first.
        self._expired: set[int] = set()
        self._expired_order: deque[int] = deque()

    def _add(self, key: TaskKey, label: str, now_s: float, deadline_s: float) -> Task:
        task = self.by_key[key] = Task(key, label, now_s)
        self._expiries.put(task, now_s + deadline_s + self.grace_s)
        return task

    def observe(self, key: TaskKey, label: str, now_s: float) -> Task:
        """Add a task that a report or a heartbeat mentions, and that is not remembered."""
        task = self._add(key, label, now_s, 0.0)
        if hash(key) in self._expired:
            task.state = TaskState.ENDED
        return task

    def ask(self, request: TaskRequest, assignment: Assignment, label: str, now_s: float) -> Task:
        """Take in the first request for a task."""
        key = request.key
        task = self.by_key.get(key) or self._add(key, label, now_s, request.deadline_s)
        task.assignment, task.will_not_report = assignment, request.will_not_report
        task.always_reports = request.always_reports
        task.service, task.size_bytes = request.service, request.size_bytes
        task.declared_cycles, task.terminal_hz = request.work_cycles, request.terminal.speed_hz
        task.arrival_s, task.deadline_s = now_s, request.deadline_s
        task.due_s = now_s + request.deadline_s
        if task.state is TaskState.OBSERVED:
            task.state, task.is_step = TaskState.DECIDING, request.step is not None
            self._totals.open_tasks += int(not task.is_step)
        return task

    def open_pipeline(self, key: TaskKey, label: str, now_s: float, deadline_s: float) -> None:
        """One of its steps is asked about. Any but the first changes nothing."""
        if key not in self.by_key:
            task = self._add(key, label, now_s, deadline_s)
            task.service, task.state = label, TaskState.PLACED
            task.deadline_s, task.due_s = deadline_s, now_s + deadline_s
            self._totals.open_tasks += 1

    def decided(self, task: Task, placement: Placement, now_s: float) -> None:
        if task.state is TaskState.DECIDING:
            task.state = TaskState.REJECTED if placement is Placement.REJECT else TaskState.PLACED
            if task.state is TaskState.REJECTED and task.will_not_report:
                self.end(task, Outcome.REFUSED, now_s)

    def end(self, task: Task, outcome: Outcome, now_s: float, report: Report | None = None) -> bool:
        """Count a task's outcome. False: it had one."""
        if task.state is TaskState.ENDED:
            return False
        if task.state is TaskState.OBSERVED:
            task.is_step = report is not None and report.is_step
        elif not task.is_step:
            self._totals.open_tasks -= 1
        task.state = TaskState.ENDED
        if not task.is_step:
            self._totals.count(task.label, outcome, 1)
        if task.account is not None:
            task.account.close()
        self.expire_soon(task, now_s)
        self._observer.ended(task, outcome, report, now_s)
        return True

    def expire_soon(self, task: Task, now_s: float) -> None:
        """Look at it again in a grace period, however far off its deadline is."""
        if now_s + self.grace_s < task.rank:
            self._expiries.put(task, now_s + self.grace_s)

    def expire(self, now_s: float) -> None:
        expiries = self._expiries.items
        while expiries and expiries[0].rank < now_s:
            task = cast(Task, expiries[0])
            keep_until_s = self._keep_until_s(task, now_s)
            if keep_until_s >= now_s:
                self._expiries.put(task, keep_until_s)
            else:
                self._expiries.remove(task)
                del self.by_key[task.key]
                task.drop_overlong_job(now_s)

    def _keep_until_s(self, task: Task, now_s: float) -> float:
        observed = task.state is TaskState.OBSERVED
        if task.state is not TaskState.ENDED and not (observed and task.node is None):
            if task.due_s + self.grace_s >= now_s:
                return task.due_s + self.grace_s
            if not observed and not (task.always_reports and task.node is not None):
                self._end_unreported(task, now_s)
        if task.node is None:  # though its bill grows for as long as a node runs on with it
            return -math.inf if task.account is None else task.listed_s + self.grace_s
        if task.always_reports:
            return now_s + self.grace_s
        return task.listed_s + max(self.grace_s, MISSED_HEARTBEATS * task.node.interval_s)

    def _end_unreported(self, task: Task, now_s: float) -> None:
        rejected = task.state is TaskState.REJECTED
        self.end(task, Outcome.REFUSED if rejected else Outcome.UNSPECIFIED, now_s)
        self._expired.add(hashed := hash(task.key))
        self._expired_order.append(hashed)
        if len(self._expired_order) > _EXPIRED_KEYS:
            self._expired.discard(self._expired_order.popleft())
