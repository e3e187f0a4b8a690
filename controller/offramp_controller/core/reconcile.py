"""Corrects the bookings from what nodes and terminals report.

The rules that it keeps:

- A heartbeat that omits a task frees it only if that node listed it before, or says that
  it ended. Otherwise it may still be uploading.
- An attempt that has ended is never booked again.
- A task that turns up on a node is booked there, and nowhere else.
- The terminal's report decides the outcome. A node's does so only for a terminal that
  said it would not report, and only if the reply named that node.
- A heartbeat is never refused for lack of room; the tasks that do not fit are passed over.
- A run time is learned from once: from the node's report, or from the terminal's where the
  node has no agent.

In a node's queue, a job's `tag` is the number of the last heartbeat that listed it, or 0.
"""

from collections import OrderedDict
from typing import Final

from offramp_controller.core import limits
from offramp_controller.core.enums import Outcome, Placement
from offramp_controller.core.estimation.work_curve import RunTime
from offramp_controller.core.events import Heartbeat, NodeAttempt, Report, Reports, TaskKey
from offramp_controller.core.nodes.node import NodeState
from offramp_controller.core.queues.queue import Job
from offramp_controller.core.queues.run import advance
from offramp_controller.core.site import SiteState
from offramp_controller.core.tasks.sequences import SeenSequences
from offramp_controller.core.tasks.task import Task

_OVERRUN_LEFT: Final = 0.1  # of its work is assumed to be left of a task that has used it all


def _size_bytes(task: Task, reported: float | None) -> float | None:
    """The size in the task's request, since later estimates will be asked for such sizes too."""
    return reported if task.assignment is None else task.size_bytes


def _shows_run_time(outcome: Outcome) -> bool:
    return outcome is Outcome.ON_TIME or outcome is Outcome.MISSED


def _was_named(task: Task, node: NodeState) -> bool:
    named = [task.assignment.node, *task.assignment.fallbacks] if task.assignment else []
    return any(other is not None and other.name == node.name for other in named)


