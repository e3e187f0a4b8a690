"""The gRPC service that terminals call."""

import functools
import threading
from collections.abc import Iterator
from queue import SimpleQueue

import grpc

from offramp.access.guard import caller
from offramp.errors import OfframpError
from offramp.v1 import (
    terminal_pb2,
    terminal_pb2_grpc,
)
from offramp.v1.terminal_pb2 import DecideResponse
from offramp_controller.errors import BadRequest, LimitReached
from offramp_controller.service import ownership
from offramp_controller.service.daemon import Daemon
from offramp_controller.service.overload import RefusingPool
from offramp_controller.service.rpc import CallLimit, Context, abort, refusing, run_on
from offramp_controller.service.waiters import Deferred

# Each takes a thread. Unary calls have threads of their own, apart from streams and nodes' calls.
CALLS_IN_FLIGHT = 256
HELD_CALLS = 1024
OPEN_STREAMS = 128
UNREAD_REPLIES = 1024  # a stream is not read further until its caller takes some
_READING_THREADS = 64  # for calls whose requests are still on their way


def _delivered(reply: Deferred) -> DecideResponse:
    if isinstance(reply, Exception):
        raise reply
    return reply


class _Stream:
    """Reads a stream's requests on a thread of its own, so that they can share a window."""

    def __init__(self, daemon: Daemon, context: Context) -> None:
        self._daemon = daemon
        self._replies: SimpleQueue[Deferred | int] = SimpleQueue()  # at last, their number
        self._room = threading.Semaphore(UNREAD_REPLIES)
        self._error: Exception | None = None
        self._context = context
        self._grant = caller()
        self._held: dict[tuple[str, int, str], terminal_pb2.DecideRequest] = {}
        context.add_callback(self._close)

    def _close(self) -> None:
        self._room.release()
        if self._held:
            self._daemon.stop_waiting(self._replies.put, list(self._held.values()), True)

    def _read(self, requests: Iterator[terminal_pb2.DecideStreamRequest]) -> None:
        count = 0
        try:
            for message in requests:
                self._room.acquire()
                if not self._context.is_active():
                    break
                ownership.check_requests(self._grant, request := message.request)
                if request.hold:
                    key = request.terminal, request.terminal_incarnation, request.task_id
                    self._held[key] = request
                tenant = ownership.tenant(self._grant)
                if response := self._daemon.decide(request, self._replies.put, tenant):
                    self._replies.put(response)
                count += 1
        except grpc.RpcError:
            pass  # the caller cancelled
        except Exception as error:
            self._error = error.within("request") if isinstance(error, BadRequest) else error
        finally:
            self._replies.put(count)

    def replies(
        self, requests: Iterator[terminal_pb2.DecideStreamRequest]
    ) -> Iterator[terminal_pb2.DecideStreamResponse]:
        threading.Thread(
            target=self._read, args=(requests,), name="offramp-stream", daemon=True
        ).start()
        sent, due = 0, None
        while sent != due:
            reply = self._replies.get()
            if isinstance(reply, int):
                due = reply
                continue
            response = _delivered(reply)
            if self._held:
                key = response.key
                self._held.pop((key.terminal, key.terminal_incarnation, key.task_id), None)
            yield terminal_pb2.DecideStreamResponse(response=response)
            sent += 1
            self._room.release()
        if self._error:
            raise self._error


class Terminals(terminal_pb2_grpc.TerminalServiceServicer):
    def __init__(self, daemon: Daemon) -> None:
        self._daemon, self._queue = daemon, daemon.queue
        count = functools.partial(self._queue.count, "full")
        self._calls = CallLimit(CALLS_IN_FLIGHT, "calls from terminals in flight", count)
        self._streams = CallLimit(OPEN_STREAMS, "open streams", count)
        self._held_calls = CallLimit(HELD_CALLS, "calls waiting for held tasks", count)
        self.pool = RefusingPool(
            CALLS_IN_FLIGHT + HELD_CALLS + _READING_THREADS, "offramp-terminal", self._refusal
        )
        run_on(self.pool, self, "Decide", "DecideBatch", "ReportOutcomes")

    def _refusal(self, left_s: float) -> str:
        if self._queue.has_time(left_s):
            return self._calls.refusal()
        self._queue.count("late" if left_s > 0.0 else "expired")
        return "the daemon is too busy to answer within the call's timeout"

    @refusing
    def Decide(self, request: terminal_pb2.DecideRequest, context: Context) -> DecideResponse:
        self._queue.serve(context)
        later: SimpleQueue[Deferred] = SimpleQueue()
        with self._calls:
            ownership.check_requests(grant := caller(), request)
            response = self._daemon.decide(request, later.put, ownership.tenant(grant))
            if response or not request.hold:
                return response or _delivered(later.get())
        # It waits in a place of its own, since the reports that free a slot need the others.
        stop_waiting = functools.partial(self._daemon.stop_waiting, later.put, [request])
        try:
            with self._held_calls:
                if not context.add_callback(lambda: stop_waiting(True)):
                    stop_waiting(True)
                return _delivered(later.get())
        except LimitReached:
            stop_waiting(False)
            raise

    @refusing
    def DecideBatch(
        self, request: terminal_pb2.DecideBatchRequest, context: Context
    ) -> terminal_pb2.DecideBatchResponse:
        self._queue.serve(context)
        with self._calls:
            later: SimpleQueue[Deferred] = SimpleQueue()
            requests = request.requests[:]
            ownership.check_requests(grant := caller(), *requests)
            tenant = ownership.tenant(grant)
            response, waiting = self._daemon.decide_batch(requests, later.put, tenant)
            for _ in range(waiting):
                _delivered(later.get())
            return response

    def DecideStream(
        self, request_iterator: Iterator[terminal_pb2.DecideStreamRequest], context: Context
    ) -> Iterator[terminal_pb2.DecideStreamResponse]:
        try:
            with self._streams:
                yield from _Stream(self._daemon, context).replies(request_iterator)
        except OfframpError as error:
            abort(context, error)

    @refusing
    def ReportOutcomes(
        self, request: terminal_pb2.ReportOutcomesRequest, context: Context
    ) -> terminal_pb2.ReportOutcomesResponse:
        self._queue.serve(context)
        ownership.check_reports(caller(), request.reports)
        with self._calls, self._queue, self._daemon.locked() as (frontend, now_s):
            self._queue.check_caller()
            return terminal_pb2.ReportOutcomesResponse(
                acknowledged=frontend.report(request.reports, now_s), epoch=frontend.epoch
            )
