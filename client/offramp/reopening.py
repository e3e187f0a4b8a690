"""A gRPC channel that follows its host name through outages and moves.

gRPC looks a name up again after 30 s at the soonest, or after a backoff of up to two minutes once
lookups fail, and no option shortens that backoff. A new channel looks it up at once. So while calls
find their server unavailable, a new channel is tried each second, and takes over if it reaches it.
"""

import math
import threading
import time
from collections.abc import Callable
from typing import Any

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

_TRY_EVERY_S = 1.0
_TRY_FOR_S = 3.0
_UNREACHED = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)


class _Reopener(grpc.UnaryUnaryClientInterceptor):
    """Stands in for the current channel, and intercepts its calls to see how they end."""

    def __init__(self, open_new: Callable[[], grpc.Channel]) -> None:
        self._open_new = open_new
        self._current = open_new()
        self._lock = threading.Lock()
        self._next_try_s = 0.0
        self._closed = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._current, name)

    def intercept_unary_unary(self, continuation: Any, details: Any, request: Any) -> Any:
        call = continuation(details, request)
        call.add_done_callback(self._ended)
        return call

    def _ended(self, call: grpc.Call) -> None:
        if call.code() != grpc.StatusCode.UNAVAILABLE:
            return
        with self._lock:
            if self._closed or time.monotonic() < self._next_try_s:
                return
            self._next_try_s = math.inf
        new = self._open_new()
        check = HealthStub(new).Check.future(HealthCheckRequest(), timeout=_TRY_FOR_S)
        check.add_done_callback(lambda _: self._tried(new, check.code() not in _UNREACHED))

    def _tried(self, new: grpc.Channel, answered: bool) -> None:
        """The channel that is let go closes once its calls have ended."""
        with self._lock:
            self._next_try_s = time.monotonic() + _TRY_EVERY_S
            if answered and not self._closed:
                self._current = new

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self._current.close()


def reopening(open_new: Callable[[], grpc.Channel]) -> grpc.Channel:
    reopener: Any = _Reopener(open_new)
    return grpc.intercept_channel(reopener, reopener)
