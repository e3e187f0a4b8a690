"""What only the daemon reads from the belief. None of it changes a later decision."""

import math

from offramp_controller.core.kernels import cost, eligibility, kernel, ledger
from offramp_controller.core.kernels.records import LOCAL, UNREACHABLE, Array, Belief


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
def conclude(belief: Belief, masks: Array, fallbacks: Array) -> int:
    """Finish a settled task's reply, and add its masked links to `masks`, by reason.

    Writes the other allowed places into `fallbacks`, soonest first, and returns their number.
    """
    task = belief.task[0]
    if task.node >= 0:
        _predict(belief)
    masks[UNREACHABLE] += belief.site[0].nodes - task.links
    for k in range(task.links):
        masks[belief.links[k].masked] += 1
    last_s, last = -math.inf, -1
    for count in range(len(fallbacks)):
        best_s, best, place = math.inf, -1, LOCAL
        for k in range(task.options + task.local_allowed):
            node = belief.options[k].node if k < task.options else LOCAL
            delay_s = belief.options[k].delay_s if k < task.options else task.local_delay_s
            unused = delay_s > last_s or (delay_s == last_s and k > last)
            if node != task.node and unused and delay_s < best_s:
                best_s, best, place = delay_s, k, node
        if best < 0:
            return count
        fallbacks[count], last_s, last = place, best_s, best
    return len(fallbacks)


@kernel
def look(belief: Belief, now_s: float, out: Array) -> None:
    """Write each registered node's state now into `out`, a LOOK per handle."""
    for handle in range(len(belief.nodes)):
        if belief.nodes[handle].registered:
            node = cost.copy_queue(belief, belief.nodes[handle], belief.held[handle])
            ledger.advance(node, belief.trial_held, now_s)
            out[handle].load, out[handle].tasks = ledger.load_ratio(node), node.count
            out[handle].masked, out[handle].registered = eligibility.standing(node, now_s), 1
