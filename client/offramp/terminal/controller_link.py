"""Sends a terminal's requests and reports to its controller.

The rules that it keeps:

- One batch of requests is in flight at a time. Requests that arrive meanwhile form the next.
- A request's deadline is what is left when it is sent, less the measured round trip.
- The controller is down when a request fails, or when one has timed out and 0.25 s beyond a
  round trip have passed since it was made. One tight deadline is no evidence against it.
- It stays down until it answers any call. Meanwhile only reports are sent, and requests for tasks
  that have nowhere else to run. An overloaded controller is spared in the same way.
- Reports go with the next batch, or alone after 0.1 s, and are resent until acknowledged. Urgent
  ones go at once, or together after the call of reports that is in flight.
"""

import asyncio
import contextlib
import logging
import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import grpc

from offramp import wire
from offramp.access.credentials import Credentials
from offramp.channel import DENIED, UNANSWERED
from offramp.errors import AccessDenied, UsageError
from offramp.terminal.calls import call
from offramp.terminal.failover import FailoverClient
from offramp.v1 import terminal_pb2
from offramp.v1.terminal_pb2 import DecideRequest, DecideResponse, Report, Reports

log = logging.getLogger("offramp.terminal")

_MAX_BATCH = 256
_REPORTS_PER_CALL = 1024
_MAX_UNSENT_REPORTS = 16_384  # through a long outage the oldest are dropped
_REPORT_AFTER_S = 0.1
_SILENT_S = 0.25
_CALL_TIMEOUT_S = 2.0
_LAST_REPORT_TIMEOUT_S = 1.0
_RECOVERY_S = 2.0  # the time that nodes need to register again after an outage


@dataclass(slots=True)
class _Pending:
    request: DecideRequest
    due_s: float
    reply: "asyncio.Future[DecideResponse | None]"


