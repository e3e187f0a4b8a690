"""One incarnation of a node: what it declared, its health, and its believed queue."""

import math
from typing import Final

from offramp_controller.core.enums import Discipline, MaskReason
from offramp_controller.core.estimation.demand import NodeDemand
from offramp_controller.core.estimation.host_speed import HostSpeed
from offramp_controller.core.estimation.votes import Votes
from offramp_controller.core.events import NodeSpec
from offramp_controller.core.nodes.offer import Offer
from offramp_controller.core.nodes.shares import Ledger
from offramp_controller.core.queues.queue import Queue

MISSED_HEARTBEATS: Final = 3  # before a node is silent


class NodeState:
    """A configured node has the incarnation 0, and sends no heartbeats."""

    def __init__(self, handle: int, spec: NodeSpec, incarnation: int, now_s: float) -> None:
        self.handle = handle  # a small number by which policies name it
        self.name = spec.name
        self.spec = spec
        self.incarnation = incarnation
        # What its run times are true of. An agent's port may differ at each start.
        self.location = spec.address.rpartition(":")[0] if incarnation else spec.address
        self.instance = 0  # the number that its process registered with
        self.current = True  # false once it has left or restarted
        self.queue = Queue(1.0, spec.discipline, now_s)
        self.offers: dict[str, Offer] = {}  # by service
        self.correction = 1.0  # the largest of the offers asked about since it was idle
        self.demand = NodeDemand()
        self.round_trips_s = Votes()
        self.ledger: Ledger | None = None
        self.last_chosen = 0  # the number of that decision
        self.sequence = 0  # of its last heartbeat
        self.heartbeats = 0
        self.asked_interval_s = 0.0
        self.interval_s = 0.0  # between them, as it was last told
        self.silent_after_s = math.inf
        self.drained = False  # by an operator
        self.probe_fails = False

    @property
    def is_held_for(self) -> bool:
        """Whether tasks may wait in the controller for it, since it cannot order its own."""
        plain = not self.incarnation and self.queue.discipline is Discipline.FIFO
        return plain and not self.spec.price_per_s  # else its free slots would take every task

    def latency_s(self, terminal: str) -> float:
        """The round trip, as declared or else as reported."""
        declared_s = self.spec.latency_s
        return declared_s if declared_s >= 0.0 else self.round_trips_s.of(terminal)

    def declared_hz(self, service: str) -> float:
        return self.spec.speeds_hz.get(service) or 0.0

    def speed(self, service: str, work_declared: bool) -> HostSpeed:
        offer = self.offers.get(service)
        return HostSpeed(0.0) if offer is None else offer.speed(work_declared)

    def heard_from(self, now_s: float) -> None:
        self.silent_after_s = now_s + (MISSED_HEARTBEATS + 0.5) * self.interval_s

    def health(self, now_s: float) -> MaskReason:
        """Why it takes no task at all, or ELIGIBLE."""
        if now_s > self.silent_after_s:
            return MaskReason.SILENT
        if self.drained or self.spec.draining:
            return MaskReason.DRAINING
        if self.probe_fails:
            return MaskReason.UNHEALTHY
        return MaskReason.ELIGIBLE
