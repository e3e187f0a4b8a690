"""A worker process for each core.

The standard library's pools can neither stop a running call nor say which call killed a worker.
"""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from offramp.errors import OfframpError
from offramp.node.worker import exit_with_parent
from offramp_trainer.jobs.calls import ONE_THREAD, execute


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _work(connection: Connection) -> None:
    threading.Thread(target=exit_with_parent, daemon=True).start()
    with suppress(EOFError, OSError):
        while True:
            connection.send(execute(connection.recv_bytes()))


@contextmanager
def _worker_environment() -> Iterator[None]:
    """A process started inside this block uses one BLAS thread, and does not receive Ctrl-C."""
    resource_tracker.ensure_running()  # starting it would unblock the signal
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    before = {name: os.environ[name] for name in ONE_THREAD if name in os.environ}
    os.environ.update(ONE_THREAD)
    try:
        yield
    finally:
        for name in ONE_THREAD:
            del os.environ[name]
        os.environ.update(before)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class LocalPool:
    """Workers start when there is a call for them."""

    def __init__(self) -> None:
        self._cores = core_count()
        self._processes: dict[Connection, BaseProcess] = {}
        self._running: dict[Connection, int] = {}

    def has_room(self) -> bool:
        return len(self._running) < self._cores

    def _new_worker(self) -> Connection:
        context = multiprocessing.get_context("spawn")
        parent_end, child_end = context.Pipe()
        with child_end, _worker_environment():
            process = context.Process(target=_work, args=(child_end,), daemon=True)
            process.start()
            self._processes[parent_end] = process
        return parent_end

    def start(self, number: int, call: bytes) -> None:
        idle = (connection for connection in self._processes if connection not in self._running)
        connection = next(idle, None) or self._new_worker()
        self._running[connection] = number
        with suppress(OSError):  # a dead worker is reported when its result is read
            connection.send_bytes(call)

    def next_ended(self) -> tuple[int, bytes | Exception]:
        """Wait for a call to end, and give its number and result."""
        ready = wait(self._running)
        connection = next(each for each in self._running if each in ready)
        number = self._running.pop(connection)
        try:
            return number, connection.recv()
        except (EOFError, OSError):
            process = self._processes[connection]
            process.join(5)
            killed = process.exitcode == -signal.SIGKILL
            how = "was killed, perhaps for memory" if killed else f"ended with {process.exitcode}"
            return number, OfframpError(f"its worker {how}; the same command resumes")

    def close(self) -> None:
        """Stop at once, and abandon the calls that are running."""
        for process in self._processes.values():
            process.kill()
        for connection, process in self._processes.items():
            process.join()
            connection.close()