class ControllerLink:
    """`add_state` adds the terminal's state to a request just before it is sent."""

    def __init__(
        self,
        targets: Sequence[str],
        credentials: Credentials,
        sender: str,
        incarnation: int,
        add_state: Callable[[DecideRequest], None],
    ) -> None:
        self.target = " or ".join(targets)
        self._down_from_s = math.inf  # unless an answer comes first
        self.overloaded = False
        self.counts_round_trips = True  # an older daemon does not read a link's latency
        self._sender, self._incarnation = sender, incarnation
        self._add_state = add_state
        self._controllers = FailoverClient(targets, credentials)
        self._pending: deque[_Pending] = deque()
        self._unsent: deque[Report] = deque(maxlen=_MAX_UNSENT_REPORTS)
        self._urgent = asyncio.Event()
        self._sequence = 0
        self._round_trips_s: deque[float] = deque(maxlen=9)
        self._epoch, self._recovered_s = "", 0.0
        self._heard_s = -math.inf
        self._checking: asyncio.Task[None] | None = None
        self._asking: asyncio.Task[None] | None = None
        self._reporting: asyncio.Task[None] | None = None

    @property
    def down(self) -> bool:
        return time.monotonic() >= self._down_from_s

    @property
    def controller(self) -> int:
        """Which of the targets is in use."""
        return self._controllers.current

    @property
    def _round_trip_s(self) -> float:
        return statistics.median_low(self._round_trips_s or [0.0])

    @property
    def is_recovering(self) -> bool:
        """True just after a restart or pause, when the controller may not know its nodes yet."""
        return time.monotonic() < self._recovered_s

    async def ask(
        self, request: DecideRequest, due_s: float, wait_s: float
    ) -> DecideResponse | None:
        """None: there was no answer within `wait_s`."""
        pending = _Pending(request, due_s, asyncio.get_running_loop().create_future())
        self._pending.append(pending)
        if self._asking is None or self._asking.done():
            self._asking = asyncio.create_task(self._send_requests())
        try:
            async with asyncio.timeout(wait_s):
                return await pending.reply
        except TimeoutError:
            after_s = _SILENT_S + self._round_trip_s - wait_s
            self._mark_down(f"no answer in {wait_s:.3g} s", after_s)
            return None

    async def ask_alone(self, request: DecideRequest, due_s: float) -> DecideResponse:
        """Repeat a request in a call that may take until `due_s`. Raises grpc.RpcError."""
        self._update(request, due_s)
        response = await call(self._controllers.stub.Decide, request, due_s - time.monotonic())
        self._mark_up(response.epoch)
        return response

    def check_if_silent(self, silent_s: float) -> None:
        """Find out whether the controller is down, unless it has answered within `silent_s`."""
        idle = self._checking is None or self._checking.done()
        if idle and self._down_from_s == math.inf and time.monotonic() > self._heard_s + silent_s:
            self._checking = asyncio.create_task(self._check())

    async def _check(self) -> None:
        began_s, wait_s = time.monotonic(), _SILENT_S + self._round_trip_s
        probe = terminal_pb2.ReportOutcomesRequest()
        try:
            reply = await call(self._controllers.stub.ReportOutcomes, probe, wait_s)
        except grpc.RpcError as error:
            if error.code() not in UNANSWERED:
                self._heard_s = time.monotonic()
            elif self._heard_s < began_s:
                self.overloaded = False
                self._mark_down(error.details() or error.code().name)
        else:
            self._mark_up(reply.epoch)

    def send_reports_now(self) -> None:
        if self._unsent:
            self._urgent.set()

    def report(self, report: Report, at_once: bool = False) -> None:
        """`at_once` is for a task whose place the controller believes busy until it is told."""
        self._sequence += 1
        report.sequence = self._sequence
        self._unsent.append(report)
        if at_once:
            self._urgent.set()
        self._ensure_reporting()

    def _ensure_reporting(self) -> None:
        if self._reporting is None or self._reporting.done():
            self._reporting = asyncio.create_task(self._send_reports())

    def _mark_down(self, cause: str, after_s: float = 0.0) -> None:
        if self._down_from_s == math.inf:
            log.info("the controller at %s does not answer: %r", self.target, cause)
        self._down_from_s = min(self._down_from_s, time.monotonic() + after_s)
        self._ensure_reporting()

    def _mark_up(self, epoch: str) -> None:
        self._heard_s = time.monotonic()
        if (self.down and not self.overloaded) or (self._epoch and epoch != self._epoch):
            self._recovered_s = time.monotonic() + _RECOVERY_S
        self._down_from_s, self.overloaded, self._epoch = math.inf, False, epoch

    @contextlib.contextmanager
    def _taking_reports(self) -> Iterator[Reports]:
        """The reports for one call. They are queued again if it fails or is cancelled."""
        count = min(len(self._unsent), _REPORTS_PER_CALL)
        reports = [self._unsent.popleft() for _ in range(count)]
        if not self._unsent:
            self._urgent.clear()
        taken = Reports(sender=self._sender, sender_incarnation=self._incarnation, reports=reports)
        try:
            yield taken
        except (asyncio.CancelledError, grpc.RpcError):
            self._unsent = deque([*taken.reports, *self._unsent], maxlen=_MAX_UNSENT_REPORTS)
            raise

    async def _send_requests(self) -> None:
        while self._pending:
            taken = (self._pending.popleft() for _ in range(min(len(self._pending), _MAX_BATCH)))
            if batch := [pending for pending in taken if not pending.reply.done()]:
                await self._send_batch(batch)
                await asyncio.sleep(0)  # let tasks placed locally join the local queue first

    def _update(self, request: DecideRequest, due_s: float) -> None:
        left_s = due_s - time.monotonic()
        request.deadline_s = max(left_s - self._round_trip_s, 0.1 * left_s, wire.MIN_AMOUNT)
        if request.hold:
            request.round_trip_s = self._round_trip_s + wire.TURNAROUND_S
        self._add_state(request)

    def _message(self, batch: list[_Pending], reports: Reports) -> terminal_pb2.DecideBatchRequest:
        for pending in batch:
            self._update(pending.request, pending.due_s)
        message = terminal_pb2.DecideBatchRequest(requests=[each.request for each in batch])
        if reports.reports:
            message.requests[0].reports.CopyFrom(reports)
        return message

    async def _send_batch(self, batch: list[_Pending]) -> None:
        began_s = time.monotonic()
        try:
            with self._taking_reports() as reports:
                reply = await self._controllers.call(
                    lambda stub: stub.DecideBatch,
                    lambda: self._message(batch, reports),
                    _CALL_TIMEOUT_S,
                )
        except grpc.RpcError as error:
            self._fail(batch, error)
            return
        self._round_trips_s.append(time.monotonic() - began_s)
        for pending, response in zip(batch, reply.responses, strict=True):
            self._mark_up(response.epoch)
            self.counts_round_trips = response.counts_round_trips
            if not pending.reply.done():
                pending.reply.set_result(response)

    def _fail(self, batch: list[_Pending], error: grpc.RpcError) -> None:
        waiting = [pending.reply for pending in batch if not pending.reply.done()]
        if error.code() in (*DENIED, grpc.StatusCode.INVALID_ARGUMENT):
            kind = AccessDenied if error.code() in DENIED else UsageError
            for reply in waiting:
                reply.set_exception(kind(f"the controller refused: {error.details()}"))
            return
        self.overloaded = error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        self._mark_down(error.details() or error.code().name)
        for reply in waiting:
            reply.set_result(None)

    async def _flush(self, timeout_s: float) -> bool:
        """Send one call of reports, which is only a probe if there are none. True if answered."""
        try:
            with self._taking_reports() as reports:
                request = terminal_pb2.ReportOutcomesRequest(reports=reports)
                reply = await self._controllers.call(
                    lambda stub: stub.ReportOutcomes, lambda: request, timeout_s
                )
        except grpc.RpcError as error:
            self.overloaded = error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
            if error.code() in DENIED:
                self._down_from_s = math.inf  # so that the next task calls, and raises AccessDenied
            return False
        self._mark_up(reply.epoch)
        return True

    @property
    def _has_to_call(self) -> bool:
        return bool(self._unsent) or self._down_from_s < math.inf

    async def _send_reports(self) -> None:
        while self._has_to_call:
            if len(self._unsent) < _REPORTS_PER_CALL:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_REPORT_AFTER_S):
                        await self._urgent.wait()
            if self._has_to_call and not await self._flush(_CALL_TIMEOUT_S):
                await asyncio.sleep(_REPORT_AFTER_S)
                self._urgent.set()  # it has waited already

    async def close(self) -> None:
        """Try once more to send the reports, and close the channels."""
        for task in filter(None, (self._asking, self._checking, self._reporting)):
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task
        while self._unsent and await self._flush(_LAST_REPORT_TIMEOUT_S):
            pass
        await self._controllers.close()
