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
    functions = {f"service {service!r}": handler for service, handler in node.handlers.items()}
    for what, function in (*functions.items(), ("setup", node.setup)):
        try:
            pickle.dumps(function)
        except Exception as error:
            raise UsageError(
                f"{what}: workers cannot import its function ({error}); define it "
                "at the top level of a module, or start the node with `offramp node MODULE:OBJECT`"
            ) from None
    return pickle.dumps((node.handlers, node.setup))


class WorkerProcess:
    """Any thread may `kill` it. It has a slot for each task at once, each used by one thread."""

    # multiprocessing reaps every child when it starts one, which races with another's `join`.
    _reaping = threading.Lock()

    def __init__(self, source: HandlerSource, cpus: list[int], concurrency: int | None) -> None:
        try:
            ends = [_SPAWN.Pipe() for _ in range(concurrency or 1)]
            self._pipes, child_ends = [end for end, _ in ends], [end for _, end in ends]
            arguments = child_ends, source, cpus, concurrency is not None
            self._process = _SPAWN.Process(target=work, args=arguments)
            with self._reaping:
                self._process.start()
            for end in child_ends:
                end.close()
        except OSError as error:
            raise WorkerLost(f"cannot start a worker: {error.strerror}") from None

    def await_ready(self) -> None:
        try:
            problem = self._pipes[0].recv()
        except (EOFError, OSError):
            cause = self._exit_cause()
            hint = '; a script that starts a node must do so under `if __name__ == "__main__":`'
            raise WorkerLost(
                f"a worker {cause} as it started{hint if self._process.exitcode == 1 else ''}"
            ) from None
        if problem:
            raise WorkerLost(problem)

    @property
    def alive(self) -> bool:
        return not wait([self._process.sentinel], 0.0)

    def run(self, slot: int, request: WorkerRequest, timeout_s: float) -> WorkerReply:
        pipe = self._pipes[slot]
        try:
            pipe.send(request)
            if not pipe.poll(timeout_s):
                raise WorkerLost(
                    "its worker was still busy long after the deadline, and was killed"
                )
            reply: WorkerReply = pipe.recv()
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
        for pipe in self._pipes:
            pipe.close()
        if graceful:
            wait([self._process.sentinel], _EXIT_S)
        self._process.kill()
        wait([self._process.sentinel], _POLL_S)
        with self._reaping:
            self._process.join(_EXIT_S)
