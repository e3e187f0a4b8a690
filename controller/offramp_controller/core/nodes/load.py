"""Each node's load at one moment. Looking works on copies, so it changes no later decision."""

import math

from offramp_controller.core.enums import MaskReason
from offramp_controller.core.nodes.node import NodeState
from offramp_controller.core.queues.run import advance


class NodeLoad:
    def __init__(self, node: NodeState, now_s: float) -> None:
        queue = node.queue.copy()
        advance(queue, now_s)
        self.spec = node.spec
        self.configured = node.incarnation == 0
        self.masked = node.health(now_s)
        healths = {name: offer.health for name, offer in node.offers.items()}
        self.set_aside = [
            name for name, health in healths.items() if health.is_set_aside_for_any(now_s)
        ]
        if (
            self.masked is MaskReason.ELIGIBLE
            and self.set_aside
            and all(health.is_set_aside_for_all(now_s) for health in healths.values())
        ):
            self.masked = MaskReason.UNHEALTHY
        self.load_ratio = queue.load_ratio
        self.tasks = len(queue.jobs)
        self.latency_s = node.latency_s("")


def coefficient_of_variation(values: list[float]) -> float:
    """The standard deviation over the mean; 0 when all are 0."""
    total = squares = 0.0
    for value in values:
        total, squares = total + value, squares + value * value
    if total * total == 0.0:
        return 0.0
    return math.sqrt(max(len(values) * squares / (total * total) - 1.0, 0.0))


def load_cv(loads: list[NodeLoad]) -> float:
    """Of the live nodes. One with a price is meant to be idle, so it is left out."""
    live = [load for load in loads if load.masked is not MaskReason.SILENT]
    return coefficient_of_variation([each.load_ratio for each in live if not each.spec.price_per_s])
