"""Finds how many requests a server runs at once, by trying more and fewer. No I/O, no clock.

A server with no slot to spare takes twice as long over twice as many requests, whether it queues
them or shares its time; one with slots to spare takes no longer. A trial draws the line halfway:
k times as many at once is better if they take under the square root of k times as long.

The rules that it keeps:

- A trial starts only while the server is often full.
- A request is compared only with those of its service and about its size. A failure is slower
  than any answer.
- A trial ends on clear evidence, or after a bounded count of requests. Then it changes nothing,
  unless it doubled or halved the number and the evidence leans its way.
- A trial of more ends as soon as requests fail more often than before, as past a server's limit.
- Each round of trials that changes nothing is followed by a longer rest.
"""

import math
from collections import deque
from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

from offramp_controller.core import limits
from offramp_controller.gateway.discovery.rank_comparison import Time, how_much_longer

_CLEAR, _LEANING = 2.0, 0.5  # standard deviations
_FAILURES = 3  # beyond three times the usual share, that end a trial
_FULL_SHARE = 0.15  # of the time
_FEWEST, _MOST = 5, 64  # requests that a trial is compared with
_LONGEST_TRIAL = 512  # requests, and four a slot, where the load is too light to settle it
_FIRST_REST, _LONGEST_REST = 64, 2048  # requests
_SLOWER, _CLEARLY_SLOWER = 1.3, 3.0  # the factor and the evidence that cut a rest short


class Request(NamedTuple):
    kind: tuple[str, int]
    sent_s: float
    at_once: int  # as it was sent, itself included
    request_seconds: float  # the server's total until then


class _Sample(NamedTuple):
    time: Time
    # How many ran at once: as it was sent, which is what delays it in a queue, and on average,
    # which is what slows it where time is shared. These are the less and the greater of the two.
    least: float
    most: float


def _times_at(level: int, other: int, samples: Iterable[_Sample]) -> list[Time]:
    """Of the requests that ran with about `level` at once, and not nearer to `other`."""
    spread = 0.45 * abs(level - other)
    return [s.time for s in samples if level - spread <= s.least and s.most <= level + spread]


