"""The servers that the gateway may call: the configured nodes with an http(s) address."""

import asyncio
import io
import logging
import math
import os
import ssl
import time
from collections.abc import Mapping
from typing import cast
from urllib.parse import quote

import aiohttp
from aiohttp.client_proto import ResponseHandler
from multidict import CIMultiDict
from yarl import URL

from offramp.access.credentials import Credentials
from offramp.output import printable
from offramp_controller.gateway import limits
from offramp_controller.gateway.credentials import secrets_in
from offramp_controller.service.config import http_origin
from offramp_controller.service.loading import Loaded

log = logging.getLogger("offramp")

_LOG_INTERVAL_S = 10.0
_LARGE_BODY_BYTES = 2**20  # a larger one is written in parts
_TIMEOUT = aiohttp.ClientTimeout(connect=limits.CONNECT_S)


class ServerFailed(Exception):
    """Its text may be shown to a caller. `begun`: the server may have acted on the request."""

    def __init__(self, problem: str, begun: bool) -> None:
        super().__init__(problem)
        self.begun = begun


def new_connector() -> aiohttp.TCPConnector:
    return aiohttp.TCPConnector(limit=0, keepalive_timeout=limits.IDLE_SERVER_S)


def trusted(credentials: Credentials) -> ssl.SSLContext | bool:
    """What aiohttp takes as `ssl`. It pools connections apart for each."""
    return credentials.https if credentials.authority else True


class _Request(aiohttp.ClientRequest):
    DEFAULT_HEADERS = {}


async def exchange_heads(
    connector: aiohttp.BaseConnector,
    method: str,
    url: URL,
    headers: CIMultiDict[str],
    body: bytes,
    tls: ssl.SSLContext | bool = True,
) -> aiohttp.ClientResponse:
    """A ClientSession would add headers, repeat a GET after an error, and cost a tenth more CPU."""
    lacks_some = "User-Agent" not in headers or "Content-Type" not in headers
    request = _Request(
        method,
        url,
        headers=headers,
        skip_auto_headers=("Content-Type", "User-Agent") if lacks_some else None,
        data=io.BytesIO(body) if len(body) > _LARGE_BODY_BYTES else body or None,
        ssl=tls,
        loop=asyncio.get_running_loop(),
    )
    connection = await connector.connect(request, [], _TIMEOUT)
    try:
        cast(ResponseHandler, connection.protocol).set_response_params(
            skip_payload=method == "HEAD",
            read_until_eof=True,
            auto_decompress=False,
            read_bufsize=limits.BUFFER_BYTES,
            max_line_size=limits.HEAD_BYTES,
            max_field_size=limits.HEAD_BYTES,
        )
        reply = await request.send(connection)
        try:
            return await reply.start(connection)
        except BaseException:
            reply.close()
            raise
    except BaseException:
        connection.close()
        raise


def _failure(error: Exception) -> ServerFailed:
    """aiohttp's errors hold the request's address and headers, so none is quoted."""
    if isinstance(error, aiohttp.ClientSSLError):
        cause = getattr(error.__cause__, "verify_message", None) or "the handshake failed"
        return ServerFailed(f"failed at TLS: {cause}", False)
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return ServerFailed("has a host name that was not found", False)
    if isinstance(error, aiohttp.ClientConnectorError):
        cause = f": {os.strerror(error.errno)}" if error.errno else ""
        return ServerFailed(f"took no connection{cause}", False)
    if isinstance(error, TimeoutError) and error.errno is None:
        return ServerFailed(f"took no connection within {limits.CONNECT_S:g} s", False)
    if isinstance(error, aiohttp.ClientResponseError):
        return ServerFailed(
            "sent a reply that is not valid HTTP, or whose headers are too large", True
        )
    return ServerFailed("closed the connection without a reply", True)


class Server:
    def __init__(
        self,
        name: str,
        origin: str,
        credentials: Mapping[str, str],
        connector: aiohttp.BaseConnector,
        tls: ssl.SSLContext | bool,
    ) -> None:
        self.name = name
        self.header_value = quote(name, safe=":/@[]")
        self._origin = URL(origin)
        self.secrets = secrets_in(credentials)
        self._has_authorization = "Authorization" in CIMultiDict(credentials)
        self._credentials = credentials
        self._connector = connector
        self._tls = tls
        self._logged_s = -math.inf

    async def send(
        self, method: str, target: str, headers: CIMultiDict[str], body: bytes
    ) -> aiohttp.ClientResponse:
        """Returns once the reply's headers have come. Raises ServerFailed."""
        if self._credentials:
            headers = headers.copy()
            headers.update(self._credentials)
            headers.popall("Accept-Encoding", None)  # so that an error can be searched for them
        url = self._origin.with_path(target, encoded=True)  # with the query, to leave it as is
        try:
            reply = await exchange_heads(self._connector, method, url, headers, body, self._tls)
        except (aiohttp.ClientError, OSError) as error:
            raise _failure(error) from None
        if reply.status == 401 and self._has_authorization:  # which is not the caller's fault
            reply.close()
            raise ServerFailed("rejected the gateway's credentials", False)
        if not 200 <= reply.status < 600:
            reply.close()
            raise ServerFailed(f"answered with the status {reply.status}", True)
        return reply

    def log_failure(self, problem: str) -> None:
        if (now_s := time.monotonic()) >= self._logged_s + _LOG_INTERVAL_S:
            self._logged_s = now_s
            log.warning("node %r %s", self.name, printable(problem))


def servers_by_name(loaded: Loaded, connector: aiohttp.BaseConnector) -> dict[str, Server]:
    tls = trusted(loaded.credentials)
    return {
        node.name: Server(node.name, origin, loaded.headers.get(node.name, {}), connector, tls)
        for node in loaded.config.nodes
        if (origin := http_origin(node.address))
    }
