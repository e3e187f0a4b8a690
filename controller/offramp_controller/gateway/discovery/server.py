"""Follows one configured HTTP server, and tells the controller what changes.

The rules that it keeps:

- What the operator has set stands: `services`, `cores`, `cancels_running` and `probe`.
- A server loses a model only by saying so. One that is down, or answers garbage, keeps its
  models and is unhealthy.
- Silence says nothing of a server that had requests of ours to work on.
- It looks from when it is made, but tells the controller nothing until `follow`.
- Each state is logged once, as it begins.
"""

import asyncio
import logging
import math
import time
from typing import NamedTuple
from urllib.parse import urlsplit

import aiohttp

from offramp.errors import OfframpError
from offramp.output import printable
from offramp_controller.core.events import NodeSpec
from offramp_controller.gateway.discovery import protocols, queues
from offramp_controller.gateway.discovery.protocols import Identity, Model
from offramp_controller.gateway.discovery.reader import TIMEOUT_S, Reader, Unavailable
from offramp_controller.gateway.discovery.slots import Request, SlotFinder
from offramp_controller.service import decoding
from offramp_controller.service.config import ConfiguredNode, http_origin
from offramp_controller.service.daemon import Daemon

log = logging.getLogger("offramp")

_SELDOM_S = 30.0  # between looks at a server that has never spoken either protocol
_IN_USE_S = 10.0  # after a request
_NAMES_LOGGED = 8


class _Description(NamedTuple):
    services: tuple[str, ...]
    cores: int
    slots: int  # with those on trial
    cancels_running: bool

    def spec(self, node: ConfiguredNode) -> NodeSpec:
        found = {key: getattr(self, key) for key in ("services", "cores", "cancels_running")}
        return decoding.node_spec(node.model_copy(update=found).spec())


