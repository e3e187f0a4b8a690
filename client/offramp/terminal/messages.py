"""Writes a task as the call that an agent or an HTTP server gets."""

from offramp import wire
from offramp.terminal import parameters
from offramp.terminal.http_options import HttpOptions
from offramp.terminal.results import Decision, Place
from offramp.terminal.task import Data, Task
from offramp.v1.agent_pb2 import Input, RunRequest, RunWithInputsRequest


def _run_request(task: Task, decision: Decision, payload: bytes | None) -> RunRequest:
    request = task.request
    return RunRequest(
        key=task.key,
        service=request.service,
        payload=payload or b"",
        priority=decision.priority,
        cpu_share=max(decision.cpu_share, wire.MIN_AMOUNT),
        work_cycles=request.work_cycles or None,
        give_up_early=not request.best_effort,
        traceparent=task.traceparent,
    )


def for_server(task: Task, decision: Decision) -> tuple[RunRequest, HttpOptions]:
    """For a task whose one input is on the terminal."""
    options = task.http
    if task.parameters:
        options = options._replace(query=parameters.as_query(task.parameters))
    return _run_request(task, decision, task.inputs[0].content), options


def _input(task: Task, data: Data, place: Place) -> Input:
    if data.key and data.kept_on == place:
        return Input(kept_task_id=data.key.task_id, last_use=data in task.last_use_of)
    return Input(payload=data.content or b"")


def for_agent(
    task: Task, decision: Decision, place: Place, now_s: float
) -> RunRequest | RunWithInputsRequest:
    """The plain request wherever that will do, since every agent knows it."""
    simple = len(task.inputs) == 1 and task.inputs[0].kept_on != place
    request = _run_request(task, decision, task.inputs[0].content if simple else None)
    if simple and not (task.parameters or task.keep_output):
        return request
    return RunWithInputsRequest(
        task=request,
        inputs=() if simple else [_input(task, data, place) for data in task.inputs],
        parameters=[parameters.as_message(*item) for item in task.parameters.items()],
        keep_s=max(task.due_s - now_s, 0.0) if task.keep_output else 0.0,
        omit_output=task.omit_output,
    )
