"""What a task costs: alone, by the paper's formula, and with the delay that it causes others."""

import math
from typing import Final

from offramp_controller.core.decision.context import Candidate, Context
from offramp_controller.core.queues.queue import Job, Queue
from offramp_controller.core.queues.run import run
from offramp_controller.core.site import CostWeights, SiteState

# The logistic curve with this slope stays within 0.01 of the normal distribution.
_NORMAL_SLOPE: Final = 1.702


def task_cost(weights: CostWeights, delay_ratio: float, energy_ratio: float, drops: float) -> float:
    """Minus R29, plus the drop weight, without the load term."""
    return weights.delay * delay_ratio + weights.energy * energy_ratio + weights.drop * drops


def load_cost(site: SiteState, candidate: Candidate) -> float:
    """How much booking the task raises the load penalty L (R20), weighted."""
    if candidate.price:  # it is left out of the penalty, as of the load CV
        return 0.0
    before, after = candidate.load, candidate.load + candidate.added_load
    return site.weights.load * (after * after - before * before) / site.nodes.count()


def own_cost(weights: CostWeights, candidate: Candidate) -> float:
    """Of the task's energy and price, which no queue changes."""
    return weights.energy * candidate.energy_ratio + weights.price * candidate.price


def miss_chance(slack_s: float, spread_s: float) -> float:
    """The chance of ending late, given the expected slack and its standard deviation."""
    if abs(slack_s) >= 8.0 * spread_s:
        return 1.0 if slack_s < 0.0 else 0.0
    return 1.0 / (1.0 + math.exp(_NORMAL_SLOPE * slack_s / spread_s))


def local_cost(context: Context, error: float, miss_factor: float) -> float:
    """When the work has a relative `error`, and a miss counts `miss_factor` times."""
    energy_ratio = 1.0 if context.terminal.energy_j_per_cycle > 0.0 else 0.0
    if context.starts_at_once():
        energy_ratio *= context.terminal.free_share
    delay_s, deadline_s = context.local_delay_s(1.0), context.deadline_s
    drops = miss_factor * miss_chance(deadline_s - delay_s, error * delay_s)
    return task_cost(context.site.weights, min(delay_s / deadline_s, 1.0), energy_ratio, drops)


def local_lateness_cost(context: Context) -> float:
    """What the paper adds to the local cost, since it does not cap the delay at the deadline."""
    late = context.local_delay_s(1.0) / context.deadline_s - 1.0
    return context.site.weights.delay * max(late, 0.0)


def slack_s(queue: Queue, job: Job) -> float:
    """The time that an ended job had to spare; negative by what it still lacked."""
    if job.finished:
        return job.due_s - job.end_s
    return -max(job.left_cycles / queue.speed_hz, 1e-9 * job.deadline_s)


def queue_cost(
    weights: CostWeights, queue: Queue, error: float, task_s: float, miss_factor: float
) -> float:
    """The delay and drop cost of a queue that has been run to its end.

    Under a work `error`, a job's end is as uncertain as the sum of the jobs served
    while it is there, which last `task_s` each. A miss counts `miss_factor` times.
    """
    total = 0.0
    for job in queue.jobs:
        spare_s, spread_s = slack_s(queue, job), 0.0
        if error > 0.0:
            own_s = job.work_cycles / queue.speed_hz
            others_s = max(job.end_s - job.ready_s - own_s, 0.0)
            spread_s = error * math.sqrt(own_s * own_s + others_s * task_s / queue.cores)
        delay_ratio = 1.0 - max(spare_s, 0.0) / job.deadline_s
        total += task_cost(weights, delay_ratio, 0.0, miss_factor * miss_chance(spare_s, spread_s))
    return total


def marginal_cost(context: Context, candidate: Candidate) -> float:
    """The cost of a candidate's queue with the task, less that without it."""
    weights = context.site.weights
    without, with_task = candidate.node.queue.copy(), candidate.node.queue.copy()
    with_task.add(context.job(candidate, context.arrival_s))
    run(without, math.inf)
    run(with_task, math.inf)
    rest = own_cost(weights, candidate) - queue_cost(weights, without, 0.0, 0.0, 1.0)
    return rest + queue_cost(weights, with_task, 0.0, 0.0, 1.0)
