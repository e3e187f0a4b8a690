"""What is due to happen to tasks and queues that no report or arrival would bring about."""

import heapq
import math
from typing import Final

from offramp_controller.core.queues.queue import Queue
from offramp_controller.core.queues.scan import allot

# The kinds of entry, in the order in which those of one instant happen.
LOOK: Final = 0  # bring a host's queue up to date; its number is among the nodes, then terminals
RETRY: Final = 1  # a task goes on to its next place
BREAK: Final = 2  # a task's link may break

_LEAST_GAP: Final = 1e-12  # of the time, so that rounding cannot keep a queue from moving on


class Agenda:
    """`watches`: tasks' ends must be known as they happen, since other tasks wait for them."""

    def __init__(self, queues: list[Queue], watches: bool) -> None:
        self.next_s = math.inf
        self.queues = queues
        self._watches = watches
        self._looks_s = [math.inf] * len(queues)
        self._heap: list[tuple[float, int, int]] = []

    def add(self, at_s: float, kind: int, number: int) -> None:
        heapq.heappush(self._heap, (at_s, kind, number))
        self.next_s = self._heap[0][0]

    def pop(self) -> tuple[float, int, int]:
        entry = heapq.heappop(self._heap)
        self.next_s = self._heap[0][0] if self._heap else math.inf
        return entry

    def watch(self, host: int, now_s: float) -> None:
        """Call it when a host's queue has changed, and after each look at it."""
        if self._watches:
            at_s = max(allot(self.queues[host]), now_s + _LEAST_GAP * now_s)
            if at_s < self._looks_s[host] or self._looks_s[host] <= now_s:
                self._looks_s[host] = at_s
                if at_s < math.inf:
                    self.add(at_s, LOOK, host)
