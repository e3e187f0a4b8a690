"""Replays a run in real time. Tasks arrive on schedule, whether or not replies have come."""

import math
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue

import grpc

from offramp.v1 import task_pb2, terminal_pb2
from offramp.v1.terminal_pb2 import DecideRequest, DecideResponse
from offramp.v1.terminal_pb2_grpc import TerminalServiceStub
from offramp_controller.service.gc_tuning import short_pauses
from offramp_controller.service.servicers import HELD_CALLS
from offramp_sim.engine.figures import Figures
from offramp_sim.engine.world import Event
from offramp_sim.replay.heartbeat_schedule import HeartbeatSchedule
from offramp_sim.replay.metrics import HarnessMetrics
from offramp_sim.replay.reporter import CALL_TIMEOUT_S, Reporter
from offramp_sim.replay.site import Site
from offramp_sim.run import Run

_CALLS_IN_FLIGHT = 128
_BATCH_TASKS = 512
# The longest that a task waits behind each call in flight: in all, and as a part of its deadline.
_PATIENCE_S, _PATIENCE = 0.02, 0.25
_SWITCH_S = 2e-4
_LONGEST_REPORT_S = 3.0  # between reports, so that none comes after the daemon's grace period
_LATE = 0.05  # of its deadline: a task made later than this was held up by the harness
_TOLERATED_LATE_SHARE = 0.01


@dataclass(frozen=True)
class Timing:
    """In the scenario's seconds. A task's lag runs from its arrival to acting on its reply."""

    mean_lag_s: float
    max_lag_s: float
    late_share: float  # of tasks, which the harness itself made late
    max_behind_s: float
    fell_behind: bool
    shed: int  # tasks that the daemon was too busy to decide, and so ran locally if they could


@dataclass(frozen=True)
class _Answered:
    arrivals_s: Sequence[float]
    responses: Sequence[DecideResponse]
    call_s: float
    shed: bool = False
    held: bool = False  # the controller made it wait, so its time is no lag


def _without_controller(request: DecideRequest) -> DecideResponse:
    """What a terminal does when it gets no decision."""
    local = request.can_run_locally and request.terminal_state.battery_level > 0
    return DecideResponse(
        key=task_pb2.TaskKey(task_id=request.task_id),
        placement=task_pb2.PLACEMENT_LOCAL if local else task_pb2.PLACEMENT_REJECT,
    )


@contextmanager
def _quick_thread_switches() -> Iterator[None]:
    """Python would let a call's thread wait up to 5 ms while the world is being played."""
    usual_s = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_S)
    try:
        yield
    finally:
        sys.setswitchinterval(usual_s)


