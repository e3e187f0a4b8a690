"""The time of a decision in process, as the nodes grow in number and as their queues grow."""

import itertools
import random
import time
from functools import partial
from typing import get_args

from offramp import words
from offramp.errors import OfframpError
from offramp.v1.node_pb2 import HeartbeatRequest, NodeSpec, Offer, RegisterRequest
from offramp.v1.task_pb2 import PLACEMENT_EDGE
from offramp.v1.terminal_pb2 import DecideRequest, DecideResponse
from offramp_controller.policies import load_policy
from offramp_controller.service import decoding
from offramp_controller.service.frontend import Frontend
from offramp_controller.settings import DisciplineName, Settings
from speed import reference
from speed.line import Line, side_by_side

_TASKS = 2500  # in a round
_HELD_DECISIONS = 10


def _frontend() -> Frontend:
    return Frontend(Settings(heartbeat_interval_s=1e6), load_policy("d3qn"))


def _decide(frontend: Frontend, request: DecideRequest, now_s: float) -> int:
    """From the request's message to the reply's. Returns the placement."""
    assignment = frontend.decide(decoding.decide(request), now_s)
    return frontend.reply(DecideResponse(), assignment, None).placement


class Site:
    """The nodes of `reference`, repeated. Those that terminals list are as loaded as there."""

    def __init__(self, nodes: int, links: int) -> None:
        first, self._requests = reference.traffic(_TASKS)
        specs = [beat.spec.message for _, beat in first.heartbeats]
        self._frontend = _frontend()
        for index in range(nodes):
            spec = NodeSpec.FromString(specs[index % len(specs)])
            spec.name = f"node-{index}"
            self._frontend.register(RegisterRequest(node=spec), 0.0)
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
            _decide(self._frontend, request, now_s)
        took_s = time.perf_counter() - began_s
        status = self._frontend.status(next(self._clock))
        if status.fallbacks or status.decisions != (incarnation + 1) * _TASKS:
            raise OfframpError(f"the policy did not decide every task: {status}")
        return 1e6 * took_s / _TASKS


def decision_time() -> list[Line]:
    large, small, listed = Site(1000, 32), Site(8, 8), Site(32, 32)
    times_us = side_by_side(large.decision_us, small.decision_us)
    with_all, with_listed = side_by_side(large.decision_us, listed.decision_us, rounds=3)
    conditions = f"it takes {with_all / with_listed:.2f} times as long as with only those 32 nodes"
    return [Line("A decision among 1,000 nodes", "µs", *times_us, "at most", 4, conditions)]


def _held_decision_us(held: int, discipline: str, cores: int, best_effort: bool) -> float:
    """Four nodes each hold so many tasks, of which most can be on time."""
    frontend, draws = _frontend(), random.Random(0)
    span_s = 2.0 * max(held / cores, 2.0)
    for name in "abcd":
        spec = NodeSpec(name=name, services=[Offer(service="s")], speed_hz=1.0, cores=cores)
        spec.discipline = words.discipline(discipline)
        incarnation = frontend.register(RegisterRequest(node=spec), 0.0).incarnation
        beat = HeartbeatRequest(node=spec, incarnation=incarnation, sequence=1)
        for index in range(held):
            beat.held.add(
                key={"terminal": name, "task_id": str(index)},
                service="s",
                work_cycles=draws.uniform(0.5, 1.5),
                deadline_s=draws.uniform(0.25, 1.0) * span_s,
                priority=draws.random(),
                cpu_share=draws.uniform(0.1, 1.0),
            )
        frontend.heartbeat(beat, 0.0)
    fields = {"terminal": "t", "service": "s", "work_cycles": 1.0, "can_run_locally": False}
    requests = [
        DecideRequest(task_id=str(i), deadline_s=span_s, best_effort=best_effort, **fields)
        for i in range(_HELD_DECISIONS)
    ]
    began_s = time.perf_counter()
    placements = {_decide(frontend, request, 1e-3 * i) for i, request in enumerate(requests)}
    took_s = time.perf_counter() - began_s
    status = frontend.status(1e-3 * _HELD_DECISIONS)
    refused = best_effort and placements != {PLACEMENT_EDGE}
    if refused or status.fallbacks or status.nodes[0].tasks < held:
        raise OfframpError(f"the policy did not place every task on a full node: {status}")
    return 1e6 * took_s / _HELD_DECISIONS


def _growth(name: str, best_effort: bool) -> Line:
    times_us = {
        (discipline, cores): side_by_side(
            partial(_held_decision_us, 1000, discipline, cores, best_effort),
            partial(_held_decision_us, 100, discipline, cores, best_effort),
        )
        for discipline in get_args(DisciplineName)
        for cores in (1, 8, 128)
    }
    ratios = {case: long_us / short_us for case, (long_us, short_us) in times_us.items()}
    worst = max(ratios, key=ratios.__getitem__)
    conditions = ", ".join(f"{kind} on {cores}: {r:.1f}" for (kind, cores), r in ratios.items())
    return Line(name, "µs", *times_us[worst], "at most", 15, conditions)


def queue_growth() -> list[Line]:
    """Admission may refuse a task before the policy has run, so the policy is timed apart too."""
    return [
        _growth("A decision with 1,000 tasks on each node", best_effort=True),
        _growth("The same, with admission", best_effort=False),
    ]
