"""A running gateway: its thread, its event loop and its port."""

import asyncio
import socket
import sys
import threading
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import AsyncExitStack, suppress
from typing import Any

import aiohttp
from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from offramp.access.credentials import Credentials
from offramp.access.guard import Guard
from offramp.errors import OfframpError
from offramp.wire import split_address
from offramp_controller.gateway import limits, servers
from offramp_controller.gateway.connections import Connections
from offramp_controller.gateway.credentials import headers_by_node
from offramp_controller.gateway.discovery import Discovery
from offramp_controller.gateway.errors import REASONS
from offramp_controller.gateway.exchange import Site
from offramp_controller.gateway.proxy import Proxy
from offramp_controller.gateway.routes import Routes
from offramp_controller.gateway.tasks import Tasks
from offramp_controller.service.daemon import Daemon
from offramp_controller.service.metrics import labelled

_BACKLOG = 1024
_OTHER_FILES = 256  # left for the rest of the daemon
_STOP_GRACE_S = 5.0


def _most_connections() -> int:
    """Each may need one to a server too. It raises the limit on open files as far as needed."""
    if sys.platform == "win32":
        return limits.CONNECTIONS
    import resource

    spare = limits.SURPLUS_CONNECTIONS + _OTHER_FILES
    wanted = 2 * limits.CONNECTIONS + spare
    files, hard = (
        wanted if limit == resource.RLIM_INFINITY else limit
        for limit in resource.getrlimit(resource.RLIMIT_NOFILE)
    )
    if files < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard), hard))
            files = min(wanted, hard)
    return max(min(limits.CONNECTIONS, (files - spare) // 2), 1)


def _bind(address: str) -> socket.socket:
    host, port = split_address(address)
    try:
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise OfframpError(f"cannot serve the gateway on {address}: {cause}") from None


class Gateway(Collector):
    """Serves from when it is made until `close`. With no address, it only discovers services."""

    def __init__(self, daemon: Daemon, guard: Guard) -> None:
        self.port = 0
        self._daemon = daemon
        self._guard = guard
        self._errors = Counter(dict.fromkeys(REASONS, 0))
        self._stopping: Future[None] = Future()
        started: Future[None] = Future()
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._run(started)), name="offramp-gateway", daemon=True
        )
        self._thread.start()
        started.result()

    async def _run(self, started: Future[None]) -> None:
        try:
            async with AsyncExitStack() as stack:
                await self._start(stack)
                started.set_result(None)
                await asyncio.wrap_future(self._stopping)
        except Exception as error:
            if started.done():
                raise
            started.set_exception(error)

    async def _start(self, stack: AsyncExitStack) -> None:
        config = self._daemon.config
        credentials = headers_by_node(config)
        listening = None if config.gateway == "off" else stack.enter_context(_bind(config.gateway))
        tls = Credentials(config.tls_ca).https if config.tls_ca else None
        connector = await stack.enter_async_context(servers.new_connector(tls))
        own = aiohttp.ClientSession(
            connector=connector, connector_owner=False, cookie_jar=aiohttp.DummyCookieJar()
        )
        discovery = Discovery(self._daemon, await stack.enter_async_context(own), credentials)
        stack.push_async_callback(discovery.close)
        await discovery.start()
        if listening is not None:
            by_name = servers.servers_by_name(config, credentials, connector)
            site = Site(by_name, Tasks(self._daemon, by_name), discovery, set())
            await self._serve(stack, site, listening)

    async def _serve(self, stack: AsyncExitStack, site: Site, listening: socket.socket) -> None:
        self.proxy = Proxy(site, Routes(self._daemon.config), self._guard.access)
        connections = Connections(self.proxy.handle, _most_connections(), self._errors)
        tls = self._guard.https
        server = await asyncio.get_running_loop().create_server(
            connections,
            sock=listening,
            backlog=_BACKLOG,
            ssl=tls,
            ssl_handshake_timeout=limits.HEAD_S if tls else None,
        )
        self.port = listening.getsockname()[1]
        stack.callback(site.tasks.flush)
        stack.push_async_callback(_cancel, site.abandoned)
        stack.push_async_callback(connections.close, _STOP_GRACE_S)
        stack.callback(server.close)

    def collect(self) -> Iterable[Metric]:
        family = CounterMetricFamily(
            "offramp_gateway_errors",
            "Requests that the gateway itself refused or failed, by reason.",
            labels=["reason"],
        )
        return [labelled(family, {(reason,): self._errors[reason] for reason in REASONS})]

    def close(self) -> None:
        """Finish the requests in flight, and stop."""
        self._stopping.set_result(None)
        self._thread.join()


async def _cancel(tasks: set["asyncio.Task[Any]"]) -> None:
    await asyncio.sleep(0)  # for the requests that were just cut off to be abandoned
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
