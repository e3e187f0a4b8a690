"""Estimates the work and the speeds that nobody declared, from reported run times.

The rules that it keeps:

- What was declared is used as it is, and never learned.
- A host (a node or a terminal) with no runs is taken to be fast, so that it is tried.
- A run that was cut short counts only if it had already outlasted its estimate.
- A speed that no run has confirmed for long is raised, so that one bad spell does not keep
  a host idle for ever.
- Only services that some node offers are learned, for a bounded number of hosts.
"""

import math
from collections import OrderedDict
from typing import Final

from offramp_controller.core import limits
from offramp_controller.core.enums import Placement
from offramp_controller.core.estimation.work_curve import Host, RunTime, WorkCurve, fit, robust_mean
from offramp_controller.core.nodes.node import NodeState
from offramp_controller.core.nodes.table import NodeTable

_SERVICE_RUNS: Final = 256  # the latest, to which a curve is fitted
_HOST_RUNS: Final = 24  # the latest, from which a speed is taken
_FIRST_GUESS: Final = 0.1  # of its deadline, for a task of a service that has never run
_CUT_SHORT: Final = 1.5  # such a run is taken to need this many times what it had
_UNTRIED_NODE: Final = 2.0  # times as fast as the fastest node tried
_NODE_OVER_TERMINAL: Final = 4.0  # in speed, while only one of the two kinds has been tried
# An unconfirmed speed doubles after so many runs of its service, times the service's hosts,
# times the runs that the speed rests on.
_DOUBLING_RUNS: Final = 30
_SETTLED_RUNS: Final = 8


def _keep_latest(runs: list[RunTime], run: RunTime, most: int) -> None:
    runs.append(run)
    if len(runs) > most:
        runs.pop(0)


class HostSpeed:
    def __init__(self) -> None:
        self.recent: list[RunTime] = []
        self.runs = 0
        self.last_run = 0  # its number among the service's runs
        self.cached_hz = 0.0
        self.cached_for: WorkCurve | None = None

    def measured_hz(self, curve: WorkCurve) -> float:
        if self.cached_for is not curve:
            paces = [
                r.run_s / (r.declared_cycles or curve.cycles(r.size_bytes)) for r in self.recent
            ]
            self.cached_hz, self.cached_for = min(max(1.0 / robust_mean(paces), 1e-9), 1e18), curve
        return self.cached_hz


