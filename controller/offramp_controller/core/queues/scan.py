"""Runs a queue by looking at every job at every event: quick for a few jobs, quadratic for many.

Each method stops after `most_events`, and returns whether it reached `until_s`.
"""

import math
from typing import Final

from offramp_controller.core.enums import Discipline
from offramp_controller.core.queues.queue import Job, Queue

LEAST_FREE_SHARE: Final = 0.05  # a terminal starts no task until this much of its CPU is free


def _is_waiting(job: Job, now_s: float) -> bool:
    return job.rate_hz == 0.0 and not job.ended and job.ready_s <= now_s


def _allot_cores(queue: Queue) -> None:
    free = queue.cores
    if queue.discipline is not Discipline.PREEMPTIVE:
        for job in queue.jobs:
            if job.started and not job.ended and free > 0.0:
                job.rate_hz = queue.speed_hz
                free -= 1.0
    while free > 0.0:
        best: Job | None = None
        best_rank = best_ready_s = math.inf
        for job in queue.jobs:
            if _is_waiting(job, queue.clock_s):
                rank = queue.rank(job.priority, job.due_s) + job.held_rank
                if rank < best_rank or (rank == best_rank and job.ready_s < best_ready_s):
                    best, best_rank, best_ready_s = job, rank, job.ready_s
        if best is None:
            return
        best.rate_hz = queue.speed_hz
        free -= 1.0


def _allot_shares(queue: Queue) -> None:
    """Divide the cores by weight. No job gets more than one core; the rest is shared again."""
    free = queue.cores
    while True:
        weight = 0.0
        heaviest: Job | None = None
        for job in queue.jobs:
            if _is_waiting(job, queue.clock_s):
                weight += job.share
                if heaviest is None or job.share > heaviest.share:
                    heaviest = job
        if heaviest is None or heaviest.share * free <= weight:
            break
        heaviest.rate_hz = queue.speed_hz
        free -= 1.0
    for job in queue.jobs:
        if _is_waiting(job, queue.clock_s):
            job.rate_hz = queue.speed_hz * free * job.share / weight


def free_share(queue: Queue) -> float:
    """The part of a terminal's CPU that no running job holds."""
    free = 1.0
    for job in queue.jobs:
        if job.started and not job.ended:
            free -= job.share
    return max(free, 0.0)


def _allot_slices(queue: Queue) -> None:
    """Start waiting jobs in turn. `share` changes from the part asked for to the part held."""
    free = free_share(queue)
    for job in queue.jobs:
        if not job.started and _is_waiting(job, queue.clock_s) and free >= LEAST_FREE_SHARE:
            job.started, job.cancel_s = True, job.due_s
            job.share *= free
            free -= job.share
        if job.started:
            job.rate_hz = queue.speed_hz * job.share


def allot(queue: Queue) -> float:
    """Set each job's rate, and return the next time at which the rates change."""
    for job in queue.jobs:
        job.rate_hz = 0.0
    if queue.discipline is Discipline.SHARES:
        _allot_shares(queue)
    elif queue.discipline is Discipline.SLICES:
        _allot_slices(queue)
    else:
        _allot_cores(queue)
    change_s = math.inf
    for job in queue.jobs:
        if job.ended:
            continue
        if job.rate_hz > 0.0:
            job.end_s = queue.clock_s + job.left_cycles / job.rate_hz
            change_s = min(change_s, job.end_s)
        elif job.ready_s > queue.clock_s:
            change_s = min(change_s, job.ready_s)
        change_s = min(change_s, job.cancel_s)
    return max(change_s, queue.clock_s)


def _serve(queue: Queue, until_s: float) -> None:
    """Move to `until_s` at the present rates."""
    span_s = until_s - queue.clock_s
    for job in queue.jobs:
        if job.ended:
            continue
        if job.rate_hz > 0.0:
            finished = job.end_s <= until_s
            cycles = job.serve(math.inf if finished else job.rate_hz * span_s)
            queue.busy_s += cycles / queue.capacity_hz
            if finished:
                job.end(job.end_s, True)
                continue
            if span_s > 0.0:
                queue.start(job)
        if job.cancel_s <= until_s:
            job.end(until_s, False)
    queue.clock_s = until_s


def run_any(queue: Queue, until_s: float, most_events: int) -> bool:
    """For every discipline and number of cores. The other methods are tested against it."""
    for _ in range(most_events):
        if (change_s := allot(queue)) > until_s or change_s == math.inf:
            if change_s < math.inf and until_s > queue.clock_s:
                _serve(queue, until_s)
            return True
        _serve(queue, change_s)
    return False


def run_one_core(queue: Queue, until_s: float, most_events: int) -> bool:
    """For one core that serves one job at a time, in one pass over the jobs for each event."""
    now_s = queue.clock_s
    while True:
        best: Job | None = None
        best_rank = best_ready_s = first_cancel_s = next_ready_s = finish_s = math.inf
        for job in queue.jobs:
            if job.ended:
                continue
            if job.cancel_s <= now_s:
                job.end(max(job.cancel_s, queue.clock_s), False)
                continue
            first_cancel_s = min(first_cancel_s, job.cancel_s)
            if job.ready_s > now_s:
                next_ready_s = min(next_ready_s, job.ready_s)
                continue
            rank = queue.claim(job)
            if rank < best_rank or (rank == best_rank and job.ready_s < best_ready_s):
                best, best_rank, best_ready_s = job, rank, job.ready_s
        if now_s >= until_s:
            return True
        if (most_events := most_events - 1) < 0:
            queue.clock_s = now_s
            return False
        stop_s = min(until_s, next_ready_s)
        if best is not None:
            queue.start(best)
            stop_s = min(stop_s, best.cancel_s)
            finish_s = now_s + best.left_cycles / queue.speed_hz
            if finish_s <= stop_s:
                stop_s = finish_s
                best.serve(best.left_cycles)
                best.end(finish_s, True)
            else:
                best.serve((stop_s - now_s) * queue.speed_hz)
            queue.busy_s += stop_s - now_s
        now_s = stop_s
        if until_s <= now_s < first_cancel_s:
            queue.serving = best
            queue.steady_until_s = min(finish_s, min(next_ready_s, first_cancel_s))
            return True