class WallClock:
    def __init__(
        self, channel: grpc.Channel, run: Run, metrics: HarnessMetrics, speed: float
    ) -> None:
        self._report_lag_s = run.scenario.control.report_lag_s
        self._site, self._metrics, self._speed = Site(run, speed), metrics, speed
        self._reporter = Reporter(
            channel, speed, min(run.scenario.report_interval_s / speed, _LONGEST_REPORT_S)
        )
        self._terminals = TerminalServiceStub(channel)
        self._answered: SimpleQueue[Future[_Answered]] = SimpleQueue()
        self._waiters = ThreadPoolExecutor(HELD_CALLS)
        self._round_trip_s = self._jitter_s = 0.0  # on the wire, smoothed
        self._lag_s = self._max_lag_s = self._max_behind_s = 0.0
        self._tasks = self._late = self._shed = self._in_flight = 0
        self._windowed = False  # some task has waited in a window
        self._unsent: list[DecideRequest] = []
        self._arrivals_s: list[float] = []  # of the unsent

    def _call(self, requests: list[DecideRequest], arrivals_s: list[float]) -> _Answered:
        batch, began_s = terminal_pb2.DecideBatchRequest(requests=requests), time.monotonic()
        try:
            responses = self._terminals.DecideBatch(batch, timeout=CALL_TIMEOUT_S).responses
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.RESOURCE_EXHAUSTED:
                raise
            return _Answered(arrivals_s, [_without_controller(r) for r in requests], 0.0, shed=True)
        call_s = time.monotonic() - began_s
        for request, response in zip(requests, responses, strict=True):
            if response.placement == task_pb2.PLACEMENT_DEFERRED:
                self._waiters.submit(self._wait, request).add_done_callback(self._answered.put)
        return _Answered(arrivals_s, responses, call_s)

    def _wait(self, request: DecideRequest) -> _Answered:
        response = self._terminals.Decide(request, timeout=request.deadline_s + CALL_TIMEOUT_S)
        return _Answered([], [response], 0.0, held=True)

    def _arrive(self, arrival_s: float, now_s: float) -> None:
        request, behind_s = self._site.request(), now_s - arrival_s
        self._unsent.append(request)
        self._arrivals_s.append(arrival_s)
        self._tasks += 1
        self._late += behind_s / self._speed > _LATE * request.deadline_s
        self._max_behind_s = max(self._max_behind_s, behind_s)

    def _send(self, callers: ThreadPoolExecutor, now_s: float) -> None:
        """Take the time lost so far, and a slow round trip, off each unsent task's deadline."""
        requests, arrivals_s = self._unsent, self._arrivals_s
        self._unsent, self._arrivals_s = [], []
        for request, arrival_s in zip(requests, arrivals_s, strict=True):
            behind_s, deadline_s = (now_s - arrival_s) / self._speed, request.deadline_s
            lost_s = behind_s + self._round_trip_s + 2.0 * self._jitter_s
            request.deadline_s = max(deadline_s - lost_s, 0.01 * deadline_s)
            if request.hold:
                request.round_trip_s = self._round_trip_s
        for start in range(0, len(requests), _BATCH_TASKS):
            part = slice(start, start + _BATCH_TASKS)
            call = callers.submit(self._call, requests[part], arrivals_s[part])
            call.add_done_callback(self._answered.put)
            self._in_flight += 1

    def _sends_s(self) -> float:
        """When the unsent tasks go. They would only queue behind a call, so they share the next."""
        if not self._unsent:
            return math.inf
        # A call that waits in a window is no sign that the daemon is busy.
        calls = 0 if self._windowed else self._in_flight
        patience_s = min(_PATIENCE_S, _PATIENCE * self._unsent[0].deadline_s)
        return self._arrivals_s[0] + calls * patience_s * self._speed

    def _act(self, answered: _Answered, now_s: float) -> None:
        if answered.held:
            self._site.act(answered.responses[0], now_s)
            return
        self._metrics.add_call(answered.call_s, len(answered.responses))
        self._shed += answered.shed * len(answered.responses)
        for arrival_s, response in zip(answered.arrivals_s, answered.responses, strict=True):
            if response.placement != task_pb2.PLACEMENT_DEFERRED:
                self._site.act(response, now_s)
            self._lag_s += now_s - arrival_s
            self._max_lag_s = max(self._max_lag_s, now_s - arrival_s)
        # The controller allows for its own window, so a call that waited in one says nothing.
        if any(response.window for response in answered.responses):
            self._windowed = True
        elif not answered.shed:
            error_s = answered.call_s - self._round_trip_s
            self._round_trip_s += 0.05 * error_s
            self._jitter_s += 0.05 * (abs(error_s) - self._jitter_s)

    def _register(self) -> None:
        world = self._site.world
        world.next_event(math.inf)
        self._reporter.send(world.take_round())
        world.attempts.exact = False  # calls take time, so a node may rightly refuse a task
        world.attempts.report_interval_s = self._reporter.interval_s * self._speed

    def _play(self, callers: ThreadPoolExecutor, reports: HeartbeatSchedule) -> None:
        world, started_s = self._site.world, time.monotonic()
        answered: list[Future[_Answered]] = []
        while not world.all_arrived or world.reporting.pending:
            now_s = (time.monotonic() - started_s) * self._speed
            while (event := world.next_event(now_s))[0] is not Event.TIME_UP:
                self._arrive(event[1], now_s)
            self._in_flight -= sum(not call.result().held for call in answered)
            if now_s >= self._sends_s():
                self._send(callers, now_s)
            while answered:
                self._act(answered.pop(0).result(), now_s)
            reports.advance(now_s)
            wakes_s = min(world.next_arrival_s(), world.next_own_event_s())
            wakes_s = min(wakes_s, self._sends_s(), reports.next_s)
            wait_s = started_s + wakes_s / self._speed - time.monotonic()
            with suppress(Empty):
                answered.append(self._answered.get(timeout=max(wait_s, 0.0)))
                while not self._answered.empty():
                    answered.append(self._answered.get())
        reports.finish()

    def run(self) -> tuple[Figures, Timing]:
        self._register()
        callers = ThreadPoolExecutor(_CALLS_IN_FLIGHT)
        reports = HeartbeatSchedule(self._site, self._report_lag_s, self._metrics, self._reporter)
        try:
            with short_pauses(), _quick_thread_switches():
                self._play(callers, reports)
        finally:
            callers.shutdown(cancel_futures=True)
            self._waiters.shutdown(wait=False, cancel_futures=True)
            reports.thread.shutdown(cancel_futures=True)
            with suppress(grpc.RpcError):
                self._reporter.leave()
        figures = self._site.world.finish()
        late_share = self._late / self._tasks
        return figures, Timing(
            mean_lag_s=self._lag_s / self._tasks,
            max_lag_s=self._max_lag_s,
            late_share=late_share,
            max_behind_s=self._max_behind_s,
            fell_behind=late_share > _TOLERATED_LATE_SHARE,
            shed=self._shed,
        )
