"""Decide and DecideBatch over gRPC, beside an empty handler."""

import statistics
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import grpc
from daemons import TIMEOUT_S, Daemon, daemon, resident_bytes, scrape, started

from offramp.channel import connect
from offramp.errors import OfframpError
from offramp.v1 import task_pb2
from offramp.v1.operator_pb2 import StatusRequest
from offramp.v1.operator_pb2_grpc import OperatorServiceStub
from offramp.v1.terminal_pb2 import DecideBatchRequest, DecideRequest
from offramp.v1.terminal_pb2_grpc import TerminalServiceStub
from offramp_sim.engine.reports import Round
from offramp_sim.replay.reporter import Reporter
from speed import h2load, reference
from speed.line import Line, side_by_side

CALLS_IN_FLIGHT = 16
BATCH_TASKS, BATCHES_IN_FLIGHT = 100, 2
_SCRAPE_S = 1.0
_SILENCE_S = 60.0  # the nodes send no heartbeats, and ask to be allowed that


class Load:
    """Sends a daemon the same tasks again and again, and checks what it made of them."""

    def __init__(self, served: Daemon, channel: grpc.Channel, tasks: int, policy: str) -> None:
        self._policy = policy
        self.served, self._channel, self._tasks = served, channel, tasks
        self._sent = 0
        self._queued: list[float] = []
        self._load_for(tasks_per_s=1000.0)

    def _traffic(self, speed: float) -> tuple[Round, list[DecideRequest]]:
        first, requests = reference.traffic(BATCH_TASKS, speed)
        if self._tasks == 1:  # one that needs a node, or else the queues would stay empty
            requests = [
                r for r in requests if r.work_cycles > r.deadline_s * r.terminal_state.speed_hz
            ]
        return first, requests[: self._tasks]

    def _load_for(self, tasks_per_s: float) -> None:
        """Scale time so that this rate loads the nodes as much as `reference` does."""
        scenario = reference.RUN.scenario
        first, requests = self._traffic(speed=1.0)
        wanted, specs = {r.service for r in requests}, [b.spec for _, b in first.heartbeats]
        used_hz = sum(s.speed_hz for s in specs if wanted & set(s.speeds_hz))
        usual = scenario.arrivals.rate_per_s * scenario.tasks.mean_work_cycles
        offered = tasks_per_s * statistics.fmean(r.work_cycles for r in requests)
        speed = offered / used_hz / (usual / sum(spec.speed_hz for spec in specs))
        first, self.requests = self._traffic(speed)
        Reporter(self._channel, speed, _SILENCE_S).send(first)

    def _scrape(self, done: threading.Event) -> None:
        wait_s = _SCRAPE_S / 20  # a fast machine ends a round in a fifth of a second
        while not done.wait(wait_s):
            metrics, wait_s = scrape(self.served.metrics), _SCRAPE_S
            self._queued.append(metrics["offramp_node_tasks"])

    def send(self, calls: int, in_flight: int) -> h2load.Timed:
        method, request = "DecideBatch", DecideBatchRequest(requests=self.requests)
        if self._tasks == 1:
            method, request = "Decide", self.requests[0]
        done = threading.Event()
        scraper = threading.Thread(target=self._scrape, args=(done,))
        scraper.start()
        try:
            timed = h2load.send(self.served.target, method, request, calls, in_flight)
        finally:
            done.set()
            scraper.join()
        self._sent += calls * self._tasks
        return timed

    def settle(self, calls: int, in_flight: int) -> None:
        """Warm up, and fit the nodes' speed to the rate that the daemon reaches."""
        for _ in range(2):
            self._load_for(self.send(calls, in_flight).calls_per_s * self._tasks)
        self._queued.clear()

    def checked(self) -> str:
        """Raises unless the policy decided every task sent. Returns how loaded the nodes were."""
        status = OperatorServiceStub(self._channel).Status(StatusRequest(), TIMEOUT_S)
        if (status.policy, status.decisions, status.fallbacks) != (self._policy, self._sent, 0):
            raise OfframpError(f"{self._sent} tasks were sent, but the daemon says:\n{status}")
        terminals = TerminalServiceStub(self._channel)
        replies = [
            terminals.Decide(self.requests[0], TIMEOUT_S),
            *terminals.DecideBatch(DecideBatchRequest(requests=self.requests), TIMEOUT_S).responses,
        ]
        self._sent += len(replies)
        placed = task_pb2.PLACEMENT_LOCAL, task_pb2.PLACEMENT_EDGE
        if not all(reply.placement in placed and reply.predicted_delay_s for reply in replies):
            raise OfframpError(f"a reply holds no decision:\n{replies}")
        if not any(self._queued):
            raise OfframpError("the nodes' queues were empty, so the decisions were too easy")
        queued, self._queued = statistics.fmean(self._queued), []
        return f"the nodes held {queued:.0f} tasks on average"


@contextmanager
def _servers(tasks: int, policy: str = "d3qn") -> Iterator[tuple[Load, str]]:
    """A daemon's load, and the address of the empty handler."""
    with (
        daemon("--policy", policy, module="speed.renaming_daemon") as served,
        connect(served.target) as channel,
        started(["-m", "speed.empty_server"], r"serving on (\S+)\n") as (_, empty),
    ):
        yield Load(served, channel, tasks, policy), empty[1]


def _empty(target: str, calls: int, in_flight: int) -> h2load.Timed:
    return h2load.send(target, "Decide", reference.traffic(1)[1][0], calls, in_flight)


def unary() -> list[Line]:
    with _servers(tasks=1) as (load, empty):
        load.settle(1500, CALLS_IN_FLIGHT)
        rates = side_by_side(
            lambda: load.send(3000, CALLS_IN_FLIGHT).calls_per_s,
            lambda: _empty(empty, 4000, CALLS_IN_FLIGHT).calls_per_s,
        )
        rate = Line("Unary calls", "/s", *rates, "at least", 0.5, load.checked())
        load.settle(500, 1)
        medians = side_by_side(
            lambda: 1e6 * load.send(1500, 1).median_s, lambda: 1e6 * _empty(empty, 2000, 1).median_s
        )
        return [rate, Line("Unary median latency", "µs", *medians, "at most", 2, load.checked())]


def _batch(policy: str, target: float) -> list[Line]:
    with _servers(BATCH_TASKS, policy) as (load, empty):
        load.settle(50, BATCHES_IN_FLIGHT)
        rates = side_by_side(
            lambda: BATCH_TASKS * load.send(150, BATCHES_IN_FLIGHT).calls_per_s,
            lambda: _empty(empty, 4000, CALLS_IN_FLIGHT).calls_per_s,
        )
        return [
            Line(
                f"Batched decisions, `{policy}`", "/s", *rates, "at least", target, load.checked()
            ),
            Line("Memory after them", "MB", resident_bytes(load.served) / 1e6, None, "under", 350),
        ]


def batch() -> list[Line]:
    return [*_batch("d3qn", 3.5), *_batch("greedy", 8)]
