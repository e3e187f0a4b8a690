"""One service, and the nodes that offer it."""

import math

from offramp_controller.core.nodes.node import NodeState
from offramp_controller.core.nodes.offer import Offer


class ServiceState:
    def __init__(self, name: str) -> None:
        self.name = name
        self.unoffered_since_s = math.inf
        self.tasks_since_trial = 0
        self._offers: list[Offer | None] = []  # by node handle

    def offer(self, node: NodeState) -> Offer | None:
        """As in `node.offers`, but quicker."""
        return self._offers[node.handle] if node.handle < len(self._offers) else None

    def set_offer(self, node: NodeState, offer: Offer | None) -> None:
        while len(self._offers) <= node.handle:
            self._offers.append(None)
        self._offers[node.handle] = offer
