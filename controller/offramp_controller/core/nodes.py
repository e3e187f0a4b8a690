"""The site's nodes by name, and their handles in the belief."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np

from offramp.v1.node_pb2 import NodeSpec
from offramp.v1.task_pb2 import PLACEMENT_EDGE
from offramp_controller.core import limits, replies
from offramp_controller.core.belief import grown, new_belief
from offramp_controller.core.kernels import readings, reconcile
from offramp_controller.core.kernels.records import (
    FIFO,
    LOCAL,
    LOOK,
    MISSED_HEARTBEATS,
    REJECT,
    SILENT,
    Array,
    Record,
)
from offramp_controller.core.refusals import LimitReached, UnknownNode
from offramp_controller.core.services import Services
from offramp_controller.settings import Settings

_FAILURES_TO_SET_ASIDE = 3  # in a row
_FIRST_SET_ASIDE_S = 1.0  # it doubles each time
_LONGEST_SET_ASIDE_S = 60.0
_FORGET_SILENT_S = 600.0


def write_spec(row: Record, spec: NodeSpec, speed_hz: float) -> None:
    """Write what a node says of itself into a NODE record."""
    cores = spec.cores or 1
    row["speed_hz"], row["cores"] = speed_hz, cores
    row["limit_cycles"] = spec.queue_limit_cycles or math.inf
    row["full_cycles"] = spec.full_load_cycles or spec.queue_limit_cycles or speed_hz * cores
    row["states_full_load"] = bool(spec.full_load_cycles or spec.queue_limit_cycles)
    limit_tasks = spec.queue_limit_tasks if spec.HasField("queue_limit_tasks") else math.inf
    row["limit_tasks"] = min(limit_tasks, limits.TASKS_PER_NODE)
    row["discipline"] = spec.discipline or FIFO
    row["cancels"] = spec.cancels_running or not spec.HasField("cancels_running")
    row["energy_j_per_cycle"] = spec.energy_j_per_cycle
    row["draining"] = spec.draining


def load_cv(looks: Array) -> float:
    """The standard deviation over the mean of the live nodes' load ratios; 0 when all are idle."""
    loads = looks["load"][(looks["registered"] == 1) & (looks["masked"] != SILENT)]
    return float(loads.std() / loads.mean()) if loads.any() else 0.0


@dataclass(slots=True, eq=False)
class Node:
    handle: int
    spec: NodeSpec
    incarnation: int  # 0 for a configured node, which sends no heartbeats
    place: replies.Place = replies.NOWHERE
    instance: int = 0  # the number that its process registered with
    sequence: int = 0
    interval_s: float = 0.0  # between its heartbeats, if longer than the site's
    failures: int = 0
    times_set_aside: int = 0
    set_aside_until_s: float = 0.0
    probe_fails: bool = False
    declared_hz: dict[str, float] = field(default_factory=dict)  # by service; 0 if it has none


