"""The first step of a decision: which nodes may take the task (R5, R6, R27), and at what cost."""

import math
from typing import Final

from librt.vecs import vec

from offramp_controller.core.decision import (
    admission,
    cost,
    fairness,
    pipelines,
    price,
    transfers,
    trials,
)
from offramp_controller.core.decision.context import Candidate, Context
from offramp_controller.core.decision.result import Explanation
from offramp_controller.core.enums import MaskReason
from offramp_controller.core.estimation.demand import QUICK_MEMORY, running_mean
from offramp_controller.core.events import DEFAULT_RATE, Uplinks
from offramp_controller.core.nodes.node import NodeState
from offramp_controller.core.tasks.totals import add_to

FULL_LOAD_DEADLINES: Final = 1.5  # a node that states no full load has it at so many mean deadlines
_LONGEST_RUN: Final = 20.0  # mean deadlines; a longer task adds no more to the demand
_MOST_ENERGY_RATIO: Final = 1000.0  # likewise
_CLOSEST_FIRST: Final = [
    *(MaskReason.BUDGET, MaskReason.CROWDING, MaskReason.LATE, MaskReason.FULL),
    *(MaskReason.UNHEALTHY, MaskReason.DRAINING, MaskReason.SILENT, MaskReason.UNREACHABLE),
]
REFUSALS: Final = [*_CLOSEST_FIRST, MaskReason.SERVICE]  # all that `refusal` can give


def _reason_before_admission(context: Context, node: NodeState, rate: float) -> MaskReason:
    if context.service.offer(node) is None:
        return MaskReason.SERVICE
    if (reason := node.health(context.arrival_s)) is not MaskReason.ELIGIBLE:
        return reason
    return MaskReason.UNREACHABLE if rate == 0.0 else MaskReason.ELIGIBLE


def _assess(context: Context, candidate: Candidate) -> Candidate:
    """Fill in its verdict, delay and cost."""
    site, terminal, node = context.site, context.terminal, candidate.node
    work_cycles, upload_s = candidate.work_cycles, candidate.upload_s
    candidate.priority = context.priority
    candidate.margin += price.MARGIN if context.any_priced else 0.0
    candidate.holds = context.request.hold and node.is_held_for and not candidate.trial
    if node.ledger is not None:
        fairness.restrict(context, candidate, node.ledger)
    candidate.reason = admission.verdict(context, candidate, node.queue, context.arrival_s)
    # R13, R14 and R18
    energy_j = terminal.transmit_power_w * upload_s + node.spec.energy_j_per_cycle * work_cycles
    local_j = terminal.energy_j_per_cycle * context.work_cycles
    candidate.energy_ratio = energy_j / local_j if local_j > 0.0 else 0.0
    # R12
    wait_s = node.queue.wait_s(candidate.priority, context.arrival_s + context.deadline_s)
    candidate.delay_s = candidate.transfer_s + wait_s + candidate.run_s
    ratio = candidate.delay_s / context.deadline_s
    drops = 1.0 if ratio > 1.0 else 0.0
    candidate.cost = cost.task_cost(site.weights, ratio, candidate.energy_ratio, drops)
    candidate.cost += cost.load_cost(site, candidate) + site.weights.price * candidate.price
    candidate.score = -candidate.cost
    return candidate


def _set_limits(node: NodeState, full_s: float) -> None:
    """A node that is slower than it declared is booked more cycles, so its limits grow alike."""
    queue, spec, correction = node.queue, node.spec, node.correction
    queue.limit_cycles = correction * spec.queue_limit_cycles
    queue.full_cycles = correction * spec.full_load_cycles or full_s * queue.speed_hz * queue.cores


