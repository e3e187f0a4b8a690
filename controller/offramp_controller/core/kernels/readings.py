"""What only the daemon reads from the belief. None of it changes a later decision.

A call from Python costs as much as a small kernel, so `begin` and `conclude` each take several
steps of a decision.
"""

import math

from offramp_controller.core.kernels import cost, decision, eligibility, kernel, ledger
from offramp_controller.core.kernels.records import LOCAL, REJECT, UNREACHABLE, Array, Belief
from offramp_controller.core.kernels.survey import survey


@kernel.inner
def _predict(belief: Belief) -> None:
    """Set `predicted_s` for the task just booked, as if its deadline would not stop it."""
    task = belief.task[0]
    node = cost.copy_queue(belief, belief.nodes[task.node], belief.held[task.node])
    entry = belief.trial_held[node.count - 1]
    entry.cancel_s = math.inf
    ledger.run(node, belief.trial_held, math.inf)
    task.predicted_s = entry.end_s - task.arrival_s


@kernel
def begin(belief: Belief, now_s: float) -> int:
    """Survey the task, and return the number of its options; or -1 if the belief must grow."""
    if decision.cramped(belief):
        return -1
    survey(belief, now_s)
    return int(belief.task[0].options)


@kernel.inner
def _next_soonest(belief: Belief, last_s: float, last: int) -> tuple[int, float, int]:
    """The allowed place after option `last`, other than the task's own, with its delay and index.

    Local execution is the option after the nodes. With none left, the place is REJECT.
    """
    task = belief.task[0]
    place, best_s, best = REJECT, math.inf, -1
    for k in range(task.options + task.local_allowed):
        node = belief.options[k].node if k < task.options else LOCAL
        delay_s = belief.options[k].delay_s if k < task.options else task.local_delay_s
        unused = delay_s > last_s or (delay_s == last_s and k > last)
        if node != task.node and unused and delay_s < best_s:
            place, best_s, best = node, delay_s, k
    return place, best_s, best


@kernel
def conclude(
    belief: Belief, node: int, share: float, masks: Array
) -> tuple[tuple[int, float, float, int, int], tuple[int, int, int, int]]:
    """Settle a choice, and add the task's masked links to `masks`, by reason.

    Returns its node, share, predicted delay, window and whether it fell back; and the four other
    places that are soonest, with REJECT for each that is lacking.
    """
    task = belief.task[0]
    decision.settle(belief, node, share)
    if task.node >= 0:
        _predict(belief)
    masks[UNREACHABLE] += belief.site[0].nodes - task.links
    for k in range(task.links):
        masks[belief.links[k].masked] += 1
    first, delay_s, k = _next_soonest(belief, -math.inf, -1)
    second, delay_s, k = _next_soonest(belief, delay_s, k)
    third, delay_s, k = _next_soonest(belief, delay_s, k)
    fourth, delay_s, k = _next_soonest(belief, delay_s, k)
    answer = task.node, task.share, task.predicted_s, task.window, task.fell_back
    return answer, (first, second, third, fourth)


@kernel
def look(belief: Belief, now_s: float, out: Array) -> None:
    """Write each registered node's state now into `out`, a LOOK per handle."""
    for handle in range(len(belief.nodes)):
        if belief.nodes[handle].registered:
            node = cost.copy_queue(belief, belief.nodes[handle], belief.held[handle])
            ledger.advance(node, belief.trial_held, now_s)
            out[handle].load, out[handle].tasks = ledger.load_ratio(node), node.count
            out[handle].masked, out[handle].registered = eligibility.standing(node, now_s), 1
