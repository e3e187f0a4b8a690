"""What must cross the link for a step whose inputs are on the nodes that made them."""

import math

from offramp_sim.engine.hosts import SimNode
from offramp_sim.engine.links import LinkModel
from offramp_sim.engine.task import SimTask


def fetch_s(
    task: SimTask, place: int, start_s: float, nodes: list[SimNode], links: LinkModel
) -> float:
    """Bring back the inputs that are not at that place. Infinite: one is lost."""
    if task.step is None:
        return 0.0
    at_s = start_s
    for kept in task.step.kept:
        node, began_s = nodes[kept.node], at_s
        if kept.on_terminal:
            continue
        if kept.node != place:
            at_s += node.latency_s + links.transfer_s(task, kept.node, kept.size_bytes, at_s)
        lost = not node.up or node.starts != kept.node_starts or at_s == math.inf
        if lost or links.breaks_s(task, kept.node, began_s, at_s) < math.inf:
            return math.inf
        kept.on_terminal = kept.node != place
    return at_s - start_s


def upload_bytes(task: SimTask, node: SimNode) -> float:
    size_bytes = task.size_bytes
    if task.step is not None:
        for kept in task.step.kept:
            if kept.node == node.index and kept.node_starts == node.starts:
                size_bytes = max(size_bytes - kept.size_bytes, 0.0)
    return size_bytes
