"""A service's work as a function of its input size, fitted to run times.

A run takes work(size) / speed(host). The curve's shape is judged only by comparing runs
on the same host, so it does not matter if the large inputs all go to the fast nodes.
"""

import math
from typing import Final

from offramp_controller.core.enums import Placement

Host = tuple[Placement, str]  # EDGE and a node's name, or LOCAL and a terminal's

# The shapes tried: the part of a typical task's work that grows with size, and how it grows.
_PARTS: Final = [0.05 * step for step in range(1, 20)] + [0.98, 0.995, 0.9999]
_EXPONENTS: Final = [1.0, 0.5, 1.5, 2.0]
# In summed log error. Until the runs say otherwise, work is constant, or else linear.
_PENALTY_PER_PART: Final = 0.02
_NONLINEAR_PENALTY: Final = 0.5
# Chance gives a slope to runs of about one size. Followed far, it would have tasks refused.
_SIGNIFICANT: Final = 4.0  # mean errors of a run that a slope must save; chance seldom saves more
_EXTRAPOLATION: Final = 10.0  # times the most work that a run has taken


class RunTime:
    """One measured run. Its work and its host's speed are 0 if they were not declared."""

    def __init__(
        self, host: Host, terminal: str, size_bytes: float, run_s: float, declared_cycles: float
    ) -> None:
        self.host = host
        self.terminal = terminal
        self.size_bytes = size_bytes
        self.run_s = run_s
        self.declared_cycles = declared_cycles
        self.declared_hz = 0.0
        self.deadline_s = 0.0  # until it is known
        self.trial = False
        self.finished = True  # else it was cut short, and `run_s` is its likely length


def _by_host(runs: list[RunTime]) -> list[list[RunTime]]:
    groups: dict[Host, list[RunTime]] = {}
    for run in runs:
        groups.setdefault(run.host, []).append(run)
    return list(groups.values())


class WorkCurve:
    def __init__(
        self, typical_size_bytes: float, fixed_cycles: float, sized_cycles: float, exponent: float
    ) -> None:
        self.typical_size_bytes = typical_size_bytes
        self.fixed_cycles = fixed_cycles
        self.sized_cycles = sized_cycles
        self.exponent = exponent
        self.most_cycles = 1e18

    def limit_to(self, runs: list[RunTime]) -> None:
        most = self.cycles(self.typical_size_bytes)
        for group in _by_host(runs):
            speeds_hz = sorted([self.cycles(run.size_bytes) / run.run_s for run in group])
            for run in group:
                most = max(most, run.run_s * speeds_hz[(len(group) - 1) // 2])
        self.most_cycles = min(_EXTRAPOLATION * most, 1e18)

    def cycles(self, size_bytes: float) -> float:
        growth = math.pow(size_bytes / self.typical_size_bytes, self.exponent)
        return min(max(self.fixed_cycles + self.sized_cycles * growth, 1e-9), self.most_cycles)

    def times(self, factor: float) -> "WorkCurve":
        fixed_cycles, sized_cycles = factor * self.fixed_cycles, factor * self.sized_cycles
        scaled = WorkCurve(self.typical_size_bytes, fixed_cycles, sized_cycles, self.exponent)
        scaled.most_cycles = min(max(factor * self.most_cycles, 1e-9), 1e18)
        return scaled


def _misfit(runs: list[RunTime], growths: list[float], part: float) -> float:
    """The summed log error of one host's runs under a shape, at the speed that fits them best."""
    errors = [math.log(run.run_s / (1.0 - part + part * g)) for run, g in zip(runs, growths)]  # noqa: B905
    mean = total = 0.0
    for error in errors:
        mean += error / float(len(errors))
    for error in errors:
        total += abs(error - mean)
    return total


def best_shape(runs: list[RunTime], typical_bytes: float) -> WorkCurve:
    """The curve that fits best, with one cycle of work at the typical size."""
    groups = [group for group in _by_host(runs) if len(group) > 1]
    best = constant = WorkCurve(typical_bytes, 1.0, 0.0, 1.0)
    least = constant_error = sum([_misfit(group, [1.0] * len(group), 0.0) for group in groups], 0.0)
    for exponent in _EXPONENTS:
        growths = [[math.pow(r.size_bytes / typical_bytes, exponent) for r in g] for g in groups]
        for part in _PARTS:
            error = _PENALTY_PER_PART * part + (0.0 if exponent == 1.0 else _NONLINEAR_PENALTY)
            for index, group in enumerate(groups):
                if error < least:
                    error += _misfit(group, growths[index], part)
            if error < least:
                best, least = WorkCurve(typical_bytes, 1.0 - part, part, exponent), error
    spare_runs = sum([len(group) - 1 for group in groups]) - 1  # beyond those that fix the fit
    return best if (constant_error - least) * spare_runs >= _SIGNIFICANT * least else constant
