"""How a claim is judged: by a paired interval over the seeds, once the learners have settled."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np

from offramp_controller.arrays import Array
from offramp_sim.evaluation.comparison import Interval, interval
from offramp_trainer.experiments.papers import bilevel_jobs
from offramp_trainer.experiments.papers.budgets import TASKS_PER_SLOT
from offramp_trainer.experiments.papers.plans import SETTINGS
from offramp_trainer.experiments.papers.series import Line

HOLDS, FAILS, NOISE, UNSETTLED = "holds", "does not hold", "within noise", "not converged"

_SETTLED = 2.0  # percent of change in cost, either way, from the third quarter to the last
_HORIZONS = 3  # of the discount, which the values must have had time to look through


def change(values: Array, baseline: Array) -> Interval:
    """The paired difference by seed, in percent of the baseline's mean."""
    mean, half_width = interval((values - baseline).tolist())
    scale = 100 / (abs(float(baseline.mean())) or 1.0)
    return Interval(scale * mean, scale * (half_width or 0.0))


def late_change(name: str, line: Line) -> Interval:
    """In the cost that a learner minimises, from the third quarter of its training to the last."""
    if line.validation:
        third, last = np.array_split(np.array(line.validation), 2, axis=1)
    else:
        costs = -line.curve("printed_reward") if name == "bilevel-paper" else line.curve("cost")
        *_, third, last = np.array_split(costs, 4, axis=1)
    return change(last.mean(axis=1), third.mean(axis=1))


def _horizons(name: str, updates: int) -> float:
    """Values look one decision further each time that the target network catches up."""
    if own := SETTINGS.get(name):
        decisions = TASKS_PER_SLOT if own.discount_per == "slot" else 1
        return updates / own.target_every * (1 - own.discount) / decisions
    settings = bilevel_jobs.LEARNERS[name][1]()
    return updates * settings.soft_update * (1 - settings.discount)


def convergence(name: str, line: Line) -> Literal["yes", "nearly", "no"]:
    """Yes if the whole interval of its late change is small, and nearly if only the mean is."""
    if not line.updates:
        return "yes"
    mean, half_width = late_change(name, line)
    if _horizons(name, line.updates) < _HORIZONS or abs(mean) >= _SETTLED:
        return "no"
    return "yes" if abs(mean) + (half_width or 0.0) < _SETTLED else "nearly"


class Finding(NamedTuple):
    change: Interval
    verdict: str
    baseline: str = ""


def verdict(found: Interval, claimed: float, lines: Mapping[str, Line]) -> str:
    """`claimed` is infinite for a claim that gives only a direction. `lines` are those compared.

    A claim holds if its direction does. It does not if the interval shows the other direction,
    or shows neither and rules out the claimed size. A learner that has only nearly converged may
    still be gaining slowly, so it refutes nothing.
    """
    half_width = found.half_width or 0.0
    states = {convergence(name, line) for name, line in lines.items()}
    if "no" in states:
        return UNSETTLED
    is_clear = abs(found.mean) > half_width
    if is_clear and found.mean * claimed > 0:
        return HOLDS
    if is_clear or (np.isfinite(claimed) and abs(found.mean - claimed) > half_width):
        return UNSETTLED if "nearly" in states else FAILS
    return NOISE
