"""Estimates a terminal's uplink rate to each node from its recent transfers."""

import statistics
from collections import OrderedDict, deque
from typing import NamedTuple

_MAX_NODES = 64  # the most recently used are kept
_MAX_TRANSFERS = 9
_FORGET_S = 30.0  # so that a link that was slow is tried again
_BULK_BYTES = 16_384  # a smaller transfer measures the link's latency, not its rate


class _Transfer(NamedTuple):
    at_s: float
    size_bytes: float
    took_s: float


class UplinkEstimator:
    def __init__(self) -> None:
        self._by_node: OrderedDict[str, tuple[deque[_Transfer], deque[_Transfer]]] = OrderedDict()

    def record(self, node: str, size_bytes: float, took_s: float, now_s: float) -> None:
        """`took_s` is the call's duration, less the time that the node held the task."""
        if node not in self._by_node:
            self._by_node[node] = deque(maxlen=_MAX_TRANSFERS), deque(maxlen=_MAX_TRANSFERS)
        self._by_node.move_to_end(node)
        small, bulk = self._by_node[node]
        transfer = _Transfer(now_s, size_bytes, max(took_s, 1e-6))
        (bulk if size_bytes >= _BULK_BYTES else small).append(transfer)
        if len(self._by_node) > _MAX_NODES:
            self._by_node.popitem(last=False)

    def rates_bits_per_s(self, size_bytes: float, now_s: float) -> dict[str, float]:
        """By node, the rate that a payload of this size would get, its latency included."""
        rates = {}
        for node, (small, bulk) in self._by_node.items():
            for transfers in (small, bulk):
                while transfers and transfers[0].at_s < now_s - _FORGET_S:
                    transfers.popleft()
            took_s = statistics.median_low(t.took_s for t in small) if small else 0.0
            if bulk:
                s_per_byte = (max(t.took_s - took_s, 0.1 * t.took_s) / t.size_bytes for t in bulk)
                took_s += size_bytes * statistics.median_low(s_per_byte)
            if size_bytes >= 1.0 and (bulk or (small and size_bytes < _BULK_BYTES)):
                rates[node] = 8.0 * size_bytes / took_s
        return rates
