"""The time of a decision in process, with 1,000 nodes and with 8."""

import itertools
import random
import time

from offramp.errors import OfframpError
from offramp.v1.node_pb2 import NodeSpec
from offramp_controller.core.controller import Controller
from offramp_controller.policies import load_policy
from offramp_controller.settings import Settings
from speed import reference
from speed.line import Line, side_by_side

_TASKS = 2500  # in a round


class Site:
    """The nodes of `reference`, repeated. Those that terminals list are as loaded as there."""

    def __init__(self, nodes: int, links: int) -> None:
        news, self._requests = reference.traffic(_TASKS)
        specs = [beat.request.node for beat in news.heartbeats]
        self._controller = Controller(Settings(heartbeat_interval_s=1e6), load_policy("d3qn"))
        for index in range(nodes):
            spec = NodeSpec()
            spec.CopyFrom(specs[index % len(specs)])
            spec.name = f"node-{index}"
            self._controller.register(spec, 0.0)
        # Whole copies of the eight nodes, from all over the site.
        copies = random.Random(0).sample(range(nodes // len(specs)), links // len(specs))
        for request in self._requests:
            rates = [link.uplink_bits_per_s for link in request.links]
            del request.links[:]
            for copy, (index, rate) in itertools.product(copies, enumerate(rates)):
                request.links.add(node=f"node-{copy * len(specs) + index}", uplink_bits_per_s=rate)
        step_s = 1 / (reference.RUN.scenario.arrivals.rate_per_s * len(copies))
        self._clock, self._rounds = itertools.count(0.0, step_s), itertools.count()

    def decision_us(self) -> float:
        incarnation = next(self._rounds)
        for request in self._requests:
            request.terminal_incarnation = incarnation
        began_s = time.perf_counter()
        for request, now_s in zip(self._requests, self._clock, strict=False):
            self._controller.decide(request, now_s)
        took_s = time.perf_counter() - began_s
        totals = self._controller.books.totals
        if totals.fallbacks or totals.decisions.total() != (incarnation + 1) * _TASKS:
            raise OfframpError(f"the policy did not decide every task: {totals}")
        return 1e6 * took_s / _TASKS


def decision_time() -> list[Line]:
    large, small, listed = Site(1000, 32), Site(8, 8), Site(32, 32)
    times_us = side_by_side(large.decision_us, small.decision_us)
    with_all, with_listed = side_by_side(large.decision_us, listed.decision_us, rounds=3)
    conditions = f"it takes {with_all / with_listed:.2f} times as long as with only those 32 nodes"
    return [Line("A decision among 1,000 nodes", "µs", *times_us, "at most", 4, conditions)]
