"""The agent's hold on one worker process."""

import multiprocessing
import pickle
import signal
import threading
from multiprocessing.connection import wait

from offramp.errors import OfframpError, UsageError
from offramp.node.settings import NodeSettings
from offramp.node.worker import Answer, Order, Source, work

_SPAWN = multiprocessing.get_context("spawn")  # gRPC does not survive a fork
_EXIT_S = 0.5
_POLL_S = 1.0


class WorkerLost(OfframpError):
    """A worker could not start, died, or outstayed its time."""


def source_of(node: NodeSettings) -> Source:
    """The handlers by name, for workers to import."""
    for service, handler in node.handlers.items():
        try:
            pickle.dumps(handler)
        except Exception as error:
            raise UsageError(
                f"service {service!r}: workers cannot import its function ({error}); define it "
                "at the top level of a module, or start the node with `offramp node MODULE:OBJECT`"
            ) from None
    return pickle.dumps(node.handlers)


class WorkerProcess:
    """Any thread may `kill` it. The other methods belong to one."""

    # multiprocessing reaps every child when it starts one, which races with another's `join`.
    _reaping = threading.Lock()

    def __init__(self, source: Source, cpus: list[int]) -> None:
        try:
            self._pipe, theirs = _SPAWN.Pipe()
            self._process = _SPAWN.Process(target=work, args=(theirs, source, cpus))
            with theirs, self._reaping:
                self._process.start()
        except OSError as error:
            raise WorkerLost(f"cannot start a worker: {error.strerror}") from None

    def await_ready(self) -> None:
        try:
            problem = self._pipe.recv()
        except (EOFError, OSError):
            raise WorkerLost(
                f"a worker {self._fate()} as it started; a script that starts a node must do so "
                'under `if __name__ == "__main__":`'
            ) from None
        if problem:
            raise WorkerLost(f"a worker cannot load the services: {problem}")

    @property
    def alive(self) -> bool:
        return not wait([self._process.sentinel], 0.0)

    def run(self, order: Order, timeout_s: float) -> Answer:
        try:
            self._pipe.send(order)
            if not self._pipe.poll(timeout_s):
                raise WorkerLost(
                    "its worker was still busy long after the deadline, and was killed"
                )
            answer: Answer = self._pipe.recv()
        except (EOFError, OSError):
            raise WorkerLost(f"its worker {self._fate()}") from None
        return answer

    def _fate(self) -> str:
        wait([self._process.sentinel], _POLL_S)
        with self._reaping:
            self._process.join(_EXIT_S)
            code = self._process.exitcode
        if code is None:
            return "closed its pipe"
        if code < 0:
            return f"died of signal {-code} ({signal.strsignal(-code)})"
        return f"exited with {code}"

    def kill(self) -> None:
        self._process.kill()

    def close(self, gently: bool) -> None:
        """`gently` gives an idle worker a moment to flush its output and exit."""
        self._pipe.close()
        if gently:
            wait([self._process.sentinel], _EXIT_S)
        self._process.kill()
        wait([self._process.sentinel], _POLL_S)
        with self._reaping:
            self._process.join(_EXIT_S)
