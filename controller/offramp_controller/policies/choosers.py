"""How each built-in rule chooses."""

import math

from offramp_controller.core.decision import cost
from offramp_controller.core.decision.context import LOCAL, OFFLOAD, Chooser, Context


class Local(Chooser):
    def choose(self, context: Context) -> tuple[int, float]:
        return LOCAL if context.local_allowed else OFFLOAD, 1.0


class Softmax(Chooser):
    def choose(self, context: Context) -> tuple[int, float]:
        return OFFLOAD, 1.0


class Random(Chooser):
    def choose(self, context: Context) -> tuple[int, float]:
        if context.terminal.has_queue:
            action = 2.0 * context.site.draw() - 1.0
            return (LOCAL, action) if action > 0.0 and context.local_allowed else (OFFLOAD, 1.0)
        candidates = context.candidates
        index = context.site.draw_below(len(candidates) + int(context.local_allowed))
        return candidates[index].node.handle if index < len(candidates) else LOCAL, 1.0


class TwoChoices(Chooser):
    def choose(self, context: Context) -> tuple[int, float]:
        count = len(context.candidates)
        index = context.site.draw_below(count)
        other = (index + 1 + context.site.draw_below(count - 1)) % count
        first, second = context.candidates[index], context.candidates[other]
        return (second if second.load < first.load else first).node.handle, 1.0


class Balancer(Chooser):
    """The node that was chosen longest ago, or else the least loaded. Never the terminal."""

    def __init__(self, in_turn: bool) -> None:
        self.in_turn = in_turn

    def choose(self, context: Context) -> tuple[int, float]:
        for each in context.candidates:
            each.score = -float(each.node.last_chosen) if self.in_turn else -each.load
        context.local_score = -math.inf
        return context.best_scored(), 1.0


class Cheapest(Chooser):
    """By the paper's cost, or with `lookahead` the marginal cost, plus a price on load."""

    def __init__(self, lookahead: bool, a: float = 0.0, b: float = 0.0, c: float = 0.0) -> None:
        self.lookahead, self.a, self.b, self.c = lookahead, a, b, c

    def choose(self, context: Context) -> tuple[int, float]:
        if not context.local_advised:
            context.local_score = -math.inf
        elif not self.lookahead:
            context.local_score -= cost.local_lateness_cost(context)
        for each in context.candidates:
            price = (self.a * each.load + self.b) * each.added_load + self.c * each.load
            each.score = -price - (
                cost.marginal_cost(context, each) if self.lookahead else each.cost
            )
        return context.best_scored(), 1.0


class Threshold(Chooser):
    def __init__(self, multiple: float, share: float) -> None:
        self.multiple, self.share = multiple, share

    def choose(self, context: Context) -> tuple[int, float]:
        slower = context.local_delay_s(self.share) > self.multiple * context.remote_delay_s()
        return (OFFLOAD, 1.0) if slower or not context.local_advised else (LOCAL, self.share)
