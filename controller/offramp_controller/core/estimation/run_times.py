"""Estimates work and speeds from reported run times. What was declared is only the prior.

The rules that it keeps:

- A service's tasks that declare their work, and those that do not, have separate estimates.
- A node with no runs and no declared speed is taken to be fast, so that it is tried.
- A run that was cut short counts only if it had already outlasted its estimate, and then as the
  likely length of such a run. A service's first run always counts.
- A trial (see `decision.trials`) that goes well replaces all that was measured of its host.
- A node's runs are forgotten when it declares another speed, or has another address.
- Only services that some node offers are learned, for a bounded number of hosts.
"""

import statistics
from collections import OrderedDict
from typing import Final

from offramp_controller.core import limits
from offramp_controller.core.enums import Placement
from offramp_controller.core.estimation.host_speed import HostSpeed
from offramp_controller.core.estimation.peers import Peers
from offramp_controller.core.estimation.work_curve import Host, RunTime, WorkCurve, best_shape
from offramp_controller.core.estimation.work_model import WorkModel, terminal_factors
from offramp_controller.core.nodes.node import NodeState
from offramp_controller.core.nodes.table import NodeTable

_SERVICE_RUNS: Final = 256  # the latest, to which the work model is fitted
_FIRST_GUESS: Final = 0.1  # of its deadline, for a task of a service that has never run
_CUT_SHORT_GUESS: Final = 0.5  # of a first run that was cut short, so that it has outlasted it
_UNTRIED_NODE: Final = 2.0  # times as fast as the fastest node tried
_NODE_OVER_TERMINAL: Final = 4.0  # in speed, while only one of the two kinds has been tried
_AS_DECLARED: Final = 1e-6  # a relative error that is only rounding
_GOOD_TRIAL: Final = 0.7  # of its estimate
_ABSURD: Final = 30.0  # times its estimate, or the inverse; such a run is looked into at once
# A surprising run causes a fit at once, out of a budget that every run tops up.
_EARLY_FITS: Final = 16.0
_RUNS_PER_EARLY_FIT: Final = 16.0
_NODES_PER_FIT: Final = 64.0


class ServiceEstimate:
    def __init__(self, service: str, work_declared: bool, curve: WorkCurve) -> None:
        self.service = service
        self.work_declared = work_declared
        self.work = WorkModel(curve, {})
        self.recent: list[RunTime] = []
        self.runs = 0
        self.next_fit = 0
        self.early_fits = _EARLY_FITS  # that are left
        self.speeds: dict[Host, HostSpeed] = {}  # of the hosts with runs
        self.peers = Peers([])
        self.fastest_node_hz = 0.0  # of those tried or declared
        self.usual_terminal_hz = 0.0
        self.judges_speeds = work_declared  # else it needs several declared speeds to compare

    def speed(self, host: Host) -> HostSpeed | None:
        if (speed := self.speeds.get(host)) is not None:
            speed.measure(self.work)
        return speed

    def overrules(self, speed: HostSpeed) -> bool:
        return self.judges_speeds and speed.contradicted


