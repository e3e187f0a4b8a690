"""The gRPC services. Each call is handed to the daemon, and each refusal becomes a status."""

import functools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any, NoReturn, TypeVar, cast

import grpc
from google.rpc import error_details_pb2, status_pb2
from grpc_reflection.v1alpha import reflection
from grpc_status import rpc_status

from offramp.access.guard import caller
from offramp.errors import AccessDenied, OfframpError
from offramp.v1 import (
    node_pb2,
    node_pb2_grpc,
    operator_pb2,
    operator_pb2_grpc,
    replay_pb2,
    replay_pb2_grpc,
    terminal_pb2,
    terminal_pb2_grpc,
)
from offramp.v1.terminal_pb2 import DecideResponse
from offramp_controller.errors import BadRequest, LimitReached, UnknownNode, WrongState
from offramp_controller.service import ownership
from offramp_controller.service.daemon import Daemon, Deferred
from offramp_controller.service.overload import Expired, RefusingPool

F = TypeVar("F", bound=Callable[..., Any])
Context = grpc.ServicerContext

# Each takes a thread. Terminals' unary calls have threads of their own, and so have nodes' calls.
CALLS_IN_FLIGHT = 256
HELD_CALLS = 1024
OPEN_STREAMS = 128
REFLECTION_STREAMS = 16
UNREAD_REPLIES = 1024  # a stream is not read further until its caller takes some
_READING_THREADS = 64  # for terminals' calls whose requests are still on their way

_CODES = {
    AccessDenied: grpc.StatusCode.PERMISSION_DENIED,
    Expired: grpc.StatusCode.DEADLINE_EXCEEDED,
    UnknownNode: grpc.StatusCode.NOT_FOUND,
    WrongState: grpc.StatusCode.FAILED_PRECONDITION,
    LimitReached: grpc.StatusCode.RESOURCE_EXHAUSTED,
}


def _abort(context: Context, error: OfframpError) -> NoReturn:
    code = _CODES.get(type(error), grpc.StatusCode.INVALID_ARGUMENT)
    status = status_pb2.Status(code=code.value[0], message=str(error)[:500])
    if isinstance(error, BadRequest):
        details = error_details_pb2.BadRequest()
        details.field_violations.add(field=error.field, description=error.problem[:500])
        status.details.add().Pack(details)
    context.abort_with_status(rpc_status.to_status(status))


def _refusing(method: F) -> F:
    @functools.wraps(method)
    def call(self: object, request: object, context: Context) -> object:
        try:
            return method(self, request, context)
        except OfframpError as error:
            _abort(context, error)

    return cast(F, call)


def _run_on(pool: ThreadPoolExecutor, servicer: object, *names: str) -> None:
    for name in names:
        method: Any = functools.partial(getattr(servicer, name))
        method.experimental_thread_pool = pool
        setattr(servicer, name, method)


def _delivered(reply: Deferred) -> DecideResponse:
    if isinstance(reply, Exception):
        raise reply
    return reply


class _Admission:
    """Lets so many callers in at once, and refuses the rest without making them wait."""

    def __init__(self, places: int, what: str, on_refusal: Callable[[], object] = tuple) -> None:
        self._message = f"the daemon already has {places} {what}"
        self._places: list[None] = [None] * places  # popping and appending are atomic
        self._on_refusal = on_refusal

    def refusal(self) -> str:
        """Why a caller is refused before it tries to enter, or "" if there is room."""
        if self._places:
            return ""
        self._on_refusal()
        return self._message

    def __enter__(self) -> None:
        try:
            self._places.pop()
        except IndexError:
            self._on_refusal()
            raise LimitReached(self._message) from None

    def __exit__(self, *_: object) -> None:
        self._places.append(None)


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
        self._calls = _Admission(CALLS_IN_FLIGHT, "calls from terminals in flight", count)
        self._streams = _Admission(OPEN_STREAMS, "open streams", count)
        self._held_calls = _Admission(HELD_CALLS, "calls waiting for held tasks", count)
        self.pool = RefusingPool(
            CALLS_IN_FLIGHT + HELD_CALLS + _READING_THREADS, "offramp-terminal", self._refusal
        )
        _run_on(self.pool, self, "Decide", "DecideBatch", "ReportOutcomes")

    def _refusal(self, left_s: float) -> str:
        if self._queue.has_time(left_s):
            return self._calls.refusal()
        self._queue.count("late" if left_s > 0.0 else "expired")
        return "the daemon is too busy to answer within the call's timeout"

    @_refusing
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

    @_refusing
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
            _abort(context, error)

    @_refusing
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


