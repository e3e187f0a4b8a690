"""The terminal, for code that blocks."""

import asyncio
import atexit
import threading
from collections.abc import Coroutine, Sequence
from typing import Any, Self, TypeVar

from offramp import wire
from offramp.access.credentials import File
from offramp.errors import UsageError
from offramp.terminal.asynchronous import AsyncTerminal
from offramp.terminal.local_queue import LocalFunction
from offramp.terminal.results import Decision, Outcome, Place, Result

T = TypeVar("T")


class Terminal:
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

    def decide(
        self,
        service: str,
        *,
        size_bytes: float,
        deadline_s: float,
        can_run_locally: bool = True,
        priority: float | None = None,
        work_cycles: float | None = None,
    ) -> Decision:
        """Ask where a task should run, which books it there. Tell `report` how it ended."""
        return self._wait(
            self._terminal.decide(
                service,
                size_bytes=size_bytes,
                deadline_s=deadline_s,
                can_run_locally=can_run_locally,
                priority=priority,
                work_cycles=work_cycles,
            )
        )

    def run(
        self,
        service: str,
        payload: bytes,
        *,
        deadline_s: float,
        local: LocalFunction | None = None,
        priority: float | None = None,
        work_cycles: float | None = None,
    ) -> Result:
        """Run a task wherever is best, or raise a TaskError by its deadline. It can run twice."""
        return self._wait(
            self._terminal.run(
                service,
                payload,
                deadline_s=deadline_s,
                local=local,
                priority=priority,
                work_cycles=work_cycles,
            )
        )

    def report(
        self,
        decision: Decision,
        outcome: Outcome = "on_time",
        *,
        place: Place | None = None,
        run_s: float | None = None,
    ) -> None:
        """Say how a task from `decide` ended, and where, if not at `decision.place`."""
        self._wait(self._terminal.report(decision, outcome, place=place, run_s=run_s))

    def close(self) -> None:
        """Wait for the calls in flight, and send the last reports."""
        with self._lock:
            if not self._closed:
                self._closed = True
                self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()
        atexit.unregister(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
