"""The actor and the critics. Each holds several agents' weights side by side."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

from offramp_controller.core.decision.commit import LEAST_LOCAL_SHARE

OFFLOAD_ACTION = -1.0


class Agents(nn.Module):
    """One multilayer perceptron for each agent."""

    def __init__(self, agents: int, *widths: int) -> None:
        super().__init__()

        def uniform(inputs: int, *shape: int) -> nn.Parameter:
            return nn.Parameter((2 * torch.rand(agents, *shape) - 1) / math.sqrt(inputs))

        self.weights = nn.ParameterList(uniform(i, i, o) for i, o in pairwise(widths))
        self.biases = nn.ParameterList(uniform(i, 1, o) for i, o in pairwise(widths))

    def forward(self, x: Tensor, agent: Tensor | None = None) -> Tensor:
        """`x` is (agents, B, inputs); or (B, 1, inputs), with `agent` (B,) naming each row's."""
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            if agent is not None:
                weight, bias = weight.index_select(0, agent), bias.index_select(0, agent)
            x = torch.baddbmm(bias, nn.functional.silu(x) if layer else x, weight)
        return x


class Actor(nn.Module):
    """Gives the paper's one action in [−1, 1]: above 0 it is a local share, and else offloads.

    The cost leaps at 0, since a tiny share never finishes. So the sign and the size of the
    action come from separate outputs, and the actor never has to pass through tiny shares.
    """

    outputs = 2

    def __init__(self, agents: int, features: int, width: int) -> None:
        super().__init__()
        self.layers = Agents(agents, features, width, width, self.outputs)

    def heads(self, state: Tensor, agent: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The leaning towards local execution, and the share before its tanh."""
        outputs = self.layers(state, agent)
        return outputs[..., 0], outputs[..., -1]

    @staticmethod
    def share(raw: Tensor) -> Tensor:
        """A little wider than its range, so that a share of 1 needs no infinite input."""
        return (0.55 + 0.5 * torch.tanh(raw)).clamp(LEAST_LOCAL_SHARE, 1.0)

    @classmethod
    def action(cls, leaning: Tensor, raw: Tensor, mask: Tensor) -> Tensor:
        """`mask` (..., 2) allows local execution and offloading. With neither, it is local."""
        local = ~mask[..., 1] | (mask[..., 0] & (leaning > 0))
        # The product keeps a NaN from passing for a decision to offload.
        return torch.where(local, cls.share(raw), OFFLOAD_ACTION) + 0.0 * leaning

    def forward(self, state: Tensor, agent: Tensor, mask: Tensor) -> Tensor:
        """`state` is (B, features), `agent` (B,) and `mask` (B, 2)."""
        leaning, raw = self.heads(state[:, None], agent)
        return self.action(leaning[:, 0], raw[:, 0], mask)


class Critic(nn.Module):
    action_inputs = 2

    def __init__(self, agents: int, features: int, width: int) -> None:
        super().__init__()
        self.layers = Agents(agents, features + self.action_inputs, width, width, 1)

    @staticmethod
    def seen(action: Tensor) -> Tensor:
        """The action as the network's inputs. All offloads are alike."""
        local = (action > 0).to(action.dtype)
        return torch.stack([2 * local - 1, local * (4 * action - 3)], dim=-1)

    def forward(self, state: Tensor, action: Tensor) -> Tensor:
        """From (agents, B, features) and (agents, B) to Q (agents, B)."""
        values: Tensor = self.layers(torch.cat([state, self.seen(action)], dim=-1))
        return values[..., 0]
