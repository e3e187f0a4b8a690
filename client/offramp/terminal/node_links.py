"""Sends a task to a node: to its agent over gRPC, or to a plain server over HTTP."""

import asyncio
import time
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import grpc

from offramp import wire
from offramp.access.credentials import Credentials
from offramp.channel import DENIED
from offramp.terminal.agent_link import AgentLink
from offramp.terminal.http_link import MAX_CALLS, HttpLink
from offramp.terminal.http_options import NO_OPTIONS, HttpOptions
from offramp.terminal.results import NodeReply, Place
from offramp.terminal.uplinks import UplinkEstimator
from offramp.v1.agent_pb2 import RunRequest
from offramp.v1.task_pb2 import OUTCOME_FAILED, OUTCOME_MISSED, OUTCOME_REFUSED

_MAX_AGENTS = 256  # the most recently used stay connected


class NodeLinks:
    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials
        self.uplinks = UplinkEstimator()
        self._agents: OrderedDict[str, AgentLink] = OrderedDict()
        self._http = HttpLink(credentials)
        self._threads = ThreadPoolExecutor(MAX_CALLS, "offramp-http")

    async def send(
        self, place: Place, request: RunRequest, due_s: float, http: HttpOptions = NO_OPTIONS
    ) -> NodeReply:
        """Returns by `due_s`, whether or not the node answers."""
        request.deadline_s = left_s = due_s - time.monotonic()
        if left_s < wire.MIN_AMOUNT:
            return NodeReply(OUTCOME_MISSED)
        if not place.address:
            return NodeReply(OUTCOME_FAILED, error="the controller lists no address")
        if not place.address.startswith(("http://", "https://")):
            return await self._call_agent(place, request)
        arguments = place.address, request, http, due_s
        try:
            async with asyncio.timeout(left_s):
                return await asyncio.wrap_future(self._threads.submit(self._http.post, *arguments))
        except TimeoutError:
            return NodeReply(OUTCOME_MISSED)

    def _link(self, address: str) -> AgentLink:
        if address not in self._agents:
            self._agents[address] = AgentLink(address, self._credentials)
        self._agents.move_to_end(address)
        if len(self._agents) > _MAX_AGENTS:
            self._agents.popitem(last=False)  # it closes once its calls have ended
        return self._agents[address]

    async def _call_agent(self, place: Place, request: RunRequest) -> NodeReply:
        began_s, link = time.monotonic(), self._link(place.address)
        connected = link.connected
        try:
            response = await link.run(request)
        except TimeoutError:
            return NodeReply(OUTCOME_MISSED)
        except ConnectionError as error:
            return NodeReply(OUTCOME_FAILED, error=str(error))
        except grpc.RpcError as error:
            late = time.monotonic() >= began_s + request.deadline_s
            if late or error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                return NodeReply(OUTCOME_MISSED)
            # Access denied is a refusal: a failure would get a healthy node masked.
            refused = error.code() in (*DENIED, grpc.StatusCode.RESOURCE_EXHAUSTED)
            outcome = OUTCOME_REFUSED if refused else OUTCOME_FAILED
            return NodeReply(outcome, error=error.details() or error.code().name)
        if connected and place.node:  # a first call also sets up its connection
            now_s = time.monotonic()
            took_s = now_s - began_s - response.held_s
            self.uplinks.record(place.node, len(request.payload), took_s, now_s)
        return NodeReply(response.outcome, response.output, response.error, response.handler_raised)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._http.close()
        for link in self._agents.values():
            link.close()
        self._agents.clear()
