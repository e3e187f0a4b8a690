"""The site's nodes by name, and the services that they offer."""

import math
from typing import Final

from offramp_controller.core import limits
from offramp_controller.core.events import NodeSpec
from offramp_controller.core.nodes.node import NodeState
from offramp_controller.core.nodes.offer import Offer
from offramp_controller.core.nodes.service import ServiceState
from offramp_controller.core.tasks.totals import OTHER_SERVICE
from offramp_controller.errors import LimitReached, UnknownNode

FORGET_S: Final = 600.0  # a silent node, or a service that no node offers


class NodeTable:
    """The nodes in `numbered` get their place in it as their handle, whenever they join."""

    def __init__(self, default_speed_hz: float, numbered: list[str]) -> None:
        self.default_speed_hz = default_speed_hz
        self.by_name: dict[str, NodeState] = {}
        self.services: dict[str, ServiceState] = {}
        self._other_service = ServiceState(OTHER_SERVICE)
        self._handles = {name: handle for handle, name in enumerate(numbered)}
        self._next_handle = len(numbered)
        self._free_handles: list[int] = []
        self._drained: dict[str, None] = {}  # the oldest first
        self._resolved_names: list[str] | None = None
        self._resolved: list[NodeState | None] = []

    def count(self) -> float:
        return float(len(self.by_name))

    def resolve(self, names: list[str]) -> list[NodeState | None]:
        """It is quick for a caller that passes the same list again, which it may not change."""
        if names is not self._resolved_names:
            self._resolved_names, self._resolved = names, [self.by_name.get(n) for n in names]
        return self._resolved

    def named(self, name: str) -> NodeState:
        if name not in self.by_name:
            raise UnknownNode(f"no node is registered as {name!r}")
        return self.by_name[name]

    def check_room(self, spec: NodeSpec) -> None:
        if spec.name not in self.by_name and len(self.by_name) >= limits.NODES:
            raise LimitReached(f"the site already has {limits.NODES} nodes")
        new = [service for service in spec.speeds_hz if service not in self.services]
        if len(self.services) + len(new) > limits.SERVICES:
            raise LimitReached(f"the site would have over {limits.SERVICES} services")

    def check_room_for_all(self, others: list[str], specs: list[NodeSpec]) -> None:
        """For a site of these nodes, and the others that are named."""
        if len({*others, *[spec.name for spec in specs]}) > limits.NODES:
            raise LimitReached(f"the site would have over {limits.NODES} nodes")
        offered = [service for spec in specs for service in spec.speeds_hz]
        if len({*self.services, *offered}) > limits.SERVICES:
            raise LimitReached(f"the site would have over {limits.SERVICES} services")

    def _new_handle(self, name: str) -> int:
        if name in self._handles:
            return self._handles[name]
        if self._free_handles:
            return self._free_handles.pop()
        self._next_handle += 1
        return self._next_handle - 1

    def add(self, spec: NodeSpec, incarnation: int, now_s: float) -> NodeState:
        """Add a node, or start a new incarnation of one, with an empty queue."""
        old = self.by_name.get(spec.name)
        node = NodeState(
            old.handle if old else self._new_handle(spec.name), spec, incarnation, now_s
        )
        if old is not None:
            self._withdraw(old)
            old.current, node.demand, node.last_chosen = False, old.demand, old.last_chosen
        node.drained = spec.name in self._drained
        self.by_name[spec.name], self._resolved_names = node, None
        return node

    def describe(self, node: NodeState, spec: NodeSpec) -> None:
        """Take a node's word for its speed, limits and services."""
        self._withdraw(node)
        node.spec = spec
        node.queue.configure(spec, spec.speed_hz or self.default_speed_hz, node.incarnation > 0)
        node.offers = {name: node.offers.get(name) or Offer() for name in spec.speeds_hz}
        for name, offer in node.offers.items():
            service = self.services.setdefault(name, ServiceState(name))
            service.unoffered_since_s = math.inf
            service.set_offer(node, offer)

    def _withdraw(self, node: NodeState) -> None:
        for service in node.spec.speeds_hz:
            self.service(service).set_offer(node, None)

    def service(self, name: str) -> ServiceState:
        """One that no node has offered is OTHER_SERVICE, so that callers cannot invent labels."""
        return self.services.get(name) or self._other_service

    def remove(self, node: NodeState) -> None:
        del self.by_name[node.name]
        self._withdraw(node)
        node.current, self._resolved_names = False, None
        if node.name not in self._handles:
            self._free_handles.append(node.handle)

    def fastest_hz(self, service: str) -> float:
        """The highest speed at which any node offers a service, or else the default speed."""
        fastest_hz, offered = 0.0, self.service(service)
        for node in self.by_name.values():
            if (offer := offered.offer(node)) is not None:
                fastest_hz = max(fastest_hz, node.queue.speed_hz / offer.work_factor(False))
        return fastest_hz or self.default_speed_hz

    def long_silent(self, now_s: float) -> list[NodeState]:
        return [node for node in self.by_name.values() if node.silent_after_s < now_s - FORGET_S]

    def forget_old_reports(self, now_s: float) -> None:
        for node in self.by_name.values():
            node.round_trips_s.forget_old(now_s)
        for service in self.services.values():
            service.output_bytes.forget_old(now_s)

    def forget_unoffered(self, now_s: float) -> list[str]:
        """Forget and return the services that are long gone. They outlast a node's restart."""
        offered = {service for node in self.by_name.values() for service in node.spec.speeds_hz}
        old: list[str] = []
        for service in list(self.services.values()):
            if service.name not in offered:
                service.unoffered_since_s = min(service.unoffered_since_s, now_s)
            if service.unoffered_since_s + FORGET_S < now_s:
                old.append(self.services.pop(service.name).name)
        return old

    def drained(self) -> list[str]:
        """The oldest first, with the names of absent nodes."""
        return list(self._drained)

    def restore_drains(self, names: list[str]) -> None:
        self._drained = dict.fromkeys(names[-limits.DRAINED_NAMES :], None)
        for node in self.by_name.values():
            node.drained = node.name in self._drained

    def drain(self, name: str, draining: bool) -> None:
        """A drain outlasts its node, until the names of absent nodes fill the list."""
        if draining or name not in self._drained:
            self.named(name)
        self._drained.pop(name, None)
        if draining:
            self._drained[name] = None
        if len(self._drained) > limits.DRAINED_NAMES:
            del self._drained[next(old for old in self._drained if old not in self.by_name)]
        if name in self.by_name:
            self.by_name[name].drained = draining
