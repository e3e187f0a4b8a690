"""The gRPC services for nodes, operators, reflection and replays."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from grpc_reflection.v1alpha import reflection

from offramp.access.guard import caller
from offramp.errors import OfframpError
from offramp.v1 import (
    node_pb2,
    node_pb2_grpc,
    operator_pb2,
    operator_pb2_grpc,
    replay_pb2,
    replay_pb2_grpc,
)
from offramp_controller.errors import BadRequest, WrongState
from offramp_controller.service import ownership
from offramp_controller.service.daemon import Daemon
from offramp_controller.service.reloading import Reloader
from offramp_controller.service.rpc import CallLimit, Context, abort, refusing, run_on
from offramp_controller.service.state.saving import SavedState

REFLECTION_STREAMS = 16


class Nodes(node_pb2_grpc.NodeServiceServicer):
    """Runs on `pool`, since callers that withhold their requests can tie up any shared one."""

    def __init__(self, daemon: Daemon, pool: ThreadPoolExecutor) -> None:
        self._daemon = daemon
        run_on(pool, self, "Register", "Heartbeat", "Leave")

    @refusing
    def Register(
        self, request: node_pb2.RegisterRequest, context: Context
    ) -> node_pb2.RegisterResponse:
        ownership.check_node(caller(), request.node.name)
        with self._daemon.locked() as (frontend, now_s):
            return frontend.register(request, now_s)

    @refusing
    def Heartbeat(
        self, request: node_pb2.HeartbeatRequest, context: Context
    ) -> node_pb2.HeartbeatResponse:
        ownership.check_node(caller(), request.node.name)
        return self._daemon.heartbeat(request)

    @refusing
    def Leave(self, request: node_pb2.LeaveRequest, context: Context) -> node_pb2.LeaveResponse:
        ownership.check_node(caller(), request.node)
        with self._daemon.locked() as (frontend, now_s):
            frontend.leave(request.node, request.incarnation, now_s)
        return node_pb2.LeaveResponse()


class Operators(operator_pb2_grpc.OperatorServiceServicer):
    def __init__(self, daemon: Daemon, reloader: Reloader, state: SavedState | None) -> None:
        self._daemon = daemon
        self._reloader = reloader
        self._state = state

    def Status(
        self, request: operator_pb2.StatusRequest, context: Context
    ) -> operator_pb2.StatusResponse:
        with self._daemon.locked() as (frontend, now_s):
            status = frontend.status(now_s)
        status.replay_clock = self._daemon.replaying
        return status

    @refusing
    def Reload(
        self, request: operator_pb2.ReloadRequest, context: Context
    ) -> operator_pb2.ReloadResponse:
        try:
            return self._reloader.reload()
        except OfframpError as error:
            raise WrongState(f"nothing changed: {error}") from None

    @refusing
    def ReloadPolicy(
        self, request: operator_pb2.ReloadPolicyRequest, context: Context
    ) -> operator_pb2.ReloadPolicyResponse:
        try:
            policy = self._reloader.swap_policy(request.policy)
        except WrongState:
            raise
        except OfframpError as error:
            raise BadRequest("policy", str(error)) from None
        return operator_pb2.ReloadPolicyResponse(
            policy=policy.name, policy_revision=policy.revision
        )

    @refusing
    def DrainNode(
        self, request: operator_pb2.DrainNodeRequest, context: Context
    ) -> operator_pb2.DrainNodeResponse:
        with self._daemon.locked() as (frontend, now_s):
            frontend.drain(request.node, not request.resume, now_s)
        if self._state is not None:
            self._state.save_drains()
        return operator_pb2.DrainNodeResponse()


class Reflection(reflection.ReflectionServicer):  # type: ignore[misc]
    def __init__(self, services: list[str]) -> None:
        super().__init__(services)
        self._streams = CallLimit(REFLECTION_STREAMS, "open reflection streams")

    def ServerReflectionInfo(self, requests: Iterator[Any], context: Context) -> Iterator[Any]:
        try:
            with self._streams:
                yield from super().ServerReflectionInfo(requests, context)
        except OfframpError as error:
            abort(context, error)


class Replays(replay_pb2_grpc.ReplayServiceServicer):
    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon

    @refusing
    def Reset(self, request: replay_pb2.ResetRequest, context: Context) -> replay_pb2.ResetResponse:
        return replay_pb2.ResetResponse(epoch=self._daemon.reset(request))

    @refusing
    def AdvanceClock(
        self, request: replay_pb2.AdvanceClockRequest, context: Context
    ) -> replay_pb2.AdvanceClockResponse:
        return self._daemon.advance_clock(request.clock_s)
