"""Sends the site's heartbeats and outcome reports to the daemon."""

import grpc

from offramp.v1 import node_pb2, terminal_pb2
from offramp.v1.node_pb2_grpc import NodeServiceStub
from offramp.v1.terminal_pb2_grpc import TerminalServiceStub
from offramp_controller.core import limits
from offramp_controller.core.events import Heartbeat
from offramp_sim.engine.reports import Round
from offramp_sim.replay import wire

CALL_TIMEOUT_S = 60.0


class Reporter:
    """`speed` is scenario seconds per second on the wire."""

    def __init__(self, channel: grpc.Channel, speed: float = 1.0, interval_s: float = 0.0) -> None:
        self.interval_s = interval_s  # between heartbeats: as asked for, then as the daemon says
        self._speed = speed
        self._nodes = NodeServiceStub(channel)
        self._terminals = TerminalServiceStub(channel)
        self._registered: dict[str, tuple[int, int]] = {}  # by node: its starts and incarnation

    def _beat(self, starts: int, beat: Heartbeat) -> None:
        request = wire.heartbeat(beat, self._speed)
        known_starts, request.incarnation = self._registered.get(beat.spec.name, (0, 0))
        if known_starts != starts:
            reply = self._nodes.Register(
                node_pb2.RegisterRequest(node=request.node, heartbeat_interval_s=self.interval_s),
                timeout=CALL_TIMEOUT_S,
            )
            self._registered[beat.spec.name] = starts, reply.incarnation
            request.incarnation, self.interval_s = reply.incarnation, reply.heartbeat_interval_s
        self._nodes.Heartbeat(request, timeout=CALL_TIMEOUT_S)

    def send(self, gathered: Round) -> None:
        for starts, beat in gathered.heartbeats:
            self._beat(starts, beat)
        reports = gathered.reports
        for start in range(0, len(reports.reports), limits.REPORTS_PER_CALL):
            part = reports.reports[start : start + limits.REPORTS_PER_CALL]
            message = wire.reports(reports, part, self._speed)
            request = terminal_pb2.ReportOutcomesRequest(reports=message)
            self._terminals.ReportOutcomes(request, timeout=CALL_TIMEOUT_S)

    def leave(self) -> None:
        while self._registered:
            name, (_, incarnation) = self._registered.popitem()
            request = node_pb2.LeaveRequest(node=name, incarnation=incarnation)
            self._nodes.Leave(request, timeout=CALL_TIMEOUT_S)
