"""The first step of a decision: which nodes may take the task (R5, R6, R27), and at what cost."""

import math
from typing import Final

from librt.vecs import vec

from offramp_controller.core.decision import cost
from offramp_controller.core.decision.context import Candidate, Context
from offramp_controller.core.decision.result import Explanation
from offramp_controller.core.enums import MaskReason
from offramp_controller.core.estimation.demand import QUICK_MEMORY, running_mean
from offramp_controller.core.events import DEFAULT_RATE, Uplinks
from offramp_controller.core.nodes.node import NodeState
from offramp_controller.core.queues.run import advance
from offramp_controller.core.tasks.totals import add_to

FULL_LOAD_DEADLINES: Final = 1.5  # a node that states no full load has it at so many mean deadlines


def uplink_rate(context: Context, given: float) -> float:
    return context.site.default_uplink_bits_per_s if given == DEFAULT_RATE else given


def mask_reason(node: NodeState, work_cycles: float, rate: float, now_s: float) -> MaskReason:
    """`work_cycles` is 0 if the node lacks the service. Its queue may be brought up to now."""
    if work_cycles <= 0.0:
        return MaskReason.SERVICE
    if (reason := node.health(now_s)) is not MaskReason.ELIGIBLE:
        return reason
    if rate == 0.0:
        return MaskReason.UNREACHABLE
    advance(node.queue, now_s)
    return MaskReason.ELIGIBLE if node.queue.has_room(work_cycles) else MaskReason.FULL


def work_on(context: Context, node: NodeState) -> float:
    """The task's work at a node's speed; 0 if it lacks the service."""
    return context.work_cycles * context.service.work_factor(node)


def candidate_for(context: Context, node: NodeState, work_cycles: float, rate: float) -> Candidate:
    site, terminal = context.site, context.terminal
    upload_s = 8.0 * context.request.size_bytes / uplink_rate(context, rate)
    candidate = Candidate(node, work_cycles, upload_s)
    # R13, R14 and R18
    energy_j = terminal.transmit_power_w * upload_s + node.spec.energy_j_per_cycle * work_cycles
    local_j = terminal.energy_j_per_cycle * context.work_cycles
    candidate.energy_ratio = energy_j / local_j if local_j > 0.0 else 0.0
    # R12
    wait_s = node.queue.wait_s(context.priority, context.arrival_s + context.deadline_s)
    candidate.delay_s = upload_s + wait_s + candidate.run_s
    ratio = candidate.delay_s / context.deadline_s
    drops = 1.0 if ratio > 1.0 else 0.0
    candidate.cost = cost.task_cost(site.weights, ratio, candidate.energy_ratio, drops)
    candidate.cost += cost.load_cost(site, candidate)
    candidate.score = -candidate.cost
    return candidate


def apply_mask(context: Context) -> None:
    """Find the task's candidates, and count it towards the demand."""
    site, nodes, masks = context.site, context.site.nodes.by_name, context.site.totals.masks
    if context.request.reaches_all:
        listed = context.links.by_node()
        context.links = Uplinks(
            list(nodes), vec[float]([listed.get(n, DEFAULT_RATE) for n in nodes])
        )
    if context.local_allowed:
        context.local_cost = cost.local_cost(context, 0.0, 1.0)
    else:
        context.local_cost = cost.task_cost(site.weights, 1.0, 0.0, 1.0)
    context.local_score = -context.local_cost
    full_s = FULL_LOAD_DEADLINES * (site.demand.mean_deadline_s or context.deadline_s)
    unlisted, any_full = len(nodes), False
    for index, node in enumerate(site.nodes.resolve(context.links.nodes)):
        if node is None:
            continue
        unlisted -= 1
        if not node.spec.full_load_cycles:
            node.queue.full_cycles = full_s * node.queue.speed_hz * node.queue.cores
        work_cycles, rate = work_on(context, node), context.links.rates[index]
        reason = mask_reason(node, work_cycles, rate, context.arrival_s)
        add_to(masks, reason, 1)
        if reason is MaskReason.ELIGIBLE or reason is MaskReason.FULL:
            context.capable.append(candidate_for(context, node, work_cycles, rate))
            any_full = any_full or reason is MaskReason.FULL
    if any_full:
        context.candidates = [candidate for candidate in context.capable if candidate.has_room]
    add_to(masks, MaskReason.UNREACHABLE, unlisted)
    for candidate in context.candidates:
        context.mean_load += candidate.load / float(len(context.candidates))
    _observe_demand(context)


def _observe_demand(context: Context) -> None:
    overall, request, now_s = context.site.demand, context.request, context.arrival_s
    deadline_s = overall.observe(request.size_bytes, context.deadline_s, now_s)
    unit_s, count = overall.mean_deadline_s, float(len(context.capable))
    capacity_hz = backlog_s = 0.0
    for candidate in context.capable:
        factor = candidate.work_cycles / context.work_cycles
        capacity_hz += candidate.node.queue.capacity_hz / factor
        backlog_s += candidate.backlog_s
    for candidate in context.capable:
        demand, offered = candidate.node.demand, context.work_cycles / capacity_hz / unit_s
        demand.count_request(now_s, unit_s)
        quick, seen = math.exp(-demand.gap / QUICK_MEMORY), demand.count
        demand.load = demand.load * demand.decay + offered
        demand.burst = demand.burst * quick + offered
        peers_s = (backlog_s - candidate.backlog_s) / max(count - 1.0, 1.0)
        demand.peer_backlog = demand.peer_backlog * quick + (1.0 - quick) * peers_s / unit_s
        demand.task_s = running_mean(demand.task_s, candidate.run_s, seen)
        demand.upload_s = running_mean(demand.upload_s, min(candidate.upload_s, deadline_s), seen)
        demand.scarcity = running_mean(demand.scarcity, 1.0 / count, seen)
        demand.local_cost = running_mean(demand.local_cost, context.local_cost, seen)
        if candidate.has_room:
            demand.energy_ratio = running_mean(demand.energy_ratio, candidate.energy_ratio, seen)


def explain(context: Context) -> list[Explanation]:
    """Each place's score, or why it is masked. Call it before the task is booked."""
    explanations: list[Explanation] = []
    if context.local_allowed:
        explanations.append(("", max(context.local_score, -1e300), MaskReason.ELIGIBLE))
    rates = context.links.by_node()
    scores = {candidate.node.name: candidate.score for candidate in context.candidates}
    for name, node in context.site.nodes.by_name.items():
        reason, rate = MaskReason.UNREACHABLE, rates.get(name)
        if rate is not None:
            reason = mask_reason(node, work_on(context, node), rate, context.arrival_s)
        explanations.append((name, scores.get(name), reason))
    return explanations
