"""Keeps a node registered with its controller, through the restarts of either."""

import logging
import threading
import time
from collections.abc import Callable

import grpc

from offramp.channel import open_channel
from offramp.node.pool import Pool
from offramp.output import printable
from offramp.v1 import node_pb2
from offramp.v1.node_pb2_grpc import NodeServiceStub

log = logging.getLogger("offramp.node")

_CALL_TIMEOUT_S = 2.0
_RETRY_S = 0.1
_FOR_GOOD = (grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.INVALID_ARGUMENT)


class Heartbeats:
    """All of an agent's dealings with a controller. `on_rejected` is told why they cannot go on."""

    def __init__(
        self, target: str, spec: node_pb2.NodeSpec, pool: Pool, on_rejected: Callable[[str], None]
    ) -> None:
        self.registered = threading.Event()
        self._target = target
        self._spec = spec
        self._pool = pool
        self._on_rejected = on_rejected
        self._channel = open_channel(target)
        self._stub = NodeServiceStub(self._channel)
        self._incarnation = self._sequence = 0
        self._wake = threading.Event()
        self._closing = False
        self._in_touch = True
        self._thread = threading.Thread(target=self._run, name="offramp-heartbeats", daemon=True)
        self._thread.start()

    def beat_now(self) -> None:
        self._wake.set()

    def _register(self) -> None:
        request = node_pb2.RegisterRequest(node=self._spec)
        request.node.draining = self._pool.backlog.draining
        self._incarnation = self._stub.Register(request, timeout=_CALL_TIMEOUT_S).incarnation
        self._sequence = 0
        log.info("registered with %s", self._target)

    def _beat(self) -> float:
        """Returns the interval that the controller asks for."""
        self._sequence += 1
        beat = node_pb2.HeartbeatRequest(
            node=self._spec, incarnation=self._incarnation, sequence=self._sequence
        )
        with self._pool.changed:
            mark = self._pool.backlog.report(beat, time.monotonic())
        reply = self._stub.Heartbeat(beat, timeout=_CALL_TIMEOUT_S)
        with self._pool.changed:
            self._pool.backlog.acknowledge(mark)
        return reply.heartbeat_interval_s

    def _step(self) -> float | None:
        """The time from the start of this step to the next; None if there is to be none."""
        try:
            if not self._incarnation:
                self._register()
            interval_s = self._beat()
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.NOT_FOUND and self._incarnation:
                self._incarnation = 0
                return 0.0
            details = printable(error.details() or "")
            if error.code() in _FOR_GOOD:
                self._on_rejected(f"the controller at {self._target} refused the node: {details}")
                return None
            if self._in_touch:
                log.warning("no controller answers at %s; still trying (%s)", self._target, details)
            self._in_touch = False
            return _RETRY_S
        self._in_touch = True
        self.registered.set()
        return interval_s

    def _run(self) -> None:
        while not self._closing:
            began_s = time.monotonic()
            if (interval_s := self._step()) is None:
                return
            self._wake.wait(min(began_s + interval_s - time.monotonic(), threading.TIMEOUT_MAX))
            self._wake.clear()
        if self._incarnation and self._in_touch:
            self._leave()

    def _leave(self) -> None:
        try:
            self._beat()
            request = node_pb2.LeaveRequest(node=self._spec.name, incarnation=self._incarnation)
            self._stub.Leave(request, timeout=_CALL_TIMEOUT_S)
        except grpc.RpcError as error:
            log.info("left without telling the controller: %s", error.code().name)

    def close(self) -> None:
        """Report the last outcomes, and leave the site."""
        self._closing = True
        self._wake.set()
        self._thread.join()
        self._channel.close()
