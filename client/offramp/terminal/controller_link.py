"""All of a terminal's dealings with its controllers.

The rules that it keeps:

- One batch of requests is in flight at a time. Those that come meanwhile form the next.
- A request's deadline is what is left when it is sent, less the measured round trip.
- Once the controller has kept a task waiting too long it is taken to be down, until any call
  to it is answered. Meanwhile only reports and tasks with nowhere else to go are sent.
- Reports ride on requests, or follow alone a moment later, until they are acknowledged.
"""

import asyncio
import contextlib
import logging
import statistics
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import grpc

from offramp import wire
from offramp.access.credentials import Credentials
from offramp.channel import DENIED
from offramp.errors import AccessDenied, UsageError
from offramp.terminal.controllers import Controllers
from offramp.v1 import terminal_pb2
from offramp.v1.terminal_pb2 import DecideRequest, DecideResponse, Report, Reports

log = logging.getLogger("offramp.terminal")

_BATCH = 256
_REPORTS_PER_CALL = 1024
_UNSENT_REPORTS = 16_384  # through a long outage the oldest are dropped
_REPORT_AFTER_S = 0.1
_CALL_TIMEOUT_S = 2.0
_LAST_REPORT_TIMEOUT_S = 1.0
_SETTLING_S = 2.0  # after an outage, for the nodes to be heard again


@dataclass(slots=True)
class _Question:
    request: DecideRequest
    due_s: float
    reply: "asyncio.Future[DecideResponse | None]"


class ControllerLink:
    """`describe` adds the terminal's state to a request just before it is sent."""

    def __init__(
        self,
        targets: Sequence[str],
        credentials: Credentials,
        sender: str,
        incarnation: int,
        describe: Callable[[DecideRequest], None],
    ) -> None:
        self.target = " or ".join(targets)
        self.down = False
        self._sender, self._incarnation = sender, incarnation
        self._describe = describe
        self._controllers = Controllers(targets, credentials)
        self._questions: deque[_Question] = deque()
        self._unsent: deque[Report] = deque(maxlen=_UNSENT_REPORTS)
        self._sequence = 0
        self._round_trips_s: deque[float] = deque(maxlen=9)
        self._epoch, self._settled_s = "", 0.0
        self._asking: asyncio.Task[None] | None = None
        self._reporting: asyncio.Task[None] | None = None

    @property
    def round_trip_s(self) -> float:
        return statistics.median_low(self._round_trips_s or [0.0])

    @property
    def just_returned(self) -> bool:
        """The controller may not have heard from its nodes since its restart or pause."""
        return time.monotonic() < self._settled_s

    async def ask(
        self, request: DecideRequest, due_s: float, wait_s: float
    ) -> DecideResponse | None:
        """None: there was no answer within `wait_s`."""
        question = _Question(request, due_s, asyncio.get_running_loop().create_future())
        self._questions.append(question)
        if self._asking is None or self._asking.done():
            self._asking = asyncio.create_task(self._send_questions())
        try:
            async with asyncio.timeout(wait_s):
                return await question.reply
        except TimeoutError:
            self._lost(f"no answer in {wait_s:.3g} s")
            return None

    def report(self, report: Report) -> None:
        self._sequence += 1
        report.sequence = self._sequence
        self._unsent.append(report)
        self._keep_reporting()

    def _keep_reporting(self) -> None:
        if self._reporting is None or self._reporting.done():
            self._reporting = asyncio.create_task(self._send_reports())

    def _lost(self, cause: str) -> None:
        if not self.down:
            log.info("the controller at %s does not answer: %r", self.target, cause)
        self.down = True
        self._keep_reporting()

    def _heard(self, epoch: str) -> None:
        if self.down or (self._epoch and epoch != self._epoch):
            self._settled_s = time.monotonic() + _SETTLING_S
        self.down, self._epoch = False, epoch

    def _take_reports(self) -> Reports:
        count = min(len(self._unsent), _REPORTS_PER_CALL)
        reports = [self._unsent.popleft() for _ in range(count)]
        return Reports(sender=self._sender, sender_incarnation=self._incarnation, reports=reports)

    def _put_back(self, reports: Reports) -> None:
        self._unsent = deque([*reports.reports, *self._unsent], maxlen=_UNSENT_REPORTS)

    async def _send_questions(self) -> None:
        while self._questions:
            taken = (self._questions.popleft() for _ in range(min(len(self._questions), _BATCH)))
            if batch := [question for question in taken if not question.reply.done()]:
                await self._send_batch(batch)
                await asyncio.sleep(0)  # tasks sent here take their place in the local queue

    def _compose(self, batch: list[_Question], reports: Reports) -> terminal_pb2.DecideBatchRequest:
        now_s, round_trip_s = time.monotonic(), self.round_trip_s
        for question in batch:
            left_s = question.due_s - now_s
            question.request.deadline_s = max(left_s - round_trip_s, 0.1 * left_s, wire.LEAST)
            self._describe(question.request)
        message = terminal_pb2.DecideBatchRequest(requests=[q.request for q in batch])
        if reports.reports:
            message.requests[0].reports.CopyFrom(reports)
        return message

    async def _send_batch(self, batch: list[_Question]) -> None:
        began_s, reports = time.monotonic(), self._take_reports()
        try:
            reply = await self._controllers.call(
                lambda stub: stub.DecideBatch,
                lambda: self._compose(batch, reports),
                _CALL_TIMEOUT_S,
            )
        except asyncio.CancelledError:
            self._put_back(reports)
            raise
        except grpc.RpcError as error:
            self._put_back(reports)
            self._fail(batch, error)
            return
        self._round_trips_s.append(time.monotonic() - began_s)
        for question, response in zip(batch, reply.responses, strict=True):
            self._heard(response.epoch)
            if not question.reply.done():
                question.reply.set_result(response)

    def _fail(self, batch: list[_Question], error: grpc.RpcError) -> None:
        waiting = [question.reply for question in batch if not question.reply.done()]
        if error.code() in (*DENIED, grpc.StatusCode.INVALID_ARGUMENT):
            kind = AccessDenied if error.code() in DENIED else UsageError
            for reply in waiting:
                reply.set_exception(kind(f"the controller refused: {error.details()}"))
            return
        self._lost(error.details() or error.code().name)
        for reply in waiting:
            reply.set_result(None)

    async def _flush(self, timeout_s: float) -> bool:
        """Send a call's worth of reports, or none, just to see whether it is answered."""
        request = terminal_pb2.ReportOutcomesRequest(reports=self._take_reports())
        try:
            reply = await self._controllers.call(
                lambda stub: stub.ReportOutcomes, lambda: request, timeout_s
            )
        except asyncio.CancelledError:
            self._put_back(request.reports)
            raise
        except grpc.RpcError as error:
            self._put_back(request.reports)
            if error.code() in DENIED:
                self.down = False  # so that the next task asks, and its caller hears why
            return False
        self._heard(reply.epoch)
        return True

    async def _send_reports(self) -> None:
        while self._unsent or self.down:
            await asyncio.sleep(_REPORT_AFTER_S)
            while (self._unsent or self.down) and await self._flush(_CALL_TIMEOUT_S):
                if len(self._unsent) < _REPORTS_PER_CALL:
                    break

    async def close(self) -> None:
        """Make one last try at the reports."""
        for task in filter(None, (self._asking, self._reporting)):
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task
        while self._unsent and await self._flush(_LAST_REPORT_TIMEOUT_S):
            pass
        await self._controllers.close()
