"""How a claim is judged: by a paired interval over the seeds, unless training still moves it."""

import math
from typing import NamedTuple

from offramp_controller.arrays import Array
from offramp_sim.evaluation.comparison import Interval, interval
from offramp_trainer.experiments.papers import bilevel_jobs
from offramp_trainer.experiments.papers.budgets import TASKS_PER_SLOT
from offramp_trainer.experiments.papers.plans import SETTINGS
from offramp_trainer.experiments.papers.series import Series

HOLDS, FAILS, NOISE, NOT_CONVERGED = "holds", "does not hold", "within noise", "not converged"
RULE = (
    "A claim holds if the interval of its change lies on the claimed side of 0, whatever the size. "
    "It is within noise if the interval includes both 0 and the claimed change, and otherwise it "
    "does not hold. The trend is how far the change moved in the last quarter of training. A claim "
    "is not converged if the trend's interval excludes 0 and, at that pace, training for twice as "
    "long would give another verdict; or if a learner has had too few updates to look three "
    "discount horizons ahead."
)

_MIN_HORIZONS = 3
_QUARTERS = 4


class Finding(NamedTuple):
    change: Interval  # in percent of the baseline
    trend: Interval  # in percentage points
    verdict: str
    baseline: str = ""


def changes(values: Array, baseline: Array) -> Array:
    """The difference for each seed, in percent of the baseline's mean."""
    percent: Array = 100 * (values - baseline) / (abs(float(baseline.mean())) or 1.0)
    return percent


def is_undertrained(name: str, series: Series) -> bool:
    """Rewards propagate one decision further back with each update of the target network."""
    if not series.updates:
        return False
    if own := SETTINGS.get(name):
        decisions = TASKS_PER_SLOT if own.discount_per == "slot" else 1
        return series.updates / own.target_every * (1 - own.discount) / decisions < _MIN_HORIZONS
    settings = bilevel_jobs.LEARNERS[name][1]()
    return series.updates * settings.soft_update * (1 - settings.discount) < _MIN_HORIZONS


def _verdict(change: Interval, claimed: float) -> str:
    if change.excludes(0.0):
        return HOLDS if change.mean * claimed > 0 else FAILS
    return FAILS if math.isfinite(claimed) and change.excludes(claimed) else NOISE


def judge(last: Array, earlier: Array, claimed: float, undertrained: bool) -> Finding:
    """By RULE, from the `changes` at the end of training and a quarter before it.

    `claimed` is infinite if it is only a direction.
    """
    change, trend = interval(last.tolist()), interval((last - earlier).tolist())
    verdict = _verdict(change, claimed)
    projected = change._replace(mean=change.mean + _QUARTERS * trend.mean)
    if undertrained or (trend.excludes(0.0) and _verdict(projected, claimed) != verdict):
        verdict = NOT_CONVERGED
    return Finding(change, trend, verdict)
