"""All that the controller believes about its site."""

import math
from typing import Final

from mypy_extensions import u64

from offramp_controller.core import rng
from offramp_controller.core.estimation.demand import SiteDemand, running_mean
from offramp_controller.core.estimation.run_times import RunTimeEstimator
from offramp_controller.core.events import NodeSpec
from offramp_controller.core.nodes.node import NodeState
from offramp_controller.core.nodes.table import NodeTable
from offramp_controller.core.tasks.task import TaskTable
from offramp_controller.core.tasks.totals import Totals
from offramp_controller.settings import Settings, Weights

_GRACE_HEARTBEATS: Final = 3  # a node cannot report sooner than its heartbeats come
_ROUNDING: Final = 1e-6  # a smaller work error is taken for none


class CostWeights:
    def __init__(self, weights: Weights) -> None:
        self.delay = weights.delay
        self.energy = weights.energy
        self.load = weights.load
        self.drop = weights.drop


class SiteState:
    def __init__(self, settings: Settings, numbered: list[str]) -> None:
        grace_s = max(settings.grace_s, _GRACE_HEARTBEATS * settings.heartbeat_interval_s)
        self.weights = CostWeights(settings.weights or Weights())
        self.window_s = settings.window_s
        self.default_uplink_bits_per_s = settings.default_uplink_bits_per_s
        self.totals = Totals()
        self.tasks = TaskTable(self.totals, grace_s)
        self.nodes = NodeTable(settings.default_speed_hz, numbered)
        self.run_times = RunTimeEstimator(self.nodes)
        self.demand = SiteDemand()
        self.decisions = 0  # begun so far
        self.deferred = 0  # the tasks that wait in the scheduling window
        self.work_error = 0.0  # the standard deviation of log(real work / expected work)
        self._error_variance = 0.0
        self._errors = 0.0
        # Running means over the requests from terminals with a queue; see `decision.blocking`.
        self.blocked_cost = 0.0
        self.local_work_s = 0.0
        self.queued_requests = 0.0
        self._random: u64 = settings.seed

    def describe(self, node: NodeState, spec: NodeSpec) -> None:
        self.nodes.describe(node, spec)
        for service in spec.speeds_hz:
            self.run_times.update_speed(node, service)

    def observe_work(self, expected_cycles: float, real_cycles: float) -> None:
        if expected_cycles > 0.0 and real_cycles / expected_cycles > 0.0:
            error = math.log(real_cycles / expected_cycles)
            self._errors += 1.0
            squared = min(error * error, 4.0)
            self._error_variance = running_mean(self._error_variance, squared, self._errors)
            spread = math.sqrt(self._error_variance)
            self.work_error = spread if spread > _ROUNDING else 0.0

    def draw(self) -> float:
        """The next seeded random number between 0 and 1."""
        self._random = rng.mix(self._random, self.decisions)
        return rng.uniform(self._random)

    def draw_below(self, count: int) -> int:
        return int(self.draw() * count)
