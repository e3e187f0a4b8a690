"""Sets a service on a node aside when tasks keep failing there, and tries it again by the clock.

The rules that it keeps:

- Failures count for everyone only if the node itself owns to them, or they come from several
  terminals. Otherwise the fault may be in one terminal's link, so only that terminal avoids it.
- After a time aside, one task at a time is let through. Each that fails doubles the time.
- A task that was sent before that time had passed does not count again.
"""

import math
from typing import Final

_FAILURES: Final = 3  # in a row
_FIRST_ASIDE_S: Final = 1.0  # or two deadlines, if that is shorter
_LONGEST_ASIDE_S: Final = 60.0
_TERMINALS: Final = 256  # whose failures are remembered


class _Breaker:
    def __init__(self) -> None:
        self.failures = 0
        self.trips = 0
        self.retry_s = self.until_s = -math.inf  # the second also covers a task that tries it

    def trip(self, deadline_s: float, now_s: float) -> None:
        span_s = min(_FIRST_ASIDE_S, 2.0 * deadline_s) * float(1 << min(self.trips, 30))
        self.retry_s = self.until_s = now_s + min(span_s, _LONGEST_ASIDE_S)
        self.trips += 1

    def let_through(self, deadline_s: float, now_s: float) -> None:
        if self.trips and now_s >= self.until_s:
            self.until_s = now_s + min(deadline_s, _LONGEST_ASIDE_S)


class Health:
    def __init__(self) -> None:
        self.succeeded_s = -math.inf  # when a task last did
        self._shared: _Breaker | None = None  # None: no failure since the last success
        self._first_terminal = ""  # to fail since then
        self._is_shared = False  # the fault is not in that terminal's link
        self._by_terminal: dict[str, _Breaker] = {}

    def is_set_aside_for_all(self, now_s: float) -> bool:
        return self._shared is not None and now_s < self._shared.until_s

    def is_set_aside_for_any(self, now_s: float) -> bool:
        """Whether it is set aside for some terminal, and has served no other since."""
        if self._shared is None or self._shared.failures < _FAILURES:
            return False
        return any(self.is_set_aside_for(terminal, now_s) for terminal in self._by_terminal)

    def is_set_aside_for(self, terminal: str, now_s: float) -> bool:
        if not self._by_terminal:
            return False
        own = self._by_terminal.get(terminal)
        return self.is_set_aside_for_all(now_s) or (own is not None and now_s < own.until_s)

    def sent(self, terminal: str, deadline_s: float, now_s: float) -> None:
        if self._by_terminal:
            for breaker in (self._shared, self._by_terminal.get(terminal)):
                if breaker is not None:
                    breaker.let_through(deadline_s, now_s)

    def succeeded(self, terminal: str, now_s: float) -> None:
        """`terminal` is empty if the task is not known to have reached its terminal."""
        self.succeeded_s, self._shared = now_s, None
        if self._by_terminal:
            self._by_terminal.pop(terminal, None)

    def failed(
        self, terminal: str, by_node: bool, sent_s: float, deadline_s: float, now_s: float
    ) -> None:
        if (shared := self._shared) is None:
            shared = self._shared = _Breaker()
            self._first_terminal, self._is_shared = terminal, False
        self._is_shared = self._is_shared or by_node or terminal != self._first_terminal
        own = self._by_terminal.setdefault(terminal, _Breaker())
        if len(self._by_terminal) > _TERMINALS:
            del self._by_terminal[next(iter(self._by_terminal))]
        for breaker in (shared, own):
            if sent_s >= breaker.retry_s:
                breaker.failures += 1
                if breaker.failures >= _FAILURES and (breaker is own or self._is_shared):
                    breaker.trip(deadline_s, now_s)
