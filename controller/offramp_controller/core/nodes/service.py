"""One service, and how fast each node runs it."""

import math

from librt.vecs import append, vec

from offramp_controller.core.nodes.node import NodeState


class ServiceState:
    def __init__(self, name: str) -> None:
        self.name = name
        self.unoffered_since_s = math.inf
        self._factors = vec[float]()  # by node handle

    def work_factor(self, node: NodeState) -> float:
        """The node's own cycles for one cycle of a task's work; 0 if it lacks the service."""
        return self._factors[node.handle] if node.handle < len(self._factors) else 0.0

    def set_work_factor(self, node: NodeState, factor: float) -> None:
        while len(self._factors) <= node.handle:
            self._factors = append(self._factors, 0.0)
        self._factors[node.handle] = factor
