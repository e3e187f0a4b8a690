"""Outputs that stay on the node for the later steps of a pipeline. It reads no clock.

The rules that it keeps:

- An output is found only by the key of its task, so only by the same terminal and incarnation.
- It goes when its time is up, or when it is released. None is evicted to make room for another.
- Together they take at most `MAX_KEPT_BYTES`, with each counted as no less than 4 KiB.
"""

import threading

from offramp.node.backlog import AttemptKey

MAX_KEPT_BYTES = 256 * 2**20
_MIN_BYTES = 4096


def _cost(output: bytes) -> int:
    return max(len(output), _MIN_BYTES)


class KeptOutputs:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._outputs: dict[AttemptKey, tuple[bytes, float]] = {}  # with the time when each goes
        self._bytes = 0

    def keep(self, key: AttemptKey, output: bytes, until_s: float, now_s: float) -> bool:
        """False: there is no room, or its time is up already."""
        with self._lock:
            self.release(key)
            if until_s <= now_s or self._bytes + _cost(output) > MAX_KEPT_BYTES:
                return False
            self._outputs[key] = output, until_s
            self._bytes += _cost(output)
            return True

    def get(self, key: AttemptKey, now_s: float) -> bytes | None:
        with self._lock:
            output, until_s = self._outputs.get(key, (None, now_s))
        return output if now_s < until_s else None

    def release(self, key: AttemptKey) -> None:
        with self._lock:
            if entry := self._outputs.pop(key, None):
                self._bytes -= _cost(entry[0])

    def expire(self, now_s: float) -> None:
        """Free the room of those whose time is up."""
        with self._lock:
            for key in [key for key, (_, until_s) in self._outputs.items() if until_s <= now_s]:
                self.release(key)
