"""How a claim is judged: by a paired interval over the seeds, once the learners have settled."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from offramp_controller.core.kernels.records import Array
from offramp_sim.comparison import Interval, interval
from offramp_trainer.papers.budgets import TASKS_PER_SLOT
from offramp_trainer.papers.lines import Line
from offramp_trainer.papers.plans import SETTINGS

HOLDS, FAILS, NOISE, UNSETTLED = "holds", "does not hold", "within noise", "not converged"

_STILL_GAINING = 1.0  # percent, from the third quarter of training to the last
_HORIZONS = 3  # values look one decision further with each copy to the target network
_LEAST_EPISODES = 40


def change(values: Array, baseline: Array) -> Interval:
    """The paired difference by seed, in percent of the baseline's mean."""
    mean, half_width = interval((values - baseline).tolist())
    scale = 100 / (abs(float(baseline.mean())) or 1.0)
    return Interval(scale * mean, scale * (half_width or 0.0))


def training_curve(line: Line) -> Array:
    """(seeds, episodes) of the reward as printed; empty for a line that does not learn."""
    return line.curve("printed_reward") if line.episodes else np.array(line.returns)


def late_gain(line: Line) -> Interval:
    *_, third, last = np.array_split(training_curve(line), 4, axis=1)
    return change(last.mean(axis=1), third.mean(axis=1))


def converged(name: str, line: Line) -> bool:
    if not line.updates:
        return True
    if training_curve(line).shape[1] < _LEAST_EPISODES:
        return False
    if settings := SETTINGS.get(name):
        horizon = (TASKS_PER_SLOT if settings.discount_per == "slot" else 1) / (
            1 - settings.discount
        )
        if line.updates / settings.target_every < _HORIZONS * horizon:
            return False
    return late_gain(line).mean < _STILL_GAINING


class Finding(NamedTuple):
    change: Interval
    verdict: str


def judged(found: Interval, direction: float, lines: Mapping[str, Line]) -> Finding:
    """`direction` has the sign of the claimed change, and `lines` are those compared."""
    if not all(converged(name, line) for name, line in lines.items()):
        return Finding(found, UNSETTLED)
    if abs(found.mean) <= (found.half_width or 0.0):
        return Finding(found, NOISE)
    return Finding(found, HOLDS if found.mean * direction > 0 else FAILS)
