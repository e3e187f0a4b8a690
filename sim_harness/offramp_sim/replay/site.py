"""Simulated terminals and nodes, speaking the protocol.

The world keeps the scenario's units. `speed` is scenario seconds per second on the wire.
"""

import math
import secrets
from typing import NamedTuple

import numpy as np

from offramp.errors import OfframpError
from offramp.v1 import task_pb2, terminal_pb2
from offramp.v1.terminal_pb2 import DecideRequest, DecideResponse
from offramp_controller.arrays import Array
from offramp_controller.by_reference import Follower
from offramp_controller.core.kernels.records import LINK, LOCAL, REJECT, TASK
from offramp_sim.engine.world import World, terminal_name
from offramp_sim.kernels import events
from offramp_sim.kernels.dispatch import dispatch
from offramp_sim.kernels.records import TOLD, UNTOLD, Truth
from offramp_sim.kernels.terminals import arrive
from offramp_sim.replay.reports import News, NewsWriter
from offramp_sim.run import Run

_HANDLES = {task_pb2.PLACEMENT_LOCAL: LOCAL, task_pb2.PLACEMENT_REJECT: REJECT}
_NEVER = 2**53  # a count of reports that puts the next beyond any run


class _Asked(NamedTuple):
    """The fields of a TASK that a terminal sets."""

    handle: int
    service: int
    size_bytes: float
    work_cycles: float
    deadline_s: float
    priority: float
    local_allowed: int
    speed_hz: float
    free_share: float
    queue_cycles: float
    waiting_tasks: int
    battery_level: float
    channel_gain: float
    energy_j_per_cycle: float
    transmit_power_w: float


class Site:
    def __init__(self, run: Run, speed: float = 1.0) -> None:
        self.world = World(run)
        self.speed = speed
        self.names = [spec.name for spec in self.world.specs]
        self._handles = {name: handle for handle, name in enumerate(self.names)}
        # At random, so that no replay is taken for a retry of another.
        self._incarnation = secrets.randbits(62)
        self._writer = NewsWriter(self.world, self._incarnation, speed)
        self._follow = Follower()
        self._clock = self.world.truth.world[0]
        self._asked, self._links = np.zeros(1, TASK), np.zeros(len(self.names), LINK)
        self._asked_row, self._asked_fields = self._asked[0], self._asked[[*_Asked._fields]]
        self._rates = self._links["uplink_bits_per_s"]
        decisions = np.zeros(1, TASK)
        self._decision, self._decided = (
            decisions[0],
            decisions[["handle", "node", "share", "window"]],
        )
        self._linked = DecideRequest(
            terminal_incarnation=self._incarnation,
            links=[terminal_pb2.Link(node=name) for name in self.names],
        ).SerializeToString()

    @property
    def _truth(self) -> Truth:
        return self._follow(self.world.truth)

    def next_event(self, until_s: float) -> tuple[int, float]:
        while True:
            kind, now_s = events.next_event(self._truth, until_s)
            if kind != events.NEEDS_TASKS:
                return kind, now_s
            self.world.feed()

    def next_s(self) -> tuple[float, float]:
        """When the next task in memory arrives, and when the world next does anything else."""
        truth, row = self._truth, self._clock["arrived"]
        arrival_s = truth.tasks["arrival_s"][row] if row < len(truth.tasks) else math.inf
        return float(arrival_s), min(events.own_events_s(truth))

    def request(self) -> DecideRequest:
        """Let the next task arrive, and ask about it."""
        if events.cramped(self._truth):
            self.world.make_room()
        truth, speed = self._truth, self.speed
        terminal = truth.tasks["terminal"][self._clock["arrived"]]
        arrive(truth, self._asked_row, self._links)
        task = _Asked._make(self._asked_fields.item(0))
        # Setting fields one by one is quicker than passing them to a constructor.
        request = DecideRequest.FromString(self._linked)
        request.terminal, request.task_id = terminal_name(terminal), str(task.handle)
        request.service = self.world.services[task.service]
        request.size_bytes, request.work_cycles = task.size_bytes, task.work_cycles
        request.deadline_s, request.priority = task.deadline_s / speed, task.priority
        request.can_run_locally = bool(task.local_allowed)
        state = request.terminal_state
        state.speed_hz = task.speed_hz * speed
        if task.free_share >= 0:
            state.free_cpu_share = task.free_share
        state.queue_cycles, state.waiting_tasks = task.queue_cycles, task.waiting_tasks
        state.battery_level, state.channel_gain = task.battery_level, task.channel_gain
        state.energy_j_per_cycle = task.energy_j_per_cycle
        state.transmit_power_w = task.transmit_power_w * speed
        for link, rate in zip(request.links[:], self._rates.tolist(), strict=True):
            link.uplink_bits_per_s = rate * speed
        return request

    def act(self, response: DecideResponse, now_s: float) -> None:
        node = _HANDLES.get(response.placement, self._handles.get(response.node))
        if node is None:
            raise OfframpError(f"the daemon chose {response.node!r}, which no terminal can reach")
        self._decided[0] = (
            int(response.key.task_id),
            node,
            response.cpu_share or 1.0,
            response.window,
        )
        dispatch(self._truth, self._decision, now_s)

    def news(self) -> News:
        """Take the report that the world has gathered."""
        news = self._writer.news()
        events.told(self._truth)
        return news

    def report_on_demand(self) -> None:
        """From now on the world gathers no reports of its own accord: ask for `news_from`."""
        self._clock["reports"] = _NEVER

    def news_from(self, nodes: Array, now_s: float) -> News:
        """Gather and take the terminals' report, and that of the nodes marked in `nodes` (N,)."""
        truth = self._truth
        events.gather(truth, now_s)
        truth.hosts["told_incarnation"][: len(nodes)] *= nodes
        tasks = truth.tasks[self._clock["oldest"] : self._clock["arrived"]]
        news = tasks["attempt_news"]
        news[(news != TOLD) & ~nodes[np.maximum(tasks["node"], 0)]] = UNTOLD
        return self.news()

    def last_news(self) -> tuple[list[News], float]:
        """Run out every task, and return what is left to report and when the last one ended."""
        truth = self._truth
        rounds = [self.news()] if truth.world["gathered_s"][0] >= 0 else []
        events.run_out(truth)
        end_s = float(max(truth.tasks["end_s"].max(initial=0.0), truth.queues["clock_s"].max()))
        events.gather(truth, end_s)
        return [*rounds, self.news()], end_s
