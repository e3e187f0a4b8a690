"""The terminal, for asyncio."""

import asyncio
import itertools
import secrets
import socket
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager
from numbers import Real
from typing import get_args

from offramp import wire
from offramp.access.credentials import Credentials, File
from offramp.errors import ControllerUnavailable, DeadlineMissed, NoTimeLeft, UsageError, suggest
from offramp.terminal.attempts import TaskAttempts, write_place
from offramp.terminal.controller_link import ControllerLink
from offramp.terminal.decisions import DecisionSource
from offramp.terminal.held_tasks import HeldTasks
from offramp.terminal.http_options import http_options
from offramp.terminal.local_queue import LocalFunction, LocalQueue
from offramp.terminal.node_links import NodeLinks
from offramp.terminal.results import Decision, Outcome, Place, Result
from offramp.v1 import task_pb2
from offramp.v1.agent_pb2 import RunRequest
from offramp.v1.terminal_pb2 import DecideRequest, Report, TerminalState

_MAX_LOCAL_WORKERS = 1024
_MISSED, _REFUSED = task_pb2.OUTCOME_MISSED, task_pb2.OUTCOME_REFUSED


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
        self._state = TerminalState(
            speed_hz=speed_hz,
            energy_j_per_cycle=energy_j_per_cycle,
            transmit_power_w=transmit_power_w,
        )
        credentials = Credentials(tls_ca, token_file)
        self._incarnation = secrets.randbits(63)
        self._task_ids = itertools.count(1)
        self._local = LocalQueue(local_workers)
        self._nodes = NodeLinks(credentials)
        self._link = ControllerLink(
            targets, credentials, self.name, self._incarnation, self._add_state
        )
        self._held = HeldTasks(self._link)
        self._decisions = DecisionSource(self._link, self._held, patience)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._closed = False
        self._calls = 0
        self._idle = asyncio.Event()

    def _add_state(self, request: DecideRequest) -> None:
        request.terminal_state.CopyFrom(self._state)
        self._local.write_state(request.terminal_state)
        del request.links[:]
        rates = self._nodes.uplinks.rates_bits_per_s(request.size_bytes, time.monotonic())
        for node, rate in rates.items():
            request.links.add(node=node, uplink_bits_per_s=min(rate, wire.MAX_AMOUNT))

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
    ) -> Decision:
        """Ask where a task should run, and reserve room there. Call `report` when it ends.

        With `best_effort` it is placed even if it is predicted to be late, or to make others late.
        With `hold` it may wait in the controller, until a server with no agent has a slot free.
        """
        arrived_s = time.monotonic()
        wire.check_name("service", service)
        wire.check_number("size_bytes", size_bytes, 0.0)
        _check_deadline(deadline_s)
        wire.check_number("priority", priority, 0.0, 1.0)
        wire.check_number("work_cycles", work_cycles)
        key = task_pb2.TaskKey(
            terminal=self.name,
            terminal_incarnation=self._incarnation,
            task_id=str(next(self._task_ids)),
        )
        request = DecideRequest(
            terminal=key.terminal,
            terminal_incarnation=key.terminal_incarnation,
            task_id=key.task_id,
            service=service,
            size_bytes=size_bytes,
            work_cycles=work_cycles,
            deadline_s=deadline_s,
            priority=priority,
            can_run_locally=bool(can_run_locally),
            links_are_partial=True,
            best_effort=bool(best_effort),
            hold=bool(hold),
        )
        with self._in_flight():
            try:
                return await self._decisions.decide(request, key, arrived_s)
            except (ControllerUnavailable, DeadlineMissed):
                self._send(Report(key=key, service=service, outcome=_MISSED), arrived_s)
                raise
            except asyncio.CancelledError:
                if hold:  # it may be held with no call waiting, or have just been given a slot
                    self._send(Report(key=key, service=service, outcome=_REFUSED), arrived_s)
                    self._link.send_reports_now()
                raise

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
    ) -> Result:
        """Run a task wherever is best, or raise a TaskError by its deadline.

        `local` does the service's work on this terminal. A task can run twice: a node that
        seemed to die may have run it too. `best_effort` is as for `decide`.
        An HTTP server gets the `headers`, and `path` in place of its address's path and query.
        """
        payload = wire.as_payload("the payload", payload)
        if local is not None and not callable(local):
            raise UsageError(f"local: expected a function, found {type(local).__name__}")
        http = http_options(path, headers)
        with self._in_flight():
            decision = await self.decide(
                service,
                size_bytes=len(payload),
                deadline_s=deadline_s,
                can_run_locally=local is not None,
                priority=priority,
                work_cycles=work_cycles,
                best_effort=best_effort,
                hold=True,
            )
            request = RunRequest(
                key=decision.key, service=service, payload=payload, work_cycles=work_cycles
            )
            report = _blank_report(decision)
            due_s = decision.arrived_s + deadline_s
            attempts = TaskAttempts(decision, request, http, due_s, best_effort, report)
            try:
                return await attempts.run(self._nodes, self._local, local)
            except asyncio.CancelledError:
                if report.node:  # release its reservation; with no outcome it counts as unreported
                    report.given_up.add(node=report.node)
                raise
            finally:
                self._send(report, decision.arrived_s, attempts.tried)

    async def report(
        self,
        decision: Decision,
        outcome: Outcome = "on_time",
        *,
        place: Place | None = None,
        run_s: float | None = None,
    ) -> None:
        """Say how a task from `decide` ended, and where, if not at `decision.place`.

        `run_s` is how long it ran, without any wait. The controller learns from it.
        """
        if outcome not in get_args(Outcome):
            hint = suggest(str(outcome), get_args(Outcome))
            raise UsageError(f"outcome: unknown value {outcome!r}; {hint}")
        wire.check_number("run_s", run_s, 0.0)
        if place is not None and place.node is not None:
            wire.check_name("place.node", place.node)
        report = _blank_report(decision)
        report.outcome = task_pb2.Outcome.Value(f"OUTCOME_{outcome.upper()}")
        write_place(report, place or decision.place)
        if run_s is not None:
            report.run_s = run_s
        with self._in_flight():
            self._send(report, decision.arrived_s, filter(None, (decision.place, place)))

    def _send(self, report: Report, arrived_s: float, tried: Iterable[Place] = ()) -> None:
        report.delay_s = time.monotonic() - arrived_s
        # A plain server sends no heartbeats, so only this report says that it is free again.
        plain = any(place.address.startswith(("http://", "https://")) for place in tried)
        self._link.report(report, at_once=plain or self._held.any_recently)

    async def close(self) -> None:
        """Wait for the calls in flight, which end by their deadlines. Send the last reports."""
        if self._closed:
            return
        self._closed = True
        if self._calls:
            await self._idle.wait()
        self._local.close()
        self._nodes.close()
        self._held.close()
        await self._link.close()

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _check_deadline(deadline_s: float) -> None:
    if isinstance(deadline_s, Real) and deadline_s < wire.MIN_AMOUNT:
        raise NoTimeLeft(f"deadline_s: no time is left, found {deadline_s!r:.60}")
    wire.check_number("deadline_s", deadline_s or 0, high=wire.MAX_DEADLINE_S)


def _blank_report(decision: Decision) -> Report:
    return Report(key=decision.key, service=decision.service, size_bytes=decision.size_bytes)