class SlotFinder:
    def __init__(self, found: int = 1) -> None:
        self.found = found
        self.slots = found  # to use now; during a trial, the number that is being tried
        self._running: dict[int, Request] = {}  # by identity
        self._clock_s = self._request_seconds = 0.0
        self._watched_s = self._full_s = 0.0
        self._samples: deque[_Sample] = deque(maxlen=4 * _MOST)
        self._to_try = self._more() + self._fewer()
        self._needed = _FEWEST
        self._baseline: list[Time] = []  # at `found`, from before the trial
        self._ended = 0  # requests during this trial,
        self._tried = self._failed = 0  # and those of them that put it to the test
        self._skip = 0  # requests to end before the next look at the evidence
        self._rest, self._next_rest = 0, _FIRST_REST

    def sent(self, service: str, size_bytes: int, now_s: float) -> Request:
        self._advance(now_s)
        kind = service, size_bytes.bit_length() // 2
        at_once = min(len(self._running) + 1, self.slots)  # one more is sent just ahead of a slot
        request = Request(kind, now_s, at_once, self._request_seconds)
        self._running[id(request)] = request
        return request

    def ended(self, request: Request, ok: bool, now_s: float) -> None:
        self._advance(now_s)
        del self._running[id(request)]
        self._samples.append(self._sample(request, ended=True, ok=ok))
        self._ended += 1
        if self.slots < self.found or request.at_once > self.found:
            self._tried += 1
            self._failed += not ok
        if not ok and self._trial_fails():
            self._reject()
            self._samples.clear()
        elif self._skip:
            self._skip -= 1
        elif self.slots != self.found:
            self._judge_trial()
        elif self._rest:
            self._keep_resting()
        else:
            self._start_trial()

    def _advance(self, now_s: float) -> None:
        passed_s = now_s - self._clock_s if self._running or self._samples else 0.0
        self._clock_s = now_s
        self._request_seconds += passed_s * len(self._running)
        self._watched_s += passed_s
        self._full_s += passed_s * (len(self._running) >= self.found)

    def _sample(self, request: Request, ended: bool, ok: bool = True) -> _Sample:
        seconds, levels = self._clock_s - request.sent_s, [float(request.at_once)]
        if seconds > 0:
            levels.append((self._request_seconds - request.request_seconds) / seconds)
        time = Time(request.kind, seconds if ok else math.inf, ended)
        return _Sample(time, min(levels), max(levels))

    def _step(self) -> int:
        return max(self.found // 4, 1)

    def _more(self) -> list[int]:
        levels = {2 * self.found, (3 * self.found + 1) // 2, self.found + self._step()}
        return sorted((level for level in levels if level <= limits.CORES), reverse=True)

    def _fewer(self) -> list[int]:
        return sorted({self.found // 2, self.found - self._step()} - {0})

    def _start_trial(self) -> None:
        baseline = _times_at(self.found, self._to_try[0], self._samples)[-_MOST:]
        if len(baseline) < self._needed:
            self._skip = min(self._needed - len(baseline) - 1 + len(self._samples) // 32, _MOST)
            return
        if self._full_s >= _FULL_SHARE * self._watched_s:
            self.slots, self._baseline = self._to_try[0], baseline
            self._ended = self._tried = self._failed = 0
            self._samples.clear()
        else:
            self._skip = 2 * _FEWEST
        self._watched_s = self._full_s = 0.0

    def _trial_fails(self) -> bool:
        if self.slots <= self.found:
            return False
        usual = sum(time.seconds == math.inf for time in self._baseline) / len(self._baseline)
        return self._failed >= _FAILURES + 3 * usual * self._tried

    def _judge_trial(self) -> None:
        running = (self._sample(request, ended=False) for request in self._running.values())
        samples = list(chain(self._samples, running))
        trial = _times_at(self.slots, self.found, samples)
        # Under a light load a trial can stay open for long, and then has a fresher baseline.
        baseline = (self._baseline + _times_at(self.found, self.slots, self._samples))[-_MOST:]
        worse = how_much_longer(trial, baseline, math.sqrt(self.slots / self.found))
        if worse <= -_CLEAR:
            self._accept()
        elif worse >= _CLEAR:
            self._reject()
        elif self._ended > _LONGEST_TRIAL + 4 * self.slots:
            self.slots, self._watched_s, self._full_s = self.found, 0.0, 0.0
        elif self._tried < 2 * len(baseline) + self.slots:
            self._skip = len(samples) // 16
        elif len(baseline) < _MOST:
            self.slots, self._needed = self.found, min(2 * len(baseline), _MOST)
        elif worse <= -_LEANING and self.slots in (2 * self.found, self.found // 2):
            self._accept()
        else:
            self._reject()

    def _accept(self) -> None:
        grew, self.found = self.slots > self.found, self.slots
        self._to_try = self._more() + self._fewer() if grew else self._fewer() + self._more()
        self._needed, self._next_rest = _FEWEST, _FIRST_REST

    def _reject(self) -> None:
        self.slots = self.found
        del self._to_try[0]
        if not self._to_try:
            self._to_try = self._more() + self._fewer()
            self._rest, self._next_rest = self._next_rest, min(4 * self._next_rest, _LONGEST_REST)

    def _keep_resting(self) -> None:
        """If requests take longer than they did, the server may have lost slots."""
        self._skip = _FIRST_REST // 4 - 1
        self._rest -= _FIRST_REST // 4
        if self.found > 1:
            times = _times_at(self.found, self.found // 2, self._samples)
            new, old = times[-_MOST // 2 :], times[-2 * _MOST : -_MOST // 2]
            if how_much_longer(new, old, _SLOWER) >= _CLEARLY_SLOWER:
                self._to_try, self._rest = self._fewer() + self._more(), 0
                self._needed, self._skip = _FEWEST, 0
                self._samples.clear()
