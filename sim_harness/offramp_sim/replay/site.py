"""Simulated terminals and nodes, speaking the protocol.

The world keeps the scenario's units. `speed` is scenario seconds per second on the wire.
"""

import math
import secrets
from typing import NamedTuple

import numpy as np

from offramp.errors import OfframpError
from offramp.v1 import node_pb2, task_pb2, terminal_pb2
from offramp.v1.terminal_pb2 import DecideRequest, DecideResponse
from offramp_controller.core.kernels.records import LINK, LOCAL, REJECT, TASK, Array
from offramp_sim.figures import delays_s
from offramp_sim.kernels import events
from offramp_sim.kernels.dispatch import dispatch
from offramp_sim.kernels.records import REFUSED, TELL_ENDED, TELL_HELD
from offramp_sim.kernels.terminals import arrive
from offramp_sim.run import Run
from offramp_sim.world import World, terminal_name

_HANDLES = {task_pb2.PLACEMENT_LOCAL: LOCAL, task_pb2.PLACEMENT_REJECT: REJECT}
_PLACEMENTS = {handle: placement for placement, handle in _HANDLES.items()}


class Heartbeat(NamedTuple):
    request: node_pb2.HeartbeatRequest  # without its incarnation and sequence number
    restarts: int  # a node registers again when this changes


class News(NamedTuple):
    """One round of reports."""

    heartbeats: list[Heartbeat]
    reports: terminal_pb2.Reports


