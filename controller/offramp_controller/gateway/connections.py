"""Callers' connections, and the limits on their number, their requests' heads and their pace."""

import asyncio
import logging
import math
import socket
import struct
from collections import Counter
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import cast

from aiohttp import StreamReader, web
from aiohttp.http_exceptions import LineTooLong

from offramp_controller.gateway import limits
from offramp_controller.gateway.errors import GatewayError

log = logging.getLogger("offramp")

_LINGER_S = 5.0  # that the rest of a refused body is read, so that its sender gets to the reply
_SURPLUS_S = 1.0  # for a connection past the limit to send the request that will be refused
_SETTLE_S = 0.01  # for a connection that was just accepted to count as idle

Handler = Callable[[web.BaseRequest, "Connection"], Awaitable[web.StreamResponse]]


def _large_head() -> GatewayError:
    most = f"{limits.HEADERS} headers, {limits.LINE_BYTES:,} bytes in a line"
    return GatewayError(
        "large_head", f"a request may have {most}, and {limits.HEAD_BYTES:,} before its body"
    )


class Connections:
    """Calling it makes the protocol for a new connection. `errors` counts GatewayErrors."""

    def __init__(self, handler: Handler, most: int, errors: Counter[str]) -> None:
        self.handler = handler
        self.most = most
        self.errors = errors
        self.open = 0
        self.server = web.Server(self._serve)

    def __call__(self) -> "Connection":
        return Connection(self)

    @staticmethod
    def _serve(request: web.BaseRequest) -> Awaitable[web.StreamResponse]:
        return cast(Connection, request.protocol).serve(request)

    def full(self) -> GatewayError:
        return GatewayError("gateway_full", f"the gateway has its {self.most:,} connections")

    async def close(self, grace_s: float) -> None:
        """Close the idle connections, and give the others so long to finish their requests."""
        await asyncio.sleep(_SETTLE_S)
        self.server.pre_shutdown()
        await self.server.shutdown(grace_s / 2)  # which it waits for twice


