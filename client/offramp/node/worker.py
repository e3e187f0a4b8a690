"""What runs in a worker process: one task at a time, for as long as its agent lives.

The pipe to the agent is private to the two. A payload crosses it as bytes, and nothing that
came over the network is ever unpickled.
"""

import contextlib
import inspect
import os
import pickle
import signal
import threading
import traceback
from collections.abc import Iterator
from multiprocessing import parent_process
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Literal, NamedTuple, cast

from offramp import wire
from offramp.imports import import_object
from offramp.node.settings import Handler, NodeSettings

_MAX_ERROR_CHARACTERS = 2000

# Where a worker finds the handlers: MODULE:OBJECT, or the agent's own pickle of their names.
HandlerSource = str | bytes
ParameterValue = str | int | float | bool


class WorkerRequest(NamedTuple):
    service: str
    inputs: tuple[bytes, ...]
    parameters: dict[str, ParameterValue]
    interrupt_after_s: float | None
    niceness: int  # above the agent's own


class WorkerReply(NamedTuple):
    kind: Literal["done", "raised", "interrupted"]
    output: bytes = b""
    error: str = ""
    trace: str = ""


class Interrupted(BaseException):
    """Raised in a handler at its deadline. `except Exception` does not swallow it."""


def _describe(error: BaseException) -> str:
    text = traceback.format_exception_only(error)[-1].strip()[:_MAX_ERROR_CHARACTERS]
    return text.encode(errors="replace").decode()


def _thread_ids() -> list[int]:
    """Linux keeps a nice value and an affinity for each thread. Elsewhere 0 is the process."""
    return [int(path.name) for path in Path("/proc/self/task").glob("*")] or [0]


def _set_niceness(value: int) -> None:
    for thread in _thread_ids():
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.setpriority(os.PRIO_PROCESS, thread, value)


def exit_with_parent() -> None:
    if parent := parent_process():
        parent.join()
        os._exit(1)


@contextlib.contextmanager
def _interrupting(after_s: float | None) -> Iterator[None]:
    if after_s is None or not hasattr(signal, "setitimer"):
        yield
        return
    armed = True

    def interrupt(*_: object) -> None:
        if armed:
            raise Interrupted

    signal.signal(signal.SIGALRM, interrupt)
    try:
        signal.setitimer(signal.ITIMER_REAL, max(after_s, 1e-6))
        yield
    finally:
        armed = False
        signal.setitimer(signal.ITIMER_REAL, 0.0)


def _run(handler: Handler, request: WorkerRequest) -> WorkerReply:
    try:
        with _interrupting(request.interrupt_after_s):
            output: object = handler(*request.inputs, **request.parameters)
            if inspect.iscoroutine(output):
                import asyncio  # slow to import, and most handlers do without

                output = asyncio.run(output)
        return WorkerReply("done", wire.as_payload("the handler's result", output))
    except Interrupted:
        return WorkerReply("interrupted")
    except Exception as error:
        return WorkerReply("raised", error=_describe(error), trace=traceback.format_exc())


def _load(source: HandlerSource) -> dict[str, Handler]:
    if isinstance(source, str):
        return cast(NodeSettings, import_object(source)).handlers
    return cast(dict[str, Handler], pickle.loads(source))


def work(pipe: Connection, source: HandlerSource, cpus: list[int]) -> None:
    """Load the handlers and send None, or the error if that fails. Then serve requests."""
    # Ignore signals sent to the whole process group: the agent drains and then stops its workers.
    # SIG_IGN would be inherited by the programs that a task starts.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    if cpus:
        for thread in _thread_ids():
            os.sched_setaffinity(thread, cpus)
    threading.Thread(target=exit_with_parent, daemon=True).start()
    with contextlib.suppress(EOFError, OSError):
        try:
            handlers = _load(source)
        except Exception as error:
            pipe.send(_describe(error))
            return
        pipe.send(None)
        niceness = 0
        while True:
            request: WorkerRequest = pipe.recv()
            if request.niceness > niceness and hasattr(os, "setpriority"):
                _set_niceness(os.getpriority(os.PRIO_PROCESS, 0) + request.niceness - niceness)
                niceness = request.niceness
            pipe.send(_run(handlers[request.service], request))
