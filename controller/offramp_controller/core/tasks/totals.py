"""What the controller has counted since it started."""

from bisect import bisect_left
from collections.abc import Container
from typing import Final

from librt.vecs import vec
from mypy_extensions import i64

from offramp_controller.core.enums import MaskReason, Outcome, Placement

UNREPORTED: Final = "unreported"
OUTCOME_WORDS: Final = [outcome.name.lower() if outcome else UNREPORTED for outcome in Outcome]
OTHER_SERVICE: Final = "(other)"  # every service that no node has offered
DELAY_BOUNDS_S: Final = [
    float(f"{step}e{power}") for power in range(-3, 2) for step in (1, 1.5, 2, 3, 5, 7)
]


def add_to(counts: vec[i64], index: int, count: int) -> None:
    counts[index] = counts[index] + count  # mypyc would box the vec for `+=`


class Histogram:
    def __init__(self, bounds: list[float]) -> None:
        self.bounds = bounds
        self.counts = vec[i64]([0] * (len(bounds) + 1))
        self.total = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        add_to(self.counts, bisect_left(self.bounds, value), times)
        self.total += value * times


class Totals:
    def __init__(self) -> None:
        # By service, then by Outcome. A task whose outcome is UNSPECIFIED was never reported.
        self.outcomes: dict[str, list[int]] = {}
        self._forgotten = [0] * len(OUTCOME_WORDS)  # of the services that are gone
        self._services: Container[str] | None = None
        self.decisions = vec[i64]([0] * len(Placement))
        self.masks = vec[i64]([0] * len(MaskReason))
        self.refusals = vec[i64]([0] * len(MaskReason))
        self.delays_s = Histogram(DELAY_BOUNDS_S)
        self.energy_j = 0.0
        self.overruled = 0  # decisions for which the policy failed, or chose against the mask
        self.open_tasks = 0
        self.load_cv_sum = 0.0
        self.load_cv_samples = 0

    def count(self, service: str, outcome: int, tasks: int) -> None:
        if (counts := self.outcomes.get(service)) is None:
            if self._services is not None and service not in self._services:
                service = OTHER_SERVICE  # the task has outlasted its own
            counts = self.outcomes.setdefault(service, [0] * len(OUTCOME_WORDS))
        counts[outcome] = counts[outcome] + tasks

    def keep_services(self, services: Container[str]) -> None:
        """Any other's counts stay only in `by_outcome`: under another label they would look new.

        `services` is the site's own collection, which goes on changing.
        """
        self._services = services
        for service in list(self.outcomes):
            if service not in services and service != OTHER_SERVICE:
                for outcome, tasks in enumerate(self.outcomes.pop(service)):
                    self._forgotten[outcome] = self._forgotten[outcome] + tasks

    def by_outcome(self) -> dict[str, int]:
        return {
            word: sum([counts[outcome] for counts in [self._forgotten, *self.outcomes.values()]])
            for outcome, word in enumerate(OUTCOME_WORDS)
        }
