"""A terminal's connections to one agent.

A node that loses power closes no connection. A ping cannot tell that from a slow link, since it
waits behind the payloads. So while tasks are out, a second connection, which carries nothing else,
checks the agent each second. If neither gets a word from it in 3 s, the tasks on it fail. If
only the first is silent, its tasks may just be slow. They stay, but once one has missed its
deadline, later ones get a new connection.

gRPC ends no call while its socket is too full to write to, whether the call has expired, is
cancelled or has its channel closed. So nothing here waits for it to.
"""

import asyncio
import math
import threading
import time

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from offramp.access.credentials import Credentials
from offramp.channel import TASK_OPTIONS, open_channel, open_simple_channel
from offramp.terminal.calls import call
from offramp.v1.agent_pb2 import RunRequest, RunResponse
from offramp.v1.agent_pb2_grpc import AgentServiceStub

_CHECK_EVERY_S = 1.0
_SILENT_S = 3.0
_CLOSE_WAIT_S = 0.02
_EXPIRED = grpc.StatusCode.DEADLINE_EXCEEDED


def _close(channel: grpc.Channel) -> None:
    closing = threading.Thread(target=channel.close, name="offramp-close", daemon=True)
    closing.start()
    closing.join(_CLOSE_WAIT_S)


class AgentLink:
    def __init__(self, address: str, credentials: Credentials) -> None:
        self._address, self._credentials = address, credentials
        self._deadlines: set[asyncio.Timeout] = set()  # of the calls in flight
        self._stuck = False  # since the last check began, no call has ended before its deadline
        self._watching: asyncio.Task[None] | None = None
        self._open_for_tasks()
        self._checks = open_simple_channel(address, credentials)

    def _open_for_tasks(self) -> None:
        self._tasks = open_channel(self._address, self._credentials, TASK_OPTIONS)
        self._stub = AgentServiceStub(self._tasks)
        self._asked_s = math.inf  # when the first call was made since the last answer
        self.connected = False

    async def run(self, request: RunRequest) -> RunResponse:
        """Raises grpc.RpcError, TimeoutError at the deadline, or ConnectionError on silence."""
        deadline = asyncio.timeout(request.deadline_s)
        self._deadlines.add(deadline)
        self._asked_s = min(self._asked_s, time.monotonic())
        if self._watching is None or self._watching.done():
            self._watching = asyncio.create_task(self._watch())
        try:
            async with deadline:
                response = await call(self._stub.Run, request, request.deadline_s)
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
        self._stuck, self._asked_s, self.connected = False, math.inf, True
        return response

    async def _answers(self) -> bool:
        check = HealthStub(self._checks).Check
        try:
            # A stopping agent refuses connections, but is still sending its last replies.
            await call(check, HealthCheckRequest(), _SILENT_S, wait_for_ready=True)
        except grpc.RpcError as error:
            return error.code() != _EXPIRED
        return True

    async def _watch(self) -> None:
        while self._deadlines:
            self._stuck = True
            if await self._answers():
                await asyncio.sleep(_CHECK_EVERY_S)
                continue
            self._checks.close()
            self._checks = open_simple_channel(self._address, self._credentials)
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
