"""Follows one configured HTTP server, and tells the controller what changes.

The rules that it keeps:

- What the operator has set stands: `services`, `cores`, `cancels_running` and `probe`.
- A server loses a model only by saying so. One that is down keeps its models, and is unhealthy.
- Silence says nothing of a server that had requests of ours to work on.
- Each state is logged once, as it begins.
"""

import asyncio
import logging
import math
import time
from urllib.parse import urlsplit

import aiohttp

from offramp.errors import OfframpError
from offramp.output import printable
from offramp_controller.gateway.discovery import protocols, queues
from offramp_controller.gateway.discovery.protocols import Identity, Model
from offramp_controller.gateway.discovery.reader import TIMEOUT_S, Reader, Unavailable
from offramp_controller.gateway.discovery.slots import Request, SlotFinder
from offramp_controller.service import decoding
from offramp_controller.service.config import ConfiguredNode, http_origin
from offramp_controller.service.daemon import Daemon

log = logging.getLogger("offramp")

_SELDOM_S = 30.0  # between looks at a server that has shown neither protocol
_IN_USE_S = 10.0  # after a request
_NAMES_LOGGED = 8


class WatchedServer:
    def __init__(self, daemon: Daemon, node: ConfiguredNode, reader: Reader) -> None:
        self.node = node
        self.identity: Identity | None = None
        self.models: list[Model] = []
        self.looked = asyncio.Event()
        self._daemon, self._reader = daemon, reader
        self._in_doubt = True  # of its identity, since another program may have its address now
        self._is_foreign = False  # it has answered, in neither protocol
        self._services = node.services or ()
        self._once_listed: set[str] = set()  # of the configured services
        self._own_slots: int | None = None  # as it says itself
        self._finder = None if "cores" in node.model_fields_set else SlotFinder()
        self._described = self._services, node.cores, node.cancels_running
        self._ours = self._most_ours = 0  # requests there now, and at most during this reading
        self._used_s = -math.inf
        self._others = 0  # requests there that did not pass the gateway
        self._logged: dict[str, str] = {}

    # Requests

    def sent(self, service: str, size_bytes: int) -> Request | None:
        self._ours += 1
        self._most_ours = max(self._most_ours, self._ours)
        self._used_s = now_s = time.monotonic()
        if self._finder is None or self._own_slots:
            return None
        return self._finder.sent(service, size_bytes, now_s)

    def ended(self, request: Request | None, ok: bool) -> None:
        self._ours -= 1
        if (finder := self._finder) is not None and request is not None:
            slots, found = finder.slots, finder.found
            finder.ended(request, ok, time.monotonic())
            if finder.slots != slots:
                self._describe()
            if finder.found != found:
                self._say("slots", f"is found to run requests {finder.found} at a time")

    # Looking

    async def watch(self) -> None:
        wait_s = interval_s = self.node.probe_interval_s
        while True:
            try:
                await self.look()
            except Exception as error:
                self._say("state", f"could not be read: {type(error).__name__}", logging.ERROR)
            self.looked.set()
            if self._is_foreign and self.node.services is not None:
                return
            seldom = self._is_foreign or (self.identity is None and self.node.services is not None)
            wait_s = max(min(2 * wait_s, _SELDOM_S), interval_s) if seldom else interval_s
            await asyncio.sleep(wait_s)

    async def look(self) -> None:
        self._most_ours = self._ours
        try:
            state, level = await self._read_models()
        except TimeoutError:
            if not self._most_ours:
                self._failed(f"did not answer within {TIMEOUT_S:g} s", timed_out=True)
        except Unavailable as error:
            self._failed(str(error))
        except aiohttp.ClientError as error:  # whose own text can hold the request's headers
            cause = error.os_error if isinstance(error, aiohttp.ClientConnectorError) else None
            self._failed(f"cannot be reached: {cause or type(error).__name__}")
        else:
            self._say("state", state, level)
            self._describe()
            self._set_health(True)
            await self._read_queue()

    async def _read_models(self) -> tuple[str, int]:
        """Returns a line for the log, and its level."""
        configured = self.node.services
        if self._in_doubt:
            self.identity = await protocols.identify(self._reader)
            self._is_foreign = self.identity is None
        models = None
        if identity := self.identity:
            models = await protocols.list_models(self._reader, identity.protocol, configured or ())
        is_llama = identity is not None and identity.product == "llamacpp"
        self._own_slots = await queues.llama_slots(self._reader) if is_llama else None
        self._in_doubt = not models
        self._take(models or [])
        if identity is None and configured is not None:
            return (
                "speaks neither KServe v2 nor OpenAI's protocol, so its services stand",
                logging.INFO,
            )
        if identity is None:
            return (
                "speaks neither KServe v2 (GET /v2) nor OpenAI's protocol (GET /v1/models), so it "
                "gets no requests; list its services in the configuration"
            ), logging.WARNING
        speaks = f"speaks {identity.protocol.value}"
        if models is None:
            return (
                f"{speaks} but lists no models; list its services in the configuration",
                logging.WARNING,
            )
        names = ", ".join(map(repr, self._services[:_NAMES_LOGGED])) or "nothing yet"
        if (more := len(self._services) - _NAMES_LOGGED) > 0:
            names += f" and {more} more"
        return f"{speaks}, and serves {names}", logging.INFO

    def _take(self, models: list[Model]) -> None:
        """A configured service that it has never listed may be no model's name, and so stays."""
        self.models, ready = models, {model.name for model in models if model.ready}
        if (configured := self.node.services) is None:
            self._services = tuple(sorted(ready))
        else:
            self._once_listed |= {model.name for model in models} & set(configured)
            self._services = tuple(
                s for s in configured if s in ready or s not in self._once_listed
            )

    def _failed(self, state: str, timed_out: bool = False) -> None:
        self._in_doubt = True
        if self.identity or self.node.services is None:
            self._say("state", state, logging.WARNING)
            self._set_health(False, timed_out)

    async def _read_queue(self) -> None:
        self._most_ours = self._ours
        try:
            requests = await self._requests_there()
        except (TimeoutError, aiohttp.ClientError):
            requests = None
        if requests is None and not self._others:
            return
        # Ours that ended during the reading must not be taken for someone else's.
        self._others = max((requests or 0) - self._most_ours, 0)
        with self._daemon.locked() as (frontend, now_s):
            frontend.controller.observe_queue(self.node.name, self._others + self._ours, now_s)

    async def _requests_there(self) -> int | None:
        reader, probe = self._reader, self.node.probe
        product = self.identity.product if self.identity else ""
        if probe and http_origin(probe) and urlsplit(probe).path.endswith("/metrics"):
            return await queues.read_metrics(reader, probe)
        if product not in ("triton", "vllm", "llamacpp"):
            return None
        requests = await queues.read_metrics(reader, f"{reader.origin}/metrics")
        # Asking llama.cpp for its slots would keep it from going to sleep when idle.
        in_use = self._ours or time.monotonic() < self._used_s + _IN_USE_S
        if requests is None and product == "llamacpp" and in_use:
            return await queues.llama_busy_slots(reader)
        return requests

    # Telling

    def _describe(self) -> None:
        node, product = self.node, self.identity.product if self.identity else ""
        cores = (self._own_slots or self._finder.slots) if self._finder else node.cores
        cancels = node.cancels_running
        if "cancels_running" not in node.model_fields_set:
            cancels = product == "vllm" or self._own_slots is not None
        if (described := (self._services, cores, cancels)) == self._described:
            return
        changes = {"services": self._services, "cores": cores, "cancels_running": cancels}
        try:
            spec = decoding.node_spec(node.model_copy(update=changes).spec())
            with self._daemon.locked() as (frontend, now_s):
                frontend.site.nodes.check_room(spec)
                frontend.controller.redescribe(spec, now_s)
        except OfframpError as error:
            self._say("limit", f"keeps the services that it had: {error}", logging.WARNING)
        else:
            self._described = described

    def _set_health(self, healthy: bool, timed_out: bool = False) -> None:
        if self.node.probe is None:
            with self._daemon.locked() as (frontend, now_s):
                frontend.controller.probed(self.node.name, healthy, timed_out, now_s)

    def _say(self, subject: str, text: str, level: int = logging.INFO) -> None:
        if self._logged.get(subject) != text:
            self._logged[subject] = text
            log.log(level, "node %r %s", self.node.name, printable(text))
