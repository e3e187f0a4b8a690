"""The last step of a decision: check the policy's choice against the mask, and book it."""

import math
from typing import Final

from offramp_controller.core.decision import admission, fairness, mask
from offramp_controller.core.decision.context import LOCAL, OFFLOAD, REJECT, Candidate, Context
from offramp_controller.core.decision.result import Assignment
from offramp_controller.core.enums import MaskReason, Placement
from offramp_controller.core.nodes.node import NodeState
from offramp_controller.core.queues.queue import Queue
from offramp_controller.core.queues.run import run
from offramp_controller.core.tasks.task import TaskState
from offramp_controller.core.tasks.totals import add_to

LEAST_LOCAL_SHARE: Final = 0.01
_MOST_FALLBACKS: Final = 3
_AT_RISK: Final = 0.9  # of the time left


def candidate_at(context: Context, place: int) -> Candidate | None:
    for candidate in context.candidates:
        if candidate.node.handle == place:
            return candidate
    return None


def allowed_choice(context: Context, place: int, share: float) -> tuple[int, float]:
    """The choice if the mask allows it, or else the place with the lowest cost."""
    if not context.candidates and not context.local_allowed:
        return REJECT, 1.0
    if place == OFFLOAD:
        return OFFLOAD if context.candidates else LOCAL, 1.0
    if place == LOCAL and context.local_allowed and 0.0 < share <= 1.0:
        return LOCAL, max(share, LEAST_LOCAL_SHARE) if context.terminal.has_queue else 1.0
    if candidate_at(context, place) is None:
        context.assignment.overruled = True
        for candidate in context.candidates:
            candidate.score = -candidate.cost
        context.local_score = -context.local_cost
        place = context.best_scored()
    return place, 1.0


def soonest_others(context: Context, place: int) -> tuple[NodeState | None, ...]:
    """The allowed places but for `place`, soonest first, with one more than a reply lists.

    Nodes that were not worth their price come after the others, and the terminal after those if
    it is a last resort or would be late.
    """
    candidates, last_resort = context.candidates, context.request.local_is_last_resort
    last_resort = last_resort or (context.any_priced and admission.is_late_locally(context))
    others: list[NodeState | None] = []
    last_s, last = -math.inf, -1
    while len(others) <= _MOST_FALLBACKS:
        best_s, best = math.inf, -1
        for index in range(len(candidates) + int(context.can_run_locally and not last_resort)):
            if index < len(candidates):
                other, delay_s = candidates[index].node.handle, candidates[index].delay_s
            else:
                other, delay_s = LOCAL, context.local_delay_s(1.0)
            unlisted = delay_s > last_s or (delay_s == last_s and index > last)
            if other != place and unlisted and delay_s < best_s:
                best_s, best = delay_s, index
        if best < 0:
            break
        others.append(candidates[best].node if best < len(candidates) else None)
        last_s, last = best_s, best
    if context.any_priced or last_resort:
        dear = [each.node for each in context.capable if each.reason is MaskReason.PRICE]
        rest: list[NodeState | None] = [*dear[:1]]
        if last_resort and context.can_run_locally and place != LOCAL:
            rest.append(None)
        others = others[: _MOST_FALLBACKS - len(rest)] + rest
    return tuple(others)


def _last_end_s(queue: Queue) -> float:
    """When the job booked last would end, if its deadline did not stop it."""
    ahead = queue.copy()
    ahead.jobs[-1].cancel_s = math.inf
    run(ahead, math.inf)
    return ahead.jobs[-1].end_s


def book_on(context: Context, candidate: Candidate, sent_s: float, share: float) -> None:
    candidate.holds, context.assignment.priority = False, candidate.priority
    task, node, job = context.task, candidate.node, context.job(candidate, sent_s, share)
    task.book(node, job)
    task.chance, task.wait_share, task.trial = (
        candidate.chance,
        candidate.wait_share,
        candidate.trial,
    )
    task.return_s = candidate.return_s
    if candidate.price:
        context.site.account(task).book(node, candidate.price, job.ready_s, sent_s)
    candidate.offer.health.sent(task.key.terminal, task.deadline_s, sent_s)
    if not node.incarnation:
        context.site.servers[node.name].add(task, job, candidate.speed)


def refuse(context: Context) -> None:
    assignment = context.assignment
    assignment.placement, assignment.refusal = Placement.REJECT, mask.refusal(context)
    if assignment.refusal is MaskReason.LATE:
        delays_s = [each.delay_s for each in context.capable if each.reason is MaskReason.LATE]
        assignment.predicted_delay_s = min(delays_s)
    context.found_no_node = True
    add_to(context.site.totals.refusals, assignment.refusal, 1)


def book(context: Context, place: int, share: float) -> None:
    """Carry out an allowed choice other than OFFLOAD."""
    if (candidate := candidate_at(context, place)) is not None:
        node = candidate.node
        book_on(context, candidate, context.arrival_s, 1.0)
        node.last_chosen = context.site.decisions
        delay_s = 0.0
        if not context.request.place_only:
            delay_s = _last_end_s(node.queue) - context.arrival_s + candidate.return_s
        context.assignment.place(node, 1.0, delay_s)
    elif place == LOCAL:
        context.assignment.place(None, share, context.local_delay_s(share))
        context.task.trial = context.local_trial
    else:
        refuse(context)


def _listed_fallbacks(assignment: Assignment) -> tuple[NodeState | None, ...]:
    """Without the scheduler's choice, which may be among them, and no more than a reply lists."""
    chosen = assignment.node.name if assignment.node else ""
    others = [other for other in assignment.fallbacks if (other.name if other else "") != chosen]
    if len(others) > _MOST_FALLBACKS:
        # A local fallback always works, so it is the one to keep.
        others.pop(-2 if others[-1] is None else -1)
    return tuple(others)


def _affordable(context: Context, now_s: float) -> tuple[NodeState | None, ...]:
    """Its fallbacks, but for those whose price the budget cannot set aside."""
    prices = {each.node: each.price for each in context.capable}
    kept: list[NodeState | None] = []
    for node in context.assignment.fallbacks:
        price = 0.0 if node is None else prices[node]
        if not price or context.site.account(context.task).allow_fallback(price, now_s):
            kept.append(node)
    return tuple(kept)


def conclude(context: Context, now_s: float) -> None:
    """Complete the assignment of a task that has its place, and count it."""
    site, task, assignment = context.site, context.task, context.assignment
    if assignment.fallbacks:
        assignment.fallbacks = _listed_fallbacks(assignment)
        if context.any_priced:
            has_ended = task.state is TaskState.ENDED
            assignment.fallbacks = () if has_ended else _affordable(context, now_s)
    if assignment.placement is not Placement.REJECT:
        assignment.at_risk = assignment.predicted_delay_s > _AT_RISK * (task.due_s - now_s)
    if assignment.node is None:
        if context.found_no_node and not context.best_effort:
            fairness.record(context, False)
    elif site.lost_time > -math.inf:
        fairness.record(context, True)
    add_to(site.totals.decisions, assignment.placement, int(not context.request.resent))
    site.totals.overruled += int(assignment.overruled)
    site.tasks.decided(task, assignment.placement, now_s)
