"""A terminal's connections to one agent.

A node that loses power closes no connection. A ping cannot tell that from a slow link, since it
waits behind the payloads. So while tasks are out, a second connection, which carries nothing else,
checks the agent each second. If neither gets a word from it in 3 s, the tasks on it fail. If
only the first is silent, its tasks may just be slow. They stay, but once one has missed its
deadline, later ones get a new connection.

The checks also measure the round trip, so one more is made once the link is idle.

gRPC ends no call while its socket is too full to write to, whether the call has expired, is
cancelled or has its channel closed. So nothing here waits for it to.
"""

import asyncio
import math
import threading
import time
from collections.abc import Callable

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from offramp.access.credentials import Credentials
from offramp.channel import TASK_OPTIONS, open_channel, open_simple_channel
from offramp.terminal.calls import Reply, Request, timed_call
from offramp.v1.agent_pb2_grpc import AgentServiceStub

_CHECK_EVERY_S = 1.0
_WARM_S = 30.0  # after its last answer, the connection for checks may have to be set up again
_SILENT_S = 3.0
_CLOSE_WAIT_S = 0.02
_EXPIRED = grpc.StatusCode.DEADLINE_EXCEEDED


def _close(channel: grpc.Channel) -> None:
    closing = threading.Thread(target=channel.close, name="offramp-close", daemon=True)
    closing.start()
    closing.join(_CLOSE_WAIT_S)


class AgentLink:
    """`measured` is given a call's bytes, its time on the link, and when it ended."""

    def __init__(
        self,
        address: str,
        credentials: Credentials,
        measured: Callable[[float, float, float], None],
    ) -> None:
        self._address, self._credentials, self._measured = address, credentials, measured
        self._deadlines: set[asyncio.Timeout] = set()  # of the calls in flight
        self._stuck = False  # since the last check began, no call has ended before its deadline
        self._watching: asyncio.Task[None] | None = None
        self._open_for_tasks()
        self._open_for_checks()

    def _open_for_checks(self) -> None:
        self._checks = open_simple_channel(self._address, self._credentials)
        self._checked_s = -math.inf

    def _open_for_tasks(self) -> None:
        self._tasks = open_channel(self._address, self._credentials, TASK_OPTIONS)
        self.stub = AgentServiceStub(self._tasks)
        self._asked_s = math.inf  # when the first call was made since the last answer
        self._connected = False

    async def call(
        self,
        method: "grpc.UnaryUnaryMultiCallable[Request, Reply]",
        request: Request,
        due_s: float,
        measure: Callable[[Reply], tuple[int, float]],
    ) -> tuple[Reply, float]:
        """The reply of a method of `stub`, and its time on the link.

        `measure` gives the bytes that went both ways, and the time that the node held the call.
        Raises grpc.RpcError, TimeoutError at the deadline, or ConnectionError on silence.
        """
        began_s, connected = time.monotonic(), self._connected
        deadline = asyncio.timeout(due_s - began_s)
        self._deadlines.add(deadline)
        self._asked_s = min(self._asked_s, began_s)
        if self._watching is None or self._watching.done():
            self._watching = asyncio.create_task(self._watch())
        try:
            async with deadline:
                ended, replied_s = await timed_call(method, request, due_s - began_s)
            response = ended.result()
        except (TimeoutError, grpc.RpcError) as error:
            if deadline not in self._deadlines:
                raise ConnectionError("the node stopped answering") from None
            if isinstance(error, grpc.RpcError) and error.code() != _EXPIRED:
                self._stuck, self._asked_s = False, math.inf
            elif time.monotonic() > self._asked_s + _SILENT_S:
                self._open_for_tasks()  # the old channel closes once its calls have ended
            raise
        finally:
            self._deadlines.discard(deadline)
        self._stuck, self._asked_s, self._connected = False, math.inf, True
        size_bytes, held_s = measure(response)
        transfer_s = max(0.0, replied_s - began_s - max(0.0, held_s))
        if connected:  # a first call also sets up its connection
            self._measured(size_bytes, transfer_s, replied_s)
        return response, transfer_s

    async def _check(self) -> float | None:
        """When the agent answered. None: it did not."""
        check, request = HealthStub(self._checks).Check, HealthCheckRequest()
        # A stopping agent refuses connections, but is still sending its last replies.
        ended, ended_s = await timed_call(check, request, _SILENT_S, wait_for_ready=True)
        return None if ended.code() == _EXPIRED else ended_s

    async def _watch(self) -> None:
        busy = True
        while busy or self._deadlines:
            busy, self._stuck, began_s = bool(self._deadlines), True, time.monotonic()
            if (answered_s := await self._check()) is not None:
                warm, self._checked_s = began_s < self._checked_s + _WARM_S, answered_s
                if warm:
                    self._measured(0.0, self._checked_s - began_s, self._checked_s)
                    await asyncio.sleep(_CHECK_EVERY_S)
                busy = busy or not warm
                continue
            self._checks.close()
            self._open_for_checks()
            busy = False
            if self._stuck:  # a channel that knows it cannot connect is kept, as it fails at once
                self._give_up()

    def _give_up(self) -> None:
        while self._deadlines:
            if not (deadline := self._deadlines.pop()).expired():
                deadline.reschedule(0.0)
        _close(self._tasks)
        self._open_for_tasks()

    def close(self) -> None:
        if self._watching:
            self._watching.cancel()
        self._checks.close()
        _close(self._tasks)
