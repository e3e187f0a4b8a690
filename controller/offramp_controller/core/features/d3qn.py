"""What `d3qn` sees. No feature has a unit, and a live controller has them all.

Each candidate gets two rows of features: its queue without the task, and with it.
"""

import math
from typing import Final

from librt.vecs import vec
from mypy_extensions import i64

from offramp_controller.core.decision import blocking, cost
from offramp_controller.core.decision.context import Candidate, Context
from offramp_controller.core.enums import Discipline
from offramp_controller.core.estimation.demand import QUICK_MEMORY, NodeDemand
from offramp_controller.core.features.base import FeatureSet, indicator, squash
from offramp_controller.core.queues.queue import Job, Queue
from offramp_controller.core.queues.run import run_out
from offramp_controller.core.site import SiteState

NODE_FEATURES: Final[tuple[str, ...]] = (
    # Of the queue, as it is run to its end:
    *("load_ratio", "tasks", "backlog", "backlog_by_priority", "backlog_by_time_left"),
    *("busy_within_0.1", "busy_within_0.25", "busy_within_0.5", "busy", "busy_by_rank"),
    *("time_to_empty", "fragility_0.03", "fragility_0.075", "fragility_0.2", "fragility_0.5"),
    *("fragility", "near_misses", "doomed", "load_penalty", "load_penalty_ahead"),
    # Of the node, the demand on it, and the site:
    *("task_time", "full_load_time", "limited", "cores", "cancels"),
    *("preemptive", "priority", "deadline", "shares"),
    *("offered_load", "offered_burst", "requests", "scarcity", "peer_backlog", "upload_time"),
    *("local_cost", "energy_cost", "delay_weight", "load_price", "work_error"),
)
WIDTH: Final = 40
_QUEUE_WIDTH: Final = 20
_MOST_COST: Final = 1e38  # that a 32-bit float holds


def _exposure(queue: Queue, job: Job, now_s: float, unit_s: float) -> float:
    """Roughly the chance that a later task is served before this one."""
    if queue.discipline is Discipline.PREEMPTIVE or queue.discipline is Discipline.PRIORITY:
        return 1.0 - job.priority
    if queue.discipline is Discipline.DEADLINE:
        return min(max(0.5 * (job.due_s - now_s) / unit_s, 0.0), 1.0)
    if queue.discipline is Discipline.FIFO:
        return min(max(2.0 * (job.ready_s - now_s) / unit_s, 0.0), 1.0)
    return 0.5


def _write_queue(queue: Queue, unit_s: float, load_price: float, out: vec[float], at: i64) -> None:
    """Run a copy of a queue to its end, and write the first part of its row."""
    now_s, unit_cycles, load = queue.clock_s, queue.capacity_hz * unit_s, queue.load_ratio
    by_priority = by_time_left = by_rank = 0.0
    for job in queue.jobs:
        by_priority += job.left_cycles * job.priority
        by_time_left += job.left_cycles * max(job.due_s - now_s, 0.0) / unit_s
    out[at] = load
    out[at + 1] = 0.2 * float(len(queue.jobs)) / queue.cores
    out[at + 2] = queue.backlog_cycles / unit_cycles
    out[at + 3] = 2.0 * by_priority / unit_cycles
    out[at + 4] = by_time_left / unit_cycles
    soon_s, later_s, latest_s = 0.1 * unit_s, 0.25 * unit_s, 0.5 * unit_s
    busy_s = run_out(queue, now_s + soon_s, now_s + later_s, now_s + latest_s)
    out[at + 5], out[at + 6] = busy_s[0] / soon_s, busy_s[1] / later_s
    out[at + 7] = busy_s[2] / latest_s

    # A job is fragile if it is on time, but has little slack and may be overtaken.
    last = sharpest = sharp = mild = mildest = flat = near = doomed = 0.0
    for job in queue.jobs:
        exposure = _exposure(queue, job, now_s, unit_s)
        stay, slack = (job.end_s - now_s) / unit_s, cost.slack_s(queue, job) / unit_s
        last = max(last, stay)
        by_rank += job.done_cycles * ((1.0 - exposure) * (1.0 - exposure))
        if not job.finished or slack < 0.0:
            doomed += job.done_cycles
            continue
        weight = exposure * stay / queue.cores
        sharpest += weight * math.exp(-slack / 0.03)
        sharp += weight * math.exp(-slack / 0.075)
        mild += weight * math.exp(-slack / 0.2)
        mildest += weight * math.exp(-slack / 0.5)
        flat += weight
        near += math.exp(-slack / (0.02 + 0.5 * exposure * stay)) / queue.cores
    out[at + 8] = queue.busy_s / unit_s
    out[at + 9] = 3.0 * by_rank / unit_cycles
    out[at + 10] = last
    out[at + 11], out[at + 12], out[at + 13] = 3.0 * sharpest, 2.0 * sharp, 1.5 * mild
    out[at + 14], out[at + 15], out[at + 16] = mildest, 0.7 * flat, 0.5 * near
    out[at + 17] = 3.0 * doomed / unit_cycles
    out[at + 18] = 0.5 * (load_price * (load * load))
    out[at + 19] = out[at + 18] * last
    for index in range(at, at + _QUEUE_WIDTH):
        out[index] = squash(out[index])


