"""Runs a backlog on worker processes, with a thread for each task that can run at once.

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
from offramp.node.current_task import RunningTask
from offramp.node.first_calls import FirstCalls
from offramp.node.settings import NodeSettings
from offramp.node.worker import HandlerSource, WorkerReply, WorkerRequest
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


def _named(attempt: Attempt) -> str:
    return f"task {printable(attempt.request_id)} of {attempt.request.service!r}"


def _response(attempt: Attempt, reply: WorkerReply, late_s: float) -> RunResponse:
    if reply.kind == "lost":
        log.warning("%s failed: %s", _named(attempt), reply.error)
        return _failed(reply.error)
    if reply.kind == "raised":
        trace = "\n  ".join(map(printable, reply.trace.splitlines()))
        log.warning("%s raised an error:\n  %s", _named(attempt), trace)
        return RunResponse(outcome=task_pb2.OUTCOME_FAILED, error=reply.error, handler_raised=True)
    if reply.kind == "interrupted" or late_s > 0:
        return missed("it was still running")
    return RunResponse(outcome=task_pb2.OUTCOME_ON_TIME, output=reply.output)


def _shared_cpus(node: NodeSettings) -> list[int]:
    """The CPUs to pin workers to under `shares`, since nice values matter only under contention."""
    if node.discipline != "shares" or not hasattr(os, "sched_getaffinity"):
        return []
    return sorted(os.sched_getaffinity(0))[-node.cores :]


@dataclass(eq=False)
class _Worker:
    process: WorkerProcess | None = None
    ready: bool = False
    attempts: list[Attempt] = field(default_factory=list)
    warm: set[str] = field(default_factory=set)  # the services of which it has finished a call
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
        self._slots = node.concurrency or 1  # of each worker
        self._first_calls = {service: FirstCalls(node.kill_after_s) for service in node.handlers}
        self._reserve = node.cores if node.discipline == "shares" else 0
        self._workers: list[_Worker] = []
        self._threads: list[threading.Thread] = []
        self._start_error = ""  # why the latest worker did not start
        self._closed = threading.Event()

    def start(self) -> None:
        """Returns once every worker has loaded the services and run the setup."""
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

    def _with_room(self) -> list[_Worker]:
        return [w for w in self._workers if w.ready and len(w.attempts) < self._slots]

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
            elif suitable := [
                worker for worker in self._with_room() if worker.niceness <= niceness
            ]:
                worker = max(suitable, key=lambda worker: (worker.niceness, -len(worker.attempts)))
                worker.niceness = niceness
                worker.attempts.append(attempt)
                self.backlog.start(attempt, now_s)
                worker.inbox.put(attempt)

    def _start_workers(self) -> None:
        fresh = sum(not w.attempts and not w.niceness for w in self._workers)
        used = sorted((w for w in self._with_room() if w.niceness), key=lambda w: -w.niceness)
        for worker in used[: max(self._reserve - fresh, 0)]:
            self._workers.remove(worker)
            worker.inbox.put(None)
        while len(self._workers) < self._node.max_running // self._slots + self._reserve:
            self._workers.append(worker := _Worker())
            thread = threading.Thread(target=self._supervise, args=(worker,), daemon=True)
            self._threads = [*(other for other in self._threads if other.is_alive()), thread]
            thread.start()

    def _supervise(self, worker: _Worker) -> None:
        concurrency = self._node.concurrency
        try:
            process = worker.process = WorkerProcess(self._source, self._cpus, concurrency)
            if not self._closed.is_set():
                process.await_ready()
                self._serve(worker, process)
        except WorkerLost as error:
            with self.changed:
                self._start_error = str(error)
                self._dispatch()
            if not self._closed.wait(_RESPAWN_S):
                log.error("%s", printable(str(error)))
        finally:
            if worker.process:
                worker.process.close(graceful=worker.ready)
            with self.changed:
                if worker in self._workers:
                    self._workers.remove(worker)
                self._dispatch()

    def _serve(self, worker: _Worker, process: WorkerProcess) -> None:
        """Run tasks on a worker until it is told to exit, or is lost and so no longer ready."""
        others = [
            threading.Thread(target=self._serve_slot, args=(worker, process, slot), daemon=True)
            for slot in range(1, self._slots)
        ]
        for thread in others:
            thread.start()
        with self.changed:
            worker.ready, self._start_error = True, ""
            self._dispatch()
        self._serve_slot(worker, process, 0)
        for thread in others:
            thread.join()
        with self.changed:
            for attempt in worker.attempts:
                self.backlog.end(attempt, _failed("its worker was lost"), time.monotonic())

    def _serve_slot(self, worker: _Worker, process: WorkerProcess, slot: int) -> None:
        survived = True
        while survived:
            try:
                attempt = worker.inbox.get(timeout=None if slot else _IDLE_CHECK_S)
            except Empty:
                with self.changed:
                    survived = bool(worker.attempts) or process.alive
                    worker.ready &= survived
                continue
            if attempt is None:
                break
            response, survived = self._run(worker, process, slot, attempt)
            with self.changed:
                self.backlog.end(attempt, response, time.monotonic())
                worker.attempts.remove(attempt)
                worker.ready &= survived
                self._dispatch()
        if not survived:
            process.kill()
        worker.inbox.put(None)  # for the next slot

    def _run(
        self, worker: _Worker, process: WorkerProcess, slot: int, attempt: Attempt
    ) -> tuple[RunResponse, bool]:
        """How the task ended, and whether its worker can take another."""
        service, first_calls = attempt.request.service, self._first_calls[attempt.request.service]
        is_first, level = service not in worker.warm, first_calls.level
        left_s = max(attempt.due_s - time.monotonic(), 0.0)
        left_s += first_calls.grace_s(level) if is_first else 0.0
        request = WorkerRequest(
            RunningTask(attempt.request_id, attempt.request.traceparent),
            service,
            attempt.inputs,
            attempt.parameters,
            left_s if self._node.cancels_running else None,
            worker.niceness,
        )
        try:
            reply = process.run(slot, request, left_s + self._node.kill_after_s)
        except WorkerLost as error:
            reply = WorkerReply("lost", error=str(error))
        late_s = time.monotonic() - attempt.due_s
        if is_first:
            self._first_call_ended(worker, attempt, reply, level, late_s)
        return _response(attempt, reply, late_s), reply.kind != "lost"

    def _first_call_ended(
        self, worker: _Worker, attempt: Attempt, reply: WorkerReply, level: int, late_s: float
    ) -> None:
        first_calls = self._first_calls[attempt.request.service]
        grace_s = first_calls.grace_s(level)
        with self.changed:
            if reply.kind == "done":
                worker.warm.add(attempt.request.service)
                first_calls.finished(late_s)
            elif reply.kind != "raised" and late_s >= grace_s:
                first_calls.cut_short(level)
        if late_s > 0 and grace_s and reply.kind != "raised":
            log.warning(
                "%s, the service's first in its worker, %s %.2g s after its deadline; "
                "if the handler loads or compiles something, do that in the node's `setup`",
                _named(attempt),
                "finished" if reply.kind == "done" else "was stopped",
                late_s,
            )

    def close(self) -> None:
        """End every worker. Tasks still held fail, so that their terminals try elsewhere."""
        with self.changed:
            self._closed.set()
            self.backlog.draining = True
            for attempt in (*self.backlog.waiting.values(), *self.backlog.running.values()):
                self.backlog.end(attempt, _failed("the node stopped"), time.monotonic())
            self.changed.notify_all()
            for worker in self._workers:
                worker.inbox.put(None)
                if worker.process and (worker.attempts or not worker.ready):
                    worker.process.kill()
        for thread in self._threads:
            thread.join()
