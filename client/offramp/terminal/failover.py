"""Chooses which of a site's controllers a terminal talks to.

The rules that it keeps:

- When a call fails or is slow, all controllers are probed. The first in the list that answers
  takes over, and the call is sent again there.
- A refusal counts as an answer, so that overload does not split the terminals among controllers.
- The terminal returns to an earlier controller after two answers a second apart, which gives the
  nodes time to register there. So all of a site's terminals end up at the same one.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Sequence
from typing import Any

import grpc

from offramp.access.credentials import Credentials
from offramp.channel import UNANSWERED, open_channel
from offramp.terminal.calls import Reply, Request, call
from offramp.v1.terminal_pb2 import ReportOutcomesRequest
from offramp.v1.terminal_pb2_grpc import TerminalServiceStub

log = logging.getLogger("offramp.terminal")

_SLOW_CALL_S = 0.25
_PROBE_TIMEOUT_S = 0.5
_FAILBACK_PROBE_S = 1.0


def _answered(rpc: "asyncio.Task[Any]") -> bool:
    if not rpc.done():
        return False
    error = rpc.exception()
    return not (isinstance(error, grpc.RpcError) and error.code() in UNANSWERED)


class FailoverClient:
    def __init__(self, targets: Sequence[str], credentials: Credentials) -> None:
        self._targets = targets
        self._channels = [open_channel(target, credentials) for target in targets]
        self._stubs = [TerminalServiceStub(channel) for channel in self._channels]
        self.current = 0  # the index of the controller in use
        self._failback: asyncio.Task[None] | None = None

    @property
    def stub(self) -> TerminalServiceStub:
        return self._stubs[self.current]

    async def call(
        self,
        method: "Callable[[TerminalServiceStub], grpc.UnaryUnaryMultiCallable[Request, Reply]]",
        make_request: Callable[[], Request],
        timeout_s: float,
    ) -> Reply:
        """Raises grpc.RpcError. Each try gets a new request, with the time then left."""
        if len(self._stubs) > 1:
            index = self.current
            rpc = asyncio.create_task(call(method(self._stubs[index]), make_request(), timeout_s))
            try:
                await asyncio.wait([rpc], timeout=_SLOW_CALL_S)
                if not _answered(rpc):
                    first = await self._first_to_answer(len(self._stubs))
                    if first is not None and not _answered(rpc):
                        self._use(first)
                if self.current == index or _answered(rpc):
                    return await rpc
            finally:
                rpc.cancel()
        return await call(method(self.stub), make_request(), timeout_s)

    async def _probe(self, stub: TerminalServiceStub) -> bool:
        try:
            await call(stub.ReportOutcomes, ReportOutcomesRequest(), _PROBE_TIMEOUT_S)
        except grpc.RpcError as error:
            return error.code() not in UNANSWERED
        return True

    async def _first_to_answer(self, count: int) -> int | None:
        probes = [asyncio.create_task(self._probe(stub)) for stub in self._stubs[:count]]
        try:
            for index, probe in enumerate(probes):
                if await probe:
                    return index
            return None
        finally:
            for probe in probes:
                probe.cancel()

    def _use(self, index: int) -> None:
        if index != self.current:
            log.warning("now using the controller at %s", self._targets[index])
        self.current = index
        if index and (self._failback is None or self._failback.done()):
            self._failback = asyncio.create_task(self._fail_back())

    async def _fail_back(self) -> None:
        before = None
        while self.current:
            await asyncio.sleep(_FAILBACK_PROBE_S)
            first = await self._first_to_answer(self.current)
            if first is not None and first == before:
                self._use(first)
            before = first

    async def close(self) -> None:
        if self._failback:
            self._failback.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await self._failback
        for channel in self._channels:
            channel.close()
