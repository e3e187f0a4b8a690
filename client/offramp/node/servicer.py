"""Takes tasks from terminals over gRPC."""

import time

import grpc

from offramp import wire
from offramp.access.guard import caller
from offramp.errors import AccessDenied, UsageError
from offramp.node.backlog import Attempt
from offramp.node.pool import WorkerPool, missed
from offramp.v1 import agent_pb2_grpc
from offramp.v1.agent_pb2 import RunRequest, RunResponse


def _check(request: RunRequest) -> None:
    """These fields are copied into heartbeats, so they must be valid for the controller too."""
    wire.check_name("key.terminal", request.key.terminal)
    wire.check_name("key.task_id", request.key.task_id)
    wire.check_name("service", request.service)
    wire.check_number("deadline_s", request.deadline_s, high=wire.MAX_DEADLINE_S)
    wire.check_number("priority", request.priority, 0.0, 1.0)
    if request.HasField("cpu_share"):
        wire.check_number("cpu_share", request.cpu_share, high=1.0)
    if request.HasField("work_cycles"):
        wire.check_number("work_cycles", request.work_cycles)


class Servicer(agent_pb2_grpc.AgentServiceServicer):
    def __init__(self, pool: WorkerPool) -> None:
        self._pool = pool

    def Run(self, request: RunRequest, context: grpc.ServicerContext) -> RunResponse:
        arrived_s = time.monotonic()
        try:
            _check(request)
            if grant := caller():
                grant.check_name("key.terminal", request.key.terminal)
        except AccessDenied as error:
            context.abort(grpc.StatusCode.PERMISSION_DENIED, str(error))
        except UsageError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        # The call's deadline has been running since before the upload.
        left_s = min(request.deadline_s, context.time_remaining())
        attempt = Attempt(request, len(request.payload), arrived_s + left_s)
        self._pool.submit(attempt)
        if context.add_callback(lambda: self._pool.withdraw(attempt)):
            self._pool.wait(attempt)
        self._pool.withdraw(attempt)
        response = attempt.response if attempt.ended.is_set() else missed("it was still running")
        response.held_s = time.monotonic() - arrived_s
        return response
