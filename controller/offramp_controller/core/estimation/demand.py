"""Running estimates of the offered load, from nothing but the requests seen.

Time is counted in mean deadlines, so that the estimates mean the same at any speed.
"""

import math
from typing import Final

SLOW_MEMORY: Final = 10.0  # mean deadlines
QUICK_MEMORY: Final = 0.5
_MEAN_MEMORY: Final = 400.0  # values
_FIRST_REQUESTS: Final = 9
_OUTLIER: Final = 20.0  # times the usual deadline
_SIZE_OUTLIER: Final = 1000.0


def running_mean(mean: float, value: float, count: float) -> float:
    """The mean after the `count`th value. It is exact at first, and then forgets."""
    return mean + (value - mean) / min(count, _MEAN_MEMORY)


class Demand:
    """The rate of a stream of requests."""

    def __init__(self) -> None:
        self.count = 0.0
        self.clock_s = 0.0
        self.age = 0.0  # since the first request
        self.requests = 0.0  # their number, decayed slowly
        self.gap = 0.0  # the time between the last two requests,
        self.decay = 1.0  # and what a slowly decayed sum kept over that time

    def count_request(self, now_s: float, mean_deadline_s: float) -> None:
        self.gap = (now_s - self.clock_s) / mean_deadline_s if self.count else 0.0
        self.decay = math.exp(-self.gap / SLOW_MEMORY)
        self.count += 1.0
        self.clock_s = now_s
        self.age += self.gap
        self.requests = self.requests * self.decay + 1.0

    def per_deadline(self, decayed_sum: float) -> float:
        """A slowly decayed sum as a rate, allowing for how briefly it has been kept."""
        return decayed_sum / (SLOW_MEMORY * (1.0 - math.exp(-(self.age + 0.25) / SLOW_MEMORY)))


class SiteDemand(Demand):
    def __init__(self) -> None:
        super().__init__()
        self.mean_deadline_s = 0.0
        self.mean_size_bytes = 0.0
        self._first_deadlines_s: list[float] = []

    def observe(self, size_bytes: float, deadline_s: float, now_s: float) -> float:
        """Returns the deadline as it was counted. One with hours to spare counts for little."""
        if len(self._first_deadlines_s) < _FIRST_REQUESTS:
            # There is no mean to judge these by, so they are judged by one another.
            firsts = self._first_deadlines_s
            firsts.append(deadline_s)
            most_s = _OUTLIER * sorted(firsts)[(len(firsts) - 1) // 2]
            for index, first_s in enumerate(firsts):
                deadline_s = min(first_s, most_s)
                mean_s = self.mean_deadline_s if index else 0.0
                self.mean_deadline_s = running_mean(mean_s, deadline_s, float(index + 1))
        else:
            deadline_s = min(deadline_s, _OUTLIER * self.mean_deadline_s)
            size_bytes = min(size_bytes, _SIZE_OUTLIER * max(self.mean_size_bytes, 1.0))
            self.mean_deadline_s = running_mean(self.mean_deadline_s, deadline_s, self.count + 1.0)
        self.mean_size_bytes = running_mean(self.mean_size_bytes, size_bytes, self.count + 1.0)
        self.count_request(now_s, self.mean_deadline_s)
        return deadline_s


class NodeDemand(Demand):
    """Of the requests that one node would take if it had room."""

    def __init__(self) -> None:
        super().__init__()
        self.load = 0.0  # offered work over the capacity that could take it, decayed slowly
        self.burst = 0.0  # the same, decayed quickly
        self.peer_backlog = 0.0  # of the other nodes that could take them
        # Running means:
        self.task_s = 0.0
        self.upload_s = 0.0
        self.energy_ratio = 0.0
        self.scarcity = 0.0  # 1 over the number of nodes that could take a request
        self.local_cost = 0.0
