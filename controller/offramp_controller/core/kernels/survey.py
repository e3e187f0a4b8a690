"""The first step of a decision: apply the mask, and work out each option's printed figures."""

from offramp_controller.core.kernels import cost, demand, eligibility, kernel, ledger
from offramp_controller.core.kernels.records import ELIGIBLE, FULL_LOAD_DEADLINES, Belief, Record


@kernel.inner
def describe(belief: Belief, option: Record, link: Record, work_cycles: float) -> None:
    site, task, node = belief.site[0], belief.task[0], belief.nodes[link.node]
    option.node = link.node
    option.work_cycles = work_cycles
    option.upload_s = 8.0 * task.size_bytes / link.uplink_bits_per_s
    option.run_s = work_cycles / node.speed_hz
    option.backlog_s = ledger.backlog_s(node)
    option.load = ledger.load_ratio(node)
    option.added_load = work_cycles / node.full_cycles
    # R13, R14 and R18
    energy_j = task.transmit_power_w * option.upload_s + node.energy_j_per_cycle * work_cycles
    local_j = task.energy_j_per_cycle * task.work_cycles
    option.energy_ratio = energy_j / local_j if local_j > 0.0 else 0.0
    # R12
    wait_s = ledger.wait_s(
        node, belief.held[link.node], task.priority, task.arrival_s + task.deadline_s
    )
    option.delay_s = option.upload_s + wait_s + option.run_s
    ratio = option.delay_s / task.deadline_s
    option.cost = cost.task_cost(site, ratio, option.energy_ratio, 1.0 if ratio > 1.0 else 0.0)
    option.cost += cost.load_cost(site, option)
    option.score = -option.cost


@kernel
def survey(belief: Belief, now_s: float) -> None:
    """Fill `options` with the eligible nodes of `task`, and mark its `links`."""
    site, task = belief.site[0], belief.task[0]
    site.decisions += 1
    task.arrival_s = now_s
    task.share = 1.0
    task.options = task.window = task.fell_back = 0
    if task.battery_level <= 0.0:
        task.local_allowed = 0
    task.local_delay_s = cost.local_delay_s(task, 1.0)
    task.local_cost = cost.local_cost(site, task, 0.0, 1.0)
    if not task.local_allowed:
        task.local_cost = cost.task_cost(site, 1.0, 0.0, 1.0)
    task.local_score = -task.local_cost
    full_s = FULL_LOAD_DEADLINES * (site.mean_deadline_s or task.deadline_s)
    for k in range(task.links):
        link = belief.links[k]
        node, held = belief.nodes[link.node], belief.held[link.node]
        if not node.states_full_load:
            node.full_cycles = full_s * node.speed_hz * node.cores
        work_cycles = task.work_cycles * belief.offers[link.node, task.service]
        link.masked = eligibility.mask_reason(node, held, link, work_cycles, now_s)
        if link.masked == ELIGIBLE:
            describe(belief, belief.options[task.options], link, work_cycles)
            task.options += 1
    task.mean_load = 0.0
    for k in range(task.options):
        task.mean_load += belief.options[k].load / task.options
    demand.observe(belief)
