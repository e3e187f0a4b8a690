"""What an offloaded task cost the other tasks on its node, worked out in hindsight."""

import math
from typing import Final

from librt.vecs import pop, vec

from offramp_controller.core.decision.cost import queue_cost
from offramp_controller.core.queues.queue import Job, Queue
from offramp_controller.core.queues.run import run
from offramp_controller.core.site import CostWeights

_REACH: Final = 12  # so many tasks on either side of an offload are run again without it


def _others_cost(weights: CostWeights, node: Queue, jobs: list[Job], own: int, kept: bool) -> float:
    queue = node.copy()
    queue.clock_s = 0.0
    queue.jobs = vec[Job]([job.copy() for index, job in enumerate(jobs) if kept or index != own])
    run(queue, math.inf)
    if kept:
        queue.jobs, _ = pop(queue.jobs, own)
    return queue_cost(weights, queue, 0.0, 0.0, 1.0)


def externalities(weights: CostWeights, node: Queue, rows: list[list[float]]) -> list[float]:
    """For each task that ran on a node: the others' cost with it, less without it.

    Each row holds the arguments of a task's Job.
    """
    jobs = [Job(row[0], row[1], row[2], row[3], row[4], row[5]) for row in rows]
    costs: list[float] = []
    for index in range(len(jobs)):
        first = max(index - _REACH, 0)
        around, own = jobs[first : index + _REACH], index - first
        with_it = _others_cost(weights, node, around, own, True)
        costs.append(with_it - _others_cost(weights, node, around, own, False))
    return costs
