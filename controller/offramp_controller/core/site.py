"""All that the controller believes about its site."""

import math
from typing import Final

from mypy_extensions import u64

from offramp_controller.core import rng
from offramp_controller.core.billing import Account, Billing
from offramp_controller.core.estimation.demand import SiteDemand, running_mean
from offramp_controller.core.estimation.run_times import RunTimeEstimator
from offramp_controller.core.events import NodeSpec, TaskKey
from offramp_controller.core.nodes.node import NodeState
from offramp_controller.core.nodes.table import NodeTable
from offramp_controller.core.plain_server import PlainServer
from offramp_controller.core.queues.run import advance
from offramp_controller.core.spending import Spending
from offramp_controller.core.tasks.task import Observer, Task, TaskTable
from offramp_controller.core.tasks.totals import Totals
from offramp_controller.settings import Settings, Weights

_GRACE_HEARTBEATS: Final = 3  # a node cannot report sooner than its heartbeats come
_REPORT_LAGS: Final = 16  # the latest, of which the upper quartile is taken
_ROUNDING: Final = 1e-6  # a smaller work error is taken for none


class CostWeights:
    def __init__(self, weights: Weights) -> None:
        self.delay = weights.delay
        self.energy = weights.energy
        self.load = weights.load
        self.drop = weights.drop
        self.price = weights.price or 0.0
        self.trades_price = weights.price is not None  # else money only saves deadlines


def _grace_s(settings: Settings) -> float:
    return max(settings.grace_s, _GRACE_HEARTBEATS * settings.heartbeat_interval_s)


class SiteState:
    def __init__(self, settings: Settings, numbered: list[str], observer: Observer) -> None:
        self.weights = CostWeights(settings.weights or Weights())
        self.admission = settings.admission
        self.tenant_weights = settings.shares.tenants
        self.service_weights = settings.shares.services
        self.lost_time = -math.inf  # when a node last had no room for a task, in mean deadlines
        self.window_s = settings.window_s
        self.default_uplink_bits_per_s = settings.default_uplink_bits_per_s
        self.totals = Totals()
        self.observer = observer
        self.spending = Spending(settings.budget)
        self.billing = Billing(self.spending)
        self.tasks = TaskTable(self.totals, observer, _grace_s(settings))
        self.nodes = NodeTable(settings.default_speed_hz, numbered)
        self.servers: dict[str, PlainServer] = {}  # the nodes with no agent
        self.held: dict[str, list[Task]] = {}  # by the others, at their last heartbeats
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
        self._report_lags_s: list[float] = []
        self._report_lag_s = math.inf
        self._random: u64 = settings.seed

    def change_settings(self, settings: Settings, now_s: float) -> None:
        """All but the seed, and the weights, which may be the policy's."""
        self.admission, self.window_s = settings.admission, settings.window_s
        self.default_uplink_bits_per_s = settings.default_uplink_bits_per_s
        self.tasks.grace_s = _grace_s(settings)
        self.spending.set_budget(settings.budget)
        shares = settings.shares
        if shares.tenants != self.tenant_weights or shares.services != self.service_weights:
            self.tenant_weights, self.service_weights = shares.tenants, shares.services
            for node in self.nodes.by_name.values():
                node.ledger = None  # its flows have the old weights
        if settings.default_speed_hz != self.nodes.default_speed_hz:
            self.nodes.default_speed_hz = settings.default_speed_hz
            for node in self.nodes.by_name.values():
                if not node.spec.speed_hz:
                    self.edit_node(node, node.spec, now_s)

    def add_node(self, spec: NodeSpec, incarnation: int, now_s: float) -> NodeState:
        self._forget_tasks_on(spec.name)
        self.describe(node := self.nodes.add(spec, incarnation, now_s), spec)
        if not incarnation:
            self.servers[spec.name] = PlainServer(node)
        return node

    def remove_node(self, node: NodeState) -> None:
        self._forget_tasks_on(node.name)
        self.nodes.remove(node)

    def _forget_tasks_on(self, name: str) -> None:
        self.servers.pop(name, None)
        self.held.pop(name, None)
        self.billing.unheard.pop(name, None)

    def describe(self, node: NodeState, spec: NodeSpec) -> None:
        self.nodes.describe(node, spec)
        for service in spec.speeds_hz:
            self.run_times.update_offer(node, service)

    def edit_node(self, node: NodeState, spec: NodeSpec, now_s: float) -> None:
        """It keeps its tasks, whose work is estimated anew, since its speed may have changed."""
        self.catch_up(node, now_s)
        self.describe(node, spec)
        if (server := self.servers.get(node.name)) is not None:
            server.trial_slots = 0
            server.start_waiting()
            for task in server.tasks():
                if task.job is not None and not task.trial:
                    task.job.work_cycles = self.work_on(task, node)
            for task, job in server.held.items():
                job.work_cycles = job.left_cycles = self.work_on(task, node)

    def catch_up(self, node: NodeState, now_s: float) -> None:
        """Bring a node's believed queue up to now."""
        if node.incarnation:
            advance(node.queue, now_s)
        else:
            self.servers[node.name].catch_up(now_s, now_s - self._report_lag_s)

    def next_unreported_end_s(self, server: PlainServer, now_s: float) -> float:
        return server.next_unreported_end_s(now_s - self._report_lag_s)

    def expect_reports(self) -> None:
        """A caller that can wait reports at once, so no task need be taken to end unreported."""
        if self._report_lag_s == math.inf:
            self._report_lag_s = 0.0

    def observe_report_lag(self, lag_s: float) -> None:
        """From a task's end on a plain server to its report."""
        self._report_lags_s = [*self._report_lags_s[1 - _REPORT_LAGS :], lag_s]
        self._report_lag_s = sorted(self._report_lags_s)[3 * len(self._report_lags_s) // 4]

    def task(
        self, key: TaskKey, service: str, size_bytes: float | None, cycles: float, now_s: float
    ) -> Task:
        """One that a report or a heartbeat mentions. Its request, if any, describes it better."""
        tasks = self.tasks
        task = tasks.by_key.get(key) or tasks.observe(key, self.nodes.service(service).name, now_s)
        if task.assignment is None:
            task.service, task.declared_cycles = service, cycles or task.declared_cycles
            task.size_bytes = task.size_bytes if size_bytes is None else size_bytes
        return task

    def work_on(self, task: Task, node: NodeState) -> float:
        """A task's work as it is now estimated, in cycles at the node's own speed."""
        declared, offer = task.declared_cycles, node.offers.get(task.service)
        cycles = self.run_times.work_cycles(
            task.service, task.key.terminal, task.size_bytes, declared, task.deadline_s
        )
        return cycles if offer is None else cycles * offer.work_factor(declared > 0.0)

    def account(self, task: Task) -> Account:
        """For a task that meets a node with a price."""
        task.account = account = task.account or Account(self.billing)
        return account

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
