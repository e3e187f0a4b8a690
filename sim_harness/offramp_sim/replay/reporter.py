"""Sends the site's heartbeats and outcome reports to the daemon."""

from dataclasses import dataclass

import grpc

from offramp.v1 import node_pb2, terminal_pb2
from offramp.v1.node_pb2_grpc import NodeServiceStub
from offramp.v1.terminal_pb2_grpc import TerminalServiceStub
from offramp_controller.core import limits
from offramp_sim.replay.reports import Heartbeat, News

CALL_TIMEOUT_S = 60.0


@dataclass
class _Registration:
    restarts: int
    incarnation: int
    sequence: int = 0


class Reporter:
    def __init__(self, channel: grpc.Channel, interval_s: float = 0.0) -> None:
        self.interval_s = interval_s  # between heartbeats: as asked for, then as the daemon says
        self._nodes = NodeServiceStub(channel)
        self._terminals = TerminalServiceStub(channel)
        self._registered: dict[str, _Registration] = {}

    def _beat(self, heartbeat: Heartbeat) -> None:
        request = heartbeat.request
        known = self._registered.get(request.node.name)
        if known is None or known.restarts != heartbeat.restarts:
            reply = self._nodes.Register(
                node_pb2.RegisterRequest(node=request.node, heartbeat_interval_s=self.interval_s),
                timeout=CALL_TIMEOUT_S,
            )
            known = _Registration(heartbeat.restarts, reply.incarnation)
            self._registered[request.node.name] = known
            self.interval_s = reply.heartbeat_interval_s
        known.sequence += 1
        request.incarnation, request.sequence = known.incarnation, known.sequence
        self._nodes.Heartbeat(request, timeout=CALL_TIMEOUT_S)

    def send(self, news: News) -> None:
        for heartbeat in news.heartbeats:
            self._beat(heartbeat)
        reports = news.reports
        for start in range(0, len(reports.reports), limits.REPORTS_PER_CALL):
            part = terminal_pb2.Reports(
                sender=reports.sender,
                sender_incarnation=reports.sender_incarnation,
                reports=reports.reports[start : start + limits.REPORTS_PER_CALL],
            )
            request = terminal_pb2.ReportOutcomesRequest(reports=part)
            self._terminals.ReportOutcomes(request, timeout=CALL_TIMEOUT_S)

    def leave(self) -> None:
        while self._registered:
            name, known = self._registered.popitem()
            request = node_pb2.LeaveRequest(node=name, incarnation=known.incarnation)
            self._nodes.Leave(request, timeout=CALL_TIMEOUT_S)
