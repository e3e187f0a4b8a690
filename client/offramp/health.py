"""gRPC's health service, with a limit on the number of open Watch calls."""

import functools
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
from grpc_health.v1 import health
from grpc_health.v1.health_pb2 import HealthCheckResponse

WATCHERS = 1024


class Health(health.HealthServicer):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self._free_slots = threading.Semaphore(WATCHERS)
        # The base class sends under its lock. A send waits for gRPC's serving thread, which takes
        # that lock when a watcher leaves, so sends are handed to a thread of their own.
        self._sender = ThreadPoolExecutor(1, "offramp-health")

    def set_all(self, services: Iterable[str], serving: bool) -> None:
        """Set the status of these services, and of the server as a whole."""
        status = HealthCheckResponse.SERVING if serving else HealthCheckResponse.NOT_SERVING
        for service in (health.OVERALL_HEALTH, *services):
            self.set(service, status)

    def Watch(self, request: Any, context: Any, send_response_callback: Any = None) -> Any:
        if not self.Check(request, context).status:  # gRPC would keep an unknown name for ever
            context.abort(grpc.StatusCode.NOT_FOUND, "no such service")
        if not self._free_slots.acquire(blocking=False):
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, f"{WATCHERS} callers watch already")
        if not context.add_callback(self._free_slots.release):
            self._free_slots.release()
            return None
        send = functools.partial(self._sender.submit, send_response_callback)
        return super().Watch(request, context, send)
