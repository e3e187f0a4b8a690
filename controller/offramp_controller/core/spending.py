"""What nodes with a price have cost, and whether the budget allows more.

A task is charged its estimate when it is booked, and the charge is corrected once its run time is
known. So the budget can be passed only by what the tasks in flight overrun their estimates.
"""

import math
from typing import Final

from offramp_controller.settings import Budget

_PARTS: Final = 60  # of a period. A charge counts for a whole period, and for up to one part more


class Spending:
    def __init__(self, budget: Budget | None) -> None:
        self.total = 0.0
        self._amount = math.inf if budget is None else budget.amount
        self._part_s = math.inf if budget is None else budget.period_s / _PARTS
        self._parts: dict[int, float] = {}  # by number, the oldest first
        self._in_period = 0.0

    def left(self, now_s: float) -> float:
        first = int(now_s / self._part_s) - _PARTS
        while self._parts and (oldest := next(iter(self._parts))) < first:
            del self._parts[oldest]
            self._in_period = sum(self._parts.values(), 0.0)
        return self._amount - self._in_period

    def charge(self, price: float, now_s: float) -> None:
        self._parts.setdefault(int(now_s / self._part_s), 0.0)
        self.correct(price, now_s)

    def correct(self, change: float, charged_s: float) -> None:
        self.total += change
        if (part := int(charged_s / self._part_s)) in self._parts:
            self._parts[part] += change
            self._in_period += change
