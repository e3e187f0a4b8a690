"""The greedy priority softmax scheduler (Gouaouri et al., Algorithm 1).

Offloads wait in a window. When it closes they are sorted by priority, then size, and
each takes the least loaded eligible node and a softmax share of what that node has left.
"""

import math
from typing import Final

from offramp_controller.core import limits
from offramp_controller.core.decision import admission, commit, price
from offramp_controller.core.decision.context import Candidate, Context
from offramp_controller.core.enums import MaskReason, Placement
from offramp_controller.core.site import SiteState
from offramp_controller.core.tasks.task import TaskState

LEAST_SHARE: Final = 1e-6  # what a task gets when its softmax weight vanishes
_MOST_OF_DEADLINE: Final = 0.25  # the most that a task waits for its window
_MOST_OF_SLACK: Final = 0.5


def _order(context: Context) -> tuple[float, float]:
    return -context.priority, -context.request.size_bytes


def _softmax_shares(sizes: list[float], temperature: float) -> list[float]:
    """Each size's softmax among the sizes from it onwards. A temperature of 0 is their median."""
    if temperature <= 0.0:
        ranked = sorted(sizes)
        middle = ranked[len(sizes) // 2] / 2.0 + ranked[(len(sizes) - 1) // 2] / 2.0
        temperature = max(middle, 1e-300)
    shares: list[float] = []
    largest = total = 0.0  # of the later sizes, and of exp((size - largest) / temperature)
    for size in reversed(sizes):
        if size > largest:
            total *= math.exp((largest - size) / temperature)
            largest = size
        weight = math.exp((size - largest) / temperature)
        total += weight
        shares.append(weight / total)
    shares.reverse()
    return shares


class Scheduler:
    def __init__(self, site: SiteState, temperature_bytes: float) -> None:
        self._site = site
        self._temperature_bytes = temperature_bytes
        self._waiting: list[Context] = []
        self._windows = 0
        self.closes_s = math.inf  # while no window is open

    def add(self, context: Context) -> None:
        """Put a task into the window, which closes early if it cannot wait or is full."""
        self._waiting.append(context)
        self._site.deferred = len(self._waiting)
        now_s, deadline_s, window_s = context.arrival_s, context.deadline_s, self._site.window_s
        soonest_s, patience_s = math.inf, _MOST_OF_DEADLINE * deadline_s
        for candidate in context.candidates:
            soonest_s = min(soonest_s, candidate.delay_s)
        if soonest_s < deadline_s:
            patience_s = min(patience_s, _MOST_OF_SLACK * (deadline_s - soonest_s))
        tick_s = now_s
        if window_s > 0.0 and len(self._waiting) < limits.TASKS_PER_WINDOW:
            tick_s = max((now_s // window_s + 1.0) * window_s, now_s)
        self.closes_s = min(self.closes_s, min(tick_s, now_s + patience_s))
        context.assignment.closes_s = self.closes_s

    def _least_loaded(self, context: Context, now_s: float) -> Candidate | None:
        """The eligible node with the least backlog time. Ties are broken at random."""
        for candidate in context.capable:
            node, candidate.holds = candidate.node, False
            candidate.reason = node.health(now_s) if node.current else MaskReason.SILENT
            if context.service.offer(node) is None:
                candidate.reason = MaskReason.SERVICE
            if candidate.reason is MaskReason.ELIGIBLE:
                self._site.catch_up(node, now_s)
                candidate.reason = admission.verdict(context, candidate, node.queue, now_s)
                candidate.backlog_s = node.queue.backlog_s
        if context.any_priced:
            price.restrict(context, now_s)
        best: Candidate | None = None
        ties = 0
        for candidate in context.capable:
            if candidate.reason is not MaskReason.ELIGIBLE:
                continue
            if best is None or candidate.backlog_s < best.backlog_s:
                best, ties = candidate, 1
            elif candidate.backlog_s == best.backlog_s:
                ties += 1
                best = best if self._site.draw_below(ties) else candidate
        return best

    def close(self) -> list[Context]:
        """Place the waiting tasks at `closes_s`, and return them in the order of placing."""
        waiting, now_s = sorted(self._waiting, key=_order), self.closes_s
        self._waiting, self.closes_s, self._site.deferred = [], math.inf, 0
        self._windows += 1
        sizes = [context.request.size_bytes for context in waiting]
        shares = _softmax_shares(sizes, self._temperature_bytes)
        least = min(LEAST_SHARE, 0.5 / len(waiting))
        budgets: dict[str, float] = {}  # by node: the share still to be given
        for index, context in enumerate(waiting):
            task, assignment = context.task, context.assignment
            best = self._least_loaded(context, now_s)
            # A terminal may have stopped waiting, and taken its task to a node by itself.
            if task.node is not None and task.node.current:
                assignment.place(task.node, 1.0, 0.0)
            elif task.state is TaskState.ENDED or (best is not None and best.node in task.ended_on):
                assignment.placement = Placement.REJECT
            elif best is not None:
                budget = budgets.get(best.node.name, 1.0)
                # Enough stays back for every later task to get the least share, should all come.
                most = budget - least * (len(waiting) - 1 - index)
                share = max(min(shares[index] * budget, most), least)
                budgets[best.node.name] = budget - share
                commit.book_on(context, best, now_s, share)
                assignment.place(best.node, share, best.transfer_s + best.backlog_s + best.run_s)
                assignment.window = self._windows
            elif context.can_run_locally:
                assignment.place(None, 1.0, context.local_delay_s(1.0))
            else:
                commit.refuse(context)
        return waiting
