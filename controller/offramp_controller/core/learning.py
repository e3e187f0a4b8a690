"""Learns the work and the speeds that nobody declared, from reported run times.

The rules that it keeps:

- What was declared is used as it is, and never learnt.
- A place with no runs is taken to be fast, so that it is tried.
- A run that was cut short counts only if it had already outlasted its estimate.
- A speed that no run has confirmed for long is raised, so that one bad spell does not keep
  a place idle for ever.
- Only services that some node offers are learnt, for a bounded number of places.
"""

from collections import OrderedDict, deque
from dataclasses import dataclass, field
from itertools import islice

from offramp.v1.operator_pb2 import LearnedService
from offramp.v1.task_pb2 import PLACEMENT_EDGE, PLACEMENT_LOCAL
from offramp_controller.core import limits
from offramp_controller.core.nodes import Node, Nodes
from offramp_controller.core.work_curve import Place, Run, WorkCurve, fit, steady_mean

_SERVICE_RUNS = 256  # the latest, to which a curve is fitted
_PLACE_RUNS = 24  # the latest, from which a speed is taken
_FIRST_GUESS = 0.1  # of its deadline, for a task of a service that has never run
_CUT_SHORT = 1.5  # such a run is taken to need this many times what it had
_UNTRIED_NODE = 2.0  # times as fast as the fastest node tried
_NODE_OVER_TERMINAL = 4.0  # in speed, while only one of the two kinds has been tried
_PATIENCE = 30  # runs of the service, for each of its places and each run that a speed rests on
_SETTLED_RUNS = 8
_LISTED_SPEEDS = 2048
_LEAST_S, _LEAST_HZ, _MOST_HZ = 1e-9, 1e-9, 1e18


@dataclass(slots=True, eq=False)
class _Speed:
    recent: deque[Run] = field(default_factory=lambda: deque(maxlen=_PLACE_RUNS))
    runs: int = 0
    last_run: int = 0  # its number among the service's runs
    measured_hz: float = 0.0
    curve: WorkCurve | None = None  # under which `measured_hz` was worked out

    def under(self, curve: WorkCurve) -> float:
        if self.curve is not curve:
            paces = [
                run.run_s / (run.declared_cycles or curve.cycles(run.size_bytes))
                for run in self.recent
            ]
            self.curve = curve
            self.measured_hz = min(max(1.0 / steady_mean(paces), _LEAST_HZ), _MOST_HZ)
        return self.measured_hz


@dataclass(slots=True, eq=False)
class _Service:
    curve: WorkCurve
    recent: deque[Run] = field(default_factory=lambda: deque(maxlen=_SERVICE_RUNS))
    runs: int = 0
    next_fit: int = 0
    speeds: dict[Place, _Speed] = field(default_factory=dict)
    fastest_node_hz: float = 0.0  # of those tried or declared
    usual_terminal_hz: float = 0.0

    def speed_hz(self, place: Place) -> float:
        """0 for a place with no runs."""
        speed = self.speeds.get(place)
        if speed is None:
            return 0.0
        measured_hz = speed.under(self.curve)
        spells = (self.runs - speed.last_run) // (_PATIENCE * len(self.speeds) * len(speed.recent))
        most_hz = max(self.fastest_node_hz, self.usual_terminal_hz, measured_hz)
        return min(measured_hz * 2.0 ** min(spells, 64), most_hz)


