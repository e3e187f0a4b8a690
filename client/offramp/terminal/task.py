"""One task, from its caller's arguments to its end."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from offramp import wire
from offramp.errors import TaskError, UsageError
from offramp.terminal.http_options import NO_OPTIONS, HttpOptions
from offramp.terminal.local_queue import LocalFunction
from offramp.terminal.parameters import Parameters
from offramp.terminal.results import Place
from offramp.terminal.timing import UNKNOWN, Timing
from offramp.v1.task_pb2 import TaskKey
from offramp.v1.terminal_pb2 import DecideRequest, Report

if TYPE_CHECKING:
    import asyncio


@dataclass(slots=True, eq=False)
class Data:
    """A payload or an output. It is on the terminal, kept on a node, or both."""

    content: bytes | None
    size_bytes: int
    kept_on: Place | None = None
    key: TaskKey | None = None  # under which it is kept
    fetching: "asyncio.Task[str] | None" = None


@dataclass(slots=True)
class Task:
    key: TaskKey
    request: DecideRequest
    arrived_s: float
    due_s: float  # for a step, that of its pipeline
    timing: Timing = UNKNOWN  # so far
    # For running it:
    inputs: Sequence[Data] = ()
    local: LocalFunction | None = None
    parameters: Parameters = field(default_factory=dict)
    http: HttpOptions = NO_OPTIONS
    traceparent: str = ""
    # For a step:
    is_step: bool = False
    pinned: bool = False
    reserved_s: float = 0.0  # for the later steps, as the controller has said
    keep_output: bool = False
    omit_output: bool = False  # if it is kept
    last_use_of: Collection[Data] = ()

    def blank_report(self) -> Report:
        service, size_bytes = self.request.service, self.request.size_bytes
        return Report(key=self.key, service=service, size_bytes=size_bytes, is_step=self.is_step)


def identify(error: TaskError, key: TaskKey, timing: Timing) -> TaskError:
    """Make the error say which request it ended."""
    error.request_id, error.timing = wire.request_id(key.terminal_incarnation, key.task_id), timing
    error.args = (f"{error} [request {error.request_id}]",)
    return error


def check_local(local: LocalFunction | None) -> None:
    if local is not None and not callable(local):
        raise UsageError(f"local: expected a function, found {type(local).__name__}")


def valid_traceparent(value: str | None) -> str:
    """One that is not valid is dropped, as the standard asks, since the task itself is good."""
    if value is not None and not isinstance(value, str):
        raise UsageError(f"traceparent: expected text, found {type(value).__name__}")
    return value if value and wire.is_traceparent(value) else ""


def decide_request(
    key: TaskKey,
    service: str,
    size_bytes: float,
    *,
    priority: float | None,
    best_effort: bool,
    can_run_locally: bool = False,
    last_resort: bool = False,
    work_cycles: float | None = None,
    output_bytes: float | None = None,
    hold: bool = True,
) -> DecideRequest:
    """Raises UsageError. The deadline and the terminal's state are added as it is sent."""
    wire.check_name("service", service)
    wire.check_number("size_bytes", size_bytes, 0.0)
    wire.check_number("priority", priority, 0.0, 1.0)
    wire.check_number("work_cycles", work_cycles)
    wire.check_number("output_bytes", output_bytes, 0.0)
    return DecideRequest(
        terminal=key.terminal,
        terminal_incarnation=key.terminal_incarnation,
        task_id=key.task_id,
        service=service,
        size_bytes=size_bytes,
        work_cycles=work_cycles,
        output_bytes=output_bytes,
        priority=priority,
        can_run_locally=bool(can_run_locally),
        local_is_last_resort=bool(last_resort),
        best_effort=bool(best_effort),
        hold=bool(hold),
    )
