"""The last step of a decision: check a choice against the mask, and book it."""

from offramp_controller.core.kernels import cost, kernel, ledger, rules, scheduler
from offramp_controller.core.kernels.records import (
    LEAST_LOCAL_SHARE,
    LOCAL,
    OFFLOAD,
    REJECT,
    Belief,
)


@kernel.inner
def _option_index(belief: Belief, node: int) -> int:
    for k in range(belief.task[0].options):
        if belief.options[k].node == node:
            return k
    return -1


@kernel
def settle(belief: Belief, node: int, share: float) -> None:
    """Carry out a choice, and leave the result in `task.node` and `task.share`.

    A choice that the mask forbids is replaced by the lowest printed cost, and marked.
    If `task.node` is then OFFLOAD, the task waits in the window.
    """
    site, task = belief.site[0], belief.task[0]
    if task.options == 0 and not task.local_allowed:
        task.node = REJECT
        return
    if node == LOCAL:
        allowed = task.local_allowed != 0 and 0.0 < share <= 1.0
    else:
        allowed = node == OFFLOAD or _option_index(belief, node) >= 0
    if not allowed:
        task.fell_back = 1
        for k in range(task.options):
            belief.options[k].score = -belief.options[k].cost
        task.local_score = -task.local_cost
        node, share = rules.best_scored(belief), 1.0
    if node == OFFLOAD and task.options == 0:
        node, share = LOCAL, 1.0
    task.node = OFFLOAD if node >= 0 and site.always_schedule else node
    if task.node == OFFLOAD:
        scheduler.defer(belief)
    elif task.node == LOCAL:
        task.share = max(share, LEAST_LOCAL_SHARE) if task.free_share >= 0.0 else 1.0
        task.predicted_s = cost.local_delay_s(task, task.share)
    else:
        option, chosen = belief.options[_option_index(belief, node)], belief.nodes[node]
        task.upload_s = option.upload_s
        ledger.book(
            chosen, belief.held[node], task, option.work_cycles, task.arrival_s + task.upload_s
        )
        chosen.picked = site.decisions
        site.most_held = max(site.most_held, chosen.count)


@kernel
def cramped(belief: Belief) -> bool:
    """Whether the arrays must grow before the next task is decided or listed."""
    site = belief.site[0]
    return bool(
        site.most_held + site.waiting + 2 > belief.held.shape[1]
        or site.waiting >= len(belief.waiting)
    )