class Site:
    def __init__(self, run: Run, speed: float = 1.0) -> None:
        self.world = World(run)
        self.speed = speed
        self.names = [spec.name for spec in self.world.specs]
        self._handles = {name: handle for handle, name in enumerate(self.names)}
        self._incarnation = secrets.randbits(
            62
        )  # so that no replay is taken for a retry of another
        self._sequence = 0
        self._asked, self._decision = np.zeros(1, TASK), np.zeros(1, TASK)[0]
        self._links = np.zeros(len(self.names), LINK)

    def next_event(self, until_s: float) -> tuple[int, float]:
        while True:
            kind, now_s = events.next_event(self.world.truth, until_s)
            if kind != events.NEEDS_TASKS:
                return kind, now_s
            self.world.feed()

    def next_s(self) -> tuple[float, float]:
        """When the next task in memory arrives, and when the world next does anything else."""
        truth = self.world.truth
        row = truth.world["arrived"][0]
        arrival_s = truth.tasks["arrival_s"][row] if row < len(truth.tasks) else math.inf
        return float(arrival_s), min(events.own_events_s(truth))

    def request(self) -> DecideRequest:
        """Let the next task arrive, and ask about it."""
        self.world.make_room()
        truth, speed = self.world.truth, self.speed
        arrive(truth, self._asked[0], self._links)
        task = dict(zip(TASK.names or (), self._asked.tolist()[0], strict=True))
        terminal = truth.tasks["terminal"][truth.world["arrived"][0] - 1]
        request = DecideRequest(
            terminal=terminal_name(terminal),
            terminal_incarnation=self._incarnation,
            task_id=str(task["handle"]),
            service=self.world.services[task["service"]],
            size_bytes=task["size_bytes"],
            work_cycles=task["work_cycles"],
            deadline_s=task["deadline_s"] / speed,
            priority=task["priority"],
            can_run_locally=bool(task["local_allowed"]),
            terminal_state=terminal_pb2.TerminalState(
                speed_hz=task["speed_hz"] * speed,
                free_cpu_share=task["free_share"] if task["free_share"] >= 0 else None,
                queue_cycles=task["queue_cycles"],
                waiting_tasks=task["waiting_tasks"],
                battery_level=task["battery_level"],
                channel_gain=task["channel_gain"],
                energy_j_per_cycle=task["energy_j_per_cycle"],
                transmit_power_w=task["transmit_power_w"] * speed,
            ),
        )
        add = request.links.add
        for name, rate in zip(self.names, self._links["uplink_bits_per_s"].tolist(), strict=True):
            add(node=name, uplink_bits_per_s=rate * speed)
        return request

    def act(self, response: DecideResponse, now_s: float) -> None:
        node = _HANDLES.get(response.placement, self._handles.get(response.node))
        if node is None:
            raise OfframpError(f"the daemon chose {response.node!r}, which no terminal can reach")
        decision = self._decision
        decision["handle"], decision["node"] = int(response.key.task_id), node
        decision["share"], decision["window"] = response.cpu_share or 1.0, response.window
        dispatch(self.world.truth, decision, now_s)

    def _key(self, terminal: int, handle: int) -> task_pb2.TaskKey:
        return task_pb2.TaskKey(
            terminal=terminal_name(terminal),
            terminal_incarnation=self._incarnation,
            task_id=str(handle),
        )

    def _heartbeat(self, node: int, tasks: Array, gathered_s: float) -> Heartbeat:
        host, speed, services = self.world.truth.hosts[node], self.speed, self.world.services
        beat = node_pb2.HeartbeatRequest(node=self.world.specs[node])
        beat.node.speed_hz = host["told_speed_hz"] * speed
        for task in tasks[tasks["attempt_news"] == TELL_HELD]:
            beat.held.add(
                key=self._key(task["terminal"], task["handle"]),
                service=services[task["service"]],
                work_cycles=task["work_cycles"],
                served_s=task["told_served_s"] / speed,
                priority=task["priority"],
                deadline_s=(task["arrival_s"] + task["deadline_s"] - gathered_s) / speed,
                cpu_share=task["share"],
            )
        fields = ["terminal", "handle", "service", "attempt", "work_cycles", "served_s"]
        ended = tasks[fields][tasks["attempt_news"] == TELL_ENDED].tolist()
        for terminal, handle, service, outcome, work_cycles, served_s in ended:
            beat.ended.add(
                key=self._key(terminal, handle),
                service=services[service],
                outcome=outcome,
                work_cycles=work_cycles,
                served_s=served_s / speed,
            )
        return Heartbeat(beat, int(host["told_incarnation"]))

    def _reports(self, tasks: Array) -> terminal_pb2.Reports:
        reports = terminal_pb2.Reports(sender="harness", sender_incarnation=self._incarnation)
        fields = ["terminal", "handle", "service", "outcome", "ran_on", "node", "attempt"]
        delays, energies = delays_s(tasks) / self.speed, tasks["device_j"] + tasks["server_j"]
        for row, delay_s, energy_j in zip(tasks[fields].tolist(), delays, energies, strict=True):
            terminal, handle, service, outcome, ran_on, node, attempt = row
            self._sequence += 1
            report = reports.reports.add(
                sequence=self._sequence,
                key=self._key(terminal, handle),
                service=self.world.services[service],
                outcome=outcome,
                placement=_PLACEMENTS.get(ran_on, task_pb2.PLACEMENT_EDGE),
                node=self.names[ran_on] if ran_on >= 0 else "",
                delay_s=delay_s,
                energy_j=energy_j,
            )
            if attempt == REFUSED:
                report.given_up.add(node=self.names[node], outcome=task_pb2.OUTCOME_REFUSED)
        return reports

    def news(self) -> News:
        """Take the report that the world has gathered."""
        truth = self.world.truth
        world = truth.world[0]
        tasks = truth.tasks[world["oldest"] : world["arrived"]]
        heartbeats = [
            self._heartbeat(node, tasks[tasks["node"] == node], world["gathered_s"])
            for node in range(len(self.names))
            if truth.hosts["told_incarnation"][node]
        ]
        ended = tasks[tasks["outcome_news"] == TELL_ENDED]
        events.told(truth)
        return News(heartbeats, self._reports(ended))

    def last_news(self) -> tuple[list[News], float]:
        """Run out every task, and return what is left to report and when the last one ended."""
        truth = self.world.truth
        rounds = [self.news()] if truth.world["gathered_s"][0] >= 0 else []
        events.run_out(truth)
        end_s = float(max(truth.tasks["end_s"].max(initial=0.0), truth.queues["clock_s"].max()))
        events.gather(truth, end_s)
        return [*rounds, self.news()], end_s