class Learner:
    def __init__(self, nodes: Nodes, default_speed_hz: float) -> None:
        self._nodes = nodes
        self._default_hz = default_speed_hz
        self._services: dict[str, _Service] = {}
        self._by_age: OrderedDict[tuple[str, Place], _Speed] = OrderedDict()
        nodes.learned_hz = self._node_hz

    def work_cycles(self, service: str, size_bytes: float | None, deadline_s: float) -> float:
        """The estimate for a task that declared no work."""
        if (known := self._services.get(service)) is None:
            return _FIRST_GUESS * deadline_s * (self._nodes.fastest_hz(service) or self._default_hz)
        curve = known.curve
        return curve.cycles(curve.typical_size_bytes if size_bytes is None else size_bytes)

    def settled_cycles(self, service: str, node: Node, size_bytes: float | None) -> float:
        """The estimate, once its errors on this node say more about tasks than about guesses."""
        known = self._services.get(service)
        if known is None or size_bytes is None or known.runs < _SETTLED_RUNS:
            return 0.0
        speed = known.speeds.get((PLACEMENT_EDGE, node.spec.name))
        settled = node.declared_hz.get(service) or (speed and speed.runs >= _SETTLED_RUNS)
        return known.curve.cycles(size_bytes) if settled else 0.0

    def terminal_hz(self, service: str, terminal: str, work_declared: bool) -> float:
        """The speed of a terminal that declared none."""
        known = self._services.get(service)
        if known and (hz := known.speed_hz((PLACEMENT_LOCAL, terminal)) or known.usual_terminal_hz):
            return hz
        if work_declared:
            return self._default_hz
        node_hz = known.fastest_node_hz if known else 0.0
        return (
            node_hz or self._nodes.fastest_hz(service) or self._default_hz
        ) / _NODE_OVER_TERMINAL

    def _node_hz(self, name: str, service: str) -> float:
        if (known := self._services.get(service)) is None:
            return 0.0
        return (
            known.speed_hz((PLACEMENT_EDGE, name))
            or _UNTRIED_NODE * known.fastest_node_hz
            or _NODE_OVER_TERMINAL * known.usual_terminal_hz
        )

    def _believed_hz(self, service: str, run: Run) -> float:
        placement, name = run.place
        if placement == PLACEMENT_LOCAL:
            return run.declared_hz or self.terminal_hz(service, name, bool(run.declared_cycles))
        return run.declared_hz or self._node_hz(name, service) or self._default_hz

    def ran(self, service: str, run: Run, finished: bool) -> None:
        """Learn from a task that ran to its end, or else was cut short at its deadline."""
        if run.run_s < _LEAST_S or service not in self._nodes.services:
            return
        if run.declared_cycles and run.declared_hz:
            return
        known, believed_hz = self._services.get(service), self._believed_hz(service, run)
        if not finished:
            cycles = run.declared_cycles or (known.curve.cycles(run.size_bytes) if known else 0.0)
            if run.run_s * believed_hz <= cycles:
                return
            run = run._replace(run_s=_CUT_SHORT * run.run_s)
        if known is None:
            first = WorkCurve(max(run.size_bytes, 1.0), run.run_s * believed_hz)
            known = self._services[service] = _Service(first)
        known.recent.append(run)
        known.runs += 1
        first_here = not run.declared_hz and self._add_to_speed(service, known, run) == 1
        placement, name = run.place
        if known.runs >= known.next_fit or (first_here and placement == PLACEMENT_EDGE):
            self._refit(service, known)
        elif placement == PLACEMENT_EDGE:
            node = self._nodes.by_name[name]
            if service in node.declared_hz:
                self._nodes.write_offer(node, service)

    def _add_to_speed(self, service: str, known: _Service, run: Run) -> int:
        """Returns the number of runs at that place."""
        speed = self._by_age.pop((service, run.place), None) or _Speed()
        self._by_age[service, run.place] = known.speeds[run.place] = speed
        speed.recent.append(run)
        speed.runs, speed.last_run, speed.curve = speed.runs + 1, known.runs, None
        if len(self._by_age) > limits.LEARNED_SPEEDS:
            (oldest_service, oldest_place), _ = self._by_age.popitem(last=False)
            del self._services[oldest_service].speeds[oldest_place]
        return speed.runs

    def _refit(self, service: str, known: _Service) -> None:
        """Fit after every run at first, and then ever more seldom."""
        known.next_fit = known.runs + min(1 + known.runs // 16, _SERVICE_RUNS // 4)
        known.curve = curve = fit(known.recent, known.curve)
        speeds = known.speeds
        terminals = {r.place: r.declared_hz for r in known.recent if r.place[0] == PLACEMENT_LOCAL}
        terminals_hz = sorted(
            declared_hz or speeds[place].under(curve)
            for place, declared_hz in terminals.items()
            if declared_hz or place in speeds
        )
        if terminals_hz:
            known.usual_terminal_hz = terminals_hz[len(terminals_hz) // 2]
        offering = [node for node in self._nodes.by_name.values() if service in node.declared_hz]
        known.fastest_node_hz = 0.0
        for node in offering:
            speed = speeds.get((PLACEMENT_EDGE, node.spec.name))
            node_hz = node.declared_hz[service] or (speed.under(curve) if speed else 0.0)
            known.fastest_node_hz = max(known.fastest_node_hz, node_hz)
        for node in offering:
            self._nodes.write_offer(node, service)

    def forget(self, service: str) -> None:
        if known := self._services.pop(service, None):
            for place in known.speeds:
                del self._by_age[service, place]

    def learned(self) -> list[LearnedService]:
        services = {
            name: LearnedService(service=name, runs=known.runs, **known.curve._asdict())
            for name, known in sorted(self._services.items())
        }
        latest = islice(reversed(self._by_age), _LISTED_SPEEDS)
        for service, (placement, name) in sorted(latest, key=lambda k: (-k[1][0], k[1][1])):
            curve, speed = self._services[service].curve, self._by_age[service, (placement, name)]
            services[service].speeds.add(
                placement=placement,
                name=name,
                speed_hz=speed.under(curve),
                typical_run_s=curve.cycles(curve.typical_size_bytes) / speed.under(curve),
                runs=speed.runs,
            )
        return list(services.values())
