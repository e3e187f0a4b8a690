"""What `d3qn` sees. No feature has a unit, and a live controller has them all.

The names are a bundle's feature schema: a bundle loads only where they match.
"""

import math

from offramp_controller.core.kernels import blocking, cost, demand, kernel, ledger
from offramp_controller.core.kernels.reconcile import work_error
from offramp_controller.core.kernels.records import (
    DEADLINE,
    DONE,
    FIFO,
    LOCAL,
    PREEMPTIVE,
    PRIORITY,
    REJECT,
    SHARES,
    Array,
    Belief,
    Record,
)
from offramp_controller.core.kernels.squash import squash

QUEUE_FEATURES = (
    "load_ratio",
    "tasks",
    "backlog",
    "backlog_by_priority",
    "backlog_by_time_left",
    "busy_within_0.1",
    "busy_within_0.25",
    "busy_within_0.5",
    "busy",
    "busy_by_rank",
    "time_to_empty",
    "fragility_0.03",
    "fragility_0.075",
    "fragility_0.2",
    "fragility_0.5",
    "fragility",
    "near_misses",
    "doomed",
    "load_penalty",
    "load_penalty_ahead",
)
CONTEXT_FEATURES = (
    "task_time",
    "full_load_time",
    "limited",
    "cores",
    "cancels",
    "preemptive",
    "priority",
    "deadline",
    "shares",
    "offered_load",
    "offered_burst",
    "requests",
    "scarcity",
    "peer_backlog",
    "upload_time",
    "local_cost",
    "energy_cost",
    "delay_weight",
    "load_price",
    "work_error",
)
NODE_FEATURES = QUEUE_FEATURES + CONTEXT_FEATURES
_QUEUE_WIDTH = len(QUEUE_FEATURES)
# Between nodes that are nearly as good, `d3qn` leans to the emptier, at almost no cost.
_EVENNESS = 16.0


@kernel
def cost_scale(site: Record) -> float:
    """The cost of a dropped task, in which `d3qn` counts all costs."""
    return float(max(site.delay_weight + cost.MISS_EMPHASIS * site.drop_weight, 1e-9))


@kernel.inner
def _load_price(site: Record) -> float:
    """What one node at full load adds to the load penalty in one mean deadline."""
    tasks_per_node = demand.per_deadline(site.requests, site.age) / site.nodes
    return float(site.load_weight * tasks_per_node / cost_scale(site))


@kernel.inner
def _exposure(node: Record, entry: Record, now_s: float, unit_s: float) -> float:
    """Roughly the chance that a later task is served before this one."""
    if node.discipline in (PREEMPTIVE, PRIORITY):
        return float(1.0 - entry.priority)
    if node.discipline == DEADLINE:
        return float(min(max(0.5 * (entry.due_s - now_s) / unit_s, 0.0), 1.0))
    if node.discipline == FIFO:
        return float(min(max(2.0 * (entry.ready_s - now_s) / unit_s, 0.0), 1.0))
    return 0.5


@kernel.inner
def _run_out(site: Record, node: Record, held: Array, out: Array) -> None:
    """Run a scratch queue to its end, and write its QUEUE_FEATURES."""
    unit_s = site.mean_deadline_s
    now_s, unit_cycles = node.clock_s, node.speed_hz * node.cores * unit_s
    by_priority = by_time_left = by_rank = 0.0
    for i in range(node.count):
        entry = held[i]
        by_priority += entry.left_cycles * entry.priority
        by_time_left += entry.left_cycles * max(entry.due_s - now_s, 0.0) / unit_s
        entry.done_cycles = 0.0
    node.busy_s = 0.0
    ledger.run(node, held, now_s + 0.1 * unit_s)
    soon = node.busy_s / (0.1 * unit_s)
    ledger.run(node, held, now_s + 0.25 * unit_s)
    later = node.busy_s / (0.25 * unit_s)
    ledger.run(node, held, now_s + 0.5 * unit_s)
    latest = node.busy_s / (0.5 * unit_s)
    ledger.run(node, held, math.inf)

    last = sharpest = sharp = mild = mildest = flat = near = doomed = 0.0
    for i in range(node.count):
        entry = held[i]
        exposure = _exposure(node, entry, now_s, unit_s)
        stay, slack = (entry.end_s - now_s) / unit_s, cost.slack_s(node, entry) / unit_s
        last = max(last, stay)
        by_rank += entry.done_cycles * (1.0 - exposure) ** 2
        if entry.state != DONE or slack < 0.0:
            doomed += entry.done_cycles
            continue
        weight = exposure * stay / node.cores
        sharpest += weight * math.exp(-slack / 0.03)
        sharp += weight * math.exp(-slack / 0.075)
        mild += weight * math.exp(-slack / 0.2)
        mildest += weight * math.exp(-slack / 0.5)
        flat += weight
        near += math.exp(-slack / (0.02 + 0.5 * exposure * stay)) / node.cores
    penalty = _load_price(site) * ledger.load_ratio(node) ** 2
    values = (
        ledger.load_ratio(node),
        0.2 * node.count / node.cores,
        node.backlog_cycles / unit_cycles,
        2.0 * by_priority / unit_cycles,
        by_time_left / unit_cycles,
        soon,
        later,
        latest,
        node.busy_s / unit_s,
        3.0 * by_rank / unit_cycles,
        last,
        3.0 * sharpest,
        2.0 * sharp,
        1.5 * mild,
        mildest,
        0.7 * flat,
        0.5 * near,
        3.0 * doomed / unit_cycles,
        0.5 * penalty,
        0.5 * penalty * last,
    )
    for i, value in enumerate(values):
        out[i] = squash(value)


