"""Runs a backlog on worker processes, each watched by a thread of its own.

Under `shares`, a task's share becomes its worker's nice value. That can only rise, so a task
gets the nicest idle worker that is not too nice for it. Fresh workers are kept in reserve, and
the nicest idle ones make way for them.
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
from offramp.node.worker import Order, Source
from offramp.node.worker_process import WorkerLost, WorkerProcess
from offramp.output import printable
from offramp.v1 import task_pb2
from offramp.v1.agent_pb2 import RunResponse

log = logging.getLogger("offramp.node")

_NICE_STEP = 1.25  # the ratio of Linux's CPU weights at neighbouring nice values
_NICEST = 19
_RESPAWN_S = 1.0  # after a worker fails to start
_IDLE_CHECK_S = 0.5


def missed(error: str) -> RunResponse:
    return RunResponse(outcome=task_pb2.OUTCOME_MISSED, error=error)


def _failed(error: str) -> RunResponse:
    return RunResponse(outcome=task_pb2.OUTCOME_FAILED, error=error)


def _shared_cpus(node: NodeSettings) -> list[int]:
    """Nice values divide only a CPU that is fought over, so `shares` keeps to its cores."""
    if node.discipline != "shares" or not hasattr(os, "sched_getaffinity"):
        return []
    return sorted(os.sched_getaffinity(0))[-node.cores :]


@dataclass(eq=False)
class _Worker:
    process: WorkerProcess | None = None
    ready: bool = False
    attempt: Attempt | None = None
    niceness: int = 0
    inbox: SimpleQueue[Attempt | None] = field(default_factory=SimpleQueue)  # None: retire


class Pool:
    """`changed` guards the backlog and the workers, and is notified when either changes."""

    def __init__(self, node: NodeSettings, source: Source) -> None:
        self.changed = threading.Condition()
        self.backlog = Backlog(node)
        self._node = node
        self._source = source
        self._cpus = _shared_cpus(node)
        self._reserve = node.cores if node.discipline == "shares" else 0
        self._workers: list[_Worker] = []
        self._threads: list[threading.Thread] = []
        self._problem = ""  # why the latest worker did not start
        self._closed = threading.Event()

    def start(self) -> None:
        """Returns once every worker has loaded the services."""
        with self.changed:
            self._dispatch()
            self.changed.wait_for(lambda: self._problem or all(w.ready for w in self._workers))
            if self._problem:
                raise OfframpError(self._problem)

    def submit(self, attempt: Attempt) -> None:
        with self.changed:
            self.backlog.admit(attempt, time.monotonic())
            self._dispatch()

    def withdraw(self, attempt: Attempt) -> None:
        """Drop a task whose deadline has passed or whose caller has gone, unless it has started."""
        with self.changed:
            if self.backlog.waiting.get(attempt.key) is attempt:
                self.backlog.end(attempt, missed("it was still waiting"), time.monotonic())
                self._dispatch()

    def _niceness(self, attempt: Attempt) -> int:
        if self._node.discipline != "shares":
            return 0
        return min(round(-math.log(attempt.share, _NICE_STEP)), _NICEST)

    def _idle(self) -> list[_Worker]:
        return [worker for worker in self._workers if worker.ready and worker.attempt is None]

    def _dispatch(self) -> None:
        """Start what can start, and what workers are lacking."""
        self.changed.notify_all()
        if self._closed.is_set():
            return
        self._start_tasks(time.monotonic())
        self._start_workers()

    def _start_tasks(self, now_s: float) -> None:
        if self._problem and not any(worker.ready for worker in self._workers):
            for attempt in self.backlog.in_order():
                self.backlog.end(attempt, _failed(self._problem), now_s)
        most = self._node.side_by_side
        for attempt in self.backlog.in_order() if len(self.backlog.running) < most else ():
            if len(self.backlog.running) >= most:
                break
            niceness = self._niceness(attempt)
            if attempt.due_s <= now_s:
                self.backlog.end(attempt, missed("it was still waiting"), now_s)
            elif fit := [worker for worker in self._idle() if worker.niceness <= niceness]:
                worker = max(fit, key=lambda worker: worker.niceness)
                worker.attempt, worker.niceness = attempt, niceness
                self.backlog.start(attempt, now_s)
                worker.inbox.put(attempt)

    def _start_workers(self) -> None:
        fresh = sum(w.attempt is None and not w.niceness for w in self._workers)
        used = sorted((w for w in self._idle() if w.niceness), key=lambda w: -w.niceness)
        for worker in used[: max(self._reserve - fresh, 0)]:
            self._workers.remove(worker)
            worker.inbox.put(None)
        while len(self._workers) < self._node.side_by_side + self._reserve:
            self._workers.append(worker := _Worker())
            thread = threading.Thread(target=self._watch, args=(worker,), daemon=True)
            self._threads = [*(other for other in self._threads if other.is_alive()), thread]
            thread.start()

    def _watch(self, worker: _Worker) -> None:
        retired = False
        try:
            process = worker.process = WorkerProcess(self._source, self._cpus)
            if not self._closed.is_set():
                process.await_ready()
                retired = self._serve(worker, process)
        except WorkerLost as error:
            with self.changed:
                self._problem = str(error)
                self._dispatch()
            if not self._closed.wait(_RESPAWN_S):
                log.error("%s", printable(str(error)))
        finally:
            if worker.process:
                worker.process.close(gently=retired)
            with self.changed:
                if worker in self._workers:
                    self._workers.remove(worker)
                self._dispatch()

    def _serve(self, worker: _Worker, process: WorkerProcess) -> bool:
        """Run tasks on a worker until it retires (True) or is lost."""
        with self.changed:
            worker.ready, self._problem = True, ""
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
        order = Order(service, attempt.request.payload, interrupt_s, niceness)
        try:
            answer = process.run(order, max(left_s, 0.0) + self._node.kill_after_s)
        except WorkerLost as error:
            log.warning("a task of %r failed: %s", service, error)
            return _failed(str(error)), False
        if answer.kind == "raised":
            trace = "\n  ".join(map(printable, answer.trace.splitlines()))
            log.warning("the handler of %r raised an error:\n  %s", service, trace)
            failed = task_pb2.OUTCOME_FAILED
            return RunResponse(outcome=failed, error=answer.error, handler_raised=True), True
        if answer.kind == "interrupted" or time.monotonic() > attempt.due_s:
            return missed("it was still running"), True
        return RunResponse(outcome=task_pb2.OUTCOME_ON_TIME, output=answer.output), True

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
