"""Runs a backlog on worker processes, each supervised by a thread of its own.

Under `shares`, a task's CPU share sets its worker's nice value, which a process can raise but not
lower. So a task gets the idle worker with the highest nice value that does not exceed its own.
To keep some workers at nice 0, the idle ones with the highest values are replaced.
"""

import logging
import math
import os
import threading
import time
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue

from offramp.errors import OfframpError
from offramp.node.backlog import Attempt, Backlog
from offramp.node.settings import NodeSettings
from offramp.node.worker import HandlerSource, WorkerRequest
from offramp.node.worker_process import WorkerLost, WorkerProcess
from offramp.output import printable
from offramp.v1 import task_pb2
from offramp.v1.agent_pb2 import RunRequest, RunResponse

log = logging.getLogger("offramp.node")

_NICE_STEP = 1.25  # the ratio of Linux's CPU weights at neighbouring nice values
_MAX_NICENESS = 19
_RESPAWN_S = 1.0  # after a worker fails to start
_IDLE_CHECK_S = 0.5


def missed(error: str) -> RunResponse:
    return RunResponse(outcome=task_pb2.OUTCOME_MISSED, error=error)


def _failed(error: str) -> RunResponse:
    return RunResponse(outcome=task_pb2.OUTCOME_FAILED, error=error)


def _shared_cpus(node: NodeSettings) -> list[int]:
    """The CPUs to pin workers to under `shares`, since nice values matter only under contention."""
    if node.discipline != "shares" or not hasattr(os, "sched_getaffinity"):
        return []
    return sorted(os.sched_getaffinity(0))[-node.cores :]


@dataclass(eq=False)
class _Worker:
    process: WorkerProcess | None = None
    ready: bool = False
    attempt: Attempt | None = None
    niceness: int = 0
    inbox: SimpleQueue[Attempt | None] = field(default_factory=SimpleQueue)  # None: exit


