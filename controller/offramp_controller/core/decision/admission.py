"""Keeps a task from a node where it would be late, or would cause more loss than its own.

The node's believed queue is run forward with the task in it. Each task's chance of being on time
follows from its slack and the spread of run times there. The busier the node, the nearer that
chance must be to what it would be with no wait, since a later task could use the time better.
"""

import math
from typing import Final

from offramp_controller.core.decision.context import Candidate, Context
from offramp_controller.core.decision.cost import miss_chance, slack_s
from offramp_controller.core.enums import Discipline, MaskReason
from offramp_controller.core.queues.queue import Job, Queue
from offramp_controller.core.queues.run import run

_LEAST_CHANCE: Final = 0.1
# The part of its chance with no wait that a task must keep: on a quiet node, and on a busy one.
_QUIET_PART: Final = 0.3
_BUSY_PART: Final = 0.9
_QUIET_LOAD: Final = 0.5  # offered work over capacity
_BUSY_LOAD: Final = 1.5
_NET_GAIN: Final = 0.85  # times that part is the least chance, after the loss to other tasks too
_LEAST_ROOM: Final = 0.1
_SAFE: Final = 0.99  # a chance so high that the task has lost nothing


def _wait_s(candidate: Candidate, job: Job) -> float:
    queue = candidate.node.queue
    return max(job.end_s - max(job.ready_s, queue.clock_s) - job.done_cycles / queue.speed_hz, 0.0)


def _chance(candidate: Candidate, job: Job) -> float:
    """Of a job in a copy of the candidate's queue that has been run to its end."""
    queue, speed, wait_s = candidate.node.queue, candidate.speed, _wait_s(candidate, job)
    own_s, spread_s = (job.done_cycles + job.left_cycles) / queue.speed_hz, 0.0
    if speed.spread:
        others = wait_s * (candidate.node.demand.task_s or own_s) / queue.cores
        by_chance = speed.spread * speed.spread * (own_s * own_s + others)
        bias_s = speed.error * (own_s + wait_s)
        spread_s = math.sqrt(by_chance + bias_s * bias_s)
    return 1.0 - miss_chance(slack_s(queue, job) - candidate.margin * wait_s, spread_s)


def _needed_part(candidate: Candidate) -> float:
    demand = candidate.node.demand
    busy = (demand.per_deadline(demand.load) - _QUIET_LOAD) / (_BUSY_LOAD - _QUIET_LOAD)
    return _QUIET_PART + (_BUSY_PART - _QUIET_PART) * min(max(busy, 0.0), 1.0)


def _loss_to_others(candidate: Candidate, queue: Queue, with_task: Queue) -> float:
    """In tasks. One that is outranked and has not started counts for less."""
    priority, without, loss = with_task.jobs[-1].priority, queue, 0.0
    for index, job in enumerate(queue.jobs):
        if (chance := _chance(candidate, with_task.jobs[index])) >= _SAFE:
            continue
        if without is queue:
            without = queue.copy()
            run(without, math.inf)
        lost = max(_chance(candidate, without.jobs[index]) - chance, 0.0)
        outranked = job.priority < priority and not job.started
        loss += lost * (job.priority / priority if outranked else 1.0)
    return loss


def idle_chance(context: Context, candidate: Candidate, sent_s: float) -> float:
    """The task's chance on this node with no wait."""
    speed, run_s = candidate.speed, candidate.run_s
    spread_s = run_s * math.sqrt(speed.spread * speed.spread + speed.error * speed.error)
    left_s = context.deadline_s - (sent_s - context.arrival_s)
    return 1.0 - miss_chance(left_s - candidate.transfer_s - run_s, spread_s)


def is_late_locally(context: Context) -> bool:
    untried = not context.terminal.speed_hz and context.terminal_speed is None
    if context.best_effort or context.work_is_guessed or untried:
        return False
    return context.local_delay_s(1.0) > context.deadline_s


def is_worth_holding(context: Context, candidate: Candidate) -> bool:
    """It is late there only by a prediction, and may yet get a slot in time."""
    late = candidate.holds and candidate.reason is MaskReason.LATE
    return late and candidate.transfer_s + candidate.run_s < context.deadline_s


def _limited_cycles(context: Context, candidate: Candidate) -> float:
    """What the task adds towards a limit in cycles. A mere estimate never fills an idle node."""
    as_declared = context.work_declared and not candidate.trial
    if len(candidate.node.queue.jobs) > 0 or as_declared:
        return candidate.work_cycles
    return 0.0


def _is_past_its_room(candidate: Candidate, queue: Queue) -> bool:
    """Whether the queue is too near its limits for a task that must leave room for others."""
    if float(len(queue.jobs)) <= queue.cores:
        return False
    room = max(candidate.room, _LEAST_ROOM)
    by_work = queue.backlog_cycles > room * queue.limit_cycles
    return by_work or float(len(queue.jobs)) > room * float(queue.limit_jobs)


def _waits_past_its_room(context: Context, candidate: Candidate, job: Job) -> bool:
    """A demoted task gets no credit for passing others, or such tasks could fill the queue."""
    wait_s, node = _wait_s(candidate, job), candidate.node
    if candidate.demoted and node.queue.discipline is not Discipline.DEADLINE:
        wait_s = max(wait_s, candidate.backlog_s)
    spare_s = context.deadline_s - candidate.transfer_s - candidate.run_s
    return wait_s > max(candidate.room * spare_s, node.demand.task_s)


def verdict(context: Context, candidate: Candidate, queue: Queue, sent_s: float) -> MaskReason:
    """ELIGIBLE, FULL, LATE or CROWDING. It notes the task's chance and wait in `candidate`."""
    if not queue.has_room(_limited_cycles(context, candidate)):
        return MaskReason.FULL
    if context.best_effort or context.work_is_guessed:  # a mere guess is no ground for a refusal
        return MaskReason.ELIGIBLE
    best = candidate.chance = idle_chance(context, candidate, sent_s)
    candidate.loss = 0.0
    if best < _LEAST_CHANCE:
        return MaskReason.LATE
    if len(queue.jobs) == 0:
        return MaskReason.ELIGIBLE
    if candidate.room < 1.0 and _is_past_its_room(candidate, queue):
        return MaskReason.FULL
    # Refusing a pipeline that has begun would waste what it has had.
    with_task, needed = queue.copy(), _QUIET_PART if context.has_begun else _needed_part(candidate)
    with_task.add(job := context.job(candidate, sent_s))
    run(with_task, math.inf)
    candidate.chance = _chance(candidate, job)
    candidate.wait_share = min(_wait_s(candidate, job) / context.deadline_s, 1.0)
    if candidate.chance < needed * max(best, _NET_GAIN):
        return MaskReason.LATE
    if candidate.holds:  # the order of release settles who is served
        return MaskReason.ELIGIBLE
    if candidate.room < 1.0 and _waits_past_its_room(context, candidate, job):
        return MaskReason.CROWDING
    candidate.loss = _loss_to_others(candidate, queue, with_task)
    if candidate.loss > candidate.chance - _NET_GAIN * needed:
        return MaskReason.CROWDING
    return MaskReason.ELIGIBLE
