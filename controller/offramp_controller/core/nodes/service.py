"""One service, and the nodes that offer it."""

import math

from offramp_controller.core.estimation.votes import Votes
from offramp_controller.core.nodes.node import NodeState
from offramp_controller.core.nodes.offer import Offer


class ServiceState:
    def __init__(self, name: str) -> None:
        self.name = name
        self.unoffered_since_s = math.inf
        self.nodes = 0  # that offer it
        self.tasks_since_trial = 0
        self.risky_tasks = 0  # see `decision.trials`
        self.output_bytes = Votes()
        self.pipeline_trial_s = -math.inf  # when the next is due; see `decision.pipelines`
        self._offers: list[Offer | None] = []  # by node handle

    def offer(self, node: NodeState) -> Offer | None:
        """As in `node.offers`, but quicker."""
        return self._offers[node.handle] if node.handle < len(self._offers) else None

    def set_offer(self, node: NodeState, offer: Offer | None) -> None:
        while len(self._offers) <= node.handle:
            self._offers.append(None)
        self.nodes += int(offer is not None) - int(self._offers[node.handle] is not None)
        self._offers[node.handle] = offer