class Reconciler:
    def __init__(self, site: SiteState) -> None:
        self._site = site
        self._senders: OrderedDict[tuple[str, int], SeenSequences] = OrderedDict()

    def _task(self, key: TaskKey, service: str, now_s: float) -> Task:
        site = self._site
        return site.tasks.by_key.get(key) or site.tasks.observe(
            key, site.nodes.service(service).name, now_s
        )

    def _end_attempt(self, task: Task, node: NodeState, outcome: Outcome, now_s: float) -> bool:
        """False: it had ended already."""
        if not task.end_attempt(node):
            return False
        if outcome is Outcome.ON_TIME or outcome is Outcome.FAILED:
            self._site.nodes.record_attempt(node, outcome is Outcome.FAILED, now_s)
        return True

    # Terminals

    def apply_reports(self, reports: Reports, now_s: float) -> None:
        if not reports.reports:
            return
        sender = reports.sender, reports.incarnation
        seen = self._senders.setdefault(sender, SeenSequences())
        self._senders.move_to_end(sender)
        if len(self._senders) > limits.SENDERS:
            self._senders.popitem(last=False)
        for report in reports.reports:
            if seen.is_new(report.sequence):
                self._apply_report(report, now_s)

    def _apply_report(self, report: Report, now_s: float) -> None:
        site, task = self._site, self._task(report.key, report.service, now_s)
        for name, outcome in report.given_up:
            self._give_up(task, self._tried(task, name), outcome, now_s)
        if report.outcome is Outcome.UNSPECIFIED:
            return
        if site.tasks.end(task, report.outcome, now_s):
            site.totals.delays_s.observe(report.delay_s)
            site.totals.energy_j += report.energy_j
            self._learn_from_report(task, report)
        if report.outcome is Outcome.MISSED and now_s >= task.due_s:
            return  # its node has cancelled it by now, or cannot, and is still busy with it
        ended_on = self._tried(task, report.node)
        if task.node is not ended_on:
            self._give_up(task, task.node, Outcome.UNSPECIFIED, now_s)
        self._give_up(task, ended_on, report.outcome, now_s)

    def _tried(self, task: Task, name: str) -> NodeState | None:
        """The incarnation of a node that a task went to, which may since have restarted."""
        if task.node is not None and task.node.name == name:
            return task.node
        for node in task.ended_on:
            if node.name == name:
                return node
        return self._site.nodes.by_name.get(name)

    def _give_up(self, task: Task, node: NodeState | None, outcome: Outcome, now_s: float) -> None:
        if node is not None and self._end_attempt(task, node, outcome, now_s) and task.node is node:
            task.release(now_s)

    def _learn_from_report(self, task: Task, report: Report) -> None:
        run_s = report.run_s or 0.0
        if report.placement is Placement.LOCAL:
            host, speed_hz = (Placement.LOCAL, report.key.terminal), task.terminal_hz
        else:
            node = self._site.nodes.by_name.get(report.node)
            if node is None or node.incarnation:
                return
            host, speed_hz = (Placement.EDGE, node.name), node.declared_hz(report.service)
            if report.run_s is None and task.had_free_core and task.node is node:
                run_s = report.delay_s
        size_bytes = _size_bytes(task, report.size_bytes)
        if size_bytes is not None and _shows_run_time(report.outcome):
            run = RunTime(host, size_bytes, run_s, task.declared_cycles, speed_hz)
            self._site.run_times.observe(report.service, run, report.outcome is Outcome.ON_TIME)

    # Nodes

    def apply_heartbeat(self, node: NodeState, beat: Heartbeat, room: int, now_s: float) -> None:
        """`room` is the most tasks that may be remembered."""
        known, queue, most_jobs = self._site.tasks.by_key, node.queue, limits.ENTRIES_PER_NODE
        advance(queue, now_s)
        node.heartbeats += 1
        node.heard_from(now_s)
        if beat.spec is not node.spec:
            self._site.describe(node, beat.spec)
        for attempt in beat.ended:
            if len(known) < room or attempt.key in known:
                self._apply_ended(node, attempt, now_s)
        for attempt in beat.held:
            task = known.get(attempt.key)
            job = task.job if task is not None and task.node is node else None
            if job is not None and job.ended:
                job = None
            if (job or len(queue.jobs) < most_jobs) and (task or len(known) < room):
                self._apply_held(node, attempt, job, now_s)
        for job in queue.jobs:
            if 0 < job.tag < node.heartbeats:
                job.ended = True
        queue.after_edit()

    def _apply_ended(self, node: NodeState, attempt: NodeAttempt, now_s: float) -> None:
        site, task = self._site, self._task(attempt.key, attempt.service, now_s)
        if self._end_attempt(task, node, attempt.outcome, now_s) and task.assignment is None:
            site.tasks.expire_soon(task, now_s)  # a standby never hears its outcome
        if task.node is node:
            task.unbook()
        self._learn_from_attempt(task, node, attempt)
        if task.will_not_report and _was_named(task, node):
            site.tasks.end(task, attempt.outcome, now_s)

    def _learn_from_attempt(self, task: Task, node: NodeState, attempt: NodeAttempt) -> None:
        site, service, declared_cycles = self._site, attempt.service, attempt.work_cycles
        size_bytes, speed_hz = _size_bytes(task, attempt.size_bytes), node.declared_hz(service)
        finished = attempt.outcome is Outcome.ON_TIME
        if finished and not task.work_measured:
            task.work_measured = True
            cycles = declared_cycles or site.run_times.settled_cycles(service, node, size_bytes)
            real_cycles = attempt.served_s * node.queue.speed_hz
            site.observe_work(site.nodes.cycles_on(node, service, cycles), real_cycles)
        if size_bytes is None or task.timed_on is node or (declared_cycles and speed_hz):
            return
        if _shows_run_time(attempt.outcome):
            task.timed_on, host = node, (Placement.EDGE, node.name)
            run = RunTime(host, size_bytes, attempt.served_s, declared_cycles, speed_hz)
            site.run_times.observe(service, run, finished)

    def _apply_held(
        self, node: NodeState, held: NodeAttempt, job: Job | None, now_s: float
    ) -> None:
        site, queue, task = self._site, node.queue, self._task(held.key, held.service, now_s)
        if node in task.ended_on:
            return
        task.listed(now_s, held.left_s, held.served_s)
        if job is None:
            if task.node is not node:
                task.release(now_s)
            work_cycles = held.work_cycles or site.run_times.work_cycles(
                held.service, _size_bytes(task, held.size_bytes), task.deadline_s
            )
            work_cycles = site.nodes.cycles_on(node, held.service, work_cycles)
            job = Job(work_cycles, now_s, now_s, task.deadline_s, held.priority, held.cpu_share)
            task.book(node, job)
        job.tag = node.heartbeats
        job.ready_s = min(job.ready_s, now_s)
        job.due_s = job.cancel_s = now_s + held.left_s
        job.left_cycles = job.work_cycles - held.served_s * queue.speed_hz
        job.started = False
        if held.served_s > 0.0:
            queue.start(job)
            if job.left_cycles <= 0.0:
                job.left_cycles = _OVERRUN_LEFT * job.work_cycles
            job.left_cycles = max(job.left_cycles, 0.5 * site.work_error * job.work_cycles)