class WatchedServer:
    def __init__(self, daemon: Daemon, node: ConfiguredNode, reader: Reader) -> None:
        self.node = node
        self.identity: Identity | None = None
        self.models: list[Model] = []
        self.looked = asyncio.Event()
        self.has_been_awaited = False
        self._daemon, self._reader = daemon, reader
        self._in_doubt = True  # of its identity, since another program may have its address now
        self._is_foreign = False  # its last answer was in neither protocol
        self._has_spoken = False  # either protocol, ever
        self._once_listed: set[str] = set()  # of the configured services
        self._own_slots: int | None = None  # as it says itself
        self._finder = SlotFinder(daemon.saved_slots.get((node.name, node.address), 1))
        self._is_followed = False
        self._is_healthy = True
        self._told: _Description | None = None
        self._ours = self._most_ours = 0  # requests there now, and at most during this reading
        self._used_s = -math.inf
        self._has_queue = False  # it has shown one, ever
        self._logged: dict[str, str] = {}
        self.watcher = asyncio.create_task(self._watch())

    def follow(self, node: ConfiguredNode, reader: Reader) -> None:
        """Tell the controller of it from now on, by these settings. What was found stands."""
        if node.given() != self.node.given() or reader != self._reader:
            self.node, self._reader, self._in_doubt = node, reader, True
            self.watcher.cancel()
            self.watcher = asyncio.create_task(self._watch())
        elif self._is_followed:
            return
        self._is_followed, self._told = True, None
        self._describe()
        self._keep_to_slots()
        self._set_health(self._is_healthy)

    def stop(self) -> None:
        self.watcher.cancel()
        self._set_health(True)  # nothing would take it back, if its node stays
        self._is_followed = False

    # Requests

    def sent(self, service: str, size_bytes: int) -> Request | None:
        self._ours += 1
        self._most_ours = max(self._most_ours, self._ours)
        self._used_s = now_s = time.monotonic()
        if self._has_stated_slots():
            return None
        return self._finder.sent(service, size_bytes, now_s)

    def ended(self, request: Request | None, ok: bool) -> None:
        self._ours -= 1
        if request is not None:
            finder = self._finder
            slots, found = finder.slots, finder.found
            finder.ended(request, ok, time.monotonic())
            if (finder.slots, finder.found) != (slots, found):
                self._describe()
            if finder.found != found:
                self._say("slots", f"is found to run requests {finder.found} at a time")

    # Looking

    async def _watch(self) -> None:
        wait_s = interval_s = self.node.probe_interval_s
        has_services = self.node.services is not None
        while True:
            try:
                await self._look()
            except Exception as error:
                self._say("state", f"could not be read: {type(error).__name__}", logging.ERROR)
            self.looked.set()
            if self._is_foreign and has_services and not self._has_spoken:
                return
            seldom = not self._has_spoken and (self._is_foreign or has_services)
            wait_s = max(min(2 * wait_s, _SELDOM_S), interval_s) if seldom else interval_s
            await asyncio.sleep(wait_s)

    async def _look(self) -> None:
        self._most_ours = self._ours
        try:
            state = await self._read_models()
        except TimeoutError:
            if not self._most_ours:
                self._failed(f"did not answer within {TIMEOUT_S:g} s", timed_out=True)
        except Unavailable as error:
            self._failed(str(error))
        except aiohttp.ClientError as error:  # whose own text can hold the request's headers
            cause = error.os_error if isinstance(error, aiohttp.ClientConnectorError) else None
            self._failed(f"cannot be reached: {cause or type(error).__name__}")
        else:
            self._describe()
            self._set_health(True)
            self._say("state", state)
            await self._read_queue()

    async def _read_models(self) -> str:
        """Returns a line for the log."""
        reader, identity = self._reader, self.identity
        if self._in_doubt:
            identity = await protocols.identify(reader)
        self._is_foreign = identity is None
        if identity is None:
            return self._take_as_foreign()
        self.identity, self._has_spoken = identity, True
        models = await protocols.list_models(reader, identity.protocol, self.node.services or ())
        is_llama = identity.product == "llamacpp"
        self._own_slots = await queues.llama_slots(reader) if is_llama else None
        self._keep_to_slots()
        self._in_doubt = not models
        self._take(models)
        services = self._services(self.node)
        names = ", ".join(map(repr, services[:_NAMES_LOGGED])) or "nothing yet"
        if (more := len(services) - _NAMES_LOGGED) > 0:
            names += f" and {more} more"
        return f"speaks {identity.protocol.value}, and serves {names}"

    def _take_as_foreign(self) -> str:
        if self.node.services is None:
            raise Unavailable(
                "speaks neither KServe v2 (GET /v2) nor OpenAI's protocol (GET /v1/models); "
                "list its services in the configuration"
            )
        self.identity = self._own_slots = None
        self._once_listed.clear()
        self._take([])
        return "speaks neither KServe v2 nor OpenAI's protocol, so its services stand"

    def _take(self, models: list[Model]) -> None:
        self.models = models
        self._once_listed |= {model.name for model in models} & set(self.node.services or ())

    def _services(self, node: ConfiguredNode) -> tuple[str, ...]:
        """A configured service that it has never listed may be no model's name, and so stays."""
        ready = {model.name for model in self.models if model.ready}
        if node.services is None:
            return tuple(sorted(ready))
        return tuple(s for s in node.services if s in ready or s not in self._once_listed)

    def _failed(self, state: str, timed_out: bool = False) -> None:
        self._in_doubt = True
        if self.identity or self.node.services is None:
            self._say("state", state, logging.WARNING)
            self._set_health(False, timed_out)

    async def _read_queue(self) -> None:
        self._most_ours = self._ours
        try:
            requests = await self._requests_there()
        except (TimeoutError, aiohttp.ClientError, Unavailable):
            requests = None
        if not self._is_followed or (requests is None and not self._has_queue):
            return
        self._has_queue = True
        # Ours that ended during the reading must not be taken for someone else's.
        others = max((requests or 0) - self._most_ours, 0)
        with self._daemon.locked() as (frontend, now_s):
            frontend.controller.observe_queue(self.node.name, others + self._ours, now_s)

    async def _requests_there(self) -> int | None:
        reader, probe = self._reader, self.node.probe
        product = self.identity.product if self.identity else ""
        if probe and http_origin(probe) and urlsplit(probe).path.endswith("/metrics"):
            return await queues.read_metrics(reader, probe)
        if product == "vllm":
            return await queues.read_metrics(reader, f"{reader.origin}/metrics")
        # Asking llama.cpp wakes it, and keeps it from going to sleep when idle.
        if product == "llamacpp" and (self._ours or time.monotonic() < self._used_s + _IN_USE_S):
            return await queues.llama_requests(reader)
        return None

    # Telling

    def _description(self, node: ConfiguredNode) -> _Description:
        cores = slots = node.cores
        if "cores" not in node.model_fields_set:
            slots = self._own_slots or self._finder.slots
            cores = self._own_slots or min(self._finder.found, slots)
        cancels = node.cancels_running
        if "cancels_running" not in node.model_fields_set:
            is_vllm = self.identity is not None and self.identity.product == "vllm"
            cancels = is_vllm or self._own_slots is not None
        return _Description(self._services(node), cores, slots, cancels)

    def spec(self, node: ConfiguredNode) -> NodeSpec:
        """By these settings, and what has been found."""
        told = self._told if node.given() == self.node.given() else None
        return (told or self._description(node)).spec(node)

    def _describe(self) -> None:
        if not self._is_followed or (description := self._description(self.node)) == self._told:
            return
        try:
            spec = description.spec(self.node)
            with self._daemon.locked() as (frontend, now_s):
                frontend.controller.redescribe(spec, now_s, description.slots - description.cores)
        except OfframpError as error:
            self._say("limit", f"keeps the services that it had: {error}", logging.WARNING)
        else:
            self._told = description

    def _has_stated_slots(self) -> bool:
        return "cores" in self.node.model_fields_set or bool(self._own_slots)

    def _keep_to_slots(self) -> None:
        """A number that is stated is a limit, so no request is sent just ahead of a slot."""
        if self._is_followed and self._has_stated_slots():
            with self._daemon.locked() as (frontend, _):
                if (server := frontend.site.servers.get(self.node.name)) is not None:
                    server.takes_early = False

    def _set_health(self, healthy: bool, timed_out: bool = False) -> None:
        self._is_healthy = healthy
        if self._is_followed and self.node.probe is None:
            with self._daemon.locked() as (frontend, now_s):
                frontend.controller.probed(self.node.name, healthy, timed_out, now_s)

    def _say(self, subject: str, text: str, level: int = logging.INFO) -> None:
        if self._logged.get(subject) != text:
            self._logged[subject] = text
            log.log(level, "node %r %s", self.node.name, printable(text))
