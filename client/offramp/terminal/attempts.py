"""Tries a task at its chosen place and then at each fallback, and fills in its report."""

import asyncio
import math
import time

from urllib3 import HTTPHeaderDict

from offramp import wire, words
from offramp.errors import DeadlineMissed, TaskFailed, TaskRefused
from offramp.output import printable
from offramp.terminal.http_options import HttpOptions
from offramp.terminal.local_queue import LocalFunction, LocalQueue, LocalRun
from offramp.terminal.node_links import NodeLinks
from offramp.terminal.results import Decision, NodeReply, Place, Result
from offramp.v1 import task_pb2
from offramp.v1.agent_pb2 import RunRequest
from offramp.v1.terminal_pb2 import Report


def write_place(report: Report, place: Place | None) -> None:
    if place is None:
        report.placement = task_pb2.PLACEMENT_REJECT
    else:
        report.placement = task_pb2.PLACEMENT_LOCAL if place.is_local else task_pb2.PLACEMENT_EDGE
    report.node = (place.node if place else None) or ""


class TaskAttempts:
    def __init__(
        self,
        decision: Decision,
        request: RunRequest,
        http: HttpOptions,
        due_s: float,
        best_effort: bool,
        report: Report,
    ) -> None:
        self._decision = decision
        self._request = request
        self._http = http
        self._due_s = due_s
        self._best_effort = best_effort
        self._report = report
        self._given_up: dict[Place, str] = {}
        self.tried: list[Place] = []
        request.give_up_early = not best_effort
        request.priority = decision.priority
        request.cpu_share = max(decision.cpu_share, wire.MIN_AMOUNT)

    async def run(self, nodes: NodeLinks, queue: LocalQueue, local: LocalFunction | None) -> Result:
        decision, report = self._decision, self._report
        for place in (decision.place, *decision.fallbacks) if decision.place else ():
            write_place(report, place)
            self.tried.append(place)
            if not place.is_local:
                reply = await self._on_node(place, nodes)
            else:
                reply = await self._locally(place, queue, local) if local else None
            if reply is not None:
                if (now_s := time.monotonic()) > self._due_s:
                    raise self._missed(place)
                report.outcome = task_pb2.OUTCOME_ON_TIME
                delay_s = now_s - decision.arrived_s
                given_up, headers = tuple(self._given_up), reply.headers or HTTPHeaderDict()
                return Result(reply.output, place, delay_s, decision, given_up, headers)
        reasons = "; ".join(f"{place}: {reason}" for place, reason in self._given_up.items())
        if any(each.outcome == task_pb2.OUTCOME_FAILED for each in report.given_up):
            report.outcome = task_pb2.OUTCOME_FAILED
            raise TaskFailed(printable(f"no node could run {decision.service!r} ({reasons})"))
        report.outcome = task_pb2.OUTCOME_REFUSED
        reasons = reasons or words.explain_refusal(decision.refusal, decision.predicted_delay_s)
        message = printable(f"no node took {decision.service!r} ({reasons})")
        raise TaskRefused(message, reason=decision.refusal)

    def _missed(self, place: Place) -> DeadlineMissed:
        self._report.outcome = task_pb2.OUTCOME_MISSED
        deadline_s = self._due_s - self._decision.arrived_s
        where = "locally" if place.is_local else f"on {place.node!r}"
        return DeadlineMissed(f"{self._decision.service!r} missed its {deadline_s:.3g} s {where}")

    async def _on_node(self, place: Place, nodes: NodeLinks) -> NodeReply | None:
        """The node's answer, or None if the node refused it or failed and the next should try."""
        response = await nodes.send(place, self._request, self._due_s, self._http)
        if response.outcome == task_pb2.OUTCOME_ON_TIME:
            return response
        if response.outcome == task_pb2.OUTCOME_MISSED:
            raise self._missed(place)
        if response.handler_raised:
            self._report.outcome = task_pb2.OUTCOME_FAILED
            service = self._decision.service
            raise TaskFailed(printable(f"{service!r} failed on {place.node!r}: {response.error}"))
        refused = response.outcome == task_pb2.OUTCOME_REFUSED
        outcome = task_pb2.OUTCOME_REFUSED if refused else task_pb2.OUTCOME_FAILED
        self._report.given_up.add(node=place.node or "", outcome=outcome)
        self._given_up[place] = response.error
        return None

    async def _locally(self, place: Place, queue: LocalQueue, local: LocalFunction) -> NodeReply:
        run = LocalRun(self._decision.service, math.inf if self._best_effort else self._due_s)
        if (left_s := self._due_s - time.monotonic()) <= 0.0:
            raise self._missed(place)
        deadline = asyncio.timeout(left_s)
        try:
            async with deadline:
                output = await queue.run(run, local, self._request.payload)
            return NodeReply(task_pb2.OUTCOME_ON_TIME, output)
        except Exception as error:
            if deadline.expired() or run.started_s is None:
                raise self._missed(place) from None
            self._report.outcome = task_pb2.OUTCOME_FAILED
            raise TaskFailed(f"{run.service!r} failed locally: {error!r}") from error
        finally:
            self._report.run_s = run.run_s
