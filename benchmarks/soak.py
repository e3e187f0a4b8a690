"""Sends a real daemon a million decisions, with errors and cancellations, and watches its memory.

    python benchmarks/soak.py [--decisions N]

It exits with 1 if the books do not balance, if memory grows by 5% or more after the warm-up, or if
so many tasks get no place that the queues go untested.
"""

import argparse
import itertools
import sys
import time
from collections import Counter

import grpc
from daemons import TIMEOUT_S, allocated_bytes, daemon

from offramp.channel import open_channel
from offramp.v1 import node_pb2, task_pb2, terminal_pb2
from offramp.v1.node_pb2_grpc import NodeServiceStub
from offramp.v1.operator_pb2 import StatusRequest
from offramp.v1.operator_pb2_grpc import OperatorServiceStub
from offramp.v1.terminal_pb2 import DecideRequest, DecideResponse
from offramp.v1.terminal_pb2_grpc import TerminalServiceStub

GRACE_S, DEADLINE_S = 1.0, 0.5
WARM_UP = 0.2  # of the decisions
MOST_GROWTH, MOST_REJECTED = 0.05, 0.1
BATCH, UNARY, STREAMED = 200, 10, 20  # tasks in each round


class Load:
    """Eight nodes, and terminals that behave well and badly."""

    def __init__(self, channel: grpc.Channel) -> None:
        self.counts: Counter[str] = Counter()
        self._terminals, self._nodes = TerminalServiceStub(channel), NodeServiceStub(channel)
        self._ids, self._reports, self._beats = (itertools.count(1) for _ in range(3))
        self._members = [self._join(f"node-{index}") for index in range(8)]

    def _join(self, name: str) -> node_pb2.HeartbeatRequest:
        spec = node_pb2.NodeSpec(name=name, speed_hz=3e9, services=[node_pb2.Offer(service="s")])
        reply = self._nodes.Register(node_pb2.RegisterRequest(node=spec), TIMEOUT_S)
        return node_pb2.HeartbeatRequest(node=spec, incarnation=reply.incarnation)

    def _request(self) -> DecideRequest:
        number = next(self._ids)
        return DecideRequest(
            terminal=f"terminal-{number % 50}",
            task_id=str(number),
            service="s" if number % 100 else f"invented-{number}",
            size_bytes=1e4,
            work_cycles=2e6,
            deadline_s=DEADLINE_S,
            can_run_locally=number % 4 == 0,
        )

    def _report(self, replies: list[DecideResponse]) -> None:
        """Of nine tasks in ten. The rest end as unreported."""
        reports = terminal_pb2.Reports(sender="gateway")
        for index, reply in enumerate(replies):
            if index % 10:
                reports.reports.add(
                    sequence=next(self._reports),
                    key=reply.key,
                    service="s",
                    outcome=task_pb2.OUTCOME_ON_TIME,
                    placement=reply.placement,
                    node=reply.node,
                )
        request = terminal_pb2.ReportOutcomesRequest(reports=reports)
        self._terminals.ReportOutcomes(request, TIMEOUT_S)

    def _misbehave(self) -> None:
        bad = self._request()
        bad.deadline_s = float("nan")
        refused = self._terminals.Decide.future(bad, TIMEOUT_S).code()
        self.counts["refused"] += refused == grpc.StatusCode.INVALID_ARGUMENT
        self.counts["cancelled"] += self._terminals.Decide.future(self._request()).cancel()
        unread = [
            terminal_pb2.DecideStreamRequest(request=self._request()) for _ in range(STREAMED)
        ]
        stream = self._terminals.DecideStream(iter(unread), TIMEOUT_S)
        next(stream)
        self.counts["cancelled"] += stream.cancel()

    def round(self) -> None:
        sequence = next(self._beats)
        self._members[sequence % 8] = self._join(f"node-{sequence % 8}")  # a restart
        for beat in self._members:
            beat.sequence = sequence
            self._nodes.Heartbeat(beat, TIMEOUT_S)
        batch = terminal_pb2.DecideBatchRequest(requests=[self._request() for _ in range(BATCH)])
        replies = list(self._terminals.DecideBatch(batch, TIMEOUT_S).responses)
        replies += [self._terminals.Decide(self._request(), TIMEOUT_S) for _ in range(UNARY)]
        self._report(replies)
        self.counts["answered"] += len(replies)
        self.counts["rejected"] += sum(r.placement == task_pb2.PLACEMENT_REJECT for r in replies)
        self._misbehave()


def soak(decisions: int) -> list[str]:
    """What is wrong."""
    settings = f"grace_s = {GRACE_S}\nheartbeat_interval_s = 0.3"
    with daemon(settings=settings) as served, open_channel(served.target) as channel:
        load, began_s = Load(channel), time.monotonic()
        memory = []
        for goal in (WARM_UP * decisions, decisions):
            while load.counts["answered"] < goal:
                load.round()
            memory.append(allocated_bytes(served))
        took_s = time.monotonic() - began_s
        time.sleep(2 * (DEADLINE_S + GRACE_S))
        status = OperatorServiceStub(channel).Status(StatusRequest(), TIMEOUT_S)
    growth = memory[1] / memory[0] - 1
    rejected = load.counts["rejected"] / load.counts["answered"]
    counted = sum(count for _, count in status.outcomes.ListFields())
    print(f"{status.decisions:,} decisions in {took_s:.0f} s, {counted:,} outcomes")
    print(f"{load.counts['refused']:,} calls refused, {load.counts['cancelled']:,} cancelled")
    print(f"{memory[0] / 1e6:.1f} MB after the warm-up, {memory[1] / 1e6:.1f} MB: {growth:+.1%}")
    problems = {
        f"memory grew by {MOST_GROWTH:.0%} or more": growth >= MOST_GROWTH,
        "not every decision has one outcome": counted != status.decisions or status.open_tasks,
        f"{rejected:.0%} of the tasks got no place": rejected >= MOST_REJECTED,
        "bookings are left": any(node.tasks for node in status.nodes),
    }
    return [problem for problem, found in problems.items() if found]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--decisions", type=int, default=1_000_000)
    sys.exit("; ".join(soak(parser.parse_args().decisions)) or 0)
