"""Applies nodes' heartbeats.

The rules that it keeps:

- A full heartbeat that omits a task frees it only if that node listed it before, or says that
  it ended. Otherwise it may still be uploading. A partial one frees only what has ended.
- Either kind frees a task that should have arrived long ago, until it turns up.
- An attempt that has ended is never booked again.
- A task that turns up on a node is booked there, and nowhere else.
- A node's report decides a task's outcome only for a terminal that said it would not report,
  and only if the reply named that node.
- A heartbeat is never refused for lack of room; the tasks that do not fit are passed over.

In a node's queue, a job's `tag` is the number of the last heartbeat that held it, or 0.
"""

from typing import Final

from offramp_controller.core import limits
from offramp_controller.core.events import Heartbeat, NodeAttempt
from offramp_controller.core.nodes.node import NodeState
from offramp_controller.core.queues.queue import Job
from offramp_controller.core.queues.run import advance
from offramp_controller.core.reconcile import evidence
from offramp_controller.core.site import SiteState
from offramp_controller.core.tasks.task import Task

_LATEST_ARRIVAL: Final = 20.0  # heartbeat intervals after the expected end of a task's upload


def apply(site: SiteState, node: NodeState, beat: Heartbeat, room: int, now_s: float) -> None:
    """`room` is the most tasks that may be remembered."""
    known, queue = site.tasks.by_key, node.queue
    advance(queue, now_s)
    node.heartbeats += 1
    node.heard_from(now_s)
    if beat.spec is not node.spec:
        site.describe(node, beat.spec)
    for attempt in beat.ended:
        if len(known) < room or attempt.key in known:
            _apply_ended(site, node, attempt, now_s)
    held: list[Task] = []
    for attempt in beat.held:
        if len(known) < room or attempt.key in known:
            _apply_held(site, node, attempt, held, now_s)
    if beat.partial:
        for task in site.held.get(node.name) or []:
            if known.get(task.key) is not task:
                continue  # it was forgotten while the node was silent, so no report could end it
            if task.node is node and (job := task.job) is not None and job.tag < node.heartbeats:
                _hold(site, node, task, job, held, now_s)
    site.held[node.name] = held
    arrived_by_s = now_s - _LATEST_ARRIVAL * node.interval_s
    if node.spec.price_per_s:
        site.billing.refund_unheard(node.name, arrived_by_s)
    for job in queue.jobs:
        if 0 < job.tag < node.heartbeats or (not job.tag and job.ready_s < arrived_by_s):
            job.ended = True
    queue.after_edit()


def _task(site: SiteState, attempt: NodeAttempt, now_s: float) -> Task:
    return site.task(attempt.key, attempt.service, attempt.size_bytes, attempt.work_cycles, now_s)


def _was_named(task: Task, node: NodeState) -> bool:
    named = [task.assignment.node, *task.assignment.fallbacks] if task.assignment else []
    return any(other is not None and other.name == node.name for other in named)


def _apply_ended(site: SiteState, node: NodeState, attempt: NodeAttempt, now_s: float) -> None:
    task, outcome = _task(site, attempt, now_s), attempt.outcome
    if node.spec.price_per_s:
        site.account(task).ran(node, attempt.served_s, True, True, now_s)
    if evidence.end_attempt(task, node, outcome, True, now_s) and task.assignment is None:
        site.tasks.expire_soon(task, now_s)  # a standby never hears its outcome
    if task.node is node:
        task.unbook()
    evidence.learn(site, task, node, outcome, attempt.served_s, now_s)
    if task.will_not_report and _was_named(task, node) and site.tasks.end(task, outcome, now_s):
        evidence.judge(task, node, outcome, now_s)


def _apply_held(
    site: SiteState, node: NodeState, attempt: NodeAttempt, held: list[Task], now_s: float
) -> None:
    task = _task(site, attempt, now_s)
    if node.spec.price_per_s:
        site.account(task).ran(node, attempt.served_s, False, True, now_s)
        task.listed_s = now_s
    if node in task.ended_on:
        return
    task.listed(now_s, attempt.left_s, attempt.served_s)
    if task.node is not node or (job := task.job) is None:
        job = Job(0.0, now_s, now_s, task.deadline_s, attempt.priority, attempt.cpu_share)
        job.ended = True  # it is in no queue yet
    job.due_s = now_s + attempt.left_s
    if task.return_s and task.node is node:  # the node does not allow for the output's way back
        job.due_s = min(job.due_s, task.due_s - task.return_s)
    if job.tag < node.heartbeats:
        _hold(site, node, task, job, held, now_s)


def _hold(
    site: SiteState, node: NodeState, task: Task, job: Job, held: list[Task], now_s: float
) -> None:
    """Book a task as its node last listed it, though the believed queue may have moved on."""
    queue = node.queue
    if job.ended:
        if len(queue.jobs) >= limits.ENTRIES_PER_NODE:
            return
        if task.node is not node:
            task.release(now_s)
        job = Job(0.0, now_s, job.due_s, task.deadline_s, job.priority, job.share)
        task.book(node, job)
    held.append(task)
    task.listed_s, job.tag = now_s, node.heartbeats
    job.ready_s, job.cancel_s, job.started = min(job.ready_s, now_s), job.due_s, False
    job.left_cycles = job.work_cycles = site.work_on(task, node)
    if task.served_s > 0.0:
        queue.start(job)
        served_cycles = task.served_s * queue.speed_hz
        speed = node.speed(task.service, task.declared_cycles > 0.0)
        job.left_cycles = speed.expected_total(job.work_cycles, served_cycles) - served_cycles
