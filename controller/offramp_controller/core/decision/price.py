"""Keeps a task from a node with a price, unless that node is worth it. It holds for every policy.

A node is worth its price if the task is likelier to be on time there than at any cheaper place,
after what it would take from other tasks. Those nodes are then masked in its favour. With a weight
on price, it is also worth it if its cost, price included, is the lower, and the policy may choose.
"""

import math
from typing import Final

from offramp_controller.core.decision import cost
from offramp_controller.core.decision.context import Candidate, Context
from offramp_controller.core.enums import MaskReason

# Where a task has a node with a price, waits are taken to be longer by this part. A queue that is
# filled to its last moment loses more tasks than their separate chances say.
MARGIN: Final = 0.15
_WORTH: Final = 0.01  # the least gain in the chance of being on time


def _net_chance(context: Context, candidate: Candidate) -> float:
    if candidate.chance:
        return candidate.chance - candidate.loss
    spread_s = candidate.speed.spread * candidate.delay_s  # admission did not ask
    return 1.0 - cost.miss_chance(context.deadline_s - candidate.delay_s, spread_s)


def _local_chance(context: Context) -> float:
    speed, delay_s = context.terminal_speed, context.local_delay_s(1.0)
    spread = 0.0 if speed is None else speed.spread
    return 1.0 - cost.miss_chance(context.deadline_s - delay_s, spread * delay_s)


def _cheapest_first(candidate: Candidate) -> tuple[float, float]:
    return candidate.price, candidate.delay_s


def is_within_budget(context: Context, candidate: Candidate, now_s: float) -> bool:
    return not candidate.price or context.site.billing.has_room(candidate.price, now_s)


def restrict(context: Context, now_s: float) -> None:
    """Mask those of the eligible nodes that are not worth their price, or are past the budget."""
    best_chance, least_cost = -math.inf, math.inf
    if context.local_allowed and not context.request.local_is_last_resort:
        best_chance, least_cost = _local_chance(context), cost.local_cost(context, 0.0, 1.0)
    admitted: list[tuple[Candidate, float]] = []
    for candidate in sorted(context.capable, key=_cheapest_first):
        if candidate.reason is not MaskReason.ELIGIBLE:
            continue
        chance = _net_chance(context, candidate)
        costs_less = context.site.weights.trades_price and candidate.cost < least_cost
        if candidate.price and not (costs_less or chance > best_chance + _WORTH):
            candidate.reason = MaskReason.PRICE
        if not is_within_budget(context, candidate, now_s):
            candidate.reason = MaskReason.BUDGET
        if candidate.reason is MaskReason.ELIGIBLE:
            best_chance, least_cost = max(best_chance, chance), min(least_cost, candidate.cost)
            admitted.append((candidate, chance))
    if admitted and admitted[-1][0].price and not context.site.weights.trades_price:
        for candidate, chance in admitted:
            if chance + _WORTH < best_chance:
                crowds = candidate.loss > 1.0 - candidate.chance
                candidate.reason = MaskReason.CROWDING if crowds else MaskReason.LATE
