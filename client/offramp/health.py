"""gRPC's health service, with a limit on the number of open Watch calls."""

import threading
from typing import Any

import grpc
from grpc_health.v1 import health

WATCHERS = 1024


class Health(health.HealthServicer):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self._free_slots = threading.Semaphore(WATCHERS)

    def Watch(self, request: Any, context: Any, send_response_callback: Any = None) -> Any:
        if not self.Check(request, context).status:  # gRPC would keep an unknown name for ever
            context.abort(grpc.StatusCode.NOT_FOUND, "no such service")
        if not self._free_slots.acquire(blocking=False):
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, f"{WATCHERS} callers watch already")
        if not context.add_callback(self._free_slots.release):
            self._free_slots.release()
            return None
        return super().Watch(request, context, send_response_callback)
