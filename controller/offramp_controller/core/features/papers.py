"""The states of the papers' own learners."""

from typing import Final

from librt.vecs import vec

from offramp_controller.core.decision.context import Context
from offramp_controller.core.decision.transfers import uplink_rate
from offramp_controller.core.features.base import FeatureSet, indicator
from offramp_controller.core.nodes.node import NodeState
from offramp_controller.core.queues.run import advance

# R30. Each of the last five has a value for every node, and the mask one more, first, for local.
ROSCO_FEATURES: Final[tuple[str, ...]] = (
    *("size_bytes", "work_cycles", "deadline_s", "priority"),
    *("offers_service", "uplink_bits_per_s", "load", "higher_priority_load", "mask"),
)
TASK_PART: Final = 4
OFFERS: Final = 0
UPLINKS: Final = 1
LOADS: Final = 2
HIGHER_LOADS: Final = 3
MASK: Final = 4


def start(part: int, nodes: int) -> int:
    """Where in the state one of the parts begins that have a value for every node."""
    return TASK_PART + part * nodes


def rosco_width(nodes: int) -> int:
    return start(MASK, nodes) + 1 + nodes


def _speed_order(node: NodeState) -> tuple[float, int]:
    return -node.queue.speed_hz, node.handle


def fastest_first(context: Context) -> list[NodeState]:
    """The order of the nodes in RoSCo's state and actions, in which names mean nothing."""
    return sorted(context.site.nodes.by_name.values(), key=_speed_order)


class RoscoState(FeatureSet):
    """A service is known by the nodes that offer it (R5)."""

    def __init__(self) -> None:
        super().__init__(ROSCO_FEATURES)

    def write(self, context: Context, out: vec[float]) -> None:
        nodes, request, rates = fastest_first(context), context.request, context.links.by_node()
        count, eligible = len(nodes), [candidate.node for candidate in context.candidates]
        out[0], out[1] = request.size_bytes, context.work_cycles
        out[2], out[3] = context.deadline_s, context.priority
        out[start(MASK, count)] = indicator(context.local_allowed)
        for at, node in enumerate(nodes):
            queue, higher_cycles = node.queue.copy(), 0.0
            advance(queue, context.arrival_s)
            for job in queue.jobs:
                if job.priority >= context.priority:  # R8
                    higher_cycles += job.left_cycles
            rate = uplink_rate(context.site, rates.get(node.name, 0.0))
            out[start(OFFERS, count) + at] = indicator(context.service.offer(node) is not None)
            out[start(UPLINKS, count) + at] = rate
            out[start(LOADS, count) + at] = queue.load_ratio
            out[start(HIGHER_LOADS, count) + at] = higher_cycles / queue.full_cycles
            out[start(MASK, count) + 1 + at] = indicator(node in eligible)


class DeviceState(FeatureSet):
    """The bi-level paper's. Its queue includes the task in hand, and is in mean deadlines."""

    def __init__(self) -> None:
        names = "channel_gain", "queue_work", "queue_tasks", "free_share", "battery_level"
        super().__init__(names)

    def write(self, context: Context, out: vec[float]) -> None:
        terminal = context.terminal
        queue_s = (context.queue_cycles + context.work_cycles) / context.terminal_hz
        out[0] = min(terminal.channel_gain, 10.0)
        out[1] = min(queue_s / context.site.demand.mean_deadline_s, 10.0)
        out[2] = min(1.0 + terminal.waiting_tasks, 10.0)
        out[3], out[4] = terminal.free_share, terminal.battery_level
