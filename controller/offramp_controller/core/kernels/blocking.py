"""What a local task costs the later tasks of a terminal that has a queue.

The price of a second of a terminal's CPU is the cost that requests have lately borne because
they found it busy, over the seconds of local work that kept it so.
"""

import math

from offramp_controller.core.kernels import cost, demand, kernel
from offramp_controller.core.kernels.records import Record


@kernel.inner
def _held_s(task: Record, delay_s: float) -> float:
    """The CPU time that the task would get before it ended or was cancelled."""
    run_s = task.work_cycles / task.speed_hz
    if cost.starts_at_once(task):
        return float(run_s * min(task.deadline_s / delay_s, 1.0))
    return float(min(max(task.deadline_s - (delay_s - run_s), 0.0), run_s))


@kernel.inner
def _per_second(site: Record) -> float:
    return float(site.blocked_cost / site.local_work_s) if site.local_work_s > 0.0 else 0.0


@kernel.inner
def price(site: Record, task: Record) -> float:
    return _per_second(site) * _held_s(task, task.local_delay_s) if task.free_share >= 0.0 else 0.0


@kernel
def observe(site: Record, task: Record, edge_cost: float, ran_locally: bool) -> None:
    """Learn from a choice. `edge_cost` is that of the best node, with its effect on the future."""
    if task.free_share < 0.0 or not task.local_allowed or not math.isfinite(edge_cost):
        return
    run_s = task.work_cycles / task.speed_hz
    energy_ratio = 1.0 if task.energy_j_per_cycle > 0.0 else 0.0
    late = run_s / task.deadline_s
    if_idle = cost.task_cost(site, min(late, 1.0), energy_ratio, cost.MISS_EMPHASIS * (late > 1.0))
    if_idle += _per_second(site) * _held_s(task, run_s)
    as_it_is = cost.local_cost(site, task, 0.0, cost.MISS_EMPHASIS) + price(site, task)
    loss = min(as_it_is, edge_cost) - min(if_idle, edge_cost)
    held_s = ran_locally * _held_s(task, task.local_delay_s)
    site.queued_requests += 1
    site.blocked_cost = demand.toward(site.blocked_cost, max(loss, 0.0), site.queued_requests)
    site.local_work_s = demand.toward(site.local_work_s, held_s, site.queued_requests)
