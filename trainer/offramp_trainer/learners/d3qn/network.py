"""The `d3qn` model: one small network values one node, and serves for all of them."""

from typing import Any

import torch
from torch import Tensor, nn

from offramp_controller.core.features.d3qn import NODE_FEATURES


class Network(nn.Module):
    """Q(s, a) = V(s) + A(s, a), with V the sum of v over the nodes.

    A(s, a) = v(node a with the task) − v(node a) − marginal cost(a); for local execution only
    the cost remains. V is the same for every action, so choosing needs only A.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.value = nn.Sequential(
            nn.Linear(len(NODE_FEATURES), width),
            nn.SiLU(),
            nn.Linear(width, width),
            nn.SiLU(),
            nn.Linear(width, 1),
        )

    def gains(self, nodes: Tensor) -> Tensor:
        """From (..., 2, features) to (...): v with the task, less v without."""
        values: Tensor = self.value(nodes)
        return values[..., 1, 0] - values[..., 0, 0]

    def _lean_gains(self, nodes: Tensor) -> Tensor:
        """`gains` in as few operators as can be, since each costs more than its arithmetic.

        On plain matrices a layer is one operator, and the last takes the difference as well.
        """
        last: Any = self.value[-1]
        hidden = self.value[:-1](nodes.reshape(-1, len(NODE_FEATURES)))
        both = torch.cat([-last.weight, last.weight], dim=1)
        # The bias cancels. It is named so that a bundle still holds every weight.
        gains = nn.functional.linear(hidden.reshape(-1, both.shape[1]), both, last.bias - last.bias)
        if not torch.onnx.is_in_onnx_export():
            return gains.reshape(nodes.shape[:2])
        # The exporter would spend seven operators on working out that shape.
        operator = torch.onnx.ops.symbolic
        shape = operator("Shape", (nodes,), {"end": 2}, dtype=torch.int64, shape=(2,))
        return operator("Reshape", (gains, shape), dtype=gains.dtype, shape=nodes.shape[:2])

    def forward(self, nodes: Tensor, costs: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """`nodes` is (B, N, 2, features); `costs` and `mask` are (B, 1 + N), local first.

        Returns the action (R28), which is 0 when everything is masked, and the advantages.
        """
        advantages = nn.functional.pad(self._lean_gains(nodes), (1, 0)) - costs
        advantages = torch.where(mask, advantages, -torch.inf)
        return advantages.argmax(dim=1), advantages
