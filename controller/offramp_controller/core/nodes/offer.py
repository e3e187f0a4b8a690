"""One service on one node: how fast it runs there, and how well it has gone lately."""

from typing import Final

from offramp_controller.core.estimation.host_speed import HostSpeed
from offramp_controller.core.nodes.health import Health

_MARGIN_STEP: Final = 0.05
_MOST_MARGIN: Final = 1.0
_TOLERATED_MISSES: Final = 0.03  # beyond those predicted
_MARGIN_MEMORY: Final = 200.0  # tasks


class Offer:
    def __init__(self) -> None:
        self.health = Health()
        # The part by which waits are taken to be longer than predicted. It grows while admitted
        # tasks miss more often than predicted, which covers all that the prediction leaves out.
        self.margin = 0.0
        # For tasks that declare their work, and for the others:
        self._declared_speed, self._undeclared_speed = HostSpeed(0.0), HostSpeed(0.0)
        self._declared_factor = self._undeclared_factor = 1.0
        self.stated_factor = 0.0  # the work factor by the node's declared speeds, if it has any

    def speed(self, work_declared: bool) -> HostSpeed:
        return self._declared_speed if work_declared else self._undeclared_speed

    def work_factor(self, work_declared: bool) -> float:
        """The node's own cycles for one cycle of a task's work."""
        return self._declared_factor if work_declared else self._undeclared_factor

    def correction(self, work_declared: bool) -> float:
        """How many times as long its tasks take as its declared speed says."""
        return self.work_factor(work_declared) / self.stated_factor if self.stated_factor else 1.0

    def set_speed(self, work_declared: bool, speed: HostSpeed, work_factor: float) -> None:
        if work_declared:
            self._declared_speed, self._declared_factor = speed, work_factor
        else:
            self._undeclared_speed, self._undeclared_factor = speed, work_factor

    def calibrate(self, chance: float, wait_share: float, on_time: bool) -> None:
        """An admitted task had this chance, and was to wait this share of its deadline."""
        surprise = chance - (1.0 if on_time else 0.0) - _TOLERATED_MISSES
        margin = self.margin * (1.0 - 1.0 / _MARGIN_MEMORY) + _MARGIN_STEP * wait_share * surprise
        self.margin = min(max(margin, 0.0), _MOST_MARGIN)
