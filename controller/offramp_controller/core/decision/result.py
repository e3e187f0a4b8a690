"""The controller's answer to a request."""

from mypy_extensions import mypyc_attr

from offramp_controller.core.enums import MaskReason, Placement
from offramp_controller.core.events import TaskKey
from offramp_controller.core.nodes.node import NodeState

# A node's name, or "" for the terminal; its score, unless it is masked; and why it is masked.
Explanation = tuple[str, float | None, MaskReason]


@mypyc_attr(acyclic=True)
class Assignment:
    """It is DEFERRED while its task is held or in a scheduling window, and final once it is not."""

    def __init__(self, key: TaskKey, priority: float, policy_revision: str) -> None:
        self.key = key
        self.priority = priority
        self.policy_revision = policy_revision
        self.placement = Placement.DEFERRED
        self.node: NodeState | None = None
        self.cpu_share = 0.0
        self.predicted_delay_s = 0.0
        self.reserved_s = 0.0  # of a pipeline's deadline, for the steps after this one
        self.at_risk = False
        self.refusal = MaskReason.ELIGIBLE  # why it is rejected
        self.fallbacks: tuple[NodeState | None, ...] = ()  # None is the terminal
        self.overruled = False  # the policy failed, or chose against the mask
        self.window = 0  # the number of the scheduling window that placed it, if any
        self.closes_s = 0.0  # that window's end, while it is DEFERRED
        self.held = False  # its task has waited for a plain server's slot, or still does
        self.explanations: list[Explanation] | None = None

    def place(self, node: NodeState | None, cpu_share: float, predicted_delay_s: float) -> None:
        """On a node, or else on the terminal."""
        self.placement = Placement.LOCAL if node is None else Placement.EDGE
        self.node, self.cpu_share, self.predicted_delay_s = node, cpu_share, predicted_delay_s
