"""The `d3qn` model: one small network values one node, and serves for all of them."""

import torch
from torch import Tensor, nn

from offramp_controller.core.kernels.d3qn_features import NODE_FEATURES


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

    def forward(self, nodes: Tensor, costs: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """`nodes` is (B, N, 2, features); `costs` and `mask` are (B, 1 + N), local first.

        Returns the action (R28), which is 0 when everything is masked, and the advantages.
        """
        advantages = nn.functional.pad(self.gains(nodes), (1, 0)) - costs
        advantages = torch.where(mask, advantages, -torch.inf)
        return advantages.argmax(dim=1), advantages
