"""What runs in a worker process, for as long as its agent lives.

It has a pipe to the agent for each task that it can run at once. The pipes are private to the two.
A payload crosses them as bytes, and nothing that came over the network is ever unpickled.
"""

import contextlib
import inspect
import os
import pickle
import signal
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterator
from multiprocessing import parent_process
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Literal, NamedTuple, cast

from offramp import wire
from offramp.imports import import_object
from offramp.node.current_task import RunningTask, running_task
from offramp.node.settings import Handler, NodeSettings, Setup

_MAX_ERROR_CHARACTERS = 2000

# Where a worker finds its functions: MODULE:OBJECT, or the agent's own pickle of their names.
HandlerSource = str | bytes
ParameterValue = str | int | float | bool


class WorkerRequest(NamedTuple):
    task: RunningTask
    service: str
    inputs: tuple[bytes, ...]
    parameters: dict[str, ParameterValue]
    interrupt_after_s: float | None
    niceness: int  # above the agent's own


class WorkerReply(NamedTuple):
    kind: Literal["done", "raised", "interrupted", "lost"]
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


def _done(output: object) -> WorkerReply:
    return WorkerReply("done", wire.as_payload("the handler's result", output))


def _raised(error: BaseException) -> WorkerReply:
    return WorkerReply("raised", error=_describe(error), trace=traceback.format_exc())


def _finished(result: object) -> object:
    """An `async` function runs on an event loop of its own."""
    if not inspect.iscoroutine(result):
        return result
    import asyncio  # slow to import, and most handlers do without

    return asyncio.run(result)


def _run(handler: Handler, request: WorkerRequest) -> WorkerReply:
    running_task.set(request.task)
    try:
        with _interrupting(request.interrupt_after_s):
            output = _finished(handler(*request.inputs, **request.parameters))
        return _done(output)
    except Interrupted:
        return WorkerReply("interrupted")
    except Exception as error:
        return _raised(error)


async def _run_overlapping(handler: Handler, request: WorkerRequest) -> WorkerReply:
    import asyncio

    running_task.set(request.task)
    timeout = asyncio.timeout(request.interrupt_after_s)
    try:
        async with timeout:
            output = await cast(Awaitable[object], handler(*request.inputs, **request.parameters))
        return _done(output)
    except (Exception, asyncio.CancelledError) as error:
        return WorkerReply("interrupted") if timeout.expired() else _raised(error)


class _CannotStart(Exception):
    """Its message is for the user."""


def _load(source: HandlerSource) -> tuple[dict[str, Handler], Setup | None]:
    try:
        if isinstance(source, bytes):
            return cast(tuple[dict[str, Handler], Setup | None], pickle.loads(source))
        node = cast(NodeSettings, import_object(source))
        return node.handlers, node.setup
    except Exception as error:
        raise _CannotStart(f"a worker cannot load the services: {_describe(error)}") from None


@contextlib.contextmanager
def _setting_up() -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        own = (__file__, contextlib.__file__)
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename not in own]
        where = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
        raise _CannotStart(f"the node's setup failed{where}: {_describe(error)}") from None


def _answer(pipe: Connection, run: Callable[[WorkerRequest], WorkerReply]) -> None:
    """Returns when the agent closes the pipe."""
    with contextlib.suppress(EOFError, OSError):
        while True:
            pipe.send(run(pipe.recv()))


def _serve_in_turn(pipe: Connection, handlers: dict[str, Handler], setup: Setup | None) -> None:
    niceness = 0

    def run(request: WorkerRequest) -> WorkerReply:
        nonlocal niceness
        if request.niceness > niceness and hasattr(os, "setpriority"):
            _set_niceness(os.getpriority(os.PRIO_PROCESS, 0) + request.niceness - niceness)
            niceness = request.niceness
        return _run(handlers[request.service], request)

    with _setting_up():
        _finished(setup and setup())
    pipe.send(None)
    _answer(pipe, run)


async def _serve_overlapping(
    pipes: list[Connection], handlers: dict[str, Handler], setup: Setup | None
) -> None:
    """The setup and every task share one event loop. A thread for each pipe does its I/O."""
    import asyncio

    loop, closed = asyncio.get_running_loop(), asyncio.Event()

    def run(request: WorkerRequest) -> WorkerReply:
        running = _run_overlapping(handlers[request.service], request)
        return asyncio.run_coroutine_threadsafe(running, loop).result()

    def answer(pipe: Connection) -> None:
        with contextlib.suppress(Exception):  # the loop may have ended
            try:
                _answer(pipe, run)
            finally:
                loop.call_soon_threadsafe(closed.set)

    with _setting_up():
        if inspect.isawaitable(result := setup and setup()):
            await result
    pipes[0].send(None)
    for pipe in pipes:
        threading.Thread(target=answer, args=(pipe,), daemon=True).start()
    await closed.wait()


def work(pipes: list[Connection], source: HandlerSource, cpus: list[int], overlap: bool) -> None:
    """Load the handlers, run the setup, and send None or what went wrong. Then serve requests."""
    # Ignore signals sent to the whole process group: the agent drains and then stops its workers.
    # SIG_IGN would be inherited by the programs that a task starts.
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda *_: None)
    if cpus:
        for thread in _thread_ids():
            os.sched_setaffinity(thread, cpus)
    threading.Thread(target=exit_with_parent, daemon=True).start()
    with contextlib.suppress(OSError):
        try:
            handlers, setup = _load(source)
            if overlap:
                _finished(_serve_overlapping(pipes, handlers, setup))
            else:
                _serve_in_turn(pipes[0], handlers, setup)
        except _CannotStart as error:
            pipes[0].send(str(error))
