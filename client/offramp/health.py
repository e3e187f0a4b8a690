"""gRPC's health service, with a bound on what its watchers can make a server hold."""

import threading
from typing import Any

import grpc
from grpc_health.v1 import health

WATCHERS = 1024


class Health(health.HealthServicer):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self._places = threading.Semaphore(WATCHERS)

    def Watch(self, request: Any, context: Any, send_response_callback: Any = None) -> Any:
        if not self.Check(request, context).status:  # or its name would be kept for ever
            context.abort(grpc.StatusCode.NOT_FOUND, "no such service")
        if not self._places.acquire(blocking=False):
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, f"{WATCHERS} callers watch already")
        if not context.add_callback(self._places.release):
            self._places.release()
            return None
        return super().Watch(request, context, send_response_callback)
