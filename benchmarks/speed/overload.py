"""A daemon with too many calls, with many nodes or held tasks, and with a slow batch."""

import itertools
import statistics
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import psutil
from daemons import TIMEOUT_S, daemon

import offramp
from offramp.channel import connect, open_channel
from offramp.errors import OfframpError
from offramp.node.backlog import Attempt, Backlog
from offramp.v1.agent_pb2 import RunRequest
from offramp.v1.node_pb2 import HeartbeatRequest, NodeSpec, Offer, RegisterRequest
from offramp.v1.node_pb2_grpc import NodeServiceStub
from offramp.v1.operator_pb2 import StatusRequest, StatusResponse
from offramp.v1.operator_pb2_grpc import OperatorServiceStub
from offramp.v1.task_pb2 import MASK_REASON_SILENT, PLACEMENT_EDGE
from offramp.v1.terminal_pb2 import DecideBatchRequest, DecideRequest
from offramp.v1.terminal_pb2_grpc import TerminalServiceStub
from speed import flood, reference
from speed.line import Line

_WORK_CYCLES, _SPEED_HZ, _DEADLINE_S = 1e9, 1e9, 3600.0
_task_ids = itertools.count(1)


def _spec(name: str, service: str = "s") -> NodeSpec:
    return NodeSpec(name=name, services=[Offer(service=service)], speed_hz=_SPEED_HZ)


def _request(service: str = "s") -> DecideRequest:
    return DecideRequest(
        terminal=service,
        task_id=str(next(_task_ids)),
        service=service,
        work_cycles=_WORK_CYCLES,
        deadline_s=_DEADLINE_S,
        can_run_locally=False,
    )


def _backlog(name: str, held: int) -> Backlog:
    """One task runs, and the others wait."""
    backlog = Backlog(offramp.Node(handlers={"s": bytes}, queue_limit_tasks=1024))
    now_s = time.monotonic()
    for index in range(held):
        key = {"terminal": name, "task_id": str(index)}
        request = RunRequest(key=key, service="s", work_cycles=_WORK_CYCLES)
        backlog.admit(Attempt(request, 0, now_s + _DEADLINE_S), now_s)
    for attempt in backlog.in_order()[:1]:
        backlog.start(attempt, now_s)
    return backlog


class Site:
    """Nodes that send heartbeats as agents do, each on its own connection, and run nothing."""

    def __init__(self, target: str, channel: grpc.Channel, partial: bool) -> None:
        self.target, self.terminals = target, TerminalServiceStub(channel)
        self.silent: set[str] = set()  # the nodes that any status showed so
        self.intervals_s: dict[str, float] = {}
        self.done = threading.Event()
        self._operator, self._partial = OperatorServiceStub(channel), partial

    def run_node(self, spec: NodeSpec, backlog: Backlog) -> None:
        with open_channel(self.target) as channel:
            stub, acknowledged, partial = NodeServiceStub(channel), 0, False
            joined = stub.Register(RegisterRequest(node=spec), TIMEOUT_S, wait_for_ready=True)
            for sequence in itertools.count(1):
                began_s = time.monotonic()
                beat = HeartbeatRequest(
                    node=spec, incarnation=joined.incarnation, sequence=sequence, partial=partial
                )
                acknowledged = backlog.report(beat, acknowledged, began_s)
                reply = stub.Heartbeat(beat, TIMEOUT_S)
                partial = self._partial and reply.accepts_partial
                self.intervals_s[spec.name] = reply.heartbeat_interval_s
                if self.done.wait(began_s + reply.heartbeat_interval_s - time.monotonic()):
                    return

    def status(self) -> StatusResponse:
        status = self._operator.Status(StatusRequest(), TIMEOUT_S)
        self.silent |= {n.node.name for n in status.nodes if n.masked == MASK_REASON_SILENT}
        return status

    def watch(self, every_s: float) -> None:
        while not self.done.wait(every_s):
            self.status()

    def decide_ms(self, service: str = "s") -> float:
        began_s = time.perf_counter()
        reply = self.terminals.Decide(_request(service), TIMEOUT_S)
        if reply.placement != PLACEMENT_EDGE:
            raise OfframpError(f"a timed task was not placed: {reply}")
        return 1e3 * (time.perf_counter() - began_s)


