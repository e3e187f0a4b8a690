"""Tries a task at its chosen place and then at each fallback, and fills in its report."""

import asyncio
import functools
import math
import time

from urllib3 import HTTPHeaderDict

from offramp import words
from offramp.errors import DeadlineMissed, TaskFailed, TaskRefused
from offramp.output import printable
from offramp.terminal import messages
from offramp.terminal.local_queue import LocalFunction, LocalQueue, LocalRun
from offramp.terminal.node_links import OUT_OF_REACH, NodeLinks
from offramp.terminal.results import Decision, NodeReply, Place, Result
from offramp.terminal.task import Data, Task
from offramp.terminal.timing import Timing
from offramp.v1 import task_pb2
from offramp.v1.task_pb2 import (
    OUTCOME_FAILED,
    OUTCOME_MISSED,
    OUTCOME_ON_TIME,
    OUTCOME_REFUSED,
    OUTCOME_UNSPECIFIED,
)
from offramp.v1.terminal_pb2 import Report

_ONE_INPUT = NodeReply(OUTCOME_UNSPECIFIED, error="an HTTP server takes only one input")


def write_place(report: Report, place: Place | None) -> None:
    if place is None:
        report.placement = task_pb2.PLACEMENT_REJECT
    else:
        report.placement = task_pb2.PLACEMENT_LOCAL if place.is_local else task_pb2.PLACEMENT_EDGE
    report.node = (place.node if place else None) or ""


class TaskAttempts:
    def __init__(self, task: Task, decision: Decision, nodes: NodeLinks, queue: LocalQueue) -> None:
        self._task, self._decision = task, decision
        self._nodes, self._queue = nodes, queue
        self._due_s = task.due_s - task.reserved_s
        self._given_up: dict[Place, str] = {}
        self._lacked_input = False
        self.report = task.blank_report()
        self.tried: list[Place] = []

    async def run(self) -> tuple[Result, Data]:
        """The result's own output is empty if that was left on its node."""
        task, decision, report = self._task, self._decision, self.report
        for place in (decision.place, *decision.fallbacks) if decision.place else ():
            write_place(report, place)
            self.tried.append(place)
            began_s, before = time.monotonic(), task.timing
            reply = await self._try(place)
            task.timing += reply.timing
            if reply.outcome == OUTCOME_ON_TIME:
                return self._result(place, reply)
            if reply.outcome == OUTCOME_MISSED:
                raise self._missed(place)
            if reply.handler_raised:
                report.outcome = OUTCOME_FAILED
                failure = f"{decision.service!r} failed on {place.node!r}: {reply.error}"
                raise TaskFailed(printable(failure))
            task.timing = before + Timing(waiting_s=time.monotonic() - began_s)
            self._given_up[place] = reply.error
            if place.node:
                report.given_up.add(node=place.node, outcome=reply.outcome)
        raise self._nowhere_left()

    def _result(self, place: Place, reply: NodeReply) -> tuple[Result, Data]:
        task, decision = self._task, self._decision
        output = Data(reply.output, len(reply.output))
        if reply.kept_bytes is not None:
            content = None if task.omit_output else reply.output
            output = Data(content, reply.kept_bytes, place, task.key)
        if not (place.is_local or place.is_http):
            self.report.output_bytes = output.size_bytes
        if (now_s := time.monotonic()) > self._due_s:
            raise self._missed(place)
        self.report.outcome = OUTCOME_ON_TIME
        given_up, headers = tuple(self._given_up), reply.headers or HTTPHeaderDict()
        delay_s = now_s - task.arrived_s
        return Result(
            reply.output, place, delay_s, decision, given_up, headers, task.timing
        ), output

    def _nowhere_left(self) -> TaskFailed | TaskRefused:
        decision, report = self._decision, self.report
        reasons = "; ".join(f"{place}: {reason}" for place, reason in self._given_up.items())
        if self._lacked_input or any(each.outcome == OUTCOME_FAILED for each in report.given_up):
            report.outcome = OUTCOME_FAILED
            return TaskFailed(printable(f"no node could run {decision.service!r} ({reasons})"))
        report.outcome = OUTCOME_REFUSED
        all_left = set(self._given_up.values()) == {OUT_OF_REACH.error}
        reasons = reasons or words.explain_refusal(decision.refusal, decision.predicted_delay_s)
        message = printable(f"no node took {decision.service!r} ({reasons})")
        return TaskRefused(message, reason="unreachable" if all_left else decision.refusal)

    def _missed(self, place: Place) -> DeadlineMissed:
        self.report.outcome = OUTCOME_MISSED
        deadline_s = max(self._due_s - self._task.arrived_s, 0.0)
        where = "locally" if place.is_local else f"on {place.node!r}"
        return DeadlineMissed(f"{self._decision.service!r} missed its {deadline_s:.3g} s {where}")

    async def _try(self, place: Place) -> NodeReply:
        task, decision = self._task, self._decision
        if place not in self._nodes.reach:
            return OUT_OF_REACH
        if place.is_http and len(task.inputs) > 1:
            return _ONE_INPUT
        if task.is_step and (failure := await self._fetch_inputs(place)):
            return failure
        if place.is_local:
            return await self._locally(task.local) if task.local else OUT_OF_REACH
        if place.is_http:
            request, options = messages.for_server(task, decision)
            return await self._nodes.send(place, request, self._due_s, options)
        message = messages.for_agent(task, decision, place, time.monotonic())
        return await self._nodes.send(place, message, self._due_s)

    async def _fetch_inputs(self, place: Place) -> NodeReply | None:
        """Bring those that other nodes keep to the terminal. None: that is done."""
        task, began_s, fetches = self._task, time.monotonic(), []
        for data in task.inputs:
            if data.content is None and data.kept_on != place:
                if data.fetching is None:
                    data.fetching = asyncio.create_task(self._nodes.fetch(data, task.due_s))
                fetches.append(data.fetching)
        if not fetches:
            return None
        await asyncio.wait(fetches, timeout=self._due_s - began_s)  # other steps may share them
        task.timing += Timing(transfer_s=(now_s := time.monotonic()) - began_s)
        if now_s >= self._due_s or not all(each.done() for each in fetches):
            if place.node:  # which is not to blame
                self.report.given_up.add(node=place.node)
                self.report.ClearField("node")
            return NodeReply(OUTCOME_MISSED)
        if errors := [error for each in fetches if (error := each.result())]:
            self._lacked_input = True
            return NodeReply(OUTCOME_UNSPECIFIED, error=errors[0])
        return None

    async def _locally(self, local: LocalFunction) -> NodeReply:
        task, began_s = self._task, time.monotonic()
        run = LocalRun(task.request.service, math.inf if task.request.best_effort else self._due_s)
        if began_s >= self._due_s:
            return NodeReply(OUTCOME_MISSED)
        function = functools.partial(local, **task.parameters) if task.parameters else local
        inputs = [data.content or b"" for data in task.inputs]
        deadline = asyncio.timeout(self._due_s - began_s)
        try:
            async with deadline:
                return NodeReply(OUTCOME_ON_TIME, await self._queue.run(run, function, *inputs))
        except Exception as error:
            if deadline.expired() or run.started_s is None:
                return NodeReply(OUTCOME_MISSED)
            self.report.outcome = OUTCOME_FAILED
            raise TaskFailed(f"{run.service!r} failed locally: {error!r}") from error
        finally:
            self.report.run_s = run_s = run.run_s
            waiting_s = max((run.started_s or time.monotonic()) - began_s, 0.0)
            task.timing += Timing(None, waiting_s, 0.0, run_s)
