"""One request's way to a server, and the reply's way back. The rules that it keeps:

- A request that a server may have begun goes to another only if its route allows.
- The deadline ends the wait for a reply, but never cuts one that has begun.
- A server that cannot cancel is read to the end, even for nobody, so that its slot stays booked.
  The caller's connection is closed meanwhile, after a 504 too.
- The task is reported as soon as the server has finished, before the caller has read it all.
- What a caller can bring about (a 4xx, leaving, reading slowly) is not held against a node.
"""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple, cast

import aiohttp
from aiohttp import web
from aiohttp.http import HttpProcessingError
from multidict import CIMultiDict

from offramp.wire import REQUEST_ID_HEADER
from offramp_controller.core.enums import Outcome
from offramp_controller.core.nodes.node import NodeState
from offramp_controller.gateway import headers, limits
from offramp_controller.gateway.bodies import Body
from offramp_controller.gateway.connections import Connection
from offramp_controller.gateway.credentials import Redactor
from offramp_controller.gateway.discovery import Discovery
from offramp_controller.gateway.discovery.site import Token
from offramp_controller.gateway.errors import GatewayError
from offramp_controller.gateway.servers import Server, ServerFailed
from offramp_controller.gateway.tasks import GatewayTask, Tasks
from offramp_controller.service.ending import Split

# By these a server says that it has not begun. A 429 may be for the caller's own key.
_DECLINED = {503: Outcome.REFUSED, 429: Outcome.UNSPECIFIED}
_NO_ANSWER = (502, 504)  # from a proxy in front of the server
_CALLERS_OWN = (501, 505)  # a method or a version that the server lacks
_SLOW_READER = 0.1  # of a reply's time spent waiting for the caller
_LAST_PART_S = 0.05  # A caller may leave at `data: [DONE]`, just ahead of the reply's end.


class Site(NamedTuple):
    """What all exchanges share."""

    servers: Mapping[str, Server]
    tasks: Tasks
    discovery: Discovery
    abandoned: set["asyncio.Task[Any]"]


class Call(NamedTuple):
    """A request that has been read and checked. Its times are by the event loop's clock."""

    request: web.BaseRequest
    connection: Connection
    target: str  # the path and the query
    headers: CIMultiDict[str]  # for the server
    body: Body
    service: str
    resend: bool
    arrived_s: float
    due_s: float


