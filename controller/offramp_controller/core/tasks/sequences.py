"""Tells a new report from one that was sent again, by its sender's sequence number."""

from offramp_controller.core import limits


class SeenSequences:
    def __init__(self) -> None:
        self._floor = 0  # every number up to this one has been seen
        self._above = 0  # bit n: the number floor + 1 + n has been seen

    def is_new(self, sequence: int) -> bool:
        if sequence == self._floor + 1 and not self._above:
            self._floor = sequence
            return True
        if (excess := sequence - self._floor - limits.REPORT_SPREAD) > 0:
            self._floor += excess
            self._above >>= min(excess, limits.REPORT_SPREAD)
        bit = sequence - self._floor - 1
        if bit < 0 or self._above >> bit & 1:
            return False
        self._above |= 1 << bit
        unbroken = (self._above ^ (self._above + 1)).bit_length() - 1
        self._floor += unbroken
        self._above >>= unbroken
        return True
