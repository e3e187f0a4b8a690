"""Takes a checked task from its decision to its report, over the terminal's links."""

import asyncio
import dataclasses
import time
from collections.abc import Iterable, Sequence

from offramp import wire
from offramp.access.credentials import Credentials
from offramp.errors import TaskError
from offramp.terminal.attempts import TaskAttempts
from offramp.terminal.controller_link import ControllerLink
from offramp.terminal.decisions import DecisionSource
from offramp.terminal.held_tasks import HeldTasks
from offramp.terminal.local_queue import LocalQueue
from offramp.terminal.node_links import NodeLinks
from offramp.terminal.results import Decision, Place, Result
from offramp.terminal.task import Data, Task, identify
from offramp.terminal.timing import Timing
from offramp.terminal.uplinks import Uplink
from offramp.v1.task_pb2 import OUTCOME_MISSED, OUTCOME_REFUSED
from offramp.v1.terminal_pb2 import DecideRequest, Report, TerminalState

_UNMEASURED = Uplink()


class Dispatcher:
    def __init__(
        self,
        targets: Sequence[str],
        credentials: Credentials,
        name: str,
        incarnation: int,
        hardware: TerminalState,
        patience: float,
        local_workers: int,
    ) -> None:
        self._hardware = hardware
        self.local = LocalQueue(local_workers)
        self.nodes = NodeLinks(credentials)
        self._link = ControllerLink(targets, credentials, name, incarnation, self._add_state)
        self._held = HeldTasks(self._link)
        self._decisions = DecisionSource(self._link, self._held, self.nodes.reach, patience)

    def _add_state(self, request: DecideRequest) -> None:
        request.terminal_state.CopyFrom(self._hardware)
        self.local.write_state(request.terminal_state)
        del request.links[:]
        given, size_bytes = self.nodes.reach.rates, request.size_bytes
        measured = self.nodes.uplinks.by_node(size_bytes + request.output_bytes, time.monotonic())
        request.links_are_partial = given is None
        for node in measured if given is None else given:
            link = measured.get(node, _UNMEASURED)
            if given and given[node]:
                link = link._replace(bits_per_s=given[node])
            if not self._link.counts_round_trips:
                link = Uplink(link.overall_bits_per_s(size_bytes))
            rate = link.bits_per_s and min(max(link.bits_per_s, wire.MIN_AMOUNT), wire.MAX_AMOUNT)
            request.links.add(node=node, uplink_bits_per_s=rate, latency_s=link.round_trip_s)
        if given is not None and not given:
            request.links.add(node=wire.NO_NODE, uplink_bits_per_s=0.0)

    async def _decide(self, task: Task) -> Decision:
        try:
            return await self._decisions.decide(task)
        except TaskError as error:
            report = task.blank_report()
            report.outcome = OUTCOME_MISSED
            self.send(report, task.arrived_s, task.timing)
            identify(error, task.key, task.timing)
            raise
        except asyncio.CancelledError:
            if task.request.hold:  # it may be held with no call waiting, or have just got a slot
                report = task.blank_report()
                report.outcome = OUTCOME_REFUSED
                self.send(report, task.arrived_s, task.timing)
                self._link.send_reports_now()
            raise

    async def decide(self, task: Task) -> Decision:
        """For a caller that runs the task itself, so the places are all in reach."""
        decision = await self._decide(task)
        listed = [decision.place, *decision.fallbacks] if decision.place else []
        if (places := [place for place in listed if place in self.nodes.reach]) == listed:
            return decision
        if listed[0] not in places:
            report = task.blank_report()
            report.given_up.add(node=listed[0].node or "")
            self.send(report, task.arrived_s, task.timing, listed[:1])
        if not places:
            return dataclasses.replace(decision, place=None, fallbacks=(), refusal="unreachable")
        return dataclasses.replace(decision, place=places[0], fallbacks=tuple(places[1:]))

    async def run(self, task: Task) -> tuple[Result, Data]:
        """Raises a TaskError by the task's deadline."""
        attempts = TaskAttempts(task, await self._decide(task), self.nodes, self.local)
        report = attempts.report
        try:
            return await attempts.run()
        except TaskError as error:
            identify(error, task.key, task.timing)
            raise
        except asyncio.CancelledError:
            if report.node:  # release its reservation; with no outcome it counts as unreported
                report.given_up.add(node=report.node)
            raise
        finally:
            if round_trip_s := self.nodes.uplinks.round_trip_s(report.node, time.monotonic()):
                report.latency_s = round_trip_s
            self.send(report, task.arrived_s, task.timing, attempts.tried)

    def send(
        self, report: Report, arrived_s: float, timing: Timing, tried: Iterable[Place] = ()
    ) -> None:
        report.delay_s = time.monotonic() - arrived_s
        for part in Timing.__slots__:
            if (part_s := getattr(timing, part)) is not None:
                setattr(report.timing, part, part_s)
        # A plain server sends no heartbeats, so only this report says that it is free again.
        plain = any(place.is_http for place in tried)
        self._link.report(report, at_once=plain or self._held.any_recently)

    async def close(self) -> None:
        self.local.close()
        self.nodes.close()
        self._held.close()
        await self._link.close()