class Connection(web.RequestHandler):
    """When its caller leaves, the request's task is cancelled, unless that has set `on_leave`."""

    def __init__(self, connections: Connections) -> None:
        loop = asyncio.get_running_loop()
        super().__init__(
            connections.server,
            loop=loop,
            access_log=None,  # type: ignore[arg-type]
            auto_decompress=False,
            keepalive_timeout=limits.IDLE_CALLER_S,
            lingering_time=_LINGER_S,
            max_headers=limits.HEADERS,
            max_line_size=limits.LINE_BYTES,
            max_field_size=limits.LINE_BYTES,
            read_bufsize=limits.BUFFER_BYTES,
        )
        self.on_leave: Callable[[], None] | None = None
        self._connections = connections
        self._handling: asyncio.Task[object] | None = None
        self._event_loop = loop
        self._is_surplus = False
        self._serving = False
        self._target = ""  # of the latest request
        self._body: StreamReader | None = None  # of a request that has not been answered
        self._head_bytes = 0
        self._head_timer: asyncio.TimerHandle | None = None
        self._unread_timer: asyncio.TimerHandle | None = None
        self._blocked_since_s = math.inf
        self._blocked_s = 0.0

    def blocked_s(self) -> float:
        """How long the current reply has waited for the caller to read."""
        return self._blocked_s + max(self._event_loop.time() - self._blocked_since_s, 0.0)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._connections.open += 1
        surplus = self._connections.open - self._connections.most
        self._is_surplus = surplus > 0
        if surplus > limits.SURPLUS_CONNECTIONS:
            self.refuse(self._connections.full())
        elif self._is_surplus:
            full = self._connections.full()
            self._head_timer = self._event_loop.call_later(_SURPLUS_S, self.refuse, full)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._connections.open -= 1
        for timer in (self._head_timer, self._unread_timer):
            if timer:
                timer.cancel()
        if self.on_leave:
            self.on_leave()
        elif self._handling:
            self._handling.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        # What aiohttp queues before a body's end is an error, which it would keep until that end.
        if self._messages and self._body is not None and not self._body.is_eof():
            self.refuse(GatewayError("bad_request", "the body's chunks are malformed"))
        if data and not self._serving:
            self._head_bytes += len(data)
            if self._head_bytes > limits.HEAD_BYTES:
                # It may be mostly body. If so, the request is being served two turns from now.
                self._event_loop.call_soon(self._event_loop.call_soon, self._check_head_size)
            if self._head_timer is None and not self._messages:
                self._head_timer = self._event_loop.call_later(limits.HEAD_S, self._head_is_late)

    def _check_head_size(self) -> None:
        if self._head_bytes > limits.HEAD_BYTES:
            self.refuse(_large_head())

    def _head_is_late(self) -> None:
        problem = f"a request's headers must arrive within {limits.HEAD_S:g} s"
        self.refuse(GatewayError("slow_caller", problem))

    def refuse(self, error: GatewayError) -> None:
        """Answer and close, when there is no request for aiohttp to answer, or it must go on."""
        if self.transport is not None:
            self._connections.errors[error.reason] += 1
            body = error.body(self._target)
            head = (
                f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}\r\n"
                + "".join(f"{name}: {value}\r\n" for name, value in error.headers().items())
                + f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
            )
            self.transport.write(head.encode() + body)
            self.force_close()

    def reset(self) -> None:
        """For a caller that would take an orderly close for the end of its reply."""
        if self.transport is not None:
            connection = self.transport.get_extra_info("socket")
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.transport.abort()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._blocked_since_s = self._event_loop.time()
        if self.transport is not None:
            self._unread_timer = self._event_loop.call_later(
                limits.UNREAD_REPLY_S, self._cut_off, self.transport
            )

    def resume_writing(self) -> None:
        super().resume_writing()
        self._blocked_s, self._blocked_since_s = self.blocked_s(), math.inf
        if self._unread_timer:
            self._unread_timer.cancel()

    def _cut_off(self, transport: asyncio.Transport) -> None:
        self._connections.errors["slow_caller"] += 1
        transport.abort()

    def _begin(self) -> None:
        self._serving, self._head_bytes, self._blocked_s = True, 0, 0.0
        if self._head_timer:
            self._head_timer.cancel()
            self._head_timer = None

    async def serve(self, request: web.BaseRequest) -> web.StreamResponse:
        may_be_large = self._head_bytes > limits.HEAD_BYTES
        self._begin()
        self._target = request.raw_path
        if self.transport is None:
            raise asyncio.CancelledError
        self._body, self._handling = request.content, asyncio.current_task(self._event_loop)
        try:
            if self._is_surplus:
                raise self._connections.full()
            if may_be_large and _head_size(request) > limits.HEAD_BYTES:
                raise _large_head()
            response = await self._connections.handler(request, self)
        except GatewayError as error:
            response = self._response_to(error)
        finally:
            self._body = self._handling = None
        if self._is_surplus or not request.content.is_eof():
            response.force_close()
        try:
            await response.prepare(request)
            await response.write_eof()
        except ConnectionError:
            self.force_close()
        self._serving = not response.keep_alive
        return response

    def _response_to(self, error: GatewayError) -> web.StreamResponse:
        self._connections.errors[error.reason] += self.transport is not None
        return error.response(self._target)

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        """aiohttp's own would log and echo a malformed line, which may hold a token."""
        self._begin()
        if isinstance(exc, LineTooLong) or "Too many headers" in (message or ""):
            error = _large_head()
        elif status == HTTPStatus.BAD_REQUEST:
            error = GatewayError("bad_request", "the request is not valid HTTP/1.1")
        else:
            log.error("the gateway failed on a request", exc_info=exc)
            error = GatewayError("internal", "the gateway failed; see the daemon's log")
        if request.writer.output_size:
            raise ConnectionError("the reply has begun")
        response = self._response_to(error)
        response.force_close()
        return response


def _head_size(request: web.BaseRequest) -> int:
    lines = [len(name) + len(value) + 4 for name, value in request.raw_headers]
    return len(request.raw_path) + sum(lines)
