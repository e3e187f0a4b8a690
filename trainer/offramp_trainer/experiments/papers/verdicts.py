"""How a claim is judged: by a paired interval over the seeds, once the learners converge."""

from typing import Literal, NamedTuple

import numpy as np

from offramp_controller.arrays import Array
from offramp_sim.evaluation.comparison import Interval, interval
from offramp_trainer.experiments.papers import bilevel_jobs
from offramp_trainer.experiments.papers.budgets import TASKS_PER_SLOT
from offramp_trainer.experiments.papers.plans import SETTINGS
from offramp_trainer.experiments.papers.series import Part, Series

HOLDS, FAILS, NOISE, NOT_CONVERGED = "holds", "does not hold", "within noise", "not converged"

_CONVERGED_PERCENT = 2.0  # the largest `late_change`, up or down, of a converged learner
_MIN_HORIZONS = 3  # see `_horizons`


def change(values: Array, baseline: Array) -> Interval:
    """The paired difference by seed, in percent of the baseline's mean."""
    return interval((values - baseline).tolist()).percent_of(float(baseline.mean()))


def late_change(name: str, series: Series) -> Interval:
    """The change in a learner's cost from the third quarter of its training to the last."""
    if series.validation:
        third, last = np.array_split(np.array(series.validation), 2, axis=1)
    else:
        costs = -series.curve("printed_reward") if name == "bilevel-paper" else series.curve("cost")
        *_, third, last = np.array_split(costs, 4, axis=1)
    return change(last.mean(axis=1), third.mean(axis=1))


def _horizons(name: str, updates: int) -> float:
    """How far rewards have propagated back, in discount horizons of 1 / (1 - discount) steps.

    They propagate one decision further with each update of the target network.
    """
    if own := SETTINGS.get(name):
        decisions = TASKS_PER_SLOT if own.discount_per == "slot" else 1
        return updates / own.target_every * (1 - own.discount) / decisions
    settings = bilevel_jobs.LEARNERS[name][1]()
    return updates * settings.soft_update * (1 - settings.discount)


def convergence(name: str, series: Series) -> Literal["yes", "nearly", "no"]:
    """Yes if the whole interval of its late change is small, and nearly if only the mean is."""
    if not series.updates:
        return "yes"
    mean, half_width = late_change(name, series)
    if _horizons(name, series.updates) < _MIN_HORIZONS or abs(mean) >= _CONVERGED_PERCENT:
        return "no"
    return "yes" if abs(mean) + (half_width or 0.0) < _CONVERGED_PERCENT else "nearly"


class Finding(NamedTuple):
    change: Interval
    verdict: str
    baseline: str = ""


def verdict(found: Interval, claimed: float, part: Part) -> str:
    """Judge a claim about the series in `part`. `claimed` is infinite if it is only a direction.

    A claim holds if its direction does. It does not if the interval shows the other direction,
    or shows neither and rules out the claimed size. A learner that has only nearly converged may
    still be gaining slowly, so it refutes nothing.
    """
    half_width = found.half_width or 0.0
    states = {convergence(name, series) for name, series in part.items()}
    if "no" in states:
        return NOT_CONVERGED
    is_significant = abs(found.mean) > half_width
    if is_significant and found.mean * claimed > 0:
        return HOLDS
    if is_significant or (np.isfinite(claimed) and abs(found.mean - claimed) > half_width):
        return NOT_CONVERGED if "nearly" in states else FAILS
    return NOISE
