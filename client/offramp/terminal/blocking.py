"""The terminal, for code that blocks."""

import asyncio
import atexit
import functools
import threading
from collections.abc import Callable, Coroutine, Sequence
from contextlib import AbstractContextManager
from typing import Any, Concatenate, ParamSpec, TypeVar

from offramp import wire
from offramp.access.credentials import File
from offramp.errors import UsageError
from offramp.terminal.asynchronous import AsyncTerminal
from offramp.terminal.reach import Nodes

P = ParamSpec("P")
T = TypeVar("T")


def _blocking(
    method: Callable[Concatenate[AsyncTerminal, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["Terminal", P], T]:
    """A method of Terminal that waits for `method`, and has its signature and docstring."""

    @functools.wraps(method)
    def call(self: "Terminal", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._wait(method(self._terminal, *args, **kwargs))

    return call


class Terminal(AbstractContextManager["Terminal"]):
    """An AsyncTerminal on a thread of its own, with the same arguments and methods.

    Any number of threads may share it, and their calls are batched.
    """

    def __init__(
        self,
        target: str | Sequence[str] = wire.DEFAULT_TARGET,
        *,
        name: str | None = None,
        tls_ca: File | None = None,
        token_file: File | None = None,
        patience: float = 0.2,
        local_workers: int = 1,
        speed_hz: float | None = None,
        energy_j_per_cycle: float | None = None,
        transmit_power_w: float = 0.0,
    ) -> None:
        self._terminal = AsyncTerminal(
            target,
            name=name,
            tls_ca=tls_ca,
            token_file=token_file,
            patience=patience,
            local_workers=local_workers,
            speed_hz=speed_hz,
            energy_j_per_cycle=energy_j_per_cycle,
            transmit_power_w=transmit_power_w,
        )
        self.name = self._terminal.name
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._lock = threading.Lock()
        self._closed = False
        self._thread = threading.Thread(target=self._serve, name="offramp-terminal", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def _serve(self) -> None:
        async def until_closed() -> None:
            async with self._terminal:
                await self._closing.wait()

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(until_closed())

    def _wait(self, coroutine: Coroutine[Any, Any, T]) -> T:
        with self._lock:
            if self._closed:
                coroutine.close()
                raise UsageError("the terminal is closed")
            future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # after a KeyboardInterrupt

    decide = _blocking(AsyncTerminal.decide)
    run = _blocking(AsyncTerminal.run)
    run_pipeline = _blocking(AsyncTerminal.run_pipeline)
    report = _blocking(AsyncTerminal.report)

    def reach(self, nodes: Nodes) -> None:
        """Say which nodes the terminal now reaches, as for AsyncTerminal."""
        self._terminal.reach(nodes)

    def close(self) -> None:
        """Wait for the calls in flight, and send the last reports."""
        with self._lock:
            if not self._closed:
                self._closed = True
                self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()
        atexit.unregister(self.close)

    def __exit__(self, *_: object) -> None:
        self.close()