class RunTimeEstimator:
    def __init__(self, nodes: NodeTable) -> None:
        self._nodes = nodes
        self._declared: dict[str, ServiceEstimate] = {}
        self._undeclared: dict[str, ServiceEstimate] = {}
        self.by_age: OrderedDict[tuple[ServiceEstimate, Host], None] = OrderedDict()  # oldest first
        self.warnings: list[str] = []  # for the owner to take

    def estimate(self, service: str, work_declared: bool) -> ServiceEstimate | None:
        return (self._declared if work_declared else self._undeclared).get(service)

    def estimates(self) -> list[ServiceEstimate]:
        return [*self._undeclared.values(), *self._declared.values()]

    def work_cycles(
        self, service: str, terminal: str, size_bytes: float, declared: float, deadline_s: float
    ) -> float:
        """A negative size is unknown."""
        if (known := self.estimate(service, declared > 0.0)) is None:
            return declared or _FIRST_GUESS * deadline_s * self._nodes.fastest_hz(service)
        size_bytes = known.work.curve.typical_size_bytes if size_bytes < 0.0 else size_bytes
        return known.work.cycles(terminal, size_bytes, declared)

    def terminal_speed(self, service: str, terminal: str, work_declared: bool) -> HostSpeed | None:
        known = self.estimate(service, work_declared)
        return None if known is None else known.speed((Placement.LOCAL, terminal))

    def untried_terminal_hz(self, service: str, work_declared: bool) -> float:
        known = self.estimate(service, work_declared)
        if known is not None and known.usual_terminal_hz:
            return known.usual_terminal_hz
        if work_declared:
            return self._nodes.default_speed_hz
        node_hz = known.fastest_node_hz if known is not None else 0.0
        return (node_hz or self._nodes.fastest_hz(service)) / _NODE_OVER_TERMINAL

    def _untried_node_hz(self, known: ServiceEstimate | None) -> float:
        if known is None:
            return 0.0
        by_terminals_hz = _NODE_OVER_TERMINAL * known.usual_terminal_hz
        return _UNTRIED_NODE * known.fastest_node_hz or by_terminals_hz

    def update_offer(self, node: NodeState, service: str) -> None:
        """Set a node's speeds for one of its services, from its declaration and its runs."""
        if (offer := node.offers.get(service)) is None:
            return
        declared_hz = node.declared_hz(service)
        offer.stated_factor = node.queue.speed_hz / declared_hz if declared_hz else 0.0
        for work_declared in (False, True):
            known, speed = self.estimate(service, work_declared), offer.speed(work_declared)
            if known is not None:
                speed = known.speed((Placement.EDGE, node.name)) or speed
            if speed.location != node.location:
                speed.move_to(node.location)
            if speed.declared_hz != declared_hz:
                speed.forget()
                speed.declared_hz = declared_hz
            speed_hz = speed.hz if known is None else known.peers.believed_hz(speed)
            speed_hz = speed_hz or self._untried_node_hz(known) or node.queue.speed_hz
            offer.set_speed(work_declared, speed, node.queue.speed_hz / speed_hz)

    def observe(self, service: str, run: RunTime, finished: bool, now_s: float) -> None:
        """Learn from a task that ran to its end, or else was cut short at its deadline."""
        work_declared, (placement, name) = run.declared_cycles > 0.0, run.host
        if run.run_s < 1e-9 or service not in self._nodes.services:
            return
        known, node = self.estimate(service, work_declared), None
        if placement is Placement.EDGE:
            node = self._nodes.by_name.get(name)
            if node is None or (offer := node.offers.get(service)) is None:
                return
            speed, run.declared_hz = offer.speed(work_declared), node.declared_hz(service)
            believed_hz = node.queue.speed_hz / offer.work_factor(work_declared)
        else:
            speed = self.terminal_speed(service, name, work_declared) or HostSpeed(run.declared_hz)
            if speed.declared_hz != run.declared_hz:
                speed.forget()
                speed.declared_hz = run.declared_hz
            believed_hz = speed.hz or self.untried_terminal_hz(service, work_declared)
        cycles = self.work_cycles(
            service, run.terminal, run.size_bytes, run.declared_cycles, run.deadline_s
        )
        cycles = cycles or run.run_s * believed_hz  # with no deadline there was no first guess
        if known is None and not (finished or work_declared):
            # Tasks that share a core may all be cut short of the guess, and nothing be refused.
            cycles = min(cycles, _CUT_SHORT_GUESS * run.run_s * believed_hz)
        ratio = run.run_s * believed_hz / cycles
        if not finished:
            if ratio <= 1.0 + _AS_DECLARED:
                return
            run.finished = False
            run.run_s *= speed.expected_total(1.0, ratio) / ratio
        speed.has_run, speed.tried_s = True, now_s
        speed.confirmations += 1
        if (
            work_declared
            and run.declared_hz
            and not speed.recent
            and abs(ratio - 1.0) < _AS_DECLARED
        ):
            return
        if known is None:
            first = WorkCurve(max(run.size_bytes, 1.0), cycles, 0.0, 1.0)
            known = ServiceEstimate(service, work_declared, first)
            (self._declared if work_declared else self._undeclared)[service] = known
        recovered = run.trial and finished and ratio < _GOOD_TRIAL
        if recovered and speed.learned:
            speed.forget()
        changed = self._add(known, speed, run, believed_hz)
        if changed or recovered or not (finished or run.trial):
            speed.confirmations = 0
        new_node = node is not None and len(speed.recent) <= 2
        absurd = not 1.0 / _ABSURD < ratio < _ABSURD
        urgent = (changed or new_node or absurd) and self._may_fit_early(known)
        if known.runs >= known.next_fit or urgent:
            self._refit(known)
        elif node is not None:
            self.update_offer(node, service)
        speed.measure(known.work)
        if known.overrules(speed) and not speed.warned:
            speed.warned, kind = True, "terminal" if node is None else "node"
            self.warnings.append(
                f"{kind} {name!r} declares {speed.declared_hz:.3g} Hz, but runs {service!r} at "
                f"{speed.measured_hz:.3g} Hz; the measured speed is used"
            )

    def _add(self, known: ServiceEstimate, speed: HostSpeed, run: RunTime, hz: float) -> bool:
        known.recent.append(run)
        if len(known.recent) > _SERVICE_RUNS:
            known.recent.pop(0)
        known.runs += 1
        known.early_fits = min(known.early_fits + 1.0 / _RUNS_PER_EARLY_FIT, _EARLY_FITS)
        known.speeds[run.host], self.by_age[known, run.host] = speed, None
        self.by_age.move_to_end((known, run.host))
        if len(self.by_age) > limits.LEARNED_SPEEDS:
            oldest, host = self.by_age.popitem(last=False)[0]
            oldest.speeds.pop(host).forget()
        return speed.add(run, hz, known.work)

    def _may_fit_early(self, known: ServiceEstimate) -> bool:
        """A fit visits every node, so on a large site it counts as several."""
        cost = min(max(self._nodes.count() / _NODES_PER_FIT, 1.0), _EARLY_FITS)
        if known.early_fits < cost:
            return False
        known.early_fits -= cost
        return True

    def _refit(self, known: ServiceEstimate) -> None:
        """Fit after every run at first, and then ever more seldom."""
        longest = max(_SERVICE_RUNS, len(self._nodes.by_name)) // 4
        known.next_fit = known.runs + min(1 + known.runs // 16, longest)
        self._fit_work(known)
        hosts = {run.host for run in known.recent if run.host[0] is Placement.LOCAL}
        speeds_hz = sorted(
            [speed.hz for host in hosts if (speed := known.speed(host)) and speed.hz]
        )
        if speeds_hz:
            known.usual_terminal_hz = speeds_hz[len(speeds_hz) // 2]
        offering = [node for node in self._nodes.by_name.values() if known.service in node.offers]
        known.fastest_node_hz, measured = 0.0, list[HostSpeed]()
        for node in offering:
            speed = known.speed((Placement.EDGE, node.name))
            node_hz = node.declared_hz(known.service) if speed is None else speed.hz
            known.fastest_node_hz = max(known.fastest_node_hz, node_hz)
            if speed is not None and speed.recent:
                measured.append(speed)
        known.peers = Peers(measured)
        for node in offering:
            self.update_offer(node, known.service)

    def _fit_work(self, known: ServiceEstimate) -> None:
        before, runs = known.work, known.recent
        typical_bytes: float = max(statistics.median([run.size_bytes for run in runs]), 1.0)
        if known.work_declared:
            typical_cycles: float = statistics.median([run.declared_cycles for run in runs])
            curve = WorkCurve(typical_bytes, typical_cycles, 0.0, 1.0)
        else:
            curve = best_shape(runs, typical_bytes).times(before.curve.cycles(typical_bytes))
            curve.limit_to(runs)
        factors = terminal_factors(runs, curve, self._nodes.default_speed_hz)
        known.work = WorkModel(curve, factors)
        if known.work_declared:
            self.warnings += [
                f"the {known.service!r} tasks of terminal {terminal!r} take {factor:.3g} times "
                "the work that it declares; the measured work is used"
                for terminal, factor in factors.items()
                if terminal not in before.factors
            ]
            return
        # Declared speeds set the scale, each host with one vote. With none, it stays as it was.
        votes = [
            speed.declared_hz / speed.measured_hz
            for host in {run.host for run in runs if run.declared_hz}
            if (speed := known.speed(host)) and speed.declared_hz and speed.recent
        ]
        known.judges_speeds = len(votes) > 1
        if votes:
            scale: float = statistics.median_low(votes)
            known.work = WorkModel(curve.times(scale), factors)

    def restore(self, estimates: list[ServiceEstimate]) -> None:
        """Start from those of an earlier run. A node is checked against its runs as it joins."""
        for known in estimates:
            (self._declared if known.work_declared else self._undeclared)[known.service] = known
            for host in known.speeds:
                self.by_age[known, host] = None
        for node in self._nodes.by_name.values():
            for service in node.offers:
                self.update_offer(node, service)

    def forget(self, service: str) -> None:
        for estimates in (self._declared, self._undeclared):
            if known := estimates.pop(service, None):
                for host in known.speeds:
                    del self.by_age[known, host]
