"""What the controller has counted since it started."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass, field

import numpy as np

from offramp.words import MASK_REASONS, OUTCOMES
from offramp_controller.arrays import Array

UNREPORTED = "unreported"
OUTCOME_WORDS = (*OUTCOMES.values(), UNREPORTED)
OTHER_SERVICE = "(other)"  # every service that no node has offered
DELAY_BOUNDS_S = tuple(
    float(f"{step}e{power}") for power in range(-3, 2) for step in (1, 1.5, 2, 3, 5, 7)
)


class Histogram:
    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self.counts[bisect_left(self.bounds, value)] += times
        self.total += value * times


@dataclass
class Totals:
    outcomes: Counter[tuple[str, str]] = field(default_factory=Counter)  # by outcome and service
    decisions: Counter[int] = field(default_factory=Counter)  # by placement
    masks: Array = field(default_factory=lambda: np.zeros(max(MASK_REASONS) + 1, np.int64))
    delays_s: Histogram = field(default_factory=lambda: Histogram(DELAY_BOUNDS_S))
    energy_j: float = 0.0
    fallbacks: int = 0
    open_tasks: int = 0
    load_cv_sum: float = 0.0
    load_cv_samples: int = 0

    def keep_services(self, services: Container[str]) -> None:
        """Move the counts of any other service to OTHER_SERVICE."""
        for outcome, service in list(self.outcomes):
            if service not in services and service != OTHER_SERVICE:
                self.outcomes[outcome, OTHER_SERVICE] += self.outcomes.pop((outcome, service))

    def by_outcome(self) -> dict[str, int]:
        counts = dict.fromkeys(OUTCOME_WORDS, 0)
        for (outcome, _), count in self.outcomes.items():
            counts[outcome] += count
        return counts