class Nodes:
    """Owns the belief, which it replaces whenever the arrays must grow."""

    def __init__(self, settings: Settings) -> None:
        self.belief = new_belief(settings)
        self.by_name: dict[str, Node] = {}
        self.by_handle: dict[int, Node] = {}
        self.handles = np.zeros(0, np.int64)
        self.places = {LOCAL: replies.TERMINAL, REJECT: replies.NOWHERE}  # and by each handle
        self.services = Services()
        # A node's speed for a service, by their names; 0 while nothing is known.
        self.learned_hz: Callable[[str, str], float] = lambda node, service: 0.0
        self._default_speed_hz = settings.default_speed_hz
        self._drained: dict[str, None] = {}  # the oldest first
        self._free: list[int] = []

    def named(self, name: str) -> Node:
        if name not in self.by_name:
            raise UnknownNode(f"no node is registered as {name!r}")
        return self.by_name[name]

    def is_current(self, node: Node) -> bool:
        """False once a node has left or restarted, when its handle may be another's."""
        return self.by_handle.get(node.handle) is node

    def check_room(self, spec: NodeSpec) -> None:
        if spec.name not in self.by_name and len(self.by_name) >= limits.NODES:
            raise LimitReached(f"the site already has {limits.NODES} nodes")
        new = sum(offer.service not in self.services for offer in spec.services)
        if len(self.services) + new > limits.SERVICES:
            raise LimitReached(f"the site would have over {limits.SERVICES} services")

    def make_room(self) -> None:
        self.belief = grown(self.belief)

    def enrol(self, spec: NodeSpec, incarnation: int, now_s: float) -> Node:
        """Add a node, or start a new incarnation of one, with an empty queue."""
        if spec.name in self.by_name:
            handle = self.by_name[spec.name].handle
        elif self._free and not self.belief.site["waiting"][0]:  # waiting tasks hold handles
            handle = self._free.pop()
        else:
            handle = len(self.by_name) + len(self._free)
            if handle >= len(self.belief.nodes):
                self.belief = grown(self.belief, nodes=handle + 1)
        node = self.by_name[spec.name] = self.by_handle[handle] = Node(handle, spec, incarnation)
        self.handles = np.fromiter(self.by_handle, np.int64)
        self.describe(node, spec)
        reconcile.enrol(self.belief, handle, now_s)
        self._write_health(node)
        if not incarnation:
            self.belief.nodes["silent_after_s"][handle] = math.inf
        return node

    def describe(self, node: Node, spec: NodeSpec) -> None:
        """Take a node's word for its speed, limits and services."""
        node.spec = NodeSpec()
        node.spec.CopyFrom(spec)  # a part of a message would keep the whole of it alive
        node.place = replies.place(PLACEMENT_EDGE, spec.name, spec.address)
        self.places[node.handle] = node.place
        for offer in spec.services:
            self.services.offer(offer.service)
        if len(self.services) >= self.belief.offers.shape[1]:
            self.belief = grown(self.belief, services=len(self.services) + 1)
        row = self.belief.nodes[node.handle]
        write_spec(row, spec, spec.speed_hz or self._default_speed_hz)
        row["draining"] |= spec.name in self._drained
        self.belief.offers[node.handle] = 0.0
        node.declared_hz = {o.service: o.speed_hz or spec.speed_hz for o in spec.services}
        for service in node.declared_hz:
            self.write_offer(node, service)

    def write_offer(self, node: Node, service: str) -> None:
        """Set a node's speed for a service: as declared, or else as learned."""
        own_hz = node.spec.speed_hz or self._default_speed_hz
        speed_hz = node.declared_hz[service] or self.learned_hz(node.spec.name, service) or own_hz
        self.belief.offers[node.handle, self.services[service]] = own_hz / speed_hz

    def offered(self) -> set[str]:
        return set().union(*(node.declared_hz for node in self.by_name.values()))

    def fastest_hz(self, service: str) -> float:
        """The highest speed at which any node offers a service; 0 if none does."""
        offers = self.belief.offers[:, self.services.get(service, 0)]
        offered = offers > 0.0
        return float((self.belief.nodes["speed_hz"][offered] / offers[offered]).max(initial=0.0))

    def cycles_on(self, node: Node, service: str, work_cycles: float) -> float:
        """Declared work, as cycles at the node's own speed."""
        factor = self.belief.offers[node.handle, self.services.get(service, 0)]
        return work_cycles * (float(factor) or 1.0)

    def remove(self, node: Node) -> None:
        del self.by_name[node.spec.name], self.by_handle[node.handle], self.places[node.handle]
        self.handles = np.fromiter(self.by_handle, np.int64)
        self._free.append(node.handle)
        self.belief.site["nodes"] -= 1
        self.belief.offers[node.handle] = 0.0
        self.belief.nodes[node.handle] = self.belief.demand[node.handle] = 0

    def long_silent(self, now_s: float) -> Iterable[Node]:
        rows = self.belief.nodes
        silent = (rows["registered"] == 1) & (rows["silent_after_s"] < now_s - _FORGET_SILENT_S)
        return [self.by_handle[int(handle)] for handle in np.flatnonzero(silent)]

    def heard(self, node: Node, now_s: float) -> None:
        """Give a node with an interval of its own that much longer before it is silent."""
        if node.interval_s:
            silent_s = (MISSED_HEARTBEATS + 0.5) * node.interval_s
            self.belief.nodes["silent_after_s"][node.handle] = now_s + silent_s

    def excuse(self, since_s: float, now_s: float) -> None:
        """The controller heard nothing between these times, so no node was silent in them."""
        silent_after_s = self.belief.nodes["silent_after_s"]
        silent_after_s[silent_after_s >= since_s] += now_s - since_s

    def drain(self, name: str, draining: bool) -> None:
        """A drain outlasts its node, until the names of absent nodes fill the list."""
        if draining or name not in self._drained:
            self.named(name)
        self._drained.pop(name, None)
        if draining:
            self._drained[name] = None
        if len(self._drained) > limits.DRAINED_NAMES:
            del self._drained[next(old for old in self._drained if old not in self.by_name)]
        if node := self.by_name.get(name):
            self.describe(node, node.spec)

    def probed(self, node: Node, healthy: bool) -> None:
        node.probe_fails = not healthy
        self._write_health(node)

    def attempted(self, node: Node, failed: bool, now_s: float) -> None:
        """Set aside a node that keeps failing, for a growing time, but never most nodes."""
        if now_s < node.set_aside_until_s or not self.is_current(node):
            return
        if not failed:
            node.failures = node.times_set_aside = 0
            return
        node.failures += 1
        if node.failures < _FAILURES_TO_SET_ASIDE:
            return
        aside = sum(now_s < other.set_aside_until_s for other in self.by_name.values())
        if 2 * (aside + 1) <= len(self.by_name):
            span_s = _FIRST_SET_ASIDE_S * 2 ** min(node.times_set_aside, 16)
            node.set_aside_until_s = now_s + min(span_s, _LONGEST_SET_ASIDE_S)
            node.times_set_aside += 1
            self._write_health(node)

    def _write_health(self, node: Node) -> None:
        until_s = math.inf if node.probe_fails else node.set_aside_until_s
        self.belief.nodes["unhealthy_until_s"][node.handle] = until_s

    def look(self, now_s: float) -> Array:
        """A LOOK for each handle."""
        looks = np.zeros(len(self.belief.nodes), LOOK)
        readings.look(self.belief, now_s, looks)
        return looks
