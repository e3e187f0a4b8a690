"""The terminal, for asyncio."""

import asyncio
import itertools
import secrets
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from numbers import Real
from typing import get_args

from offramp import wire
from offramp.access.credentials import Credentials, File
from offramp.errors import NoTimeLeft, UsageError, suggest
from offramp.terminal.attempts import write_place
from offramp.terminal.dispatcher import Dispatcher
from offramp.terminal.http_options import http_options
from offramp.terminal.local_queue import LocalFunction
from offramp.terminal.parameters import Parameters, checked
from offramp.terminal.pipeline import Pipeline
from offramp.terminal.pipeline_run import PipelineRun
from offramp.terminal.reach import Nodes
from offramp.terminal.results import Decision, Outcome, PipelineResult, Place, Result
from offramp.terminal.task import (
    Data,
    Task,
    check_local,
    decide_request,
    identify,
    valid_traceparent,
)
from offramp.terminal.timing import UNKNOWN, Timing
from offramp.v1 import task_pb2
from offramp.v1.terminal_pb2 import Report, TerminalState

_MAX_LOCAL_WORKERS = 1024


class AsyncTerminal(AbstractAsyncContextManager["AsyncTerminal"]):
    """Offloads tasks through the controller at `target`. It belongs to one event loop.

    `target` may list standbys after the first. `tls_ca` and `token_file` apply to agents too,
    and `tls_ca` to `https://` servers.
    `name` defaults to the host name; the controller keeps its speed estimate under that name.
    `patience` is the fraction of its deadline, up to a second, that a task waits for a decision.
    `local_workers` local functions run at once. The rest describe the hardware, if known.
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
        self.name = socket.gethostname()[: wire.MAX_NAME_CHARACTERS] if name is None else name
        targets = wire.split_targets(target)
        wire.check_name("name", self.name)
        wire.check_number("patience", patience, high=1.0)
        wire.check_count("local_workers", local_workers, _MAX_LOCAL_WORKERS)
        wire.check_number("speed_hz", speed_hz)
        wire.check_number("energy_j_per_cycle", energy_j_per_cycle or None, 1e-40)
        wire.check_number("transmit_power_w", transmit_power_w, 0.0)
        hardware = TerminalState(
            speed_hz=speed_hz,
            energy_j_per_cycle=energy_j_per_cycle,
            transmit_power_w=transmit_power_w,
        )
        credentials = Credentials(tls_ca, token_file)
        self._incarnation = secrets.randbits(63)
        self._task_ids = itertools.count(1)
        self._dispatcher = Dispatcher(
            targets, credentials, self.name, self._incarnation, hardware, patience, local_workers
        )
        self._loop: asyncio.AbstractEventLoop | None = None
        self._closed = False
        self._calls = 0
        self._idle = asyncio.Event()

    def reach(self, nodes: Nodes) -> None:
        """Say which nodes the terminal now reaches: None for all, or their names.

        A mapping gives each name a rate in bits a second. Tasks on a node that is left go on to
        their next place at once. This is not awaited, and any thread may call it.
        """
        self._dispatcher.nodes.reach.change(nodes)
        if self._loop is not None:
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._dispatcher.nodes.leave_unreached)

    def _begin(self, deadline_s: float) -> tuple[task_pb2.TaskKey, float, float]:
        """A new task's key, and the times of its arrival and its deadline."""
        arrived_s, task_id = time.monotonic(), str(next(self._task_ids))
        key = task_pb2.TaskKey(
            terminal=self.name, terminal_incarnation=self._incarnation, task_id=task_id
        )
        if isinstance(deadline_s, Real) and deadline_s < wire.MIN_AMOUNT:
            error = NoTimeLeft(f"deadline_s: no time is left, found {deadline_s!r:.60}")
            raise identify(error, key, UNKNOWN)
        wire.check_number("deadline_s", deadline_s or 0, high=wire.MAX_DEADLINE_S)
        return key, arrived_s, arrived_s + float(deadline_s)

    @contextmanager
    def _in_flight(self) -> Iterator[None]:
        if self._closed:
            raise UsageError("the terminal is closed")
        self._loop = self._loop or asyncio.get_running_loop()
        if self._loop is not asyncio.get_running_loop():
            raise UsageError("an AsyncTerminal belongs to the event loop that first used it")
        self._calls += 1
        self._idle.clear()
        try:
            yield
        finally:
            self._calls -= 1
            if not self._calls:
                self._idle.set()

    async def decide(
        self,
        service: str,
        *,
        size_bytes: float,
        deadline_s: float,
        can_run_locally: bool = True,
        priority: float | None = None,
        work_cycles: float | None = None,
        best_effort: bool = False,
        hold: bool = False,
        last_resort: bool = False,
        output_bytes: float | None = None,
    ) -> Decision:
        """Ask where a task should run, and reserve room there. Call `report` when it ends.

        With `best_effort` it is placed even if it is predicted to be late, or to make others late.
        With `hold` it may wait in the controller, until a server with no agent has a slot free.
        With `last_resort` it is placed on the terminal only if no node admits it.
        `output_bytes` is the size of the output that must come back, which is otherwise learned.
        """
        key, arrived_s, due_s = self._begin(deadline_s)
        request = decide_request(
            key,
            service,
            size_bytes,
            can_run_locally=can_run_locally,
            last_resort=last_resort,
            priority=priority,
            work_cycles=work_cycles,
            output_bytes=output_bytes,
            best_effort=best_effort,
            hold=hold,
        )
        with self._in_flight():
            return await self._dispatcher.decide(Task(key, request, arrived_s, due_s))

    async def run(
        self,
        service: str,
        payload: bytes,
        *,
        deadline_s: float,
        local: LocalFunction | None = None,
        priority: float | None = None,
        work_cycles: float | None = None,
        best_effort: bool = False,
        path: str | None = None,
        headers: Mapping[str, str] | None = None,
        parameters: Parameters | None = None,
        last_resort: bool = False,
        output_bytes: float | None = None,
        traceparent: str | None = None,
    ) -> Result:
        """Run a task wherever is best, or raise a TaskError by its deadline.

        `local` does the service's work on this terminal. A task can run twice: a node that
        seemed to die may have run it too. The other arguments of `decide` are as there.
        A function gets the `parameters` as keyword arguments, and an HTTP server in its query.
        That also gets the `headers`, and `path` in place of its address's path and query.
        A valid W3C `traceparent` is passed on to the node.
        """
        key, arrived_s, due_s = self._begin(deadline_s)
        payload = wire.as_payload("the payload", payload)
        check_local(local)
        request = decide_request(
            key,
            service,
            len(payload),
            can_run_locally=local is not None,
            last_resort=last_resort,
            priority=priority,
            work_cycles=work_cycles,
            output_bytes=output_bytes,
            best_effort=best_effort,
        )
        task = Task(
            key,
            request,
            arrived_s,
            due_s,
            inputs=(Data(payload, len(payload)),),
            local=local,
            parameters=checked(parameters),
            http=http_options(path, headers),
            traceparent=valid_traceparent(traceparent),
        )
        with self._in_flight():
            return (await self._dispatcher.run(task))[0]

    async def run_pipeline(
        self,
        pipeline: Pipeline,
        payload: bytes,
        *,
        deadline_s: float,
        priority: float | None = None,
        best_effort: bool = False,
        traceparent: str | None = None,
    ) -> PipelineResult:
        """Run all its steps by the one deadline, or raise the TaskError of the first that is lost.

        The other arguments are as for `run`, and apply to every step.
        """
        key, arrived_s, due_s = self._begin(deadline_s)
        if not isinstance(pipeline, Pipeline):
            raise UsageError(f"pipeline: expected a Pipeline, found {type(pipeline).__name__}")
        payload = wire.as_payload("the payload", payload)
        request = decide_request(
            key, pipeline.service, len(payload), priority=priority, best_effort=best_effort
        )
        whole = Task(key, request, arrived_s, due_s, inputs=(Data(payload, len(payload)),))
        whole.traceparent = valid_traceparent(traceparent)
        with self._in_flight():
            return await PipelineRun(self._dispatcher, pipeline, whole).run()

    async def report(
        self,
        decision: Decision,
        outcome: Outcome = "on_time",
        *,
        place: Place | None = None,
        run_s: float | None = None,
        output_bytes: float | None = None,
    ) -> None:
        """Say how a task from `decide` ended, and where, if not at `decision.place`.

        `run_s` is how long it ran, without any wait, and `output_bytes` what came back over the
        link. The controller learns from both.
        """
        if outcome not in get_args(Outcome):
            hint = suggest(str(outcome), get_args(Outcome))
            raise UsageError(f"outcome: unknown value {outcome!r}; {hint}")
        wire.check_number("run_s", run_s, 0.0)
        wire.check_number("output_bytes", output_bytes, 0.0)
        if place is not None and place.node is not None:
            wire.check_name("place.node", place.node)
        report = Report(
            key=decision.key,
            service=decision.service,
            size_bytes=decision.size_bytes,
            outcome=task_pb2.Outcome.Value(f"OUTCOME_{outcome.upper()}"),
            run_s=run_s,
            output_bytes=output_bytes,
        )
        write_place(report, place or decision.place)
        timing = decision.timing + Timing(running_s=run_s)
        with self._in_flight():
            tried = filter(None, (decision.place, place))
            self._dispatcher.send(report, decision.arrived_s, timing, tried)

    async def close(self) -> None:
        """Wait for the calls in flight, which end by their deadlines. Send the last reports."""
        if self._closed:
            return
        self._closed = True
        if self._calls:
            await self._idle.wait()
        await self._dispatcher.close()

    async def __aexit__(self, *_: object) -> None:
        await self.close()
