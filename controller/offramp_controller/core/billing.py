"""Charges tasks for their time on nodes with a price, as that time becomes known.

The rules that it keeps:

- A task is charged its estimate when it is booked. Each later word on its run replaces that.
- An agent's word stands over a terminal's. A booking that its agent never hears of is refunded.
- A task is given such a node as a fallback only if the budget sets its price aside until the task
  ends. That may take half of what is left, so that most of it stays for real bookings.
"""

import math
from typing import Final

from offramp_controller.core.nodes.node import NodeState
from offramp_controller.core.spending import Spending

_FOR_FALLBACKS: Final = 0.5


class _Bill:
    def __init__(self, now_s: float) -> None:
        self.amount = 0.0
        self.charged_s = now_s
        self.by_agent = False


class Billing:
    def __init__(self, spending: Spending) -> None:
        self.spending = spending
        self.set_aside = 0.0
        self.unheard: dict[str, dict[_Bill, float]] = {}  # by agent, each with when it is to arrive

    def has_room(self, price: float, now_s: float) -> bool:
        return price <= self.spending.left(now_s) - self.set_aside

    def revise(self, bill: _Bill, amount: float) -> None:
        self.spending.correct(amount - bill.amount, bill.charged_s)
        bill.amount = amount

    def refund_unheard(self, node: str, arrived_by_s: float) -> None:
        """The bookings that should have reached an agent by then, and that it has never listed."""
        bills = self.unheard.get(node) or {}
        for bill in [bill for bill, ready_s in bills.items() if ready_s < arrived_by_s]:
            del bills[bill]
            self.revise(bill, 0.0)


class Account:
    """One task's."""

    def __init__(self, billing: Billing) -> None:
        self._billing = billing
        self._bills: dict[str, _Bill] = {}  # by node
        self._set_aside = 0.0

    def _bill(self, node: NodeState, now_s: float) -> _Bill:
        if (bill := self._bills.get(node.name)) is None:
            bill = self._bills[node.name] = _Bill(now_s)
            self._billing.spending.charge(0.0, now_s)
        return bill

    def book(self, node: NodeState, price: float, ready_s: float, now_s: float) -> None:
        self._billing.revise(bill := self._bill(node, now_s), price)
        if node.incarnation:
            self._billing.unheard.setdefault(node.name, {})[bill] = ready_s

    def ran(
        self, node: NodeState, run_s: float, is_over: bool, by_agent: bool, now_s: float
    ) -> None:
        """A run that is not over costs no less than it was expected to."""
        bill, price = self._bill(node, now_s), run_s * node.spec.price_per_s
        if by_agent:
            bill.by_agent = is_over or run_s > 0.0  # one that only waits may be lost in a crash
            if bill in (unheard := self._billing.unheard.get(node.name) or {}):
                del unheard[bill]
        if by_agent or not bill.by_agent:
            self._billing.revise(bill, price if is_over else max(price, bill.amount))

    def allow_fallback(self, price: float, now_s: float) -> bool:
        billing = self._billing
        if (left := billing.spending.left(now_s)) == math.inf:
            return True
        if billing.set_aside + price > _FOR_FALLBACKS * left:
            return False
        self._set_aside, billing.set_aside = self._set_aside + price, billing.set_aside + price
        return True

    def close(self) -> None:
        """Its task has ended. Its nodes may yet say how long it ran."""
        self._billing.set_aside = max(self._billing.set_aside - self._set_aside, 0.0)
        self._set_aside = 0.0
