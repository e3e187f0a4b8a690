"""Sends a task to a node: to its agent over gRPC, or to a plain server over HTTP."""

import asyncio
import http.client
import time
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from urllib.parse import quote, urlsplit

import grpc

from offramp import wire
from offramp.access.credentials import Credentials
from offramp.channel import DENIED, open_channel
from offramp.terminal.calls import call
from offramp.terminal.results import Place
from offramp.terminal.uplinks import UplinkEstimator
from offramp.v1.agent_pb2 import RunRequest, RunResponse
from offramp.v1.agent_pb2_grpc import AgentServiceStub
from offramp.v1.task_pb2 import OUTCOME_FAILED, OUTCOME_MISSED, OUTCOME_ON_TIME, OUTCOME_REFUSED

_MAX_CHANNELS = 256  # the most recently used stay open
_MAX_HTTP_CALLS = 256
_HTTP_REFUSALS = (404, 429, 503)
_HTTP_GATEWAY_ERRORS = (502, 504)


def _post(address: str, service: str, payload: bytes, due_s: float) -> RunResponse:
    """POST the payload to the address, with any `{service}` in it filled in."""
    try:
        url = urlsplit(address.replace("{service}", quote(service, safe="")))
        kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        with closing(kind(url.netloc, timeout=max(due_s - time.monotonic(), 1e-3))) as connection:
            path = url._replace(scheme="", netloc="").geturl() or "/"
            connection.request("POST", path, payload, {"Content-Type": "application/octet-stream"})
            reply = connection.getresponse()
            declared_bytes, body = reply.length or 0, reply.read(wire.MAX_PAYLOAD_BYTES + 1)
            if max(declared_bytes, len(body)) > wire.MAX_PAYLOAD_BYTES:
                raise ValueError(f"the reply has over {wire.MAX_PAYLOAD_BYTES:,} bytes")
            if reply.length:
                raise ValueError("the reply was cut short")
    except TimeoutError:
        return RunResponse(outcome=OUTCOME_MISSED)
    except (OSError, ValueError, http.client.HTTPException) as error:
        return RunResponse(outcome=OUTCOME_FAILED, error=repr(error))
    if 200 <= reply.status < 300:
        return RunResponse(outcome=OUTCOME_ON_TIME, output=body)
    error_text = f"HTTP {reply.status} {body[:200].decode(errors='replace')}".strip()
    if reply.status in _HTTP_REFUSALS:
        return RunResponse(outcome=OUTCOME_REFUSED, error=error_text)
    raised = reply.status not in _HTTP_GATEWAY_ERRORS
    return RunResponse(outcome=OUTCOME_FAILED, error=error_text, handler_raised=raised)


class NodeLinks:
    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials
        self.uplinks = UplinkEstimator()
        self._agents: OrderedDict[str, tuple[grpc.Channel, AgentServiceStub]] = OrderedDict()
        self._http = ThreadPoolExecutor(_MAX_HTTP_CALLS, "offramp-http")

    async def send(self, place: Place, request: RunRequest, due_s: float) -> RunResponse:
        """Returns by `due_s`, whether or not the node answers."""
        request.deadline_s = left_s = due_s - time.monotonic()
        if left_s < wire.MIN_AMOUNT:
            return RunResponse(outcome=OUTCOME_MISSED)
        if not place.address:
            return RunResponse(outcome=OUTCOME_FAILED, error="the controller lists no address")
        if not place.address.startswith(("http://", "https://")):
            return await self._call_agent(place, request)
        arguments = place.address, request.service, request.payload, due_s
        try:
            async with asyncio.timeout(left_s):
                return await asyncio.wrap_future(self._http.submit(_post, *arguments))
        except TimeoutError:
            return RunResponse(outcome=OUTCOME_MISSED)

    def _stub(self, address: str) -> AgentServiceStub:
        if address not in self._agents:
            channel = open_channel(address, self._credentials, to_agent=True)
            self._agents[address] = channel, AgentServiceStub(channel)
        self._agents.move_to_end(address)
        if len(self._agents) > _MAX_CHANNELS:
            self._agents.popitem(last=False)  # it closes once its calls have ended
        _, stub = self._agents[address]
        return stub

    async def _call_agent(self, place: Place, request: RunRequest) -> RunResponse:
        connected, began_s = place.address in self._agents, time.monotonic()
        try:
            response = await call(self._stub(place.address).Run, request, request.deadline_s)
        except grpc.RpcError as error:
            late = time.monotonic() >= began_s + request.deadline_s
            if late or error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                return RunResponse(outcome=OUTCOME_MISSED)
            # Access denied is a refusal: a failure would get a healthy node masked.
            refused = error.code() in (*DENIED, grpc.StatusCode.RESOURCE_EXHAUSTED)
            outcome = OUTCOME_REFUSED if refused else OUTCOME_FAILED
            return RunResponse(outcome=outcome, error=error.details() or error.code().name)
        if connected and place.node:  # a first call also sets up its connection
            now_s = time.monotonic()
            took_s = now_s - began_s - response.held_s
            self.uplinks.record(place.node, len(request.payload), took_s, now_s)
        return response

    def close(self) -> None:
        self._http.shutdown(wait=False, cancel_futures=True)
        for channel, _ in self._agents.values():
            channel.close()
        self._agents.clear()