class ServiceEstimate:
    def __init__(self, curve: WorkCurve) -> None:
        self.curve = curve
        self.recent: list[RunTime] = []
        self.runs = 0
        self.next_fit = 0
        self.speeds: dict[Host, HostSpeed] = {}
        self.fastest_node_hz = 0.0  # of those tried or declared
        self.usual_terminal_hz = 0.0

    def measured_hz(self, host: Host) -> float:
        """0 for a host with no runs."""
        speed = self.speeds.get(host)
        return 0.0 if speed is None else speed.measured_hz(self.curve)

    def speed_hz(self, host: Host) -> float:
        """The measured speed, raised if it is old. 0 for a host with no runs."""
        speed = self.speeds.get(host)
        if speed is None:
            return 0.0
        measured_hz = speed.measured_hz(self.curve)
        doubling_runs = _DOUBLING_RUNS * len(self.speeds) * len(speed.recent)
        doublings = min((self.runs - speed.last_run) // doubling_runs, 64)
        most_hz = max(max(self.fastest_node_hz, self.usual_terminal_hz), measured_hz)
        return min(measured_hz * math.pow(2.0, doublings), most_hz)


class RunTimeEstimator:
    def __init__(self, nodes: NodeTable) -> None:
        self._nodes = nodes
        self.services: dict[str, ServiceEstimate] = {}
        self.by_age: OrderedDict[tuple[str, Host], HostSpeed] = OrderedDict()  # the oldest first

    def work_cycles(self, service: str, size_bytes: float | None, deadline_s: float) -> float:
        """The estimate for a task that declared no work."""
        if (known := self.services.get(service)) is None:
            return _FIRST_GUESS * deadline_s * self._nodes.fastest_hz(service)
        curve = known.curve
        return curve.cycles(curve.typical_size_bytes if size_bytes is None else size_bytes)

    def settled_cycles(self, service: str, node: NodeState, size_bytes: float | None) -> float:
        """The estimate, if enough runs support it on this node to judge a task by it; else 0."""
        known = self.services.get(service)
        if known is None or size_bytes is None or known.runs < _SETTLED_RUNS:
            return 0.0
        speed = known.speeds.get((Placement.EDGE, node.name))
        if node.declared_hz(service) or (speed is not None and speed.runs >= _SETTLED_RUNS):
            return known.curve.cycles(size_bytes)
        return 0.0

    def terminal_hz(self, service: str, terminal: str, work_declared: bool) -> float:
        """The speed of a terminal that declared none."""
        known, node_hz = self.services.get(service), 0.0
        if known is not None:
            if speed_hz := known.speed_hz((Placement.LOCAL, terminal)) or known.usual_terminal_hz:
                return speed_hz
            node_hz = known.fastest_node_hz
        if work_declared:
            return self._nodes.default_speed_hz
        return (node_hz or self._nodes.fastest_hz(service)) / _NODE_OVER_TERMINAL

    def _node_hz(self, service: str, name: str) -> float:
        if (known := self.services.get(service)) is None:
            return 0.0
        return (
            known.speed_hz((Placement.EDGE, name))
            or _UNTRIED_NODE * known.fastest_node_hz
            or _NODE_OVER_TERMINAL * known.usual_terminal_hz
        )

    def update_speed(self, node: NodeState, service: str) -> None:
        """Set a node's speed for one of its services: as declared, or else as estimated."""
        if service in node.spec.speeds_hz:
            own_hz = node.queue.speed_hz
            speed_hz = node.declared_hz(service) or self._node_hz(service, node.name) or own_hz
            self._nodes.service(service).set_work_factor(node, own_hz / speed_hz)

    def _believed_hz(self, service: str, run: RunTime) -> float:
        placement, name = run.host
        if placement is Placement.LOCAL:
            return run.declared_hz or self.terminal_hz(service, name, run.declared_cycles > 0.0)
        return run.declared_hz or self._node_hz(service, name) or self._nodes.default_speed_hz

    def observe(self, service: str, run: RunTime, finished: bool) -> None:
        """Learn from a task that ran to its end, or else was cut short at its deadline."""
        if run.declared_cycles and run.declared_hz:
            return
        if run.run_s < 1e-9 or service not in self._nodes.services:
            return
        known, believed_hz = self.services.get(service), self._believed_hz(service, run)
        if not finished:
            cycles = run.declared_cycles or (known.curve.cycles(run.size_bytes) if known else 0.0)
            if run.run_s * believed_hz <= cycles:
                return
            run.run_s *= _CUT_SHORT
        if known is None:
            first = WorkCurve(max(run.size_bytes, 1.0), run.run_s * believed_hz, 0.0, 1.0)
            known = self.services[service] = ServiceEstimate(first)
        _keep_latest(known.recent, run, _SERVICE_RUNS)
        known.runs += 1
        first_here = not run.declared_hz and self._add_to_speed(service, known, run) == 1
        placement, name = run.host
        if known.runs >= known.next_fit or (first_here and placement is Placement.EDGE):
            self._refit(service, known)
        elif placement is Placement.EDGE:
            self.update_speed(self._nodes.by_name[name], service)

    def _add_to_speed(self, service: str, known: ServiceEstimate, run: RunTime) -> int:
        """Returns the number of runs on that host."""
        speed = known.speeds.get(run.host) or HostSpeed()
        self.by_age[service, run.host] = known.speeds[run.host] = speed
        self.by_age.move_to_end((service, run.host))
        _keep_latest(speed.recent, run, _HOST_RUNS)
        speed.runs, speed.last_run, speed.cached_for = speed.runs + 1, known.runs, None
        if len(self.by_age) > limits.LEARNED_SPEEDS:
            oldest_service, oldest_host = self.by_age.popitem(last=False)[0]
            del self.services[oldest_service].speeds[oldest_host]
        return speed.runs

    def _refit(self, service: str, known: ServiceEstimate) -> None:
        """Fit after every run at first, and then ever more seldom."""
        known.next_fit = known.runs + min(1 + known.runs // 16, _SERVICE_RUNS // 4)
        known.curve = fit(known.recent, known.curve)
        terminals = {r.host: r.declared_hz for r in known.recent if r.host[0] is Placement.LOCAL}
        speeds_hz = [hz or known.measured_hz(host) for host, hz in terminals.items()]
        if speeds_hz := sorted([hz for hz in speeds_hz if hz]):
            known.usual_terminal_hz = speeds_hz[len(speeds_hz) // 2]
        offering = [node for node in self._nodes.by_name.values() if service in node.spec.speeds_hz]
        known.fastest_node_hz = 0.0
        for node in offering:
            node_hz = node.declared_hz(service) or known.measured_hz((Placement.EDGE, node.name))
            known.fastest_node_hz = max(known.fastest_node_hz, node_hz)
        for node in offering:
            self.update_speed(node, service)

    def forget(self, service: str) -> None:
        if known := self.services.pop(service, None):
            for host in known.speeds:
                del self.by_age[service, host]
