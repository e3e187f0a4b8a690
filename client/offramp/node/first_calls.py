"""How long a service's first call in a worker may run on after its deadline.

A first call often loads a model or compiles code. Interrupted at its deadline each time, it would
start over for ever. So until a worker has finished a call of the service, its calls get a grace:

- 2 s to begin with, or `kill_after_s` if that is less.
- Each time that such a call is cut short, in any worker, the next level: 30 s, and then none.
- After a first call has finished, the lowest level that would have been enough for it.
- None at all if `kill_after_s` is 0.
"""

import bisect

_SHORT_GRACE_S, _LONG_GRACE_S = 2.0, 30.0


class FirstCalls:
    """Of one service, in all the workers."""

    def __init__(self, kill_after_s: float) -> None:
        long_s = _LONG_GRACE_S if kill_after_s else 0.0
        self._graces_s = (0.0, min(kill_after_s, _SHORT_GRACE_S), long_s)
        self.level = 1

    def grace_s(self, level: int) -> float:
        return self._graces_s[level] if level < len(self._graces_s) else 0.0

    def cut_short(self, level: int) -> None:
        self.level = max(self.level, level + 1)

    def finished(self, late_s: float) -> None:
        self.level = bisect.bisect_left(self._graces_s, min(late_s, _LONG_GRACE_S))