def _find_capable(context: Context, with_set_aside: bool) -> bool:
    """Returns whether any node was left out for being set aside. Only a first pass is counted."""
    site, now_s, terminal = context.site, context.arrival_s, context.request.key.terminal
    full_s = FULL_LOAD_DEADLINES * (site.demand.mean_deadline_s or context.deadline_s)
    unlisted, any_set_aside = len(site.nodes.by_name), False
    for index, node in enumerate(site.nodes.resolve(context.links.nodes)):
        if node is None:
            continue
        unlisted -= 1
        rate = context.links.rates[index]
        reason, offer = _reason_before_admission(context, node, rate), context.service.offer(node)
        if offer is not None:
            # The backlog may be of a service with a larger correction.
            earlier = node.correction if len(node.queue.jobs) else 0.0
            node.correction = max(offer.correction(context.work_declared), earlier)
        _set_limits(node, full_s)
        if reason is MaskReason.ELIGIBLE and offer is not None:
            if with_set_aside or not offer.health.is_set_aside_for(terminal, now_s):
                site.catch_up(node, now_s)
                work_cycles = context.work_cycles * offer.work_factor(context.work_declared)
                candidate = Candidate(node, offer, offer.speed(context.work_declared), work_cycles)
                transfers.set_times(context, candidate, rate)
                context.any_priced = context.any_priced or candidate.price > 0.0
                context.capable.append(candidate)
                continue
            reason, any_set_aside = MaskReason.UNHEALTHY, True
        if not with_set_aside:
            add_to(site.totals.masks, reason, 1)
    if not with_set_aside:
        add_to(site.totals.masks, MaskReason.UNREACHABLE, unlisted)
    for candidate in context.capable:
        _assess(context, candidate)
    return any_set_aside


def _offer_trial(context: Context) -> None:
    bad, hopeful_s = trials.choose(context)
    if bad is not None:
        work_cycles = hopeful_s * bad.node.queue.speed_hz
        trial = Candidate(bad.node, bad.offer, bad.speed, work_cycles)
        trial.upload_s, trial.return_s, trial.trial = bad.upload_s, bad.return_s, True
        context.capable[context.capable.index(bad)] = _assess(context, trial)


def _hold_as_last_resort(context: Context) -> None:
    """With no place that is predicted to be in time, a task loses nothing by waiting."""
    if context.local_allowed and not admission.is_late_locally(context):
        return
    if all(each.reason is not MaskReason.ELIGIBLE for each in context.capable):
        for each in context.capable:
            if admission.is_worth_holding(context, each):
                each.reason = MaskReason.ELIGIBLE


def _mask_hopeless_step(context: Context) -> None:
    """Unlike a task, a step is not run late on its terminal, where its pipeline could not end."""
    has_no_time = context.deadline_s <= pipelines.NO_TIME_S  # however little is known of its work
    if has_no_time or admission.is_late_locally(context):
        context.can_run_locally = context.local_allowed = False
    if has_no_time:
        for candidate in context.capable:
            candidate.reason, candidate.holds = MaskReason.LATE, False


def apply_mask(context: Context) -> None:
    """Find the task's candidates, and count it towards the demand."""
    site, nodes = context.site, context.site.nodes.by_name
    if context.request.hold and site.servers:
        site.expect_reports()
    if context.request.reaches_all:
        listed = context.links.by_node()
        context.links = Uplinks(
            list(nodes), vec[float]([listed.get(n, DEFAULT_RATE) for n in nodes])
        )
    if (step := context.request.step) is not None:
        context.local_fetch_s = transfers.fetch_s(context, step, "")
    # A node that is set aside is still better than nowhere, or than being late.
    only_set_aside = _find_capable(context, False) and not context.capable
    if only_set_aside and (not context.local_allowed or admission.is_late_locally(context)):
        _find_capable(context, True)
    _offer_trial(context)
    if step is not None:
        _mask_hopeless_step(context)
    if context.any_priced:
        price.restrict(context, context.arrival_s)
    if context.request.hold:
        _hold_as_last_resort(context)
    all_admit = True
    for candidate in context.capable:
        add_to(site.totals.masks, candidate.reason, 1)
        all_admit = all_admit and candidate.reason is MaskReason.ELIGIBLE
    if not all_admit:
        context.candidates = [c for c in context.capable if c.reason is MaskReason.ELIGIBLE]
        context.found_no_node = not context.candidates
    if context.local_allowed and context.candidates:
        last_resort = context.request.local_is_last_resort
        context.local_allowed = not (last_resort or admission.is_late_locally(context))
    context.local_advised = context.local_allowed and not trials.is_risky_locally(context)
    if context.local_allowed:
        context.local_cost = cost.local_cost(context, 0.0, 1.0)
    else:
        context.local_cost = cost.task_cost(site.weights, 1.0, 0.0, 1.0)
    context.local_score = -context.local_cost
    for candidate in context.candidates:
        context.mean_load += candidate.load / float(len(context.candidates))
    _observe_demand(context)


