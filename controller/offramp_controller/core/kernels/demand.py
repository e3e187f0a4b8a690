"""Estimates of the offered load, from nothing but the requests seen.

Time is counted in mean deadlines, so that the estimates mean the same at any speed.
"""

import math

from offramp_controller.core.kernels import kernel, ledger
from offramp_controller.core.kernels.records import ELIGIBLE, FULL, Belief, Record

SLOW_MEMORY = 10.0  # mean deadlines
QUICK_MEMORY = 0.5
_MEAN_MEMORY = 400  # requests


@kernel.inner
def toward(mean: float, value: float, seen: int) -> float:
    """A running mean that is exact at first and then forgets."""
    return mean + (value - mean) / min(seen, _MEAN_MEMORY)


@kernel.inner
def per_deadline(decayed_sum: float, age: float) -> float:
    """A slowly decayed sum as a rate, allowing for how briefly it has been kept."""
    return decayed_sum / (SLOW_MEMORY * (1.0 - math.exp(-(age + 0.25) / SLOW_MEMORY)))


@kernel.inner
def _elapse(counter: Record, now_s: float, seen: int, mean_deadline_s: float) -> float:
    """Move a site's or a node's counter to now, count a request, and return the time passed."""
    passed = (now_s - counter.clock_s) / mean_deadline_s if seen > 1 else 0.0
    counter.clock_s = now_s
    counter.age += passed
    counter.requests = counter.requests * math.exp(-passed / SLOW_MEMORY) + 1.0
    return passed


@kernel.inner
def observe(belief: Belief) -> None:
    """Count the surveyed task towards the site and each node that would take it if it had room."""
    site, task = belief.site[0], belief.task[0]
    # One task with hours to spare must not change the time scale of all the others.
    deadline_s = task.deadline_s
    if site.decisions > 1:
        deadline_s = min(deadline_s, 20.0 * site.mean_deadline_s)
    site.mean_deadline_s = toward(site.mean_deadline_s, deadline_s, site.decisions)
    site.mean_size_bytes = toward(site.mean_size_bytes, task.size_bytes, site.decisions)
    _elapse(site, task.arrival_s, site.decisions, site.mean_deadline_s)

    capable, capacity_hz, backlog_s = 0, 0.0, 0.0
    for k in range(task.links):
        link = belief.links[k]
        if link.masked in (ELIGIBLE, FULL):
            node = belief.nodes[link.node]
            capable += 1
            capacity_hz += node.speed_hz * node.cores / belief.offers[link.node, task.service]
            backlog_s += ledger.backlog_s(node)
    offered = task.work_cycles / capacity_hz / site.mean_deadline_s
    for k in range(task.links):
        link = belief.links[k]
        if link.masked not in (ELIGIBLE, FULL):
            continue
        node, demand = belief.nodes[link.node], belief.demand[link.node]
        demand.seen += 1
        passed = _elapse(demand, task.arrival_s, demand.seen, site.mean_deadline_s)
        quick = math.exp(-passed / QUICK_MEMORY)
        demand.load = demand.load * math.exp(-passed / SLOW_MEMORY) + offered
        demand.burst = demand.burst * quick + offered
        peers_s = (backlog_s - ledger.backlog_s(node)) / max(capable - 1, 1)
        demand.peer_load = demand.peer_load * quick + (1.0 - quick) * peers_s / site.mean_deadline_s
        task_s = task.work_cycles * belief.offers[link.node, task.service] / node.speed_hz
        upload_s = min(8.0 * task.size_bytes / link.uplink_bits_per_s, deadline_s)
        demand.task_s = toward(demand.task_s, task_s, demand.seen)
        demand.upload_s = toward(demand.upload_s, upload_s, demand.seen)
        demand.scarcity = toward(demand.scarcity, 1.0 / capable, demand.seen)
        demand.local_cost = toward(demand.local_cost, task.local_cost, demand.seen)
    for k in range(task.options):
        option = belief.options[k]
        demand = belief.demand[option.node]
        demand.energy_ratio = toward(demand.energy_ratio, option.energy_ratio, demand.seen)
