"""A running gateway: its thread, its event loop and its port."""

import asyncio
import socket
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from contextlib import AsyncExitStack, suppress
from typing import Any

import aiohttp
from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from offramp.access.guard import Guard
from offramp.errors import OfframpError
from offramp.wire import split_address
from offramp_controller.core.events import NodeSpec
from offramp_controller.gateway import limits, servers
from offramp_controller.gateway.connections import Connections
from offramp_controller.gateway.discovery import Discovery
from offramp_controller.gateway.errors import REASONS
from offramp_controller.gateway.exchange import Site
from offramp_controller.gateway.proxy import Proxy
from offramp_controller.gateway.routes import Routes
from offramp_controller.gateway.tasks import Tasks
from offramp_controller.service.daemon import Daemon
from offramp_controller.service.loading import Loaded
from offramp_controller.service.metrics import labelled

Commit = Callable[[Mapping[str, NodeSpec]], None]

_BACKLOG = 1024
_OTHER_FILES = 256  # left for the rest of the daemon
_STOP_GRACE_S = 5.0
_SET_UP_S = 0.01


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

    def __init__(self, daemon: Daemon, guard: Guard, loaded: Loaded) -> None:
        self.port = 0
        self._loaded = loaded
        self._servers: dict[str, servers.Server] = {}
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
        address, self._loop = self._loaded.config.gateway, asyncio.get_running_loop()
        listening = None if address == "off" else stack.enter_context(_bind(address))
        # Discovery asks servers to close its connections, so no caller's request may get one.
        unpooled = aiohttp.TCPConnector(limit=0, force_close=True)
        own = aiohttp.ClientSession(connector=unpooled, cookie_jar=aiohttp.DummyCookieJar())
        discovery = self._discovery = Discovery(self._daemon, await stack.enter_async_context(own))
        stack.push_async_callback(discovery.close)
        discovery.follow(plan := discovery.plan(self._loaded))
        await discovery.first_looks(plan)
        self._connector = await stack.enter_async_context(servers.new_connector())
        self._servers |= servers.servers_by_name(self._loaded, self._connector)
        site = Site(self._servers, Tasks(self._daemon, self._servers), discovery, set())
        self.proxy = Proxy(site, Routes(self._loaded.config), self._guard.access)
        if listening is not None:
            await self._serve(stack, site, listening)

    def reconfigure(self, loaded: Loaded, commit: Commit) -> None:
        """Take the new servers and routes, unless `commit` raises.

        `commit` gets what discovery has found, and changes the controller. It runs in the same
        turn of the event loop as the gateway's own change, so no request sees only one of them.
        """
        asyncio.run_coroutine_threadsafe(self._reconfigure(loaded, commit), self._loop).result()

    async def _reconfigure(self, loaded: Loaded, commit: Commit) -> None:
        by_name, routes = servers.servers_by_name(loaded, self._connector), Routes(loaded.config)
        discovery, tasks = self._discovery, self.proxy.site.tasks
        plan = discovery.plan(loaded)
        try:
            await discovery.first_looks(plan)
            tasks.use_servers(by_name)  # for the held requests that `commit` decides again
            commit({node.name: server.spec(node) for server, node, _ in plan})
        except BaseException:
            tasks.use_servers(servers.servers_by_name(self._loaded, self._connector))
            discovery.discard(plan)
            raise
        self._servers |= by_name  # a removed one stays, for the requests that were given to it
        self._loaded, self.proxy.routes = loaded, routes
        discovery.follow(plan)

    async def _serve(self, stack: AsyncExitStack, site: Site, listening: socket.socket) -> None:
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
        stack.push_async_callback(_stop_accepting, listening)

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


async def _stop_accepting(listening: socket.socket) -> None:
    """asyncio leaks a connection that it has accepted, if its server closes before it is set up."""
    with suppress(NotImplementedError):  # on Windows
        asyncio.get_running_loop().remove_reader(listening)
    await asyncio.sleep(_SET_UP_S)


async def _cancel(tasks: set["asyncio.Task[Any]"]) -> None:
    await asyncio.sleep(0)  # for the requests that were just cut off to be abandoned
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