@contextmanager
def _site(
    nodes: Sequence[tuple[NodeSpec, int]], watch_s: float, partial: bool = True
) -> Iterator[tuple[Site, psutil.Process]]:
    """A daemon with default settings. Each of `nodes` comes with the number of tasks it holds."""
    backlogs = [(spec, _backlog(spec.name, held)) for spec, held in nodes]
    with (
        daemon() as served,
        connect(served.target) as channel,
        ThreadPoolExecutor(len(nodes) + 1) as pool,
    ):
        site = Site(served.target, channel, partial)
        jobs = [pool.submit(site.run_node, *node) for node in backlogs]
        try:
            while len(site.intervals_s) < len(nodes) and not any(job.done() for job in jobs):
                time.sleep(0.1)
            time.sleep(3.0)  # for the interval to settle
            jobs.append(pool.submit(site.watch, watch_s))
            yield site, psutil.Process(served.process.pid)
        finally:
            site.done.set()
        for job in jobs:
            job.result()


def _too_many_calls() -> list[Line]:
    first, requests = reference.traffic(1000)
    nodes = [(NodeSpec.FromString(beat.spec.message), 0) for _, beat in first.heartbeats]
    bodies = (  # joined messages merge, so each is a new task
        body + DecideRequest(terminal_incarnation=next(_task_ids)).SerializeToString()
        for body in itertools.cycle([request.SerializeToString() for request in requests])
    )
    with _site(nodes, watch_s=0.1) as (site, _):
        flood.closed_loop(site.target, bodies, 16, 1.0)
        rounds = []
        for _ in range(5):
            capacity = flood.closed_loop(site.target, bodies, 16, 2.0)
            in_time = flood.open_loop(site.target, bodies, 2.0 * capacity, 100, 4.0)
            rounds.append((in_time, capacity))
            site.terminals.Decide(_request(), TIMEOUT_S)  # it waits for any backlog
            time.sleep(0.5)
    rounds.sort(key=lambda pair: pair[0] / pair[1])
    ratios = "the rounds gave " + ", ".join(f"{good / most:.2f}" for good, most in rounds)
    return [
        Line("Calls answered in time, of twice as many", "/s", *rounds[2], "at least", 0.7, ratios),
        Line("Nodes masked meanwhile", "", len(site.silent), None, "at most", 0),
    ]


def _heartbeats(name: str, nodes: int, held: int, partial: bool = True) -> list[Line]:
    specs = [(_spec(f"node-{index}"), held) for index in range(nodes)]
    with _site(specs, watch_s=1.0, partial=partial) as (site, process):
        process.cpu_percent()
        time.sleep(8.0)
        cpu, times_ms = process.cpu_percent(), []
        believed = sum(node.tasks for node in site.status().nodes)
        for _ in range(20):
            times_ms.append(site.decide_ms())
            time.sleep(0.1)
    conditions = (
        f"heartbeats came every {statistics.median(site.intervals_s.values()):.2g} s, "
        f"{believed:,} tasks were booked, and `Decide` among all the nodes took "
        f"{statistics.median(times_ms):.0f} ms, or {max(times_ms):.0f} ms at most"
    )
    return [
        Line(f"CPU with {name}", "% of a core", cpu, None, "under", 50, conditions),
        Line("Nodes masked meanwhile", "", len(site.silent), None, "at most", 0),
    ]


def _slow_batch() -> list[Line]:
    nodes = [*((_spec(name), 1000 - 64) for name in "abcd"), (_spec("e", "camera"), 0)]
    with _site(nodes, watch_s=1.0) as (site, _):
        longest_ms, batches_s = [], []
        for _ in range(5):
            batch = DecideBatchRequest(requests=[_request() for _ in range(64)])
            began_s, times_ms = time.perf_counter(), [0.0]
            call = site.terminals.DecideBatch.future(batch, TIMEOUT_S)
            while not call.done():
                times_ms.append(site.decide_ms("camera"))
                time.sleep(1 / 30)
            if {reply.placement for reply in call.result().responses} != {PLACEMENT_EDGE}:
                raise OfframpError("the batch's tasks were not all placed")
            longest_ms.append(max(times_ms))
            batches_s.append(time.perf_counter() - began_s)
    conditions = (
        f"a batch took {statistics.median(batches_s):.2f} s, and the longest waits of the five "
        f"were {', '.join(f'{ms:.0f}' for ms in sorted(longest_ms))} ms"
    )
    name = "A camera's longest wait during a slow batch"
    return [Line(name, "ms", statistics.median(longest_ms), None, "under", 50, conditions)]


def overload() -> list[Line]:
    return [
        *_too_many_calls(),
        *_heartbeats("1,000 idle nodes", 1000, 0),
        *_heartbeats("100 nodes that hold 256 tasks each", 100, 256),
        *_heartbeats("the same, listed in every heartbeat", 100, 256, partial=False),
        *_slow_batch(),
    ]
