"""`bilevel-paper`: the learner of Gouaouri et al. as printed. It is plain DDPG for each device."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from offramp_controller.arrays import Array
from offramp_controller.core.decision.commit import LEAST_LOCAL_SHARE
from offramp_controller.core.features.papers import DeviceState
from offramp_trainer.learners.bilevel.episodes import Problem, Trajectory
from offramp_trainer.learners.bilevel.learner import Bilevel, BilevelSettings
from offramp_trainer.learners.bilevel.networks import Actor, Critic
from offramp_trainer.learners.bilevel.rewards import global_rewards


@dataclass(frozen=True)
class PaperSettings(BilevelSettings):
    """The paper gives the episodes, the agents and the discount. The rest are ours."""

    kind = "bilevel-paper"
    updates: int = 40_000  # one for each epoch of 1,000 episodes
    worlds: int = 5  # the decisions of an epoch of `iot`
    episode_tasks: int = 200  # 40 epochs
    own_agents: int = 8
    batch: int = 64
    memory: int = 20_000
    critic_rate: float = 1e-3  # both rates stay as they are
    actor_rate: float = 1e-4
    discount: float = 0.95
    soft_update: float = 0.005
    noise: float = 0.2  # of the action, whatever its sign
    uniform_share: float = 0.0
    output_penalty: float = 0.0


class PlainActor(Actor):
    """One output under a tanh is both the sign and the size of the action."""

    outputs = 1

    @classmethod
    def action(cls, leaning: Tensor, raw: Tensor, mask: Tensor) -> Tensor:
        action = torch.tanh(raw)
        action = torch.where(mask[..., 0], action, action.clamp(max=0.0))
        return torch.where(mask[..., 1], action, action.clamp(min=LEAST_LOCAL_SHARE))


class PlainCritic(Critic):
    action_inputs = 1

    @staticmethod
    def seen(action: Tensor) -> Tensor:
        return action[..., None]


class BilevelPaper(Bilevel):
    problem = Problem(DeviceState(), global_rewards)
    actor_type, critic_type = PlainActor, PlainCritic

    def _explore(self, states: Array, terminals: Array, masks: Array) -> Array:
        noise = self._random.normal(0, self.settings.noise, len(states))
        lowest = np.where(masks[:, 1], -1.0, LEAST_LOCAL_SHARE)
        highest = np.where(masks[:, 0] | ~masks[:, 1], 1.0, 0.0)
        actions: Array = np.clip(self._act(states, terminals, masks) + noise, lowest, highest)
        return actions

    def _actor_loss(self, state: Tensor) -> Tensor:
        action = torch.tanh(self.model.heads(state)[1])
        values: Tensor = self._critic(state, action)
        return -values.mean()

    def _rates(self, progress: float) -> tuple[float, float]:
        return self.settings.actor_rate, self.settings.critic_rate

    def _remember(self, episode: Trajectory) -> None:
        self._memory.add(episode)