class Nodes(node_pb2_grpc.NodeServiceServicer):
    """Runs on `pool`, since callers that withhold their requests can tie up any shared one."""

    def __init__(self, daemon: Daemon, pool: ThreadPoolExecutor) -> None:
        self._daemon = daemon
        _run_on(pool, self, "Register", "Heartbeat", "Leave")

    @_refusing
    def Register(
        self, request: node_pb2.RegisterRequest, context: Context
    ) -> node_pb2.RegisterResponse:
        ownership.check_node(caller(), request.node.name)
        with self._daemon.locked() as (frontend, now_s):
            return frontend.register(request, now_s)

    @_refusing
    def Heartbeat(
        self, request: node_pb2.HeartbeatRequest, context: Context
    ) -> node_pb2.HeartbeatResponse:
        ownership.check_node(caller(), request.node.name)
        return self._daemon.heartbeat(request)

    @_refusing
    def Leave(self, request: node_pb2.LeaveRequest, context: Context) -> node_pb2.LeaveResponse:
        ownership.check_node(caller(), request.node)
        with self._daemon.locked() as (frontend, now_s):
            frontend.leave(request.node, request.incarnation, now_s)
        return node_pb2.LeaveResponse()


class Operators(operator_pb2_grpc.OperatorServiceServicer):
    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon

    def Status(
        self, request: operator_pb2.StatusRequest, context: Context
    ) -> operator_pb2.StatusResponse:
        with self._daemon.locked() as (frontend, now_s):
            status = frontend.status(now_s)
        status.replay_clock = self._daemon.replaying
        return status

    @_refusing
    def ReloadPolicy(
        self, request: operator_pb2.ReloadPolicyRequest, context: Context
    ) -> operator_pb2.ReloadPolicyResponse:
        try:
            policy = self._daemon.reload(request.policy)
        except OfframpError as error:
            raise BadRequest("policy", str(error)) from None
        return operator_pb2.ReloadPolicyResponse(
            policy=policy.name, policy_revision=policy.revision
        )

    @_refusing
    def DrainNode(
        self, request: operator_pb2.DrainNodeRequest, context: Context
    ) -> operator_pb2.DrainNodeResponse:
        with self._daemon.locked() as (frontend, _):
            frontend.drain(request.node, not request.resume)
        return operator_pb2.DrainNodeResponse()


class Reflection(reflection.ReflectionServicer):  # type: ignore[misc]
    def __init__(self, services: list[str]) -> None:
        super().__init__(services)
        self._streams = _Admission(REFLECTION_STREAMS, "open reflection streams")

    def ServerReflectionInfo(self, requests: Iterator[Any], context: Context) -> Iterator[Any]:
        try:
            with self._streams:
                yield from super().ServerReflectionInfo(requests, context)
        except OfframpError as error:
            _abort(context, error)


class Replays(replay_pb2_grpc.ReplayServiceServicer):
    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon

    @_refusing
    def Reset(self, request: replay_pb2.ResetRequest, context: Context) -> replay_pb2.ResetResponse:
        return replay_pb2.ResetResponse(epoch=self._daemon.reset(request))

    @_refusing
    def AdvanceClock(
        self, request: replay_pb2.AdvanceClockRequest, context: Context
    ) -> replay_pb2.AdvanceClockResponse:
        return self._daemon.advance_clock(request.clock_s)
