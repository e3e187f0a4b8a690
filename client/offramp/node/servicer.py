"""Takes tasks from terminals over gRPC."""

import contextlib
import time
from collections.abc import Iterator, Sequence

import grpc

from offramp import wire
from offramp.access.guard import caller
from offramp.errors import AccessDenied, UsageError
from offramp.node.backlog import Attempt, AttemptKey, attempt_key
from offramp.node.kept_outputs import KeptOutputs
from offramp.node.pool import WorkerPool
from offramp.node.worker import ParameterValue
from offramp.v1 import agent_pb2_grpc, task_pb2
from offramp.v1.agent_pb2 import (
    FetchRequest,
    FetchResponse,
    Input,
    Parameter,
    RunRequest,
    RunResponse,
    RunWithInputsRequest,
    RunWithInputsResponse,
)


@contextlib.contextmanager
def _checking(context: grpc.ServicerContext) -> Iterator[None]:
    try:
        yield
    except AccessDenied as error:
        context.abort(grpc.StatusCode.PERMISSION_DENIED, str(error))
    except UsageError as error:
        context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))


def _check_key(key: task_pb2.TaskKey) -> None:
    wire.check_name("key.terminal", key.terminal)
    wire.check_name("key.task_id", key.task_id)
    if grant := caller():
        grant.check_name("key.terminal", key.terminal)


def _check(request: RunRequest) -> None:
    """These fields are copied into heartbeats, so they must be valid for the controller too."""
    _check_key(request.key)
    wire.check_name("service", request.service)
    wire.check_number("deadline_s", request.deadline_s, high=wire.MAX_DEADLINE_S)
    wire.check_number("priority", request.priority, 0.0, 1.0)
    if request.HasField("cpu_share"):
        wire.check_number("cpu_share", request.cpu_share, high=1.0)
    if request.HasField("work_cycles"):
        wire.check_number("work_cycles", request.work_cycles)


def _check_inputs(inputs: Sequence[Input]) -> None:
    if len(inputs) > wire.MAX_STEPS:
        raise UsageError(f"inputs: expected at most {wire.MAX_STEPS}, found {len(inputs):,}")
    for index, each in enumerate(inputs):
        if not each.WhichOneof("source"):
            raise UsageError(f"inputs[{index}]: expected a payload or a kept_task_id")
        if each.HasField("kept_task_id"):
            wire.check_name(f"inputs[{index}].kept_task_id", each.kept_task_id)


def _keyword_arguments(parameters: Sequence[Parameter]) -> dict[str, ParameterValue]:
    if (count := len(parameters)) > wire.MAX_PARAMETERS:
        raise UsageError(f"parameters: expected at most {wire.MAX_PARAMETERS}, found {count:,}")
    arguments: dict[str, ParameterValue] = {}
    for index, parameter in enumerate(parameters):
        name, kind = parameter.name, parameter.WhichOneof("value")
        wire.check_name(f"parameters[{index}].name", name)
        if not name.isidentifier():
            raise UsageError(f"parameters[{index}].name: expected an identifier, found {name!r}")
        if name in arguments:
            raise UsageError(f"parameters: {name!r} is given twice")
        if kind is None:
            raise UsageError(f"parameters: {name!r} has no value")
        if (length := len(parameter.text)) > wire.MAX_PARAMETER_CHARACTERS:
            limit = f"the limit is {wire.MAX_PARAMETER_CHARACTERS:,}"
            raise UsageError(f"parameters: {name!r} has {length:,} characters; {limit}")
        arguments[name] = getattr(parameter, kind)
    return arguments


def _kept_key(task: RunRequest, source: Input) -> AttemptKey:
    return task.key.terminal, task.key.terminal_incarnation, source.kept_task_id


def _gone(task_id: str) -> str:
    return f"it does not keep the output of task {task_id!r}"


class Servicer(agent_pb2_grpc.AgentServiceServicer):
    def __init__(self, pool: WorkerPool, kept: KeptOutputs) -> None:
        self._pool, self._kept = pool, kept

    def Run(self, request: RunRequest, context: grpc.ServicerContext) -> RunResponse:
        arrived_s = time.monotonic()
        with _checking(context):
            _check(request)
        return self._run(request, (request.payload,), {}, arrived_s, context)

    def RunWithInputs(
        self, request: RunWithInputsRequest, context: grpc.ServicerContext
    ) -> RunWithInputsResponse:
        arrived_s, task = time.monotonic(), request.task
        with _checking(context):
            _check(task)
            _check_inputs(request.inputs)
            parameters = _keyword_arguments(request.parameters)
            wire.check_number("keep_s", request.keep_s, 0.0, wire.MAX_DEADLINE_S)
        inputs = []
        for source in request.inputs:
            if source.HasField("payload"):
                inputs.append(source.payload)
            elif (output := self._kept.get(_kept_key(task, source), arrived_s)) is not None:
                inputs.append(output)
            else:
                refusal = self._pool.refuse(task, _gone(source.kept_task_id))
                return RunWithInputsResponse(result=refusal)
        result = self._run(task, tuple(inputs) or (task.payload,), parameters, arrived_s, context)
        if result.outcome != task_pb2.OUTCOME_ON_TIME:
            return RunWithInputsResponse(result=result)  # its inputs stay, for a try elsewhere
        for source in request.inputs:
            if source.last_use:
                self._kept.release(_kept_key(task, source))
        output, until_s = result.output, arrived_s + request.keep_s
        kept = self._kept.keep(attempt_key(task.key), output, until_s, time.monotonic())
        if kept and request.omit_output:
            result.ClearField("output")
        return RunWithInputsResponse(result=result, kept=kept, output_bytes=len(output))

    def Fetch(self, request: FetchRequest, context: grpc.ServicerContext) -> FetchResponse:
        with _checking(context):
            _check_key(request.key)
        output = self._kept.get(attempt_key(request.key), time.monotonic())
        if output is None:
            context.abort(grpc.StatusCode.NOT_FOUND, _gone(request.key.task_id))
        return FetchResponse(output=output)

    def _run(
        self,
        request: RunRequest,
        inputs: tuple[bytes, ...],
        parameters: dict[str, ParameterValue],
        arrived_s: float,
        context: grpc.ServicerContext,
    ) -> RunResponse:
        if request.traceparent and not wire.is_traceparent(request.traceparent):
            request.ClearField("traceparent")  # as the standard asks: the task itself is good
        # The call's deadline has been running since before the upload.
        due_s = arrived_s + min(request.deadline_s, context.time_remaining())
        attempt = Attempt(request, sum(map(len, inputs)), due_s, inputs, parameters)
        self._pool.submit(attempt)
        if context.add_callback(lambda: self._pool.withdraw(attempt)):
            self._pool.wait(attempt)
        response = self._pool.response(attempt)
        response.held_s = time.monotonic() - arrived_s
        return response
