"""A model server that does no work; or, given its address, a bare proxy on the gateway's library.

python -m speed.http_servers [URL [sessionless]]
"""

import asyncio
import gc
import sys
from collections.abc import Awaitable, Callable

import aiohttp
from aiohttp import web
from yarl import URL

from offramp_controller.gateway.servers import exchange_heads, new_connector

MODEL = "echo"


async def model_server(request: web.BaseRequest) -> web.StreamResponse:
    """The paths other than /v1/completions are for the soak."""
    body = await request.read()
    match request.path:
        case "/v1/completions":
            return web.Response(body=body, content_type="application/json")
        case "/v1/models":
            return web.json_response({"object": "list", "data": [{"id": MODEL}]})
        case "/v1/stream" | "/v1/broken":
            response = web.StreamResponse()
            await response.prepare(request)
            for _ in range(3):
                await response.write(b"data: 1\n\n")
                await asyncio.sleep(0.005)
            if request.path == "/v1/broken" and request.transport:
                request.transport.abort()
            return response
    return web.Response(status=404)


def bare_proxy(origin: str) -> Callable[[web.BaseRequest], Awaitable[web.Response]]:
    session = aiohttp.ClientSession(
        auto_decompress=False, cookie_jar=aiohttp.DummyCookieJar(), timeout=aiohttp.ClientTimeout()
    )

    async def forward(request: web.BaseRequest) -> web.Response:
        url, body = origin + request.raw_path, await request.read()
        async with session.request(
            request.method, url, headers=request.headers, data=body
        ) as reply:
            return web.Response(status=reply.status, headers=reply.headers, body=await reply.read())

    return forward


def sessionless_proxy(origin: str) -> Callable[[web.BaseRequest], Awaitable[web.Response]]:
    """It sends as the gateway does, which is quicker than aiohttp's usual way."""
    connector, base = new_connector(), URL(origin)

    async def forward(request: web.BaseRequest) -> web.Response:
        url, body = base.with_path(request.raw_path, encoded=True), await request.read()
        reply = await exchange_heads(connector, request.method, url, request.headers.copy(), body)
        return web.Response(status=reply.status, headers=reply.headers, body=await reply.read())

    return forward


async def main() -> None:
    proxy = sessionless_proxy if sys.argv[2:] else bare_proxy
    handler = proxy(sys.argv[1]) if sys.argv[1:] else model_server
    protocol = web.Server(handler, access_log=None, handler_cancellation=True)
    server = await asyncio.get_running_loop().create_server(protocol, "127.0.0.1", 0)
    gc.freeze()  # as the daemon does
    print(f"serving on http://127.0.0.1:{server.sockets[0].getsockname()[1]}", file=sys.stderr)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
