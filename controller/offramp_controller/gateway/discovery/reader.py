"""Reads a server's small replies about itself."""

import json
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from offramp_controller.service.config import http_origin

TIMEOUT_S = 10.0
_MOST_MIB = 4


class Unavailable(Exception):
    """The server answered, but will not say now. The message follows the node's name in the log."""


def check_access(path: str, status: int) -> None:
    if status in (401, 403):
        raise Unavailable(f"answers {path} with HTTP {status}; check its credentials_file")


def parsed(body: bytes) -> Any:
    """None if it is not JSON."""
    try:
        return json.loads(body)
    except (ValueError, RecursionError):
        return None


@dataclass(frozen=True)
class Reader:
    session: aiohttp.ClientSession
    origin: str
    credentials: Mapping[str, str] = field(repr=False)
    tls: ssl.SSLContext | bool

    async def read(self, url: str, payload: bytes | None = None) -> tuple[int, bytes]:
        """POST the payload, or GET without one."""
        try:
            return await self._read(url, payload)
        except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError):
            return await self._read(url, payload)  # a pooled connection may just have closed

    async def _read(self, url: str, payload: bytes | None) -> tuple[int, bytes]:
        # A server with one thread would serve no one else while this connection stayed open.
        headers = {"Connection": "close", "Accept-Encoding": "identity"}
        if payload is not None:
            headers["Content-Type"] = "application/json"
        if http_origin(url) == self.origin:
            headers.update(self.credentials)
        async with self.session.request(
            "GET" if payload is None else "POST",
            url,
            data=payload,
            headers=headers,
            allow_redirects=False,
            ssl=self.tls,
            timeout=aiohttp.ClientTimeout(total=TIMEOUT_S),
        ) as reply:
            body = bytearray()
            async for chunk in reply.content.iter_any():
                body += chunk
                if len(body) > _MOST_MIB << 20:
                    raise Unavailable(f"answers {urlsplit(url).path} with over {_MOST_MIB} MiB")
            return reply.status, bytes(body)

    async def json(self, path: str, payload: bytes | None = None) -> Any:
        """None if the server has no such JSON."""
        status, body = await self.read(self.origin + path, payload)
        check_access(path, status)
        if status in (429, 500, 502, 503, 504):
            raise Unavailable(f"is not ready: it answers {path} with HTTP {status}")
        return parsed(body) if status == 200 else None

    async def optional_json(self, path: str) -> Any:
        try:
            return await self.json(path)
        except Unavailable:
            return None
