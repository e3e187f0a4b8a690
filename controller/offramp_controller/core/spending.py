"""What nodes with a price have cost, and whether the budget allows more.

A charge is an estimate that is corrected later (see `billing`), in the period in which it was made.
Older charges are kept too, ever more coarsely, since a later budget may have a longer period.
"""

import math
from typing import Final

from offramp_controller.settings import Budget

Charge = tuple[float, float]  # a time, and what was spent since the charge before it

_PARTS: Final = 60  # of a period. A charge counts for a whole period, and for up to one part more
_PART_WITHOUT_BUDGET_S: Final = 60.0
_OLDER_CHARGES: Final = 128


class _Part:
    def __init__(self) -> None:
        self.spent = 0.0
        self.latest_s = -math.inf


class Spending:
    def __init__(self, budget: Budget | None) -> None:
        self.total = 0.0
        self._amount = math.inf
        self._part_s = _PART_WITHOUT_BUDGET_S
        self._parts: dict[int, _Part] = {}  # by number, the oldest first
        self._older: list[Charge] = []
        self._in_period = 0.0
        self.set_budget(budget)

    def set_budget(self, budget: Budget | None) -> None:
        """What has been spent counts against it."""
        self._amount = math.inf if budget is None else budget.amount
        self._part_s = _PART_WITHOUT_BUDGET_S if budget is None else budget.period_s / _PARTS
        self.restore(self.charges())

    def charges(self) -> list[Charge]:
        return self._older + [(part.latest_s, part.spent) for part in self._parts.values()]

    def restore(self, charges: list[Charge]) -> None:
        """In place of all that it has, but for `total`. None may be in the future."""
        self._parts, self._older, self._in_period = {}, [], 0.0
        for at_s, spent in sorted(charges):
            self._add(spent, at_s)

    def left(self, now_s: float) -> float:
        self._retire_parts(now_s)
        return self._amount - self._in_period

    def charge(self, price: float, now_s: float) -> None:
        self.total += price
        self._add(price, now_s)

    def correct(self, change: float, charged_s: float) -> None:
        self.total = max(self.total + change, 0.0)
        part = self._parts.get(self._number(charged_s))
        if part is None and not (self._older and charged_s <= self._older[-1][0]):
            # A new budget has moved it to a later part.
            part = next((p for p in self._parts.values() if p.latest_s >= charged_s), None)
        if part is not None:
            part.spent += change
            self._in_period += change

    def _number(self, at_s: float) -> int:
        return math.floor(at_s / self._part_s)

    def _add(self, spent: float, at_s: float) -> None:
        if (part := self._parts.get(self._number(at_s))) is None:
            self._retire_parts(at_s)
            part = self._parts[self._number(at_s)] = _Part()
        part.spent, part.latest_s = part.spent + spent, max(part.latest_s, at_s)
        self._in_period += spent

    def _retire_parts(self, now_s: float) -> None:
        first = self._number(now_s) - _PARTS
        while self._parts and (oldest := next(iter(self._parts))) < first:
            part = self._parts.pop(oldest)
            self._older.append((part.latest_s, part.spent))
            self._in_period = sum([each.spent for each in self._parts.values()], 0.0)
            if len(self._older) > _OLDER_CHARGES:
                self._merge_two(now_s)

    def _merge_two(self, now_s: float) -> None:
        """Those that span the least time for their age. The later time stands for both."""
        older, best, least = self._older, 1, math.inf
        for index in range(1, len(older) - 1):
            span_s, age_s = older[index + 1][0] - older[index - 1][0], now_s - older[index + 1][0]
            if span_s < least * age_s:
                best, least = index, span_s / age_s
        spent = older.pop(best)[1]
        older[best] = older[best][0], older[best][1] + spent
