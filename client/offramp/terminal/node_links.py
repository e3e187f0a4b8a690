"""Sends a task to a node: to its agent over gRPC, or to a plain server over HTTP.

A call to a node that leaves the terminal's reach ends at once, with an outcome that blames nobody.
The node's connections and measurements are dropped, since it may come back by another path.
"""

import asyncio
import functools
import time
from collections import OrderedDict
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc

from offramp import wire
from offramp.access.credentials import Credentials
from offramp.channel import DENIED
from offramp.terminal import timing
from offramp.terminal.agent_link import AgentLink
from offramp.terminal.http_link import MAX_CALLS, HttpLink
from offramp.terminal.http_options import NO_OPTIONS, HttpOptions
from offramp.terminal.reach import Reach
from offramp.terminal.results import NodeReply, Place
from offramp.terminal.task import Data
from offramp.terminal.timing import Timing
from offramp.terminal.uplinks import UplinkEstimator
from offramp.v1.agent_pb2 import FetchRequest, RunRequest, RunResponse, RunWithInputsRequest
from offramp.v1.task_pb2 import (
    OUTCOME_FAILED,
    OUTCOME_MISSED,
    OUTCOME_ON_TIME,
    OUTCOME_REFUSED,
    OUTCOME_UNSPECIFIED,
)

OUT_OF_REACH = NodeReply(OUTCOME_UNSPECIFIED, error="it is out of reach")
_TOO_OLD = NodeReply(
    OUTCOME_REFUSED, error="its agent is too old for parameters or several inputs; upgrade it"
)
_MAX_AGENTS = 256  # the most recently used stay connected
# An agent is asked to end so much earlier, so that its account of a miss comes before the deadline.
_MARGIN, _MAX_MARGIN_S = 0.01, 0.004


