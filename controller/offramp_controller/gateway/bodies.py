"""Reads requests' bodies, within the limits on their size, their pace and the bytes held.

A body is read whole before its request is placed, so that a slow upload holds no server's slot.
"""

import asyncio

from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError

from offramp_controller.gateway import limits
from offramp_controller.gateway.errors import GatewayError


class HeldBytes:
    """The size of the bodies in memory."""

    def __init__(self) -> None:
        self.total = 0
        self._by_tenant: dict[str, int] = {}

    def check_room(self, tenant: str, size: int) -> None:
        if self._by_tenant.get(tenant, 0) + size > limits.HELD_BYTES_PER_TENANT:
            limit = f"{limits.HELD_BYTES_PER_TENANT:,} bytes of one caller's requests"
        elif self.total + size > limits.HELD_BYTES:
            limit = f"{limits.HELD_BYTES:,} bytes of requests"
        else:
            return
        raise GatewayError("gateway_full", f"the gateway holds at most {limit}")

    def add(self, tenant: str, size: int) -> None:
        self.total += size
        if held := self._by_tenant.pop(tenant, 0) + size:
            self._by_tenant[tenant] = held


class Body:
    """It counts towards the bytes held until `release`."""

    def __init__(self, held: HeldBytes, tenant: str) -> None:
        self.data = b""
        self._held = held
        self._tenant = tenant
        self._size = 0

    def _check_room(self, more: int) -> None:
        if self._size + more > limits.BODY_BYTES:
            raise GatewayError("large_body", f"a body may have {limits.BODY_BYTES:,} bytes")
        self._held.check_room(self._tenant, more)

    def _counted(self, chunk: bytes) -> bytes:
        self._check_room(len(chunk))
        self._held.add(self._tenant, len(chunk))
        self._size += len(chunk)
        return chunk

    async def read(self, request: web.BaseRequest, due_s: float) -> None:
        try:
            if request.content.is_eof():
                self.data = self._counted(request.content.read_nowait())
            else:
                self._check_room(request.content_length or 0)
                _invite(request)
                self.data = await self._read_as_it_comes(request, due_s)
        except (web.RequestPayloadError, HttpProcessingError):
            raise GatewayError("bad_request", "the body's chunks are malformed") from None

    async def _read_as_it_comes(self, request: web.BaseRequest, due_s: float) -> bytes:
        clock, data = asyncio.get_running_loop().time, bytearray()
        began_s = clock()
        while not request.content.at_eof():
            on_pace_s = min(clock(), began_s + self._size / limits.BODY_BYTES_PER_S)
            until_s = min(on_pace_s + limits.BODY_PAUSE_S, due_s)
            try:
                async with asyncio.timeout_at(until_s):
                    data += self._counted(await request.content.readany())
            except TimeoutError:
                raise _too_slow(until_s == due_s) from None
        return bytes(data)

    def release(self) -> None:
        self._held.add(self._tenant, -self._size)
        self.data, self._size = b"", 0


def _invite(request: web.BaseRequest) -> None:
    waits = request.headers.get("Expect", "").lower() == "100-continue"
    if waits and request.version >= HttpVersion11 and request.transport:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")


def _too_slow(for_its_deadline: bool) -> GatewayError:
    if for_its_deadline:
        return GatewayError("deadline", "the deadline passed before the body had arrived")
    pace = f"{limits.BODY_BYTES_PER_S:,.0f} bytes a second"
    return GatewayError(
        "slow_caller", f"a body must come at {pace}, and pause for under {limits.BODY_PAUSE_S:g} s"
    )
