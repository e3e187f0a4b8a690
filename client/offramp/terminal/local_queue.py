"""Runs tasks on the terminal itself, a few at a time, and estimates the wait for them."""

import asyncio
import inspect
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from offramp import wire
from offramp.v1.terminal_pb2 import TerminalState

LocalFunction = Callable[[bytes], bytes] | Callable[[bytes], Awaitable[bytes]]

_MAX_SERVICES = 1024
_SMOOTHING = 0.2  # the weight of the latest run in its service's mean


@dataclass(slots=True, eq=False)
class LocalRun:
    service: str
    started_s: float | None = None
    ended_s: float | None = None

    @property
    def run_s(self) -> float:
        """How long it has run so far."""
        if self.started_s is None:
            return 0.0
        return (self.ended_s or time.monotonic()) - self.started_s


class LocalQueue:
    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._free_workers = asyncio.Semaphore(workers)
        self._threads = ThreadPoolExecutor(workers, "offramp-local")
        self._runs: dict[LocalRun, asyncio.Task[bytes]] = {}
        self._mean_s: dict[str, float] = {}

    def write_state(self, state: TerminalState) -> None:
        waiting = max(len(self._runs) - self._workers, 0)
        state.free_cpu_share = float(len(self._runs) < self._workers)
        state.waiting_tasks = waiting
        # A run that is past its service's mean is assumed to need another half of its time so far.
        left_s = (
            left if (left := self._mean_s.get(run.service, 0.0) - run.run_s) > 0 else run.run_s / 2
            for run in self._runs
        )
        state.queue_s = sum(left_s) / self._workers

    async def run(self, run: LocalRun, function: LocalFunction, payload: bytes) -> bytes:
        """If this is cancelled, a function that has started on a thread still runs to its end."""
        task = self._runs[run] = asyncio.create_task(self._run_when_free(run, function, payload))
        task.add_done_callback(lambda _: self._forget(run))
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            if run.started_s is None or inspect.iscoroutinefunction(function):
                task.cancel()
            raise

    async def _run_when_free(self, run: LocalRun, function: LocalFunction, payload: bytes) -> bytes:
        async with self._free_workers:
            run.started_s = time.monotonic()
            output: object
            if inspect.iscoroutinefunction(function):
                output = function(payload)
            else:
                output = await asyncio.wrap_future(self._threads.submit(_call, function, payload))
            if inspect.isawaitable(output):
                output = await output
            run.ended_s = time.monotonic()
        mean_s = self._mean_s.pop(run.service, run.run_s)
        self._mean_s[run.service] = mean_s + _SMOOTHING * (run.run_s - mean_s)
        if len(self._mean_s) > _MAX_SERVICES:
            del self._mean_s[next(iter(self._mean_s))]
        return wire.as_payload("the local function's result", output)

    def _forget(self, run: LocalRun) -> None:
        task = self._runs.pop(run)
        if not task.cancelled():
            task.exception()  # or asyncio would log the error of a run that nobody waits for

    def close(self) -> None:
        for task in self._runs.values():
            task.cancel()
        self._threads.shutdown(wait=False, cancel_futures=True)


def _call(function: LocalFunction, payload: bytes) -> object:
    try:
        return function(payload)
    except (SystemExit, StopIteration) as error:  # either would break the event loop
        raise RuntimeError(f"the function raised {error!r}") from error
