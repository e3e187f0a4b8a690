"""What happens to the nodes, other than the controller's tasks: events and background traffic."""

import heapq
import math

from offramp_sim.engine.attempts import Attempts
from offramp_sim.engine.reports import Reporting
from offramp_sim.run import Run
from offramp_sim.scenario.site import generator


class NodeChanges:
    def __init__(self, run: Run, attempts: Attempts, reporting: Reporting) -> None:
        scenario, groups = run.scenario, run.scenario.each_node
        self._attempts = attempts
        self._reporting = reporting
        self._duration_s = run.duration_s
        self._mean_cycles = scenario.mean_work_cycles
        self._mean_deadline_s = scenario.tasks.deadline_s.expected
        self._random = generator(run.seed, "background")
        # Each has its time, a number that breaks ties, its node, its action and an amount.
        self._heap: list[tuple[float, int, int, str, float]] = []
        self._added = 0
        self.next_s = math.inf
        for index, group in enumerate(groups):
            self._add(group.joins_at_s, index, "recover", 0.0)
            if load_hz := group.background_load * attempts.nodes[index].queue.capacity_hz:
                self._add_background(0.0, index, self._mean_cycles / load_hz)
        names = [node.name for node in attempts.nodes]
        for event in scenario.events:
            self._add(
                event.at_s, names.index(event.node), event.action, event.for_s or event.factor
            )

    def _add(self, at_s: float, node: int, action: str, amount: float) -> None:
        self._added += 1
        heapq.heappush(self._heap, (at_s, self._added, node, action, amount))
        self.next_s = min(self.next_s, at_s)

    def _add_background(self, now_s: float, node: int, mean_gap_s: float) -> None:
        if (at_s := now_s + float(self._random.exponential(mean_gap_s))) < self._duration_s:
            self._add(at_s, node, "background", mean_gap_s)

    def apply_next(self) -> None:
        now_s, _, index, action, amount = heapq.heappop(self._heap)
        self.next_s = self._heap[0][0] if self._heap else math.inf
        attempts = self._attempts
        node = attempts.nodes[index]
        attempts.advance(node.queue, now_s)
        if action == "background":
            attempts.add_background(node, self._mean_cycles, self._mean_deadline_s, now_s)
            self._add_background(now_s, index, amount)
        elif action == "fail":
            attempts.crash(node, now_s)
            self._reporting.forget(node)
        elif action == "slow":
            node.change_speed(amount)
        elif action == "stall":
            node.stall(now_s + amount)
        elif action == "hang":
            node.hangs = True
        elif action == "refuse":
            node.refuses = True
        else:
            node.recover()
        attempts.agenda.watch(index, now_s)
