"""The built-in rules. Each returns a node's handle, LOCAL or OFFLOAD, and a local share."""

import math

from offramp_controller.core.kernels import cost, kernel
from offramp_controller.core.kernels.draws import draw, draw_below
from offramp_controller.core.kernels.records import LOCAL, OFFLOAD, Belief, Record

(
    ALL_LOCAL,
    RANDOM,
    ROUND_ROBIN,
    LEAST_LOADED,
    TWO_CHOICES,
    PRICED,
    LOOKAHEAD,
    SOFTMAX,
    THRESHOLD,
) = range(9)
EXTERNAL = -1  # not a rule: a driver that meets it hands the decision back to its caller


@kernel.inner
def best_scored(belief: Belief) -> int:
    """The option with the highest score, or LOCAL if that is allowed and no worse."""
    task = belief.task[0]
    best, best_score = LOCAL, task.local_score
    for k in range(task.options):
        option = belief.options[k]
        if option.score > best_score or (best == LOCAL and not task.local_allowed):
            best, best_score = option.node, option.score
    return best


@kernel.inner
def _cheapest(belief: Belief, rule: Record) -> int:
    site, task = belief.site[0], belief.task[0]
    if rule.kind == LOOKAHEAD:
        cost.marginal_costs(belief)
    else:
        task.local_score -= site.delay_weight * max(task.local_delay_s / task.deadline_s - 1.0, 0.0)
    for k in range(task.options):
        option = belief.options[k]
        price = (rule.a * option.load + rule.b) * option.added_load + rule.c * option.load
        option.score = -price - (option.marginal_cost if rule.kind == LOOKAHEAD else option.cost)
    return best_scored(belief)


@kernel.inner
def _random(belief: Belief) -> tuple[int, float]:
    site, task = belief.site[0], belief.task[0]
    if task.free_share >= 0.0:
        action = 2.0 * draw(site) - 1.0
        return (LOCAL, action) if action > 0.0 and task.local_allowed else (OFFLOAD, 1.0)
    k = draw_below(site, task.options + task.local_allowed)
    return (belief.options[k].node if k < task.options else LOCAL), 1.0


@kernel.inner
def _two_choices(belief: Belief) -> int:
    site, count = belief.site[0], belief.task[0].options
    first = draw_below(site, count)
    second = (first + 1 + draw_below(site, count - 1)) % count
    lighter = second if belief.options[second].load < belief.options[first].load else first
    return int(belief.options[lighter].node)


@kernel.inner
def least_backlog(belief: Belief) -> Record:
    """The option that the scheduler would take now."""
    best = 0
    for k in range(1, belief.task[0].options):
        if belief.options[k].backlog_s < belief.options[best].backlog_s:
            best = k
    return belief.options[best]


@kernel.inner
def remote_delay_s(belief: Belief) -> float:
    """The expected time of an offload: half a window, upload, least backlog and work."""
    option = least_backlog(belief)
    return float(belief.site[0].window_s / 2 + option.upload_s + option.backlog_s + option.run_s)


@kernel
def choose(belief: Belief, rule: Record) -> tuple[int, float]:
    """What `rule` does with the surveyed task."""
    task = belief.task[0]
    if task.options == 0:
        return LOCAL, 1.0
    if rule.kind in (PRICED, LOOKAHEAD):
        return _cheapest(belief, rule), 1.0
    if rule.kind == RANDOM:
        return _random(belief)
    if rule.kind == TWO_CHOICES:
        return _two_choices(belief), 1.0
    if rule.kind in (ROUND_ROBIN, LEAST_LOADED):
        for k in range(task.options):
            option = belief.options[k]
            by_turn = rule.kind == ROUND_ROBIN
            option.score = -belief.nodes[option.node].picked if by_turn else -option.load
        task.local_score = -math.inf
        return best_scored(belief), 1.0
    if rule.kind == SOFTMAX or not task.local_allowed:
        return OFFLOAD, 1.0
    if rule.kind == ALL_LOCAL:
        return LOCAL, 1.0
    if cost.local_delay_s(task, rule.share) > rule.multiple * remote_delay_s(belief):
        return OFFLOAD, 1.0
    return LOCAL, rule.share
