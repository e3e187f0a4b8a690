"""The simulated nodes and terminals as they really are, which the controller never sees."""

import math

from offramp.v1 import node_pb2
from offramp_controller.core.enums import Discipline
from offramp_controller.core.events import NodeAttempt, NodeSpec, TerminalState
from offramp_controller.core.queues.queue import Queue
from offramp_controller.core.queues.scan import free_share
from offramp_controller.errors import BadRequest
from offramp_controller.service import decoding
from offramp_controller.service.config import ConfiguredNode
from offramp_sim.scenario.tables import NodeGroup, TerminalGroup


def terminal_name(index: int) -> str:
    return f"terminal-{index}"


def declared_backlog_cycles(queue: Queue) -> float:
    """The backlog as its host knows it: declared work, less the work done."""
    total = 0.0
    for job in queue.jobs:
        total += max(job.work_cycles - job.done_cycles, 0.0)
    return total


def _decoded(message: node_pb2.NodeSpec) -> NodeSpec:
    try:
        return decoding.node_spec(message, most_services=len(message.services))
    except BadRequest as error:
        raise error.within(f"node {message.name!r}") from None


class SimNode:
    def __init__(
        self, index: int, group: NodeGroup, real: ConfiguredNode, declared: ConfiguredNode
    ) -> None:
        self.index = index
        self.name = real.name
        self.has_agent = group.agent
        self.latency_s = group.latency_s
        self.price_per_s = group.price_per_s
        self.spec = _decoded(declared.spec())
        self._declared_hz = self.spec.speed_hz
        self.own_speed_hz = real.speed_hz or 0.0
        self.queue = Queue(self.own_speed_hz, self.spec.discipline, 0.0)
        self.queue.configure(_decoded(real.spec()), self.own_speed_hz, group.agent)
        self.up = False
        self.down_since_s = -math.inf
        self.starts = 0
        self.left: list[NodeAttempt] = []  # tasks that went on elsewhere, since its last heartbeat
        self.hangs = self.refuses = False
        self.stalled_until_s = 0.0
        self._warm_up_s = group.warm_up_s
        self._cold = True

    def recover(self) -> None:
        self.hangs = self.refuses = False
        if not self.up:
            self.up, self.starts, self._cold = True, self.starts + 1, True

    def stall(self, until_s: float) -> None:
        """It does nothing until then, and sends no heartbeat. Its queue is up to date."""
        self.stalled_until_s = self.queue.clock_s = max(until_s, self.queue.clock_s)
        self.queue.after_edit()

    def extra_cycles(self, deadline_s: float) -> float:
        """What the next task needs here beyond its own work. A hung handler outlasts it."""
        extra_s = (self._warm_up_s if self._cold else 0.0) + (deadline_s if self.hangs else 0.0)
        self._cold = False
        return extra_s * self.queue.speed_hz

    def change_speed(self, factor: float) -> None:
        """A node that declares its speed declares the change."""
        self.queue.speed_hz = self.own_speed_hz * factor
        self.queue.after_edit()
        if self._declared_hz and self.has_agent:
            message = node_pb2.NodeSpec.FromString(self.spec.message)
            message.speed_hz = self._declared_hz * factor
            self.spec = _decoded(message)


class SimTerminal:
    """`cycles` is the work of all the tasks that it can expect."""

    def __init__(self, index: int, group: TerminalGroup, speed_hz: float, cycles: float) -> None:
        self.name = terminal_name(index)
        self.has_cpu = group.cpu != "none"
        self.has_queue = group.cpu == "shares"
        self.speed_declared = group.speed_declared
        self.declared_work_factor = group.declared_work_factor
        self.broken_links = group.broken_links
        self.last_resort = group.last_resort
        self.queue = Queue(speed_hz / group.work_factor, Discipline.SLICES, 0.0)
        self.energy_j_per_cycle = group.joules_per_declared_cycle(speed_hz)
        self.transmit_power_w = group.transmit_power_w
        sized_j = (group.battery_factor or 0.0) * cycles * self.energy_j_per_cycle
        self.full_battery_j = group.battery_j or sized_j or math.inf
        self.battery_j = self.full_battery_j

    def state(self, work_declared: bool) -> TerminalState:
        """What it says of itself in a request. Its queue must be up to date."""
        state, queue = TerminalState(), self.queue
        state.speed_hz = queue.speed_hz if self.speed_declared else 0.0
        state.energy_j_per_cycle = self.energy_j_per_cycle
        state.transmit_power_w = self.transmit_power_w
        if self.full_battery_j < math.inf:
            state.battery_level = max(self.battery_j, 0.0) / self.full_battery_j
        if self.has_queue:
            state.has_queue, state.free_share = True, free_share(queue)
            state.waiting_tasks = len([job for job in queue.jobs if not job.started])
            if work_declared and self.speed_declared:
                state.queue_cycles = declared_backlog_cycles(queue)
            else:
                state.queue_s = declared_backlog_cycles(queue) / queue.speed_hz
        return state
