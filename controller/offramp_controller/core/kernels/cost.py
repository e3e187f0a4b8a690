"""What a task costs: alone, as the paper prints it, and with the harm that it does to others."""

import math

from offramp_controller.core.kernels import kernel, ledger
from offramp_controller.core.kernels.records import (
    DONE,
    LEAST_FREE_SHARE,
    Array,
    Belief,
    Record,
)

# The logistic curve with this slope stays within 0.01 of the normal distribution.
_NORMAL_SLOPE = 1.702
# `d3qn` counts a miss this many times, which trades a little cost for fewer drops.
MISS_EMPHASIS = 1.4


@kernel.inner
def task_cost(site: Record, delay_ratio: float, energy_ratio: float, dropped: float) -> float:
    """Minus R29, plus the drop weight, without the load term."""
    return float(
        site.delay_weight * delay_ratio
        + site.energy_weight * energy_ratio
        + site.drop_weight * dropped
    )


@kernel.inner
def load_cost(site: Record, option: Record) -> float:
    """How much booking the task raises the load penalty L (R20), weighted."""
    after = option.load + option.added_load
    return float(site.load_weight * (after * after - option.load * option.load) / site.nodes)


@kernel.inner
def starts_at_once(task: Record) -> bool:
    """Whether a terminal with a queue would start the task now."""
    return bool(task.free_share >= LEAST_FREE_SHARE and task.waiting_tasks == 0)


@kernel.inner
def local_delay_s(task: Record, share: float) -> float:
    """The time to run on the terminal with `share` of its free CPU (R10; B2, divided)."""
    run_s: float = task.work_cycles / task.speed_hz
    if task.free_share < 0.0:
        return run_s
    if starts_at_once(task):
        return float(run_s / (share * task.free_share))
    return float(task.queue_cycles / task.speed_hz + run_s / share)


@kernel.inner
def miss_chance(slack_s: float, spread_s: float) -> float:
    """The chance of ending late, given the expected slack and its standard deviation."""
    if abs(slack_s) >= 8.0 * spread_s:
        return 1.0 if slack_s < 0.0 else 0.0
    return 1.0 / (1.0 + math.exp(_NORMAL_SLOPE * slack_s / spread_s))


@kernel.inner
def local_cost(site: Record, task: Record, error: float, miss_factor: float) -> float:
    """The cost of local execution, when the work has a relative `error`.

    A miss counts `miss_factor` times.
    """
    energy_ratio = 1.0 if task.energy_j_per_cycle > 0.0 else 0.0
    if starts_at_once(task):
        energy_ratio *= task.free_share
    missed = miss_chance(task.deadline_s - task.local_delay_s, error * task.local_delay_s)
    return task_cost(
        site, min(task.local_delay_s / task.deadline_s, 1.0), energy_ratio, miss_factor * missed
    )


@kernel.inner
def copy_queue(belief: Belief, node: Record, held: Array) -> Record:
    """Copy a queue into the scratch space, where it may be run forward freely."""
    belief.trial_node[0] = node
    for i in range(node.count):
        belief.trial_held[i] = held[i]
    return belief.trial_node[0]


@kernel.inner
def slack_s(node: Record, entry: Record) -> float:
    """The time that an ended task had to spare; negative by what it still lacked."""
    if entry.state == DONE:
        return float(entry.due_s - entry.end_s)
    return float(-max(entry.left_cycles / node.speed_hz, 1e-9 * entry.deadline_s))


@kernel.inner
def queue_cost(
    site: Record, node: Record, held: Array, error: float, task_s: float, miss_factor: float
) -> float:
    """The delay and drop cost of a queue that has been run out.

    Under a work `error`, a task's end is as uncertain as the sum of the tasks served
    while it is there, which last `task_s` each. A miss counts `miss_factor` times.
    """
    total = 0.0
    for i in range(node.count):
        entry = held[i]
        spare_s = slack_s(node, entry)
        spread_s = 0.0
        if error > 0.0:
            own_s = entry.work_cycles / node.speed_hz
            others_s = max(entry.end_s - entry.ready_s - own_s, 0.0)
            spread_s = error * math.sqrt(own_s * own_s + others_s * task_s / node.cores)
        delay_ratio = 1.0 - max(spare_s, 0.0) / entry.deadline_s
        total += task_cost(site, delay_ratio, 0.0, miss_factor * miss_chance(spare_s, spread_s))
    return total


@kernel
def marginal_costs(belief: Belief) -> None:
    """Set each option's marginal cost: its queue run out with the task, less without it."""
    site, task, held = belief.site[0], belief.task[0], belief.trial_held
    for k in range(task.options):
        option = belief.options[k]
        option.marginal_cost = site.energy_weight * option.energy_ratio
        for added in range(2):
            node = copy_queue(belief, belief.nodes[option.node], belief.held[option.node])
            if added:
                ledger.book(node, held, task, option.work_cycles, task.arrival_s + option.upload_s)
            ledger.run(node, held, math.inf)
            option.marginal_cost += (2 * added - 1) * queue_cost(site, node, held, 0.0, 0.0, 1.0)
