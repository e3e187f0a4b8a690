"""The agent's side of one worker process: it starts it, sends it tasks and stops it."""

import multiprocessing
import pickle
import signal
import threading
from multiprocessing.connection import wait

from offramp.errors import OfframpError, UsageError
from offramp.node.settings import NodeSettings
from offramp.node.worker import HandlerSource, WorkerReply, WorkerRequest, work

_SPAWN = multiprocessing.get_context("spawn")  # gRPC does not survive a fork
_EXIT_S = 0.5
_POLL_S = 1.0


class WorkerLost(OfframpError):
    """A worker could not start, died, or was still busy long after a task's deadline."""


def pickled_handlers(node: NodeSettings) -> HandlerSource:
    """Pickle stores a function by its name, so each worker imports the handlers itself."""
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
    """Any thread may `kill` it. Only its supervising thread calls the other methods."""

    # multiprocessing reaps every child when it starts one, which races with another's `join`.
    _reaping = threading.Lock()

    def __init__(self, source: HandlerSource, cpus: list[int]) -> None:
        try:
            self._pipe, child_end = _SPAWN.Pipe()
            self._process = _SPAWN.Process(target=work, args=(child_end, source, cpus))
            with child_end, self._reaping:
                self._process.start()
        except OSError as error:
            raise WorkerLost(f"cannot start a worker: {error.strerror}") from None

    def await_ready(self) -> None:
        try:
            problem = self._pipe.recv()
        except (EOFError, OSError):
            raise WorkerLost(
                f"a worker {self._exit_cause()} as it started; a script that starts a node "
                'must do so under `if __name__ == "__main__":`'
            ) from None
        if problem:
            raise WorkerLost(f"a worker cannot load the services: {problem}")

    @property
    def alive(self) -> bool:
        return not wait([self._process.sentinel], 0.0)

    def run(self, request: WorkerRequest, timeout_s: float) -> WorkerReply:
        try:
            self._pipe.send(request)
            if not self._pipe.poll(timeout_s):
                raise WorkerLost(
                    "its worker was still busy long after the deadline, and was killed"
                )
            reply: WorkerReply = self._pipe.recv()
        except (EOFError, OSError):
            raise WorkerLost(f"its worker {self._exit_cause()}") from None
        return reply

    def _exit_cause(self) -> str:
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

    def close(self, graceful: bool) -> None:
        """`graceful` gives an idle worker a moment to flush its output and exit."""
        self._pipe.close()
        if graceful:
            wait([self._process.sentinel], _EXIT_S)
        self._process.kill()
        wait([self._process.sentinel], _POLL_S)
        with self._reaping:
            self._process.join(_EXIT_S)
