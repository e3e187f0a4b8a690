"""What the gateway asks of discovery, and the answers that speak for the whole site."""

import asyncio
import json
from contextlib import suppress

import aiohttp

from offramp import installs
from offramp_controller.core.enums import MaskReason
from offramp_controller.gateway.discovery import model_names
from offramp_controller.gateway.discovery.protocols import Model, Protocol
from offramp_controller.gateway.discovery.reader import Reader
from offramp_controller.gateway.discovery.server import WatchedServer
from offramp_controller.gateway.discovery.slots import Request
from offramp_controller.gateway.servers import trusted
from offramp_controller.service.config import ConfiguredNode, http_origin
from offramp_controller.service.daemon import Daemon
from offramp_controller.service.loading import Loaded

_FIRST_LOOK_S = 2.0

Token = tuple[WatchedServer, Request | None] | None
Plan = list[tuple[WatchedServer, ConfiguredNode, Reader]]  # each server, and its settings to be


class Discovery:
    """Use it from one event loop."""

    service_of = staticmethod(model_names.model_of)
    is_light = staticmethod(model_names.is_light)

    def __init__(self, daemon: Daemon, session: aiohttp.ClientSession) -> None:
        self._daemon = daemon
        self._session = session
        self._servers: dict[str, WatchedServer] = {}

    def plan(self, loaded: Loaded) -> Plan:
        """Begin to look at the servers that are new. `follow` or `discard` the result."""
        plan, tls = [], trusted(loaded.credentials)
        for node in loaded.config.nodes if loaded.config.needs_gateway else ():
            if origin := http_origin(node.address):
                reader = Reader(self._session, origin, loaded.headers.get(node.name, {}), tls)
                server = self._servers.get(node.name)
                if server is None or server.node.address != node.address:
                    server = WatchedServer(self._daemon, node, reader)
                plan.append((server, node, reader))
        return plan

    @staticmethod
    async def first_looks(plan: Plan) -> None:
        """Returns once each server has been looked at, or a slow one has been waited for."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_LOOK_S):
                for server, _, _ in plan:
                    if not server.has_been_awaited:
                        await server.looked.wait()
        for server, _, _ in plan:
            server.has_been_awaited = True

    def follow(self, plan: Plan) -> None:
        """Call it once the controller has the plan's nodes."""
        before, self._servers = self._servers, {node.name: server for server, node, _ in plan}
        for name, server in before.items():
            if self._servers.get(name) is not server:
                server.stop()
        for server, node, reader in plan:
            server.follow(node, reader)

    def discard(self, plan: Plan) -> None:
        for server, node, _ in plan:
            if self._servers.get(node.name) is not server:
                server.stop()

    async def close(self) -> None:
        watchers = [server.watcher for server in self._servers.values()]
        for watcher in watchers:
            watcher.cancel()
        await asyncio.gather(*watchers, return_exceptions=True)

    def is_awaiting_servers(self) -> bool:
        """Some were given no services, and none of those has yet said which models it has."""
        to_discover = [server for server in self._servers.values() if not server.node.services]
        return bool(to_discover) and not any(server.identity for server in to_discover)

    def sent(self, node_name: str, service: str, size_bytes: int) -> Token:
        """Give its result to `ended`, exactly once."""
        server = self._servers.get(node_name)
        return None if server is None else (server, server.sent(service, size_bytes))

    def ended(self, token: Token, ok: bool) -> None:
        if token is not None:
            token[0].ended(token[1], ok)

    def answer(self, method: str, path: str) -> tuple[int, bytes] | None:
        """A status and JSON; None if the request is for a server, or no server has its protocol."""
        path, answer = path.partition("?")[0].rstrip("/"), None
        if method in ("GET", "HEAD") and path.startswith("/v1/models"):
            answer = self._answer_openai(path)
        elif method in ("GET", "HEAD") and path.startswith("/v2"):
            answer = self._answer_kserve(path)
        elif (method, path) == ("POST", "/v2/repository/index"):
            answer = self._answer_index()
        return None if answer is None else (answer[0], json.dumps(answer[1]).encode())

    def _ready(self, protocol: Protocol) -> list[Model] | None:
        """The models that a request could be sent to now. None if no server has the protocol."""
        servers = [
            s for s in self._servers.values() if s.identity and s.identity.protocol is protocol
        ]
        if not servers:
            return None
        models: dict[tuple[str, str], Model] = {}
        with self._daemon.locked() as (frontend, now_s):
            for server in servers:
                node = frontend.site.nodes.by_name[server.node.name]
                if node.health(now_s) is MaskReason.ELIGIBLE:
                    for model in server.models:
                        if model.ready and model.name in node.offers:
                            models.setdefault((model.name, model.version), model)
        return sorted(models.values())

    def _answer_openai(self, path: str) -> tuple[int, object] | None:
        if (models := self._ready(Protocol.OPENAI)) is None:
            return None
        cards = {
            m.name: {"id": m.name, "object": "model", "created": m.created, "owned_by": m.owner}
            for m in models
        }
        if path == "/v1/models":
            return 200, {"object": "list", "data": list(cards.values())}
        name = model_names.model_of("GET", path, b"")  # vLLM and llama.cpp do not answer this
        return (200, cards[name]) if name in cards else None

    def _answer_index(self) -> tuple[int, object] | None:
        if (models := self._ready(Protocol.KSERVE)) is None:
            return None
        return 200, [
            {"name": m.name, "state": "READY", "reason": ""}
            | ({"version": m.version} if m.version else {})
            for m in models
        ]

    def _answer_kserve(self, path: str) -> tuple[int, object] | None:
        """The protocol says no with a 4xx status."""
        if (models := self._ready(Protocol.KSERVE)) is None:
            return None
        names = sorted({model.name for model in models})
        match path:
            case "/v2":
                return 200, {"name": "offramp", "version": installs.VERSION, "extensions": []}
            case "/v2/health/live":
                return 200, {"live": True}
            case "/v2/health/ready":
                return 200 if names else 400, {"ready": bool(names)}
            case "/v2/models":
                return 200, {"models": names}
        name = model_names.model_of("GET", path, b"")
        if name and path.endswith("/ready") and name not in names:
            return 400, {"name": name, "ready": False}
        return None
