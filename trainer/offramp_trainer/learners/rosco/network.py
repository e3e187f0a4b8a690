"""The Q network of RoSCo's learners in torch, as it is stored and exported."""

import math
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from offramp_controller.arrays import Array
from offramp_controller.core.features import papers
from offramp_trainer.learners.rosco.dqn import Shape
from offramp_trainer.learners.rosco.settings import RoscoSettings


class Network(nn.Module):
    """`dqn.py` trains it in place, through `shape` and the array behind `weights`."""

    scaling: Tensor

    def __init__(self, settings: RoscoSettings, nodes: int) -> None:
        super().__init__()
        self._settings, self._nodes = settings, nodes
        inputs = papers.rosco_width(nodes)
        self._widths = (inputs, settings.width, settings.width, 1 + nodes + settings.dueling)
        layers = [
            (2 * torch.rand((i + 1) * o) - 1) / math.sqrt(i) for i, o in pairwise(self._widths)
        ]
        self.weights = nn.Parameter(torch.cat(layers))
        self.register_buffer("scaling", torch.stack([torch.ones(inputs), torch.zeros(inputs)]))

    @property
    def shape(self) -> Shape:
        switches = (self._settings.double, self._settings.masked, self._settings.dueling)
        return Shape(np.array(self._widths), self.scaling.numpy(), 1 + self._nodes, *switches)

    def standardise(self, states: Array) -> None:
        """Scale each part of the state, alike for all nodes. Without priority service, hide R8."""
        starts = [papers.start(part, self._nodes) for part in range(papers.MASK + 1)]
        hidden = None if self._settings.priority else starts[papers.HIGHER_LOADS]
        for first, end in pairwise([*range(papers.TASK_PART), *starts, states.shape[1]]):
            part = states[:, first:end].astype(float)
            mean, spread = float(part.mean()), float(part.std())
            scale = 0.0 if first == hidden else 1.0 / (max(spread, 0.1 * abs(mean)) or 1.0)
            self.scaling[0, first:end], self.scaling[1, first:end] = scale, -mean * scale

    def forward(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """From states (B, features) to actions (B,) and Q (B, 1 + N)."""
        x, start = state * self.scaling[0] + self.scaling[1], 0
        for inputs, outputs in pairwise(self._widths):
            end = start + (inputs + 1) * outputs
            layer = self.weights[start:end].reshape(inputs + 1, outputs)
            x, start = torch.addmm(layer[-1], x.relu() if start else x, layer[:-1]), end
        allowed = state[:, -1 - self._nodes :]
        if not self._settings.masked:
            allowed = torch.ones_like(allowed)
        if self._settings.dueling:
            advantages, value = x[:, :-1], x[:, -1:]
            count = allowed.sum(1, keepdim=True).clamp(min=1.0)
            x = value + advantages - (allowed * advantages).sum(1, keepdim=True) / count  # R31
        return torch.where(allowed > 0, x, -math.inf).argmax(1), x