@kernel.inner
def _context(site: Record, node: Record, asked: Record, out: Array) -> None:
    """Write a node's CONTEXT_FEATURES into both of its rows, `out` (2, NODE_FEATURES)."""
    unit_s, scale = site.mean_deadline_s, cost_scale(site)
    values = (
        0.5 * math.log(8.0 * asked.task_s / unit_s),
        math.log(node.full_cycles / (node.speed_hz * node.cores * unit_s)),
        1.0 * (node.limit_cycles < math.inf),
        0.5 * math.log(node.cores),
        1.0 * node.cancels,
        1.0 * (node.discipline == PREEMPTIVE),
        1.0 * (node.discipline == PRIORITY),
        1.0 * (node.discipline == DEADLINE),
        1.0 * (node.discipline == SHARES),
        demand.per_deadline(asked.load, asked.age),
        asked.burst / demand.QUICK_MEMORY,
        0.4 * math.log(0.02 * demand.per_deadline(asked.requests, asked.age)),
        2.0 * asked.scarcity,
        2.0 * asked.peer_load,
        3.0 * asked.upload_s / unit_s,
        asked.local_cost / scale,
        5.0 * site.energy_weight * asked.energy_ratio / scale,
        2.0 * site.delay_weight / scale,
        0.3 * _load_price(site),
        3.0 * work_error(site),
    )
    for i, value in enumerate(values):
        out[0, _QUEUE_WIDTH + i] = out[1, _QUEUE_WIDTH + i] = squash(value)


@kernel.inner
def option_features(
    belief: Belief, option: Record, queue: Record, held: Array, out: Array
) -> float:
    """Describe a queue without and with the task in `out` (2, NODE_FEATURES).

    Returns the task's expected marginal cost there, over `cost_scale`.
    """
    site, task, trial = belief.site[0], belief.task[0], belief.trial_held
    asked = belief.demand[option.node]
    _context(site, queue, asked, out)
    mean = min(task.mean_load, 0.5)
    uneven = mean * option.added_load * (ledger.load_ratio(queue) - task.mean_load)
    marginal = site.energy_weight * option.energy_ratio + _EVENNESS * site.load_weight * uneven
    for added in range(2):
        node = cost.copy_queue(belief, queue, held)
        if added:
            ledger.book(node, trial, task, option.work_cycles, task.arrival_s + option.upload_s)
        _run_out(site, node, trial, out[added])
        projected = cost.queue_cost(
            site, node, trial, work_error(site), asked.task_s, cost.MISS_EMPHASIS
        )
        marginal += (2 * added - 1) * projected
    return float(marginal / cost_scale(site))


@kernel.inner
def local_cost(belief: Belief) -> float:
    """The expected cost of local execution, over `cost_scale`."""
    site, task = belief.site[0], belief.task[0]
    total = cost.local_cost(site, task, work_error(site), cost.MISS_EMPHASIS) + blocking.price(
        site, task
    )
    return total / cost_scale(site)


@kernel
def node_features(belief: Belief, features: Array, costs: Array) -> None:
    """Write `features` (options, 2, NODE_FEATURES) and `costs` (1 + options,), local first."""
    costs[0] = local_cost(belief)
    for k in range(belief.task[0].options):
        option = belief.options[k]
        queue, held = belief.nodes[option.node], belief.held[option.node]
        costs[1 + k] = option_features(belief, option, queue, held, features[k])


@kernel
def inputs(belief: Belief, features: Array, costs: Array, mask: Array) -> int:
    """Return the number of options, and write all that the model takes if they fit."""
    task = belief.task[0]
    if task.options <= len(features):
        node_features(belief, features, costs)
        mask[0] = task.local_allowed
    return int(task.options)


@kernel
def scored(belief: Belief, advantages: Array, action: int) -> int:
    """Take in `d3qn`'s answer to `inputs`, and return the chosen node, or LOCAL.

    An answer that is not made of numbers, or names no option, gives REJECT.
    """
    site, task = belief.site[0], belief.task[0]
    best = -math.inf
    for k in range(task.options):
        if not math.isfinite(advantages[1 + k]):
            return REJECT
        belief.options[k].score = advantages[1 + k]
        best = max(best, advantages[1 + k])
    if not 0 <= action <= task.options or math.isnan(advantages[0]):
        return REJECT
    task.local_score = advantages[0]
    blocking.observe(site, task, -best * cost_scale(site), action == 0)
    return int(belief.options[action - 1].node) if action else LOCAL
