"""Keeps a daemon that gets too many calls working on those that it can answer in time.

The rules that it keeps:

- Terminals' calls queue for their turn before they ask for the daemon's lock. So a heartbeat or an
  operator's call waits for one of them, however long that queue is.
- A call is refused as it arrives if its timeout is too short for the expected wait.
- A call whose caller has gone by its turn is dropped, and changes nothing.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

import grpc

from offramp.errors import OfframpError

SHED_REASONS = ("expired", "late", "full")

_HEADROOM = 2.0  # a call needs so many times the expected wait, which omits its turn and reply,
_DEVIATIONS = 4.0  # and so many deviations, since a busy host holds the daemon up at random
_NEWEST_WEIGHT = 0.1  # in the running means
_LONGEST_READ_S = 0.02  # any more is the caller's own slow upload
_BUSY_S = 0.1  # after so long without a read, earlier reads say nothing of the next

_accepted_s = threading.local()
_call: ContextVar[grpc.ServicerContext | None] = ContextVar("call", default=None)


class Expired(OfframpError):
    """The caller has cancelled, or its timeout has passed."""


class CallQueue:
    """Entering it waits for a turn. It learns how long that takes, and counts the calls shed."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self.shed = dict.fromkeys(SHED_REASONS, 0)
        self._clock = clock
        self._counting, self._turn = threading.Lock(), threading.Lock()
        self._joined_s: deque[float] = deque()  # appending and popping are atomic
        self._turn_s = 0.0  # the mean length of a turn
        self._read_s = 0.0  # the mean time that gRPC takes to read a call once it has accepted it
        self._deviation_s = 0.0  # the mean distance from that mean
        self._latest_read_s = self._ended_s = clock()  # the latest read, and the latest turn

    def __len__(self) -> int:
        return len(self._joined_s)

    def join(self) -> None:
        self._joined_s.append(self._clock())
        self._turn.acquire()

    def leave(self, *_: object) -> None:
        began_s, self._ended_s = max(self._joined_s.popleft(), self._ended_s), self._clock()
        self._turn_s += _NEWEST_WEIGHT * (self._ended_s - began_s - self._turn_s)
        self._turn.release()

    __enter__, __exit__ = join, leave

    def count(self, reason: str) -> None:
        with self._counting:
            self.shed[reason] += 1

    def has_time(self, left_s: float) -> bool:
        """Whether a call that arrives now can expect its answer within so long."""
        needed_s = _HEADROOM * len(self._joined_s) * self._turn_s
        if self._clock() < self._latest_read_s + _BUSY_S:
            needed_s += _HEADROOM * self._read_s + _DEVIATIONS * self._deviation_s
        return left_s > needed_s

    def serve(self, context: grpc.ServicerContext) -> None:
        """This thread, which is a RefusingPool's, has read a call's request."""
        _call.set(context)  # gRPC gives each call variables of its own
        self._latest_read_s = self._clock()
        error_s = min(time.perf_counter() - _accepted_s.value, _LONGEST_READ_S) - self._read_s
        self._read_s += _NEWEST_WEIGHT * error_s
        self._deviation_s += _NEWEST_WEIGHT * (abs(error_s) - self._deviation_s)

    def check_caller(self) -> None:
        """Raises Expired if nobody waits for the answer to the call that this thread serves."""
        context = _call.get()
        if context is not None and not (context.time_remaining() and context.is_active()):
            self.count("expired")
            raise Expired("the call expired while it waited for the daemon")


class RefusingPool(ThreadPoolExecutor):
    """Runs gRPC's unary calls, but for those that `refusal` objects to, given the seconds left.

    A refusal by a handler costs about half as much as a decision, which at twice the daemon's
    capacity leaves no time to decide. So this refuses before the call has a thread or is read.
    grpcio has no public way to do that: an interceptor is not told the deadline. If its internals
    change, calls are only no longer refused here.
    """

    def __init__(self, threads: int, name: str, refusal: Callable[[float], str]) -> None:
        super().__init__(threads, name)
        self._refusal = refusal
        self._refused: Future[Any] = Future()
        self._refused.set_result(None)

    def submit(self, run: Callable[..., Any], /, *arguments: Any, **_: Any) -> Future[Any]:
        try:
            event = arguments[1]
            if problem := self._refusal(event.call_details.deadline - time.time()):
                event.call.cancel(grpc.StatusCode.RESOURCE_EXHAUSTED.value[0], problem)
                return self._refused
        except (AttributeError, IndexError, TypeError):
            pass
        return super().submit(self._run, time.perf_counter(), run, arguments)

    @staticmethod
    def _run(accepted_s: float, run: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        _accepted_s.value = accepted_s
        run(*arguments)
