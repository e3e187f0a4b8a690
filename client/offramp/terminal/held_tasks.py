"""Waits for the tasks that the controller holds until a plain server has a slot free.

The rules that it keeps:

- Each task waits in a call of its own, so it delays no batch and no report. How long that call
  takes says nothing about the controller.
- So while tasks wait and nothing else is heard from the controller, it is checked.
- A wait is ended when another controller takes over; and when the controller is down, if the task
  has somewhere else to go. An overloaded controller still releases tasks, so they stay.
- A controller takes only so many waiting calls. The other tasks ask again, together, in batches.
"""

import asyncio
import math
import time
from typing import NamedTuple

import grpc

from offramp.terminal.controller_link import ControllerLink
from offramp.v1.terminal_pb2 import DecideRequest, DecideResponse

_POLL_S = 0.05
_CHECK_FROM_S, _CHECK_TO_S = 0.1, 1.0  # of silence; between these, the task's patience
_RECENT_S = 10.0


class _Wait(NamedTuple):
    controller: int
    check_s: float
    can_leave: bool


class HeldTasks:
    def __init__(self, link: ControllerLink) -> None:
        self._link = link
        self._waits: dict[asyncio.Timeout, _Wait] = {}
        self._most_waits = math.inf  # that the controller seems to have room for
        self._held_s = -math.inf
        self._watching: asyncio.Task[None] | None = None

    @property
    def any_recently(self) -> bool:
        """If so, other tasks are probably waiting for the slots that this terminal's tasks take."""
        return bool(self._waits) or time.monotonic() < self._held_s + _RECENT_S

    async def wait(
        self, request: DecideRequest, due_s: float, patience_s: float | None
    ) -> DecideResponse | None:
        """The decision for a deferred task. None: ask again, if there is time.

        `patience_s` is None for a task that has nowhere to go without the controller.
        Cancelling the await cancels the call, which withdraws the task.
        """
        self._held_s = time.monotonic()
        self._link.send_reports_now()
        if len(self._waits) < self._most_waits:
            try:
                return await self._call(request, due_s, patience_s)
            except TimeoutError:
                return None
            except grpc.RpcError as error:
                if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
                    self._most_waits = max(len(self._waits), 1)
        now_s = time.monotonic()
        await asyncio.sleep(min(_POLL_S - now_s % _POLL_S, due_s - now_s))
        return None

    async def _call(
        self, request: DecideRequest, due_s: float, patience_s: float | None
    ) -> DecideResponse:
        check_s = min(max(patience_s or _CHECK_TO_S, _CHECK_FROM_S), _CHECK_TO_S)
        async with asyncio.timeout(due_s - time.monotonic()) as end:
            self._waits[end] = _Wait(self._link.controller, check_s, patience_s is not None)
            if self._watching is None or self._watching.done():
                self._watching = asyncio.create_task(self._watch())
            try:
                response = await self._link.ask_alone(request, due_s)
            finally:
                del self._waits[end]
        self._most_waits += 1
        return response

    async def _watch(self) -> None:
        link = self._link
        while self._waits:
            link.check_if_silent(min(wait.check_s for wait in self._waits.values()))
            controller, lost = link.controller, link.down and not link.overloaded
            for end, wait in self._waits.items():
                if (wait.controller != controller or (lost and wait.can_leave)) and (
                    not end.expired()
                ):
                    end.reschedule(0.0)
            await asyncio.sleep(_POLL_S)

    def close(self) -> None:
        if self._watching:
            self._watching.cancel()
