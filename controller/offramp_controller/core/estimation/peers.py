"""Draws a node's measured speed towards its peers', as far as chance explains their difference.

Where run times vary widely, a few dozen runs would make equal nodes look very unequal.
"""

import math
from typing import Final

from offramp_controller.core.estimation.host_speed import HostSpeed

_LEAST_VARIANCE: Final = 0.01  # between the logarithms of nodes' true speeds


class Peers:
    """The measured nodes of one service."""

    def __init__(self, speeds: list[HostSpeed]) -> None:
        runs = pace = squares = mean_log = chance_variance = variance = 0.0
        for speed in speeds:
            count = float(len(speed.recent))
            runs += count
            pace += count / speed.measured_hz
            squares += count * speed.spread * speed.spread
            mean_log += math.log(speed.measured_hz) / float(len(speeds))
        self._pace = pace / max(runs, 1.0)  # in seconds a cycle
        self._run_variance = squares / max(runs, 1.0)
        for speed in speeds:
            offset = math.log(speed.measured_hz) - mean_log
            variance += offset * offset / max(float(len(speeds)) - 1.0, 1.0)
            chance_variance += self._run_variance / float(len(speed.recent) * len(speeds))
        self._true_variance = max(variance - chance_variance, _LEAST_VARIANCE)

    def believed_hz(self, speed: HostSpeed) -> float:
        """0 for a node that has neither declared a speed nor run a task."""
        if not (speed.learned and self._pace):
            return speed.hz
        chance_variance = self._run_variance / float(len(speed.recent))
        weight = chance_variance / (chance_variance + self._true_variance)
        return speed.measured_hz * math.pow(self._pace * speed.measured_hz, -weight)