class Exchange:
    """It releases the call's body. With no task, the request needs no slot."""

    def __init__(self, site: Site, call: Call, task: GatewayTask | None) -> None:
        self._site = site
        self._call = call
        self._task = task
        self._loop = site.tasks.loop
        self._node: NodeState | None = None  # while it has the request
        self._node_header = ""
        self._secrets: tuple[str, ...] = ()  # that were sent to it
        self._sample: Token = None  # by which discovery knows that request
        self._sent_s = 0.0
        self._reply: aiohttp.ClientResponse | None = None
        self._handler = cast("asyncio.Task[Any]", asyncio.current_task(self._loop))
        self._timer = self._loop.call_at(call.due_s, self._miss_deadline)
        self._is_relayed = False  # the reply's headers have gone to the caller
        self._is_abandoned = False
        self._overdue: asyncio.TimerHandle | None = None
        if task:
            task.transfer_s = self._loop.time() - call.arrived_s
            call.headers[REQUEST_ID_HEADER] = task.request_id

    async def serve(self) -> web.StreamResponse:
        connection = self._call.connection
        connection.on_leave = self._abandon
        self._site.tasks.exchanges += 1
        try:
            return await self._relay(await self._fetch())
        except GatewayError as error:
            self._explain(error)
            raise
        finally:
            self._site.tasks.exchanges -= 1
            connection.on_leave = None
            self._timer.cancel()
            self._site.abandoned.discard(self._handler)
            self._call.body.release()
            if self._node is not None:
                if self._reply is not None:
                    self._reply.close()
                self._end(Outcome.MISSED, judged=self._is_late() and not self._caller_was_slow())

    def _explain(self, error: GatewayError) -> None:
        if self._task:
            error.request_id = self._task.request_id
            error.server_timing = headers.server_timing(self._task.split())

    def _miss_deadline(self) -> None:
        deadline_s = self._call.due_s - self._call.arrived_s
        problem = f"{self._call.service!r} missed its deadline of {deadline_s:.3g} s"
        self._explain(error := GatewayError("deadline", problem, self._node_header))
        self._call.connection.refuse(error)
        self._abandon()

    def _abandon(self) -> None:
        """Nobody waits for the request any more."""
        if self._is_abandoned:
            return
        self._is_abandoned = True
        self._site.abandoned.add(self._handler)
        self._timer.cancel()
        stops = self._node is None or self._task is None or self._node.spec.cancels_running
        if stops and not self._is_relayed:
            self._handler.cancel()
        else:
            patience_s = _LAST_PART_S if stops else limits.ABANDONED_S
            self._timer = self._loop.call_later(patience_s, self._handler.cancel)
            self._watch_deadline()

    # To the server

    async def _fetch(self) -> aiohttp.ClientResponse:
        """The reply to pass on, once its headers have come."""
        call, task, tasks = self._call, self._task, self._site.tasks
        tried: list[str] = []
        problems: list[str] = []
        while True:
            node = await task.place(tried) if task else tasks.ready_node(call.service, tried)
            tried.append(node.name)
            server = self._site.servers[node.name]
            try:
                reply = await self._send(node, server)
            except ServerFailed as failure:
                server.log_failure(str(failure))
                problems.append(f"{node.name!r} {failure}")
                self._give_up(Outcome.FAILED)
                if (call.resend or not failure.begun) and self._may_go_on(tried):
                    continue
                break
            again = reply.status in _DECLINED or (call.resend and reply.status in _NO_ANSWER)
            if not (again and self._may_go_on(tried)):
                call.body.release()
                self._reply = reply
                return reply
            reply.release()
            problems.append(f"{node.name!r} answered {reply.status}")
            self._give_up(_DECLINED.get(reply.status, Outcome.FAILED))
        if task:
            task.end(Outcome.FAILED)
        problem = f"no node could run {call.service!r}: {'; '.join(problems)}"
        raise GatewayError("server_failed", problem, self._node_header)

    def _may_go_on(self, tried: list[str]) -> bool:
        return not self._is_abandoned and self._site.tasks.has_other_node(self._call.service, tried)

    async def _send(self, node: NodeState, server: Server) -> aiohttp.ClientResponse:
        call = self._call
        self._node, self._node_header, self._sent_s = node, server.header_value, self._loop.time()
        self._secrets = server.secrets
        if self._task:
            self._task.sent_s = self._sent_s
            self._sample = self._site.discovery.sent(node.name, call.service, len(call.body.data))
        if node.incarnation:
            raise ServerFailed("has been taken over by an agent", False)
        return await server.send(call.request.method, call.target, call.headers, call.body.data)

    # To the caller

    async def _relay(self, reply: aiohttp.ClientResponse) -> web.StreamResponse:
        call, content = self._call, reply.content
        if self._is_abandoned:
            return await self._read_out(reply)
        self._timer.cancel()
        if self._task:
            request_id, split = self._task.request_id, self._task.split()
        else:
            before_s, running_s = self._sent_s - call.arrived_s, self._loop.time() - self._sent_s
            request_id, split = "", Split(0.0, 0.0, before_s, running_s)
        fields = headers.for_caller(reply, self._node_header, self._secrets, request_id, split)
        redactor = Redactor(self._secrets) if self._secrets and reply.status >= 300 else None
        self._is_relayed = True
        if redactor and fields.get("Content-Encoding", "identity").lower() != "identity":
            reply.close()  # its body cannot be searched for credentials
            self._answered(reply.status)
            for name in ("Content-Encoding", "Content-Length"):
                fields.popall(name, None)
            return web.Response(status=reply.status, headers=fields)
        if content.is_eof() and content.exception() is None:
            self._answered(reply.status)
            body = content.read_nowait()
            body = redactor.redact(body, True) if redactor else body
            return web.Response(status=reply.status, headers=fields, body=body)
        self._watch_deadline()
        response = web.StreamResponse(status=reply.status, headers=fields)
        is_old = call.request.version < aiohttp.HttpVersion11
        if ends_by_closing := is_old and response.content_length is None:
            response.force_close()
        try:
            await response.prepare(call.request)
            while chunk := await self._read(reply):
                await response.write(redactor.redact(chunk, False) if redactor else chunk)
            if redactor:
                await response.write(redactor.redact(b"", True))
        except ServerFailed:
            if ends_by_closing:
                call.connection.reset()
            call.connection.force_close()  # with no last chunk, so the caller sees that it was cut
        except ConnectionError:
            self._abandon()
            await self._read_out(reply)
        return response

    async def _read(self, reply: aiohttp.ClientResponse) -> bytes:
        """The next part of the reply's body, which is empty at its end."""
        try:
            chunk = await reply.content.readany()
        except (aiohttp.ClientError, HttpProcessingError, OSError):
            reply.close()
            failure = ServerFailed("broke off a reply", True)
            if self._node is not None:
                self._site.servers[self._node.name].log_failure(str(failure))
            self._end(Outcome.FAILED, judged=True)
            raise failure from None
        if reply.content.is_eof():
            self._answered(reply.status)
        return chunk

    async def _read_out(self, reply: aiohttp.ClientResponse) -> web.StreamResponse:
        """For nobody."""
        with suppress(ServerFailed):
            while await self._read(reply):
                pass
        return web.Response()

    # To the controller

    def _is_late(self) -> bool:
        return self._loop.time() >= self._call.due_s

    def _caller_was_slow(self) -> bool:
        blocked_s = self._call.connection.blocked_s() if self._is_relayed else 0.0
        return blocked_s > _SLOW_READER * (self._loop.time() - self._sent_s)

    def _watch_deadline(self) -> None:
        if self._task is not None and self._node is not None and self._overdue is None:
            self._overdue = self._loop.call_at(self._task.overdue_s(), self._report_overdue)

    def _report_overdue(self) -> None:
        if self._task is not None:
            self._task.miss(None if self._caller_was_slow() else self._node)

    def _answered(self, status: int) -> None:
        """The server's reply is whole."""
        if self._node is None:
            return
        if status in _DECLINED:
            self._end(Outcome.REFUSED, judged=_DECLINED[status] is Outcome.REFUSED)
        elif status >= 500 and status not in _CALLERS_OWN:
            self._end(Outcome.FAILED, judged=True)
        else:
            late, unheard = self._is_late(), self._is_abandoned and not self._is_relayed
            worked = status < 300 and not self._caller_was_slow()
            outcome = Outcome.MISSED if late or unheard else Outcome.ON_TIME
            self._end(outcome, judged=worked and (late or not unheard), worked=worked)

    def _end(self, outcome: Outcome, judged: bool, worked: bool = False) -> None:
        """`judged`: it is evidence about the node. `worked`: its time is that of a whole run."""
        if (node := self._leave_node(worked)) and self._task is not None:
            if judged:
                self._task.end(outcome, node, answered=worked)
            else:
                self._task.end_unjudged(outcome, node)

    def _give_up(self, outcome: Outcome) -> None:
        if (node := self._leave_node(False)) and self._task is not None:
            self._task.give_up(node, outcome)

    def _leave_node(self, worked: bool) -> NodeState | None:
        node, self._node = self._node, None
        sample, self._sample = self._sample, None
        self._site.discovery.ended(sample, worked)
        if self._overdue is not None:
            self._overdue.cancel()
        return node
