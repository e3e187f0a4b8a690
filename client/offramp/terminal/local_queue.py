"""Runs tasks on the terminal itself, a few at a time, and estimates the wait for them.

A task that has to wait is given up once its service's usual run time no longer fits before its
deadline. One that finds a worker free always runs, so a service that has become quicker is noticed.

A pipeline is refused if a later step's usual run time does not fit, and that step then never runs.
So a time that pipelines keep asking for, with no new run, is forgotten.
"""

import asyncio
import inspect
import math
import statistics
import time
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from offramp import wire
from offramp.v1.terminal_pb2 import TerminalState

LocalFunction = Callable[..., bytes] | Callable[..., Awaitable[bytes]]

_MAX_SERVICES = 1024
_SMOOTHING = 0.2  # the weight of the latest run in its service's mean
_RECENT_RUNS = 5  # whose median is the usual run time
_DOUBT_AFTER_S, _DOUBT_AFTER_RUNS = 5.0, 10  # whichever is longer


@dataclass(slots=True, eq=False)
class LocalRun:
    service: str
    due_s: float = math.inf  # with none, it waits for as long as its caller does
    started_s: float | None = None
    ended_s: float | None = None

    @property
    def run_s(self) -> float:
        """How long it has run so far."""
        if self.started_s is None:
            return 0.0
        return (self.ended_s or time.monotonic()) - self.started_s


class _RunTimes:
    def __init__(self, first_s: float) -> None:
        self.mean_s = first_s
        self.recent_s = deque([0.0], _RECENT_RUNS)  # so that one slow first run is not the usual
        self.asked_s = math.inf  # when a pipeline first asked for it since its last run

    def add(self, run_s: float) -> None:
        self.asked_s = math.inf
        self.mean_s += _SMOOTHING * (run_s - self.mean_s)
        self.recent_s.append(run_s)


_NO_RUNS = _RunTimes(0.0)


class LocalQueue:
    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._free_workers = asyncio.Semaphore(workers)
        self._threads = ThreadPoolExecutor(workers, "offramp-local")
        self._runs: dict[LocalRun, asyncio.Task[bytes]] = {}
        self._times: dict[str, _RunTimes] = {}

    def write_state(self, state: TerminalState) -> None:
        waiting = max(len(self._runs) - self._workers, 0)
        state.free_cpu_share = float(len(self._runs) < self._workers)
        state.waiting_tasks = waiting
        state.queue_s = sum(map(self._left_s, self._runs)) / self._workers

    def _left_s(self, run: LocalRun) -> float:
        """A run that is past its service's mean is taken to need half as long again."""
        left_s = self._times.get(run.service, _NO_RUNS).mean_s - run.run_s
        return left_s if left_s > 0 else run.run_s / 2

    def _usual_s(self, service: str) -> float:
        """Its run time here. 0 until it has run twice."""
        return statistics.median_low(self._times.get(service, _NO_RUNS).recent_s)

    def later_step_s(self, service: str) -> float:
        """The time to set aside for it in a pipeline. 0: it is not known."""
        usual_s, now_s = self._usual_s(service), time.monotonic()
        if times := self._times.get(service):
            times.asked_s = min(times.asked_s, now_s)
            if now_s - times.asked_s > max(_DOUBT_AFTER_S, _DOUBT_AFTER_RUNS * usual_s):
                del self._times[service]
                return 0.0
        return usual_s

    def _slack_s(self, run: LocalRun) -> float:
        return run.due_s - self._usual_s(run.service) - time.monotonic()

    async def run(self, run: LocalRun, function: LocalFunction, *inputs: bytes) -> bytes:
        """Raises TimeoutError, with `run` not started, if it is given up.

        If this is cancelled, a function that has started on a thread still runs to its end.
        """
        task = self._runs[run] = asyncio.create_task(self._run_when_free(run, function, *inputs))
        task.add_done_callback(lambda _: self._forget(run))
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            if run.started_s is None or inspect.iscoroutinefunction(function):
                task.cancel()
            raise

    async def _run_when_free(self, run: LocalRun, function: LocalFunction, *inputs: bytes) -> bytes:
        waits = self._free_workers.locked()
        async with asyncio.timeout(self._slack_s(run) if waits else None):
            await self._free_workers.acquire()
        try:
            if waits and self._slack_s(run) < 0.0:  # by the runs that ended while it waited
                raise TimeoutError
            run.started_s = time.monotonic()
            output: object
            if inspect.iscoroutinefunction(function):
                output = function(*inputs)
            else:
                output = await asyncio.wrap_future(self._threads.submit(_call, function, *inputs))
            if inspect.isawaitable(output):
                output = await output
            run.ended_s = time.monotonic()
        finally:
            self._free_workers.release()
        times = self._times[run.service] = self._times.pop(run.service, _RunTimes(run.run_s))
        times.add(run.run_s)
        if len(self._times) > _MAX_SERVICES:
            del self._times[next(iter(self._times))]
        return wire.as_payload("the local function's result", output)

    def _forget(self, run: LocalRun) -> None:
        task = self._runs.pop(run)
        if not task.cancelled():
            task.exception()  # or asyncio would log the error of a run that nobody waits for

    def close(self) -> None:
        for task in self._runs.values():
            task.cancel()
        self._threads.shutdown(wait=False, cancel_futures=True)


def _call(function: LocalFunction, *inputs: bytes) -> object:
    try:
        return function(*inputs)
    except (SystemExit, StopIteration) as error:  # either would break the event loop
        raise RuntimeError(f"the function raised {error!r}") from error
