"""Runs a pipeline once. The rules that it keeps:

- A step is asked about as soon as its inputs exist, with the whole pipeline's time left.
- The first step that is lost ends the pipeline, and cancels the others.
- An agent keeps an output that a step which is not pinned needs, and sends it back only if a pinned
  one needs it. Any other place gets it through the terminal, which fetches it once.
- The pipeline is reported once, however it ends. Its steps are reported too, but not counted.
"""

import asyncio
import time

from offramp import wire
from offramp.errors import AccessDenied, DeadlineMissed, TaskError, TaskFailed, TaskRefused
from offramp.step_order import PAYLOAD
from offramp.terminal.dispatcher import Dispatcher
from offramp.terminal.pipeline import CheckedStep, Pipeline
from offramp.terminal.results import PipelineResult, Result, StepResult
from offramp.terminal.task import Data, Task, decide_request, identify
from offramp.terminal.timing import UNKNOWN, Timing
from offramp.v1 import task_pb2
from offramp.v1.terminal_pb2 import PipelineStep, Report


class PipelineRun:
    """`whole` stands for the pipeline, and has what its steps share. It is never asked about."""

    def __init__(self, dispatcher: Dispatcher, pipeline: Pipeline, whole: Task) -> None:
        self._dispatcher, self._whole = dispatcher, whole
        self._steps = {step.name: step for step in pipeline.in_order}
        self._unstarted = list(pipeline.in_order)
        self._running: dict[asyncio.Task[tuple[Result, Data]], CheckedStep] = {}
        self._outputs = {PAYLOAD: whole.inputs[0]}
        self._results: dict[str, Result] = {}
        # From the pipeline's start to each step's end, in the order that they ended.
        self._path_timings: dict[str, Timing] = {}

    async def run(self) -> PipelineResult:
        whole, report = self._whole, self._whole.blank_report()
        report.outcome = task_pb2.OUTCOME_REFUSED  # if it is cancelled
        try:
            await self._run_steps(report)
            report.outcome = task_pb2.OUTCOME_ON_TIME
        except AccessDenied:
            report.ClearField("outcome")
            raise
        finally:
            try:
                await self._cancel_the_rest()
            finally:
                if report.outcome:
                    self._dispatcher.send(report, whole.arrived_s, whole.timing)
        steps = {name: self._step_result(name) for name in self._steps}
        last = self._results[next(reversed(self._steps))]
        request_id = wire.request_id(whole.key.terminal_incarnation, whole.key.task_id)
        return PipelineResult(last.output, report.delay_s, request_id, whole.timing, steps)

    def _step_result(self, name: str) -> StepResult:
        run, output = self._results[name], self._outputs[name].content
        return StepResult(output, run.place, run.delay_s, run.given_up, run.request_id, run.timing)

    async def _run_steps(self, report: Report) -> None:
        while self._unstarted or self._running:
            for step in [each for each in self._unstarted if self._is_ready(each)]:
                self._unstarted.remove(step)
                self._running[asyncio.create_task(self._run_step(step))] = step
            ended, _ = await asyncio.wait(self._running, return_when=asyncio.FIRST_COMPLETED)
            for running in [each for each in self._running if each in ended]:
                step = self._running.pop(running)
                try:
                    self._results[step.name], self._outputs[step.name] = running.result()
                except TaskError as error:
                    self._note_end(step, error.timing)
                    report.outcome = _outcome(error)
                    error.step, error.args = step.name, (f"step {step.name!r}: {error}",)
                    raise
                self._note_end(step, self._results[step.name].timing)

    def _is_ready(self, step: CheckedStep) -> bool:
        return all(name in self._outputs for name in step.inputs)

    def _note_end(self, step: CheckedStep, timing: Timing) -> None:
        """The pipeline's split is that of the chain of steps that ended last."""
        paths = self._path_timings
        before = next((paths[name] for name in reversed(paths) if name in step.inputs), UNKNOWN)
        self._whole.timing = paths[step.name] = before + timing

    async def _run_step(self, step: CheckedStep) -> tuple[Result, Data]:
        task = self._task(step)
        if task.arrived_s >= task.due_s:
            raise identify(DeadlineMissed("no time was left for it"), task.key, UNKNOWN)
        return await self._dispatcher.run(task)

    def _task(self, step: CheckedStep) -> Task:
        whole, given = self._whole, step.step
        key = task_pb2.TaskKey()
        key.CopyFrom(whole.key)
        key.task_id += f".{step.number}"
        inputs = [self._outputs[name] for name in step.inputs]
        request = decide_request(
            key,
            step.service,
            sum(data.size_bytes for data in inputs),
            can_run_locally=given.local is not None,
            last_resort=given.last_resort,
            priority=whole.request.priority if whole.request.HasField("priority") else None,
            work_cycles=given.work_cycles,
            output_bytes=given.output_bytes,
            best_effort=whole.request.best_effort,
        )
        if not given.pinned:
            self._describe(step, inputs, request.step)
        pinned_users = [user.step.pinned for user in step.users]
        return Task(
            key,
            request,
            time.monotonic(),
            whole.due_s,
            inputs=inputs,
            local=given.local,
            parameters=step.parameters,
            traceparent=whole.traceparent,
            is_step=True,
            pinned=given.pinned,
            keep_output=not all(pinned_users),
            omit_output=bool(pinned_users) and not any(pinned_users),
            last_use_of=[self._outputs[n] for n in step.inputs if self._is_last_user(step, n)],
        )

    def _is_last_user(self, step: CheckedStep, name: str) -> bool:
        users = self._steps[name].users if name in self._steps else []
        return all(user is step or user.step.pinned or user.name in self._results for user in users)

    def _describe(self, step: CheckedStep, inputs: list[Data], message: PipelineStep) -> None:
        message.pipeline_id = self._whole.key.task_id
        local = self._dispatcher.local
        for later, after in step.later:
            given = later.step
            message.later.add(
                service=later.service,
                after=after,
                work_cycles=given.work_cycles,
                local_s=local.later_step_s(later.service) if given.local else None,
                pinned=bool(given.pinned),
            )
        for data in inputs:
            if data.kept_on is not None:
                node, here = data.kept_on.node or "", data.content is not None
                message.kept.add(node=node, size_bytes=data.size_bytes, on_terminal=here)

    async def _cancel_the_rest(self) -> None:
        fetches = [data.fetching for data in self._outputs.values() if data.fetching]
        rest = [*self._running, *fetches]
        for each in rest:
            each.cancel()
        await asyncio.gather(*rest, return_exceptions=True)


def _outcome(error: TaskError) -> "task_pb2.Outcome.ValueType":
    if isinstance(error, TaskRefused):
        return task_pb2.OUTCOME_REFUSED
    return task_pb2.OUTCOME_FAILED if isinstance(error, TaskFailed) else task_pb2.OUTCOME_MISSED
