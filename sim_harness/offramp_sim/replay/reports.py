"""Puts what the simulated nodes and terminals have to report into the protocol's messages."""

from typing import Any, NamedTuple

import numpy as np

from offramp.v1 import node_pb2, task_pb2, terminal_pb2
from offramp_controller.arrays import Array
from offramp_controller.core.kernels.records import LOCAL, REJECT
from offramp_sim.engine.figures import delays_s
from offramp_sim.engine.world import World, terminal_name
from offramp_sim.kernels.records import REFUSED, TELL_ENDED, TELL_HELD

_PLACEMENTS = {LOCAL: task_pb2.PLACEMENT_LOCAL, REJECT: task_pb2.PLACEMENT_REJECT}

_Entry = node_pb2.HeldTask | node_pb2.EndedAttempt | terminal_pb2.Report


class Heartbeat(NamedTuple):
    request: node_pb2.HeartbeatRequest  # without its incarnation and sequence number
    restarts: int  # a node registers again when this changes


class News(NamedTuple):
    """One round of reports."""

    heartbeats: list[Heartbeat]
    reports: terminal_pb2.Reports


def _rows(tasks: Array, chosen: Array, *columns: str | Array) -> "zip[Any]":
    """Of the chosen tasks: the terminal, handle and service, and then these fields or values."""
    wanted = ("terminal", "handle", "service", *columns)
    values = [(tasks[each] if isinstance(each, str) else each)[chosen].tolist() for each in wanted]
    return zip(*values, strict=True)


class NewsWriter:
    """It sets fields one by one, which is quicker than passing them to a constructor."""

    def __init__(self, world: World, incarnation: int, speed: float) -> None:
        self._world, self._incarnation, self._speed = world, incarnation, speed
        self._sequence = 0

    def _name(self, entry: _Entry, terminal: int, handle: int, service: int) -> None:
        key = entry.key
        key.terminal, key.task_id = terminal_name(terminal), str(handle)
        key.terminal_incarnation = self._incarnation
        entry.service = self._world.services[service]

    def _heartbeat(self, node: int, tasks: Array, gathered_s: float) -> Heartbeat:
        host, speed = self._world.truth.hosts[node], self._speed
        beat = node_pb2.HeartbeatRequest(node=self._world.specs[node])
        beat.node.speed_hz = host["told_speed_hz"] * speed
        news = tasks["attempt_news"] * (tasks["node"] == node)
        left_s = tasks["arrival_s"] + tasks["deadline_s"] - gathered_s
        fields = "work_cycles", "priority", "share", "told_served_s", left_s
        for row in _rows(tasks, news == TELL_HELD, *fields):
            held = beat.held.add()
            self._name(held, *row[:3])
            held.work_cycles, held.priority, held.cpu_share, served_s, deadline_s = row[3:]
            held.served_s, held.deadline_s = served_s / speed, deadline_s / speed
        for row in _rows(tasks, news == TELL_ENDED, "attempt", "work_cycles", "served_s"):
            ended = beat.ended.add()
            self._name(ended, *row[:3])
            ended.outcome, ended.work_cycles, served_s = row[3:]
            ended.served_s = served_s / speed
        return Heartbeat(beat, int(host["told_incarnation"]))

    def _reports(self, tasks: Array) -> terminal_pb2.Reports:
        reports = terminal_pb2.Reports(sender="harness", sender_incarnation=self._incarnation)
        specs, add = self._world.specs, reports.reports.add
        measured = delays_s(tasks) / self._speed, tasks["device_j"] + tasks["server_j"]
        fields = "outcome", *measured, "ran_on", "node", "attempt"
        for row in _rows(tasks, tasks["outcome_news"] == TELL_ENDED, *fields):
            report = add()
            self._name(report, *row[:3])
            report.outcome, report.delay_s, report.energy_j, ran_on, node, attempt = row[3:]
            report.sequence = self._sequence = self._sequence + 1
            report.placement = _PLACEMENTS.get(ran_on, task_pb2.PLACEMENT_EDGE)
            if ran_on >= 0:
                report.node = specs[ran_on].name
            if attempt == REFUSED:
                report.given_up.add(node=specs[node].name, outcome=task_pb2.OUTCOME_REFUSED)
        return reports

    def news(self) -> News:
        """The report that the world has gathered."""
        truth = self._world.truth
        world = truth.world[0]
        tasks = truth.tasks[world["oldest"] : world["arrived"]]
        telling = np.flatnonzero(truth.hosts["told_incarnation"]).tolist()
        heartbeats = [self._heartbeat(node, tasks, world["gathered_s"]) for node in telling]
        return News(heartbeats, self._reports(tasks))
