"""A service's work as a function of its input size, fitted to run times.

A run takes work(size) / speed(place). The curve's shape is judged only by comparing runs
at the same place, so it does not matter if the large inputs all go to the fast nodes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from offramp_controller.arrays import Array

Place = tuple[int, str]  # PLACEMENT_EDGE and a node, or PLACEMENT_LOCAL and a terminal

# The shapes tried: the part of a typical task's work that grows with size, and how it grows.
_PARTS = (*np.linspace(0.05, 0.95, 19), 0.98, 0.995, 0.9999)
_SHAPES = np.array([(0.0, 1.0), *((part, power) for power in (1, 0.5, 1.5, 2) for part in _PARTS)])
# In summed log error. Until the runs say otherwise, work is constant, or else linear.
_SHAPE_PENALTIES = 0.02 * _SHAPES[:, 0] + 0.5 * (_SHAPES[:, 1] != 1.0)
_OUTLIER = 3.0  # times the median
_LEAST_CYCLES, _MOST_CYCLES = 1e-9, 1e18


class Run(NamedTuple):
    place: Place
    size_bytes: float
    run_s: float
    declared_cycles: float  # 0 if the task declared no work
    declared_hz: float  # 0 if the place declared no speed


class WorkCurve(NamedTuple):
    typical_size_bytes: float
    fixed_cycles: float
    sized_cycles: float = 0.0
    exponent: float = 1.0

    def cycles(self, size_bytes: float) -> float:
        grown = (size_bytes / self.typical_size_bytes) ** self.exponent
        return float(
            min(max(self.fixed_cycles + self.sized_cycles * grown, _LEAST_CYCLES), _MOST_CYCLES)
        )


def steady_mean(values: Sequence[float]) -> float:
    """A mean that one cold start or stall cannot move far."""
    most = _OUTLIER * sorted(values)[(len(values) - 1) // 2]
    return sum(min(value, most) for value in values) / len(values)


def _best_shape(runs: Sequence[Run], ratios: Array) -> int:
    """`runs` are sorted by place, and `ratios` (runs,) are their sizes over the typical size."""
    shapes = 1.0 - _SHAPES[:, :1] + _SHAPES[:, :1] * ratios ** _SHAPES[:, 1:]
    errors = np.log(np.array([run.run_s for run in runs]) / shapes)
    starts = [i for i, run in enumerate(runs) if i == 0 or run.place != runs[i - 1].place]
    counts = np.diff([*starts, len(runs)])
    errors -= np.repeat(np.add.reduceat(errors, starts, axis=1) / counts, counts, axis=1)
    return int(np.argmin(np.abs(errors).sum(axis=1) + _SHAPE_PENALTIES))


def fit(runs: Sequence[Run], before: WorkCurve) -> WorkCurve:
    """Declared work and speeds set the scale. With none, `before` does, so it does not drift."""
    runs = sorted(runs)
    sizes = np.array([run.size_bytes for run in runs])
    typical_bytes = max(float(np.median(sizes)), 1.0)
    part, exponent = _SHAPES[_best_shape(runs, sizes / typical_bytes)].tolist()
    shape = WorkCurve(typical_bytes, 1.0 - part, part, exponent)
    scales = [
        cycles / shape.cycles(run.size_bytes)
        for run in runs
        if (cycles := run.declared_cycles or run.run_s * run.declared_hz)
    ]
    scale = steady_mean(scales) if scales else before.cycles(typical_bytes)
    return WorkCurve(typical_bytes, scale * (1.0 - part), scale * part, exponent)
