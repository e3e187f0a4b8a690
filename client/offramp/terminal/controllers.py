"""Chooses which of a site's controllers a terminal talks to.

The rules that it keeps:

- A call that fails or lingers makes it probe them all. The first in the list that answers
  takes over, and the call is sent again there.
- A controller that refuses a call has answered. Overload is no reason to split a site in two.
- It returns to an earlier controller once that has answered twice, a second apart, by when
  the nodes have registered there. So a site's terminals end up at the same one.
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

_LINGERING_S = 0.25
_PROBE_TIMEOUT_S = 0.5
_RETURN_PROBE_S = 1.0


def _answered(calling: "asyncio.Task[Any]") -> bool:
    if not calling.done():
        return False
    error = calling.exception()
    return not (isinstance(error, grpc.RpcError) and error.code() in UNANSWERED)


class Controllers:
    def __init__(self, targets: Sequence[str], credentials: Credentials) -> None:
        self._targets = targets
        self._channels = [open_channel(target, credentials) for target in targets]
        self._stubs = [TerminalServiceStub(channel) for channel in self._channels]
        self._current = 0
        self._returning: asyncio.Task[None] | None = None

    async def call(
        self,
        method: "Callable[[TerminalServiceStub], grpc.UnaryUnaryMultiCallable[Request, Reply]]",
        compose: Callable[[], Request],
        timeout_s: float,
    ) -> Reply:
        """Raises grpc.RpcError. The request is composed anew for each try, since time passes."""
        if len(self._stubs) > 1:
            index = self._current
            calling = asyncio.create_task(call(method(self._stubs[index]), compose(), timeout_s))
            try:
                await asyncio.wait([calling], timeout=_LINGERING_S)
                if not _answered(calling):
                    first = await self._first_to_answer(len(self._stubs))
                    if first is not None and not _answered(calling):
                        self._use(first)
                if self._current == index or _answered(calling):
                    return await calling
            finally:
                calling.cancel()
        return await call(method(self._stubs[self._current]), compose(), timeout_s)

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
        if index != self._current:
            log.warning("now using the controller at %s", self._targets[index])
        self._current = index
        if index and (self._returning is None or self._returning.done()):
            self._returning = asyncio.create_task(self._return_to_the_first())

    async def _return_to_the_first(self) -> None:
        before = None
        while self._current:
            await asyncio.sleep(_RETURN_PROBE_S)
            first = await self._first_to_answer(self._current)
            if first is not None and first == before:
                self._use(first)
            before = first

    async def close(self) -> None:
        if self._returning:
            self._returning.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await self._returning
        for channel in self._channels:
            channel.close()