def _write_node(
    site: SiteState,
    queue: Queue,
    demand: NodeDemand,
    load_price: float,
    scale: float,
    out: vec[float],
    at: i64,
) -> None:
    """Write the second part of a row, and of the row after it."""
    unit_s = site.demand.mean_deadline_s
    out[at] = 0.5 * math.log(8.0 * demand.task_s / unit_s)
    out[at + 1] = math.log(queue.full_cycles / (queue.capacity_hz * unit_s))
    out[at + 2] = indicator(queue.limit_cycles < math.inf)
    out[at + 3] = 0.5 * math.log(queue.cores)
    out[at + 4] = indicator(queue.cancels)
    out[at + 5] = indicator(queue.discipline is Discipline.PREEMPTIVE)
    out[at + 6] = indicator(queue.discipline is Discipline.PRIORITY)
    out[at + 7] = indicator(queue.discipline is Discipline.DEADLINE)
    out[at + 8] = indicator(queue.discipline is Discipline.SHARES)
    out[at + 9] = demand.per_deadline(demand.load)
    out[at + 10] = demand.burst / QUICK_MEMORY
    out[at + 11] = 0.4 * math.log(0.02 * demand.per_deadline(demand.requests))
    out[at + 12] = 2.0 * demand.scarcity
    out[at + 13] = 2.0 * demand.peer_backlog
    out[at + 14] = 3.0 * demand.upload_s / unit_s
    out[at + 15] = demand.local_cost / scale
    out[at + 16] = 5.0 * site.weights.energy * demand.energy_ratio / scale
    out[at + 17] = 2.0 * site.weights.delay / scale
    out[at + 18] = 0.3 * load_price
    out[at + 19] = 3.0 * site.work_error
    for index in range(at, at + WIDTH - _QUEUE_WIDTH):
        out[index] = out[index + WIDTH] = squash(out[index])


class NodeFeatures(FeatureSet):
    """Writes the local cost, each candidate's cost, and then each candidate's two rows.

    The costs go beyond the site's weights in two ways. A miss counts `miss_factor` times, which
    trades a little cost for fewer drops. By `evenness`, a node pays for being fuller than the rest.
    """

    def __init__(self, miss_factor: float, evenness: float) -> None:
        super().__init__(NODE_FEATURES)
        self.miss_factor = miss_factor
        self.evenness = evenness

    def cost_scale(self, site: SiteState) -> float:
        """The cost of a dropped task, in which `d3qn` counts all costs."""
        return max(site.weights.delay + self.miss_factor * site.weights.drop, 1e-9)

    def write_rows(
        self, context: Context, candidate: Candidate, queue: Queue, out: vec[float], at: i64
    ) -> float:
        """Describe a queue without and with the task. Returns the task's marginal cost there."""
        site, demand, scale = context.site, candidate.node.demand, self.cost_scale(context.site)
        weights, unit_s, error = site.weights, site.demand.mean_deadline_s, site.work_error
        # What one node at full load adds to the load penalty in one mean deadline:
        tasks_per_node = site.demand.per_deadline(site.demand.requests) / site.nodes.count()
        load_price = weights.load * tasks_per_node / scale
        without, with_task = queue.copy(), queue.copy()
        with_task.add(context.job(candidate, context.arrival_s))
        _write_node(site, queue, demand, load_price, scale, out, at + _QUEUE_WIDTH)
        _write_queue(without, unit_s, load_price, out, at)
        _write_queue(with_task, unit_s, load_price, out, at + WIDTH)
        mean_load = context.mean_load
        uneven = min(mean_load, 0.5) * candidate.added_load * (queue.load_ratio - mean_load)
        uneven = 0.0 if candidate.price else uneven
        marginal = cost.own_cost(weights, candidate) + self.evenness * weights.load * uneven
        marginal -= cost.queue_cost(weights, without, error, demand.task_s, self.miss_factor)
        marginal += cost.queue_cost(weights, with_task, error, demand.task_s, self.miss_factor)
        return min(max(marginal / scale, -_MOST_COST), _MOST_COST)

    def local_cost(self, context: Context) -> float:
        own = cost.local_cost(context, context.site.work_error, self.miss_factor)
        return min((own + blocking.price(context)) / self.cost_scale(context.site), _MOST_COST)

    def observe(self, context: Context, edge_price: float, ran_locally: bool) -> None:
        """Learn from a choice. `edge_price` is the best node's cost, less its gain in value."""
        edge_cost = edge_price * self.cost_scale(context.site)
        blocking.observe(context, edge_cost, ran_locally, self.miss_factor)

    def write(self, context: Context, out: vec[float]) -> None:
        out[0] = self.local_cost(context)
        for index, candidate in enumerate(context.candidates):
            at = 1 + len(context.candidates) + 2 * WIDTH * index
            out[1 + index] = self.write_rows(context, candidate, candidate.node.queue, out, at)
