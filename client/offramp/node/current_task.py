"""What a handler can learn about the task that it is running."""

from contextvars import ContextVar
from typing import NamedTuple


class RunningTask(NamedTuple):
    request_id: str  # as in the caller's result or error, and in the decision log
    traceparent: str  # the caller's W3C trace context, or ""


running_task: ContextVar[RunningTask | None] = ContextVar("running_task", default=None)


def current_task() -> RunningTask | None:
    """The `request_id` and `traceparent` of a handler's task. None outside a node's handler."""
    return running_task.get()
