"""Sends a task to a node: to its agent over gRPC, or to a plain server over HTTP."""

import asyncio
import http.client
import time
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote, urlsplit

import grpc

from offramp import wire
from offramp.access.credentials import Credentials
from offramp.channel import DENIED, http_request
from offramp.terminal.agent_link import AgentLink
from offramp.terminal.results import Place
from offramp.terminal.uplinks import UplinkEstimator
from offramp.v1.agent_pb2 import RunRequest, RunResponse
from offramp.v1.task_pb2 import OUTCOME_FAILED, OUTCOME_MISSED, OUTCOME_ON_TIME, OUTCOME_REFUSED

_MAX_AGENTS = 256  # the most recently used stay connected
_MAX_HTTP_CALLS = 256
_HTTP_REFUSALS = (404, 429, 503)
_HTTP_GATEWAY_ERRORS = (502, 504)


def _post(address: str, credentials: Credentials, request: RunRequest, due_s: float) -> RunResponse:
    """POST the payload to the address, with any `{service}` in it filled in."""
    service, left_s = request.service, max(due_s - time.monotonic(), 1e-3)
    try:
        if service in (".", "..") and "{service}" in urlsplit(address).path.split("/"):
            problem = f"{service!r} cannot be a segment of a URL's path"
            return RunResponse(outcome=OUTCOME_REFUSED, error=problem)
        url = address.replace("{service}", quote(service, safe=""))
        with http_request(url, credentials, left_s, request.payload) as reply:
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
        self._agents: OrderedDict[str, AgentLink] = OrderedDict()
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
        arguments = place.address, self._credentials, request, due_s
        try:
            async with asyncio.timeout(left_s):
                return await asyncio.wrap_future(self._http.submit(_post, *arguments))
        except TimeoutError:
            return RunResponse(outcome=OUTCOME_MISSED)

    def _link(self, address: str) -> AgentLink:
        if address not in self._agents:
            self._agents[address] = AgentLink(address, self._credentials)
        self._agents.move_to_end(address)
        if len(self._agents) > _MAX_AGENTS:
            self._agents.popitem(last=False)  # it closes once its calls have ended
        return self._agents[address]

    async def _call_agent(self, place: Place, request: RunRequest) -> RunResponse:
        began_s, link = time.monotonic(), self._link(place.address)
        connected = link.connected
        try:
            response = await link.run(request)
        except TimeoutError:
            return RunResponse(outcome=OUTCOME_MISSED)
        except ConnectionError as error:
            return RunResponse(outcome=OUTCOME_FAILED, error=str(error))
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
        for link in self._agents.values():
            link.close()
        self._agents.clear()