class NodeLinks:
    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials
        self.uplinks = UplinkEstimator()
        self.reach = Reach()
        self._agents: OrderedDict[Place, AgentLink] = OrderedDict()
        self._http = HttpLink(credentials)
        self._threads = ThreadPoolExecutor(MAX_CALLS, "offramp-http")
        self._calls: dict[asyncio.Timeout, Place] = {}

    async def send(
        self,
        place: Place,
        request: RunRequest | RunWithInputsRequest,
        due_s: float,
        http: HttpOptions = NO_OPTIONS,
    ) -> NodeReply:
        """Returns by `due_s`, whether or not the node answers."""
        if not place.address:
            return NodeReply(OUTCOME_FAILED, error="the controller lists no address")
        if isinstance(request, RunWithInputsRequest):
            return await self._call(place, due_s, lambda: self._run_with(place, request, due_s))
        if place.is_http:
            return await self._call(place, due_s, lambda: self._post(place, request, http, due_s))
        return await self._call(place, due_s, lambda: self._run(place, request, due_s))

    async def fetch(self, data: Data, due_s: float) -> str:
        """Fill in the content of a kept output. Returns why that failed, if it did."""
        place, request = data.kept_on or Place(), FetchRequest(key=data.key)
        reply = await self._call(place, due_s, lambda: self._fetch(place, request, due_s))
        if reply.outcome != OUTCOME_ON_TIME:
            return (
                f"its input could not be fetched from {place.node!r}: {reply.error or 'too late'}"
            )
        data.content = reply.output
        return ""

    def leave_unreached(self) -> None:
        for call, place in self._calls.items():
            if place not in self.reach and not call.expired():
                call.reschedule(0.0)
        for place in [place for place in self._agents if place not in self.reach]:
            self._agents.pop(place).close()
            self.uplinks.forget(place.node or "")

    async def _call(
        self, place: Place, due_s: float, begin: Callable[[], Coroutine[Any, Any, NodeReply]]
    ) -> NodeReply:
        if place not in self.reach:
            return OUT_OF_REACH
        if due_s - time.monotonic() < wire.MIN_AMOUNT:
            return NodeReply(OUTCOME_MISSED)
        call = asyncio.timeout(None)
        self._calls[call] = place
        try:
            async with call:
                return await begin()
        except (TimeoutError, ConnectionError, grpc.RpcError) as error:
            return OUT_OF_REACH if call.when() is not None else _failure(error, due_s)
        finally:
            del self._calls[call]

    async def _post(
        self, place: Place, request: RunRequest, http: HttpOptions, due_s: float
    ) -> NodeReply:
        began_s = time.monotonic()
        posting = self._threads.submit(self._http.post, place.address, request, http, due_s)
        try:
            async with asyncio.timeout(due_s - began_s):
                reply = await asyncio.wrap_future(posting)
        except TimeoutError:
            reply = NodeReply(OUTCOME_MISSED)
        claimed = reply.headers.get("Server-Timing", "") if reply.headers else ""
        return reply._replace(timing=timing.of_http_call(time.monotonic() - began_s, claimed))

    def _link(self, place: Place) -> AgentLink:
        if place not in self._agents:
            measured = functools.partial(self.uplinks.record, place.node or "")
            self._agents[place] = AgentLink(place.address, self._credentials, measured)
        self._agents.move_to_end(place)
        if len(self._agents) > _MAX_AGENTS:
            self._agents.popitem(last=False)  # it closes once its calls have ended
        return self._agents[place]

    def _set_deadline(self, place: Place, request: RunRequest, due_s: float) -> None:
        left_s = due_s - (now_s := time.monotonic())
        round_trip_s = self.uplinks.round_trip_s(place.node or "", now_s) or 0.0
        allowed_s = left_s - round_trip_s - min(_MARGIN * left_s, _MAX_MARGIN_S)
        request.deadline_s = max(allowed_s, 0.1 * left_s, wire.MIN_AMOUNT)

    async def _run(self, place: Place, request: RunRequest, due_s: float) -> NodeReply:
        self._set_deadline(place, request, due_s)
        link, measure = self._link(place), functools.partial(_measure, len(request.payload))
        return _reply(*await link.call(link.stub.Run, request, due_s, measure))

    async def _run_with(
        self, place: Place, request: RunWithInputsRequest, due_s: float
    ) -> NodeReply:
        sent_bytes = len(request.task.payload) + sum(len(each.payload) for each in request.inputs)
        if sent_bytes > (limit := wire.MAX_PAYLOAD_BYTES):
            problem = f"its inputs have {sent_bytes:,} bytes; the limit is {limit:,}"
            return NodeReply(OUTCOME_UNSPECIFIED, error=problem)
        self._set_deadline(place, request.task, due_s)
        link = self._link(place)
        try:
            response, transfer_s = await link.call(
                link.stub.RunWithInputs, request, due_s, lambda r: _measure(sent_bytes, r.result)
            )
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.UNIMPLEMENTED:
                raise
            if request.inputs or request.parameters:
                return _TOO_OLD
            return await self._run(place, request.task, due_s)  # its output comes back instead
        return _reply(response.result, transfer_s, response.output_bytes if response.kept else None)

    async def _fetch(self, place: Place, request: FetchRequest, due_s: float) -> NodeReply:
        link = self._link(place)
        response, _ = await link.call(
            link.stub.Fetch, request, due_s, lambda r: (len(r.output), 0.0)
        )
        return NodeReply(OUTCOME_ON_TIME, response.output)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._http.close()
        for link in self._agents.values():
            link.close()
        self._agents.clear()


def _measure(sent_bytes: int, response: RunResponse) -> tuple[int, float]:
    return sent_bytes + len(response.output), response.held_s


def _reply(response: RunResponse, transfer_s: float, kept_bytes: int | None = None) -> NodeReply:
    split = Timing(transfer_s=transfer_s)
    if response.HasField("run_s") and 0.0 <= response.run_s <= response.held_s <= wire.MAX_AMOUNT:
        split = Timing(None, response.held_s - response.run_s, transfer_s, response.run_s)
    known = response.outcome in (OUTCOME_ON_TIME, OUTCOME_MISSED, OUTCOME_REFUSED)
    outcome, raised = response.outcome if known else OUTCOME_FAILED, response.handler_raised
    return NodeReply(outcome, response.output, response.error, raised, None, split, kept_bytes)


def _failure(error: Exception, due_s: float) -> NodeReply:
    if isinstance(error, ConnectionError):
        return NodeReply(OUTCOME_FAILED, error=str(error))
    if not isinstance(error, grpc.RpcError) or time.monotonic() >= due_s:
        return NodeReply(OUTCOME_MISSED)
    if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
        return NodeReply(OUTCOME_MISSED)
    # Access denied is a refusal: a failure would get a healthy node masked.
    refused = error.code() in (*DENIED, grpc.StatusCode.RESOURCE_EXHAUSTED)
    outcome = OUTCOME_REFUSED if refused else OUTCOME_FAILED
    return NodeReply(outcome, error=error.details() or error.code().name)
