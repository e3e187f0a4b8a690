"""Estimates the round trip and the rate of a terminal's link to each agent, from recent calls.

The round trip is the lower quartile of the calls that carried next to nothing, since some will
have queued behind a payload. The rate is the median of the other calls' bytes, both ways, over
their time beyond a round trip. A rate that only small calls show is not used for a large task.
"""

import math
import statistics
from collections import OrderedDict, deque
from typing import NamedTuple

_MAX_NODES = 64  # the most recently used are kept
_MAX_TRANSFERS = 9  # of each size
_FORGET_S = 30.0  # so that a link that was slow is tried again
_SMALL_BYTES, _BULK_BYTES = 2048, 16_384  # from these sizes up


class Uplink(NamedTuple):
    """None: it is not known."""

    bits_per_s: float | None = None
    round_trip_s: float | None = None

    def overall_bits_per_s(self, size_bytes: float) -> float | None:
        """The rate that a payload of this size would get, the round trip included."""
        if size_bytes < 1.0 or not (self.bits_per_s or size_bytes < _BULK_BYTES):
            return None
        sending_s = 8.0 * size_bytes / self.bits_per_s if self.bits_per_s else 0.0
        took_s = sending_s + (self.round_trip_s or 0.0)
        return 8.0 * size_bytes / took_s if took_s else None


class _Transfer(NamedTuple):
    at_s: float
    size_bytes: float
    took_s: float


class _History:
    def __init__(self) -> None:
        self.tiny: deque[_Transfer] = deque(maxlen=_MAX_TRANSFERS)
        self.small: deque[_Transfer] = deque(maxlen=_MAX_TRANSFERS)
        self.bulk: deque[_Transfer] = deque(maxlen=_MAX_TRANSFERS)
        # Every request lists every link, so each is worked out only when its transfers change.
        self._for_small = self._for_bulk = Uplink()
        self.stale_s = -math.inf

    def uplink(self, size_bytes: float, now_s: float) -> Uplink:
        if now_s > self.stale_s:
            self._estimate(now_s)
        return self._for_small if size_bytes < _BULK_BYTES else self._for_bulk

    def _estimate(self, now_s: float) -> None:
        self.stale_s = math.inf
        for transfers in self.tiny, self.small, self.bulk:
            while transfers and transfers[0].at_s + _FORGET_S < now_s:
                transfers.popleft()
            if transfers:
                self.stale_s = min(self.stale_s, transfers[0].at_s + _FORGET_S)
        times_s = sorted([each.took_s for each in self.tiny])
        round_trip_s = times_s[(len(times_s) - 1) // 4] if times_s else None
        self._for_bulk = _uplink(self.bulk, round_trip_s)
        self._for_small = self._for_bulk if self.bulk else _uplink(self.small, round_trip_s)


def _uplink(transfers: deque[_Transfer], round_trip_s: float | None) -> Uplink:
    rates = [
        8.0 * each.size_bytes / max(each.took_s - (round_trip_s or 0.0), 0.1 * each.took_s)
        for each in transfers
    ]
    return Uplink(statistics.median_high(rates) if rates else None, round_trip_s)


class UplinkEstimator:
    def __init__(self) -> None:
        self._by_node: OrderedDict[str, _History] = OrderedDict()

    def record(self, node: str, size_bytes: float, took_s: float, now_s: float) -> None:
        """`size_bytes` went both ways together. `took_s` leaves out the time on the node."""
        if (history := self._by_node.get(node)) is None:
            history = self._by_node[node] = _History()
        self._by_node.move_to_end(node)
        transfers = history.tiny if size_bytes < _SMALL_BYTES else history.small
        transfer = _Transfer(now_s, size_bytes, max(took_s, 1e-6))
        (transfers if size_bytes < _BULK_BYTES else history.bulk).append(transfer)
        history.stale_s = -math.inf
        if len(self._by_node) > _MAX_NODES:
            self._by_node.popitem(last=False)

    def forget(self, node: str) -> None:
        self._by_node.pop(node, None)

    def round_trip_s(self, node: str, now_s: float) -> float | None:
        history = self._by_node.get(node)
        return history.uplink(0.0, now_s).round_trip_s if history else None

    def by_node(self, size_bytes: float, now_s: float) -> dict[str, Uplink]:
        """The links that anything is known of, for a task that moves so many bytes."""
        links = ((node, each.uplink(size_bytes, now_s)) for node, each in self._by_node.items())
        return {node: link for node, link in links if any(link)}
