"""The servers that the gateway may call: the configured nodes with an http(s) address."""

import io
import logging
import math
import os
import ssl
import time
from collections.abc import Mapping
from urllib.parse import quote

import aiohttp
from multidict import CIMultiDict
from yarl import URL

from offramp.output import printable
from offramp_controller.gateway import limits
from offramp_controller.service.config import Config, http_origin

log = logging.getLogger("offramp")

_LOG_INTERVAL_S = 10.0
_LARGE_BODY_BYTES = 2**20  # a larger one is written in parts


class ServerFailed(Exception):
    """Its text may be shown to a caller. `begun`: the server may have acted on the request."""

    def __init__(self, problem: str, begun: bool) -> None:
        super().__init__(problem)
        self.begun = begun


def new_connector(tls: ssl.SSLContext | None) -> aiohttp.TCPConnector:
    return aiohttp.TCPConnector(limit=0, keepalive_timeout=limits.IDLE_SERVER_S, ssl=tls or True)


def forwarding_session(connector: aiohttp.TCPConnector) -> aiohttp.ClientSession:
    """A session that adds nothing to a request, and changes and keeps nothing of a reply."""
    return aiohttp.ClientSession(
        connector=connector,
        connector_owner=False,
        auto_decompress=False,
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        timeout=aiohttp.ClientTimeout(connect=limits.CONNECT_S),
        read_bufsize=limits.BUFFER_BYTES,
        trust_env=False,
    )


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
    if isinstance(error, aiohttp.ConnectionTimeoutError):
        return ServerFailed(f"took no connection within {limits.CONNECT_S:g} s", False)
    if isinstance(error, aiohttp.ClientResponseError):
        return ServerFailed("sent a reply that is not valid HTTP", True)
    return ServerFailed("closed the connection without a reply", True)


async def _only_once(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """After one of its own errors, aiohttp would send a GET, PUT or DELETE again."""
    try:
        return await send(request)
    except (aiohttp.ClientError, OSError) as error:
        raise _failure(error) from None


class Server:
    def __init__(
        self, name: str, origin: str, credentials: Mapping[str, str], session: aiohttp.ClientSession
    ) -> None:
        self.name = name
        self.header_value = quote(name, safe=":/@[]")
        self._origin = URL(origin)
        self._credentials = credentials
        self._session = session
        self._logged_s = -math.inf

    async def send(
        self, method: str, target: str, headers: CIMultiDict[str], body: bytes
    ) -> aiohttp.ClientResponse:
        """Returns once the reply's headers have come. Raises ServerFailed."""
        if self._credentials:
            headers = headers.copy()
            headers.update(self._credentials)
        try:
            reply = await self._session.request(
                method,
                self._origin.with_path(target, encoded=True),  # with the query, to leave it as is
                headers=headers,
                data=io.BytesIO(body) if len(body) > _LARGE_BODY_BYTES else body or None,
                allow_redirects=False,
                middlewares=None if method == "POST" else (_only_once,),
            )
        except (aiohttp.ClientError, OSError) as error:
            raise _failure(error) from None
        if reply.status == 401 and self._credentials:  # its body may quote them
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


def servers_by_name(
    config: Config, credentials: Mapping[str, Mapping[str, str]], session: aiohttp.ClientSession
) -> dict[str, Server]:
    return {
        node.name: Server(node.name, origin, credentials[node.name], session)
        for node in config.nodes
        if (origin := http_origin(node.address))
    }
