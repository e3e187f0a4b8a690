"""The replay memory of DDPG. A transition leads to the same terminal's next decision."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from offramp_trainer.learners.bilevel.episodes import Trajectory


class Batch(NamedTuple):
    """Each is (agents, B, ...)."""

    state: Tensor
    action: Tensor
    reward: Tensor
    next_state: Tensor
    next_mask: Tensor


class Memory:
    """A ring for each agent. Agent 0 gets every transition, and agent 1 + u those of terminal u."""

    def __init__(self, agents: int, features: int, capacity: int) -> None:
        self._features = features
        self._rows = np.zeros((agents, capacity, 2 * features + 4), np.float32)
        self._added = np.zeros(agents, np.int64)

    @property
    def is_empty(self) -> bool:
        return not self._added[0]

    def add(self, episode: Trajectory) -> None:
        order = np.argsort(episode.terminals, kind="stable")
        followed = episode.terminals[order[:-1]] == episode.terminals[order[1:]]
        now, then = order[:-1][followed], order[1:][followed]
        parts = (episode.states, episode.actions, episode.rewards)
        rows = np.column_stack(
            [*(p[now] for p in parts), episode.states[then], episode.masks[then]]
        )
        for agent, ring in enumerate(self._rows):
            own = rows[episode.terminals[now] == agent - 1] if agent else rows
            ring[(self._added[agent] + np.arange(len(own))) % len(ring)] = own
            self._added[agent] += len(own)

    def sample(self, size: int, random: np.random.Generator, device: str) -> Batch:
        agents, capacity, _ = self._rows.shape
        picks = random.integers(self._added.clip(1, capacity)[:, None], size=(agents, size))
        rows = torch.from_numpy(self._rows[np.arange(agents)[:, None], picks]).to(device)
        state, action, reward, next_state, next_mask = torch.split(
            rows, [self._features, 1, 1, self._features, 2], dim=-1
        )
        return Batch(state, action[..., 0], reward[..., 0], next_state, next_mask > 0)
