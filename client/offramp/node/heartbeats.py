"""Keeps a node registered with each of its controllers, also after one restarts."""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from queue import SimpleQueue

import grpc

from offramp.access.credentials import Credentials
from offramp.channel import DENIED, open_channel
from offramp.node.pool import WorkerPool
from offramp.output import printable
from offramp.v1 import node_pb2
from offramp.v1.node_pb2_grpc import NodeServiceStub

log = logging.getLogger("offramp.node")

_CALL_TIMEOUT_S = 2.0
_RETRY_S = 0.1
_REFUSED_RETRY_S = 1.0
_REFUSALS = (*DENIED, grpc.StatusCode.INVALID_ARGUMENT)


class Heartbeats:
    """Sends heartbeats to each controller from its own thread, so that none delays another.

    `on_rejected` gets the reason if the node's name is taken, or if every controller refuses it.
    """

    def __init__(
        self,
        targets: Sequence[str],
        credentials: Credentials,
        spec: node_pb2.NodeSpec,
        pool: WorkerPool,
        on_rejected: Callable[[str], None],
    ) -> None:
        self.registered = threading.Event()  # with at least one controller
        self.spec, self.pool, self.on_rejected = spec, pool, on_rejected
        self.closing = False
        self._senders = [_Sender(target, credentials, self) for target in targets]
        for sender in self._senders:
            sender.thread.start()

    def all_refuse(self) -> bool:
        return all(sender.refused for sender in self._senders)

    def send_now(self) -> None:
        for sender in self._senders:
            sender.wake.set()

    def reconnect(self, credentials: Credentials) -> None:
        """Use these from the next heartbeat on. The node stays registered."""
        for sender in self._senders:
            sender.new_credentials.put(credentials)
        self.send_now()

    def close(self) -> None:
        """Report the last outcomes, and leave the site."""
        self.closing = True
        self.send_now()
        for sender in self._senders:
            sender.thread.join()


class _Sender:
    def __init__(self, target: str, credentials: Credentials, owner: Heartbeats) -> None:
        self.refused = False
        self.wake = threading.Event()
        self.thread = threading.Thread(target=self._run, name="offramp-heartbeats", daemon=True)
        self.new_credentials: SimpleQueue[Credentials] = SimpleQueue()
        self._target = target
        self._credentials = self._newest = credentials
        self._accepted: Credentials | None = None  # the last that the controller answered
        self._owner, self._spec, self._pool = owner, owner.spec, owner.pool
        self._channel = open_channel(target, credentials)
        self._stub = NodeServiceStub(self._channel)
        self._instance = 1 + secrets.randbits(63)
        self._incarnation = self._sequence = self._acknowledged = 0
        self._accepts_partial = False
        self._reachable = True

    def _reconnect(self, credentials: Credentials) -> None:
        self._channel.close()
        self._credentials, self._channel = credentials, open_channel(self._target, credentials)
        self._stub = NodeServiceStub(self._channel)

    def _register(self) -> None:
        request = node_pb2.RegisterRequest(node=self._spec, instance=self._instance)
        request.node.draining = self._pool.backlog.draining
        self._incarnation = self._stub.Register(request, timeout=_CALL_TIMEOUT_S).incarnation
        self._accepts_partial = False
        log.info("registered with %s", self._target)

    def _send_heartbeat(self) -> float:
        """Returns the interval that the controller asks for."""
        self._sequence += 1
        heartbeat = node_pb2.HeartbeatRequest(
            node=self._spec,
            incarnation=self._incarnation,
            sequence=self._sequence,
            partial=self._accepts_partial,
        )
        with self._pool.changed:
            changes = self._pool.backlog.report(heartbeat, self._acknowledged, time.monotonic())
        reply = self._stub.Heartbeat(heartbeat, timeout=_CALL_TIMEOUT_S)
        self._acknowledged, self._accepts_partial = changes, reply.accepts_partial
        return reply.heartbeat_interval_s

    def _step(self) -> float | None:
        """Register if needed, and send a heartbeat. Returns the interval, or None to stop."""
        while not self.new_credentials.empty():
            self._newest = self.new_credentials.get()
            self._reconnect(self._newest)
        try:
            if not self._incarnation:
                self._register()
            interval_s = self._send_heartbeat()
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.NOT_FOUND and self._incarnation:
                self._incarnation = 0
                return 0.0
            return self._failed(error.code(), printable(error.details() or ""))
        self._reachable, self.refused, self._accepted = True, False, self._credentials
        self._owner.registered.set()
        return interval_s

    def _failed(self, code: grpc.StatusCode, details: str) -> float | None:
        if code in DENIED and self._accepted and self._accepted is not self._credentials:
            log.error("the earlier token stays in force at %s: %s", self._target, details)
            self._reconnect(self._accepted)
            return 0.0
        if code in DENIED and self._credentials is not self._newest:
            log.warning("trying the newer token at %s again: %s", self._target, details)
            self._accepted = None
            self._reconnect(self._newest)
            return 0.0
        refusal = f"the controller at {self._target} refused the node: {details}"
        was_refused, self.refused = self.refused, code in _REFUSALS
        if code == grpc.StatusCode.FAILED_PRECONDITION or self._owner.all_refuse():
            self._owner.on_rejected(refusal)
            return None
        if self.refused and not was_refused:
            log.warning("%s; still trying", refusal)
        elif self._reachable:
            log.warning("no controller answers at %s; still trying (%s)", self._target, details)
        self._reachable = False
        return _REFUSED_RETRY_S if self.refused else _RETRY_S

    def _run(self) -> None:
        try:
            while not self._owner.closing:
                began_s = time.monotonic()
                if (interval_s := self._step()) is None:
                    return
                self.wake.wait(min(began_s + interval_s - time.monotonic(), threading.TIMEOUT_MAX))
                self.wake.clear()
            if self._incarnation and self._reachable:
                self._leave()
        finally:
            self._channel.close()

    def _leave(self) -> None:
        try:
            self._send_heartbeat()
            request = node_pb2.LeaveRequest(node=self._spec.name, incarnation=self._incarnation)
            self._stub.Leave(request, timeout=_CALL_TIMEOUT_S)
        except grpc.RpcError as error:
            log.info("left without telling the controller: %s", error.code().name)
