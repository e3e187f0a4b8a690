"""POSTs tasks to plain servers, over connections that are kept for the next task.

The rules that it keeps:

- A request is sent once. If its connection breaks the attempt has failed, even on a reused
  connection, since the server may have begun the work.
- So a connection is not reused if the server has closed it, or may be about to.
- No redirect is followed, no proxy is used, and the terminal's token is not sent.
"""

import contextlib
import math
import socket
import time
from urllib.parse import quote, urlsplit

import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection

from offramp import wire
from offramp.access.credentials import Credentials
from offramp.terminal.http_options import HttpOptions
from offramp.terminal.results import NodeReply
from offramp.v1.agent_pb2 import RunRequest
from offramp.v1.task_pb2 import OUTCOME_FAILED, OUTCOME_MISSED, OUTCOME_ON_TIME, OUTCOME_REFUSED

MAX_CALLS = 256  # at once
_MAX_SERVERS = 256  # the most recently used stay connected
_IDLE_S = 4.0  # uvicorn and Node.js close a connection that has been idle for 5 s
_READ_BYTES = 2**18
_REFUSALS = (404, 429, 503)
_GATEWAY_ERRORS = (502, 504)


class _Connection(HTTPConnection):
    _answered_s = -math.inf

    @property
    def is_connected(self) -> bool:
        """The pool asks this before it reuses a connection."""
        return time.monotonic() < self._answered_s + _IDLE_S and super().is_connected

    def getresponse(self) -> urllib3.HTTPResponse:  # type: ignore[override]
        # A server that leaves Nagle's algorithm on sends no body until its headers are
        # acknowledged, which Linux puts off for 40 ms on a reused connection.
        if self.sock and (quick_ack := getattr(socket, "TCP_QUICKACK", None)):
            with contextlib.suppress(OSError):
                self.sock.setsockopt(socket.IPPROTO_TCP, quick_ack, 1)
        response = super().getresponse()
        self._answered_s = time.monotonic()
        return response


class _TlsConnection(_Connection, HTTPSConnection):
    pass


class _Pool(urllib3.HTTPConnectionPool):
    ConnectionCls = _Connection


class _TlsPool(urllib3.HTTPSConnectionPool):
    ConnectionCls = _TlsConnection


def _new_pools() -> urllib3.PoolManager:
    pools = urllib3.PoolManager(_MAX_SERVERS, maxsize=MAX_CALLS)
    pools.pool_classes_by_scheme = {"http": _Pool, "https": _TlsPool}
    return pools


def _headers(request: RunRequest, options: HttpOptions) -> urllib3.HTTPHeaderDict:
    headers, key = urllib3.HTTPHeaderDict(options.headers), request.key
    headers.setdefault("Content-Type", "application/octet-stream")
    headers[wire.REQUEST_ID_HEADER] = wire.request_id(key.terminal_incarnation, key.task_id)
    if request.traceparent:
        headers["traceparent"] = request.traceparent
    return headers


def _read(response: urllib3.BaseHTTPResponse, due_s: float) -> bytes:
    """In pieces, so that a reply that trickles in keeps no thread long past the deadline."""
    body = bytearray()
    while len(body) + (response.length_remaining or 0) <= wire.MAX_PAYLOAD_BYTES:
        if not (piece := response.read1(_READ_BYTES, decode_content=False)):
            return bytes(body)
        body += piece
        if time.monotonic() > due_s:
            raise TimeoutError
    raise ValueError(f"the reply has over {wire.MAX_PAYLOAD_BYTES:,} bytes")


def _reply(response: urllib3.BaseHTTPResponse, body: bytes) -> NodeReply:
    if 200 <= response.status < 300:
        return NodeReply(OUTCOME_ON_TIME, body, headers=response.headers)
    error = f"HTTP {response.status} {body[:200].decode(errors='replace')}".strip()
    if response.status in _REFUSALS:
        return NodeReply(OUTCOME_REFUSED, error=error)
    raised = response.status not in _GATEWAY_ERRORS
    return NodeReply(OUTCOME_FAILED, error=error, handler_raised=raised, headers=response.headers)


def _cause(error: BaseException) -> BaseException:
    """What urllib3 has wrapped, whose message is shorter and names no object."""
    inner = error.__cause__ or next((a for a in error.args if isinstance(a, Exception)), None)
    return _cause(inner) if inner and isinstance(error, urllib3.exceptions.HTTPError) else error


class HttpLink:
    """Any number of threads may share it."""

    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials
        self._pools = _new_pools()

    def post(
        self, address: str, request: RunRequest, options: HttpOptions, due_s: float
    ) -> NodeReply:
        """Blocks. Any `{service}` in the address or the path is filled in."""
        service = request.service
        try:
            parts = urlsplit(address)
            path = options.path or (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
            if service in (".", "..") and "{service}" in path.partition("?")[0].split("/"):
                problem = f"{service!r} cannot be a segment of a URL's path"
                return NodeReply(OUTCOME_REFUSED, error=problem)
            origin, path = (
                text.replace("{service}", quote(service, safe=""))
                for text in (f"{parts.scheme}://{parts.netloc}", path)
            )
            if options.query:
                path += ("&" if "?" in path else "?") + options.query
            return self._exchange(origin, path, _headers(request, options), request.payload, due_s)
        except (OSError, ValueError, urllib3.exceptions.HTTPError) as error:
            if time.monotonic() >= due_s:
                return NodeReply(OUTCOME_MISSED)
            return NodeReply(OUTCOME_FAILED, error=f"{_cause(error)!r:.300}")

    def _exchange(
        self, origin: str, path: str, headers: urllib3.HTTPHeaderDict, body: bytes, due_s: float
    ) -> NodeReply:
        tls = {"ssl_context": self._credentials.https} if origin.startswith("https") else None
        once = headers.get("Connection", "").lower() == "close"
        pool = (_new_pools() if once else self._pools).connection_from_url(origin, tls)
        if (left_s := due_s - time.monotonic()) <= 0.0:
            raise TimeoutError
        with pool if once else contextlib.nullcontext():
            response = pool.urlopen(
                "POST",
                path,
                body,
                headers,
                retries=False,
                redirect=False,
                assert_same_host=False,  # a path that starts with "//" names no other host
                timeout=urllib3.Timeout(total=left_s),
                preload_content=False,
            )
            try:
                return _reply(response, _read(response, due_s))
            finally:
                response.close()  # and its connection, unless the whole reply was read
                response.release_conn()

    def close(self) -> None:
        self._pools.clear()
