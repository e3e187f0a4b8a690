"""A service's work as a function of its input size, fitted to run times.

A run takes work(size) / speed(host). The curve's shape is judged only by comparing runs
on the same host, so it does not matter if the large inputs all go to the fast nodes.
"""

import math
import statistics
from typing import Final

from offramp_controller.core.enums import Placement

Host = tuple[Placement, str]  # EDGE and a node's name, or LOCAL and a terminal's

# The shapes tried: the part of a typical task's work that grows with size, and how it grows.
_PARTS: Final = [0.05 * step for step in range(1, 20)] + [0.98, 0.995, 0.9999]
_EXPONENTS: Final = [1.0, 0.5, 1.5, 2.0]
# In summed log error. Until the runs say otherwise, work is constant, or else linear.
_PENALTY_PER_PART: Final = 0.02
_NONLINEAR_PENALTY: Final = 0.5
_OUTLIER: Final = 3.0  # times the median


class RunTime:
    """One measured run. Its work and its host's speed are 0 if they were not declared."""

    def __init__(self, host: Host, size_bytes: float, run_s: float, work: float, hz: float) -> None:
        self.host = host
        self.size_bytes = size_bytes
        self.run_s = run_s
        self.declared_cycles = work
        self.declared_hz = hz


class WorkCurve:
    def __init__(
        self, typical_size_bytes: float, fixed_cycles: float, sized_cycles: float, exponent: float
    ) -> None:
        self.typical_size_bytes = typical_size_bytes
        self.fixed_cycles = fixed_cycles
        self.sized_cycles = sized_cycles
        self.exponent = exponent

    def cycles(self, size_bytes: float) -> float:
        growth = math.pow(size_bytes / self.typical_size_bytes, self.exponent)
        return min(max(self.fixed_cycles + self.sized_cycles * growth, 1e-9), 1e18)


def robust_mean(values: list[float]) -> float:
    """A mean that one cold start or stall cannot move far."""
    most, total = _OUTLIER * statistics.median_low(values), 0.0
    for value in values:
        total += min(value, most)
    return total / len(values)


def _misfit(runs: list[RunTime], growths: list[float], part: float) -> float:
    """The summed log error of one host's runs under a shape, at the speed that fits them best."""
    errors = [math.log(run.run_s / (1.0 - part + part * g)) for run, g in zip(runs, growths)]  # noqa: B905
    mean = total = 0.0
    for error in errors:
        mean += error / float(len(errors))
    for error in errors:
        total += abs(error - mean)
    return total


def _best_shape(runs: list[RunTime], typical_bytes: float) -> WorkCurve:
    by_host: dict[Host, list[RunTime]] = {}
    for run in runs:
        by_host.setdefault(run.host, []).append(run)
    groups = [group for group in by_host.values() if len(group) > 1]
    best, least = WorkCurve(typical_bytes, 1.0, 0.0, 1.0), math.inf
    for exponent in _EXPONENTS:
        growths = [[math.pow(r.size_bytes / typical_bytes, exponent) for r in g] for g in groups]
        for part in [0.0, *_PARTS] if exponent == 1.0 else _PARTS:
            error = _PENALTY_PER_PART * part + (0.0 if exponent == 1.0 else _NONLINEAR_PENALTY)
            for index, group in enumerate(groups):
                if error < least:
                    error += _misfit(group, growths[index], part)
            if error < least:
                best, least = WorkCurve(typical_bytes, 1.0 - part, part, exponent), error
    return best


def fit(runs: list[RunTime], before: WorkCurve) -> WorkCurve:
    """Declared work and speeds set the scale. With none, `before` does, so it does not drift."""
    typical_bytes = max(statistics.median([run.size_bytes for run in runs]), 1.0)
    curve = _best_shape(runs, typical_bytes)
    scales = [
        (run.declared_cycles or run.run_s * run.declared_hz) / curve.cycles(run.size_bytes)
        for run in runs
        if run.declared_cycles or run.declared_hz
    ]
    scale = robust_mean(scales) if scales else before.cycles(typical_bytes)
    curve.fixed_cycles *= scale
    curve.sized_cycles *= scale
    return curve
