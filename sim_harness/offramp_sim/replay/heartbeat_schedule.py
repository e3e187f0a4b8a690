"""The reports of a replay on the wall clock.

Nodes take turns through each interval, as real ones drift apart. All at once, their heartbeats
would be stale by the time that the last was read, and would hold up decisions meanwhile. The
terminals report in the first node's turn, and at once when a task ends on a plain server.
"""

import math
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

from offramp_sim.engine.reports import Round
from offramp_sim.replay.metrics import HarnessMetrics
from offramp_sim.replay.reporter import Reporter
from offramp_sim.replay.site import Site

_TURNS = 8  # in an interval


class HeartbeatSchedule:
    """Times are the scenario's."""

    def __init__(
        self, site: Site, lag_s: float, metrics: HarnessMetrics, reporter: Reporter
    ) -> None:
        self._site, self._metrics, self._reporter = site, metrics, reporter
        self.thread = ThreadPoolExecutor(1)  # makes the calls, one after another
        interval_s = site.world.attempts.report_interval_s
        self._turn_s, self._lag_s = interval_s / _TURNS, min(lag_s, 0.9 * interval_s)
        self._turns = 0  # taken so far
        self._gathers_s = self._turn_s
        self._on_its_way: deque[tuple[float, Round]] = deque()  # each with the time to send it
        self._calls: deque[Future[None]] = deque()
        site.world.reports_on_schedule = False

    @property
    def next_s(self) -> float:
        sends_s = self._on_its_way[0][0] if self._on_its_way else math.inf
        return min(self._gathers_s, sends_s, self._plain_end_s())

    def _plain_end_s(self) -> float:
        world = self._site.world
        return world.reporting.next_plain_end_s() if world.plain_servers else math.inf

    def _gather(self, now_s: float) -> None:
        """Take every turn that is due, in one report."""
        due = max(int(now_s / self._turn_s) - self._turns, 1)
        world = self._site.world
        nodes = [node for node in world.nodes if (node.index - self._turns) % _TURNS < due]
        gathered = world.reporting.gather(nodes, world.nodes[0] in nodes, now_s)
        self._turns += due
        self._gathers_s = (self._turns + 1) * self._turn_s
        self._metrics.add_round(gathered, self._site.speed, world.load_cv)
        self._on_its_way.append((now_s + self._lag_s, gathered))

    def _send(self, now_s: float) -> None:
        while self._on_its_way and self._on_its_way[0][0] <= now_s:
            _, gathered = self._on_its_way.popleft()
            self._calls.append(self.thread.submit(self._reporter.send, gathered))

    def advance(self, now_s: float) -> None:
        """The site must have been run to `now_s`. It raises the error of any call that failed."""
        while self._calls and self._calls[0].done():
            self._calls.popleft().result()
        if now_s >= self._gathers_s and self._calls:
            # A report that queued would only grow stale, so this turn joins a later one.
            self._gathers_s = now_s + self._turn_s / 4
        elif now_s >= self._gathers_s:
            self._gather(now_s)
        self._send(now_s)
        if now_s > self._plain_end_s():
            gathered = self._site.world.reporting.gather([], True, now_s)
            self._metrics.add_round(gathered, self._site.speed, self._site.world.load_cv)
            self._calls.append(self.thread.submit(self._reporter.send, gathered))

    def finish(self) -> None:
        self._send(math.inf)
        for call in self._calls:
            call.result()