def _is_hopeless(context: Context, candidate: Candidate) -> bool:
    """Such a task never runs on that node, so its work is no part of the demand there."""
    masked = candidate.reason is not MaskReason.ELIGIBLE and not context.best_effort
    return masked and candidate.run_s > context.deadline_s


def _observe_demand(context: Context) -> None:
    overall, request, now_s = context.site.demand, context.request, context.arrival_s
    left_s = context.deadline_s if request.step is None else request.step.left_s
    deadline_s = overall.observe(request.size_bytes, left_s, now_s)
    unit_s, count = overall.mean_deadline_s, float(len(context.capable))
    # Nodes with a price take only what the others cannot, so they are no relief to those.
    free_hz, capacity_hz, backlog_s, longest_s = 0.0, 0.0, 0.0, _LONGEST_RUN * unit_s
    for candidate in context.capable:
        if not _is_hopeless(context, candidate):
            factor = candidate.work_cycles / context.work_cycles
            capacity_hz += (node_hz := candidate.node.queue.capacity_hz / factor)
            free_hz += 0.0 if candidate.price else node_hz
        backlog_s += min(candidate.backlog_s, longest_s)
    for candidate in context.capable:
        demand = candidate.node.demand
        offered, run_s = 0.0, demand.task_s or deadline_s
        if not _is_hopeless(context, candidate):
            shared_hz = capacity_hz if candidate.price else free_hz
            offered = min(context.work_cycles / shared_hz / unit_s, _LONGEST_RUN / count)
            run_s = min(candidate.run_s, longest_s)
        demand.count_request(now_s, unit_s)
        quick, seen = math.exp(-demand.gap / QUICK_MEMORY), demand.count
        demand.load = demand.load * demand.decay + offered
        demand.burst = demand.burst * quick + offered
        peers_s = (backlog_s - min(candidate.backlog_s, longest_s)) / max(count - 1.0, 1.0)
        demand.peer_backlog = demand.peer_backlog * quick + (1.0 - quick) * peers_s / unit_s
        demand.task_s = running_mean(demand.task_s, run_s, seen)
        demand.upload_s = running_mean(demand.upload_s, min(candidate.transfer_s, deadline_s), seen)
        demand.scarcity = running_mean(demand.scarcity, 1.0 / count, seen)
        demand.local_cost = running_mean(demand.local_cost, context.local_cost, seen)
        if candidate.reason is not MaskReason.FULL:
            ratio = min(candidate.energy_ratio, _MOST_ENERGY_RATIO)
            demand.energy_ratio = running_mean(demand.energy_ratio, ratio, seen)


def _reasons(context: Context, names: list[str]) -> dict[str, MaskReason]:
    """Why each of these nodes is masked, or ELIGIBLE."""
    rates = context.links.by_node()
    reasons: dict[str, MaskReason] = {}
    for name in names:
        if (node := context.site.nodes.by_name.get(name)) is not None:
            reason = _reason_before_admission(context, node, rates.get(name, 0.0))
            reasons[name] = MaskReason.UNHEALTHY if reason is MaskReason.ELIGIBLE else reason
    for candidate in context.capable:
        reasons[candidate.node.name] = candidate.reason
    return reasons


def refusal(context: Context) -> MaskReason:
    """The reason of the node that came closest to taking the task. It looks only at its links."""
    reasons = set(_reasons(context, context.links.nodes).values())
    for reason in _CLOSEST_FIRST:
        if reason in reasons:
            return reason
    return MaskReason.UNREACHABLE if context.service.nodes else MaskReason.SERVICE


def explain(context: Context) -> list[Explanation]:
    """Each place's score, or why it is masked."""
    explanations: list[Explanation] = []
    if context.local_advised or (context.local_allowed and context.local_score > -math.inf):
        explanations.append(("", max(context.local_score, -1e300), MaskReason.ELIGIBLE))
    elif context.request.can_run_locally and context.terminal.battery_level > 0.0:
        late = admission.is_late_locally(context)
        explanations.append(("", None, MaskReason.LATE if late else MaskReason.LAST_RESORT))
    scores = {candidate.node.name: candidate.score for candidate in context.candidates}
    for name, reason in _reasons(context, list(context.site.nodes.by_name)).items():
        explanations.append((name, scores.get(name), reason))
    return explanations
