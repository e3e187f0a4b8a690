"""What a local task costs the later tasks of a terminal that has a queue.

The price of a second of a terminal's CPU is the cost that requests have lately borne because
they found it busy, over the seconds of local work that kept it so.
"""

import math

from offramp_controller.core.decision.context import Context
from offramp_controller.core.decision.cost import local_cost, task_cost
from offramp_controller.core.estimation.demand import running_mean
from offramp_controller.core.site import SiteState


def _cpu_time_s(context: Context, delay_s: float) -> float:
    """What the task would use before it ended or was cancelled."""
    run_s = context.work_cycles / context.terminal_hz
    if context.starts_at_once() and delay_s > 0.0:
        return run_s * min(context.deadline_s / delay_s, 1.0)
    return min(max(context.deadline_s - (delay_s - run_s), 0.0), run_s)


def _per_second(site: SiteState) -> float:
    return site.blocked_cost / site.local_work_s if site.local_work_s > 0.0 else 0.0


def price(context: Context) -> float:
    if not context.terminal.has_queue:
        return 0.0
    return _per_second(context.site) * _cpu_time_s(context, context.local_delay_s(1.0))


def observe(context: Context, edge_cost: float, ran_locally: bool, miss_factor: float) -> None:
    """Learn from a choice. `edge_cost` is that of the best node, with its effect on the future."""
    site = context.site
    if not (context.terminal.has_queue and context.local_advised and abs(edge_cost) < math.inf):
        return
    run_s = context.work_cycles / context.terminal_hz
    energy_ratio = 1.0 if context.terminal.energy_j_per_cycle > 0.0 else 0.0
    ratio = run_s / context.deadline_s
    drops = miss_factor if ratio > 1.0 else 0.0
    if_idle = task_cost(site.weights, min(ratio, 1.0), energy_ratio, drops)
    if_idle += _per_second(site) * _cpu_time_s(context, run_s)
    as_it_is = local_cost(context, 0.0, miss_factor) + price(context)
    loss = min(as_it_is, edge_cost) - min(if_idle, edge_cost)
    used_s = _cpu_time_s(context, context.local_delay_s(1.0)) if ran_locally else 0.0
    site.queued_requests += 1.0
    site.blocked_cost = running_mean(site.blocked_cost, max(loss, 0.0), site.queued_requests)
    site.local_work_s = running_mean(site.local_work_s, used_s, site.queued_requests)