class WorkerPool:
    """`changed` guards the backlog and the workers, and is notified when either changes."""

    def __init__(self, node: NodeSettings, source: HandlerSource) -> None:
        self.changed = threading.Condition()
        self.backlog = Backlog(node)
        self._node = node
        self._source = source
        self._cpus = _shared_cpus(node)
        self._reserve = node.cores if node.discipline == "shares" else 0
        self._workers: list[_Worker] = []
        self._threads: list[threading.Thread] = []
        self._start_error = ""  # why the latest worker did not start
        self._closed = threading.Event()

    def start(self) -> None:
        """Returns once every worker has loaded the services."""
        with self.changed:
            self._dispatch()
            self.changed.wait_for(lambda: self._start_error or all(w.ready for w in self._workers))
            if self._start_error:
                raise OfframpError(self._start_error)

    def submit(self, attempt: Attempt) -> None:
        with self.changed:
            self.backlog.admit(attempt, time.monotonic())
            self._dispatch()
            attempt.waits = attempt.key in self.backlog.waiting

    def refuse(self, request: RunRequest, reason: str) -> RunResponse:
        """Turn a task away, so that the controller hears of it too."""
        attempt = Attempt(request, len(request.payload), due_s=0.0)
        with self.changed:
            self.backlog.admit(attempt, time.monotonic(), reason)
        return attempt.response

    def wait(self, attempt: Attempt) -> None:
        """Returns when the task has ended, or at its deadline."""
        while not attempt.ended.is_set() and time.monotonic() < attempt.due_s:
            look_again_s = attempt.due_s
            if attempt.waits:
                with self.changed:
                    now_s = time.monotonic()
                    look_again_s = min(self.backlog.give_up_if_late(attempt, now_s), look_again_s)
                    if attempt.ended.is_set():
                        self._dispatch()
            attempt.ended.wait(look_again_s - time.monotonic())

    def withdraw(self, attempt: Attempt) -> None:
        """Drop a task whose deadline has passed or whose caller has gone, unless it has started."""
        with self.changed:
            if self.backlog.waiting.get(attempt.key) is attempt:
                self.backlog.end(attempt, missed("it was still waiting"), time.monotonic())
                self._dispatch()

    def response(self, attempt: Attempt) -> RunResponse:
        """The answer for a caller who waits no longer."""
        with self.changed:
            self.withdraw(attempt)
            if attempt.ended.is_set():
                return attempt.response
            response = missed("it was still running")
            response.run_s = self.backlog.run_s(attempt, time.monotonic())
            return response

    def _niceness(self, attempt: Attempt) -> int:
        if self._node.discipline != "shares":
            return 0
        return min(round(-math.log(attempt.share, _NICE_STEP)), _MAX_NICENESS)

    def _idle(self) -> list[_Worker]:
        return [worker for worker in self._workers if worker.ready and worker.attempt is None]

    def _dispatch(self) -> None:
        """Give waiting tasks to idle workers, and start any workers that are missing."""
        self.changed.notify_all()
        if self._closed.is_set():
            return
        self._start_tasks(time.monotonic())
        self._start_workers()

    def _start_tasks(self, now_s: float) -> None:
        if self._start_error and not any(worker.ready for worker in self._workers):
            for attempt in self.backlog.in_order():
                self.backlog.end(attempt, _failed(self._start_error), now_s)
        limit = self._node.max_running
        for attempt in self.backlog.in_order() if len(self.backlog.running) < limit else ():
            if len(self.backlog.running) >= limit:
                break
            if attempt.waits:
                self.backlog.give_up_if_late(attempt, now_s)  # by the run that has just ended
                if attempt.ended.is_set():
                    continue
            niceness = self._niceness(attempt)
            if attempt.due_s <= now_s:
                self.backlog.end(attempt, missed("it was still waiting"), now_s)
            elif suitable := [worker for worker in self._idle() if worker.niceness <= niceness]:
                worker = max(suitable, key=lambda worker: worker.niceness)
                worker.attempt, worker.niceness = attempt, niceness
                self.backlog.start(attempt, now_s)
                worker.inbox.put(attempt)

    def _start_workers(self) -> None:
        fresh = sum(w.attempt is None and not w.niceness for w in self._workers)
        used = sorted((w for w in self._idle() if w.niceness), key=lambda w: -w.niceness)
        for worker in used[: max(self._reserve - fresh, 0)]:
            self._workers.remove(worker)
            worker.inbox.put(None)
        while len(self._workers) < self._node.max_running + self._reserve:
            self._workers.append(worker := _Worker())
            thread = threading.Thread(target=self._supervise, args=(worker,), daemon=True)
            self._threads = [*(other for other in self._threads if other.is_alive()), thread]
            thread.start()

    def _supervise(self, worker: _Worker) -> None:
        told_to_exit = False
        try:
            process = worker.process = WorkerProcess(self._source, self._cpus)
            if not self._closed.is_set():
                process.await_ready()
                told_to_exit = self._serve(worker, process)
        except WorkerLost as error:
            with self.changed:
                self._start_error = str(error)
                self._dispatch()
            if not self._closed.wait(_RESPAWN_S):
                log.error("%s", printable(str(error)))
        finally:
            if worker.process:
                worker.process.close(graceful=told_to_exit)
            with self.changed:
                if worker in self._workers:
                    self._workers.remove(worker)
                self._dispatch()

    def _serve(self, worker: _Worker, process: WorkerProcess) -> bool:
        """Run tasks on a worker until it is told to exit (True) or is lost (False)."""
        with self.changed:
            worker.ready, self._start_error = True, ""
            self._dispatch()
        while worker.ready:
            try:
                attempt = worker.inbox.get(timeout=_IDLE_CHECK_S)
            except Empty:
                with self.changed:
                    worker.ready = worker.attempt is not None or process.alive
                continue
            if attempt is None:
                return True
            response, survived = self._run(process, attempt, worker.niceness)
            with self.changed:
                self.backlog.end(attempt, response, time.monotonic())
                worker.attempt, worker.ready = None, survived
                self._dispatch()
        return False

    def _run(
        self, process: WorkerProcess, attempt: Attempt, niceness: int
    ) -> tuple[RunResponse, bool]:
        """How the task ended, and whether its worker can take another."""
        service, left_s = attempt.request.service, attempt.due_s - time.monotonic()
        interrupt_s = left_s if self._node.cancels_running else None
        request = WorkerRequest(service, attempt.inputs, attempt.parameters, interrupt_s, niceness)
        try:
            reply = process.run(request, max(left_s, 0.0) + self._node.kill_after_s)
        except WorkerLost as error:
            log.warning("a task of %r failed: %s", service, error)
            return _failed(str(error)), False
        if reply.kind == "raised":
            trace = "\n  ".join(map(printable, reply.trace.splitlines()))
            log.warning("the handler of %r raised an error:\n  %s", service, trace)
            failed = task_pb2.OUTCOME_FAILED
            return RunResponse(outcome=failed, error=reply.error, handler_raised=True), True
        if reply.kind == "interrupted" or time.monotonic() > attempt.due_s:
            return missed("it was still running"), True
        return RunResponse(outcome=task_pb2.OUTCOME_ON_TIME, output=reply.output), True

    def close(self) -> None:
        """End every worker. Tasks still held fail, so that their terminals try elsewhere."""
        with self.changed:
            self._closed.set()
            self.backlog.draining = True
            for attempt in (*self.backlog.waiting.values(), *self.backlog.running.values()):
                self.backlog.end(attempt, _failed("the node stopped"), time.monotonic())
            self.changed.notify_all()
            idle = self._idle()
            for worker in self._workers:
                worker.inbox.put(None)
                if worker.process and worker not in idle:
                    worker.process.kill()
        for thread in self._threads:
            thread.join()
