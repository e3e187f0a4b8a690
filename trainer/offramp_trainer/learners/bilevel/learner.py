"""Learns `bilevel` by DDPG, with one actor for all terminals or an agent for each."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from offramp_controller.arrays import Array
from offramp_controller.core.decision.commit import LEAST_LOCAL_SHARE
from offramp_controller.core.features.bilevel import TerminalFeatures
from offramp_controller.policies.bundle import Kind
from offramp_sim.engine.figures import Figures
from offramp_sim.engine.hosts import terminal_name
from offramp_sim.run import Run
from offramp_trainer.learners.base import Inputs, Learner, Sites, training_runs
from offramp_trainer.learners.bilevel.episodes import Episodes, Problem, Trajectory
from offramp_trainer.learners.bilevel.memory import Batch, Memory
from offramp_trainer.learners.bilevel.networks import OFFLOAD_ACTION, Actor, Critic
from offramp_trainer.learners.bilevel.rewards import own_rewards

_NEAR_TIE = 1e-4


@dataclass(frozen=True)
class BilevelSettings:
    kind: ClassVar[Kind] = "bilevel"
    updates: int = 20_000
    worlds: int = 16  # stepped together, one decision each per update
    episode_tasks: int = 640  # the paper's 40 epochs, at the rate of `iot-busy`
    own_agents: int = 0  # the terminals that get an agent of their own
    width: int = 64
    batch: int = 256
    memory: int = 150_000  # transitions for each agent
    critic_rate: float = 2e-3  # both rates fall linearly to 0
    actor_rate: float = 1e-3
    discount: float = 0.6  # per decision of one terminal; the 0.95 of Table I learns more slowly
    soft_update: float = 0.02  # how far the targets move towards the online networks
    noise: float = 0.15  # the standard deviation of the share
    uniform_share: float = 0.1  # of actions are uniform, throughout
    output_penalty: float = 1e-3  # keeps the actor's outputs from saturating


class Bilevel(Learner):
    outputs = ("action",)
    problem = Problem(TerminalFeatures(), own_rewards)
    actor_type: type[Actor] = Actor
    critic_type: type[Critic] = Critic
    model: Actor

    def __init__(
        self, settings: BilevelSettings, sites: Sites, random: np.random.Generator, device: str
    ) -> None:
        self.settings, self.kind = settings, settings.kind
        self.terminals = tuple(map(terminal_name, range(settings.own_agents)))
        agents, inputs = 1 + settings.own_agents, len(self.problem.features.names)
        self.model = self.actor_type(agents, inputs, settings.width).to(device)
        self._critic = self.critic_type(agents, inputs, settings.width).to(device)
        self._online = torch.nn.ModuleList([self.model, self._critic])
        self._targets = copy.deepcopy(self._online).requires_grad_(False)
        groups = [{"params": network.parameters()} for network in self._online]
        self._optimiser = torch.optim.Adam(groups, fused=True)
        self.parts = {
            "model": self.model,
            "critic": self._critic,
            "targets": self._targets,
            "optimiser": self._optimiser,
        }
        self._sites, self._random, self._device = sites, random, device
        self._memory = Memory(agents, inputs, settings.memory)
        self._mean_reward = 0.0
        self.on_episode: Callable[[Trajectory], None] = lambda episode: None

    @cached_property
    def _episodes(self) -> Episodes:
        runs = training_runs(self._sites, self._random)
        return Episodes(self.problem, runs, self.settings.worlds)

    def copy_to_targets(self) -> None:
        self._targets.load_state_dict(self._online.state_dict())

    def _inputs(self, states: Array, terminals: Array, masks: Array) -> Inputs:
        agents = np.where(terminals < self.settings.own_agents, terminals + 1, 0)
        return {"state": states, "agent": agents, "mask": masks}

    def _tensors(self, inputs: Inputs) -> list[Tensor]:
        return [torch.from_numpy(array).to(self._device) for array in inputs.values()]

    @torch.no_grad()
    def _act(self, states: Array, terminals: Array, masks: Array) -> Array:
        actions: Tensor = self.model(*self._tensors(self._inputs(states, terminals, masks)))
        return actions.cpu().numpy()

    def _explore(self, states: Array, terminals: Array, masks: Array) -> Array:
        settings, random, count = self.settings, self._random, len(states)
        actions = self._act(states, terminals, masks)
        noisy = np.clip(actions + random.normal(0, settings.noise, count), LEAST_LOCAL_SHARE, 1)
        actions = np.where(actions > 0, noisy, actions)
        uniform = masks.all(axis=1) & (random.random(count) < settings.uniform_share)
        return np.where(uniform, random.uniform(-1, 1, count), actions)

    def _critic_loss(self, batch: Batch) -> Tensor:
        actor, critic = self._targets
        assert isinstance(actor, Actor)
        next_action = actor.action(*actor.heads(batch.next_state), batch.next_mask)
        future = self.settings.discount * critic(batch.next_state, next_action)
        target = batch.reward - self._mean_reward + future
        return functional.mse_loss(self._critic(batch.state, batch.action), target)

    def _actor_loss(self, state: Tensor) -> Tensor:
        """The share climbs the critic's gradient. No gradient crosses from local execution to
        offloading, so the sign is drawn to the better side, by how much better it is."""
        leaning, raw = self.model.heads(state)
        local = self._critic(state, Actor.share(raw))
        offload = self._critic(state, torch.full_like(raw, OFFLOAD_ACTION))
        lead = (local - offload).detach()
        sign_loss = lead.abs() * functional.softplus(-lead.sign() * leaning)
        penalty = self.settings.output_penalty * (raw**2 + 0.01 * leaning**2)
        loss: Tensor = (sign_loss - local + penalty).mean()
        return loss

    def _rates(self, progress: float) -> tuple[float, float]:
        left = 1 - progress
        return self.settings.actor_rate * left, self.settings.critic_rate * left

    def _update(self, progress: float) -> dict[str, float]:
        settings = self.settings
        batch = self._memory.sample(settings.batch, self._random, self._device)
        for group, rate in zip(self._optimiser.param_groups, self._rates(progress), strict=True):
            group["lr"] = rate
        self._critic.requires_grad_(False)  # the actor's loss must not train it
        actor_loss = self._actor_loss(batch.state)
        self._critic.requires_grad_(True)
        critic_loss = self._critic_loss(batch)
        self._optimiser.zero_grad()
        torch.autograd.backward(actor_loss + critic_loss)
        self._optimiser.step()
        with torch.no_grad():
            for old, new in zip(self._targets.parameters(), self._online.parameters(), strict=True):
                old.lerp_(new, settings.soft_update)
        return {"actor_loss": actor_loss.item(), "critic_loss": critic_loss.item()}

    def _remember(self, episode: Trajectory) -> None:
        pull = 1.0 if self._memory.is_empty else 0.02
        self._mean_reward += pull * (float(episode.rewards.mean()) - self._mean_reward)
        self._memory.add(episode)

    def step(self, progress: float) -> dict[str, float]:
        scalars: dict[str, float] = {}
        while True:
            self._episodes.step(self._explore)
            for episode in self._episodes.finished.values():
                self.on_episode(episode)
                self._remember(episode)
                figures = episode.figures
                scalars = {"episode_cost": figures.cost, "episode_drop_rate": figures.drop_rate}
            self._episodes.finished.clear()
            if scalars or not self._memory.is_empty:
                return scalars | self._update(progress)

    def played(self, runs: Sequence[Run]) -> list[Trajectory]:
        episodes = Episodes(self.problem, iter(runs), len(runs))
        while episodes.envs:
            episodes.step(self._act)
        return [episodes.finished[number] for number in sorted(episodes.finished)]

    def play(self, runs: Sequence[Run]) -> list[Figures]:
        return [episode.figures for episode in self.played(runs)]

    def recorded_inputs(self, runs: Sequence[Run]) -> list[Inputs]:
        played, random = self.played(runs), np.random.default_rng(0)
        states = np.concatenate([episode.states for episode in played])
        terminals = np.concatenate([episode.terminals for episode in played])
        return [
            self._inputs(states[rows], terminals[rows], random.random((len(rows), 2)) < 0.85)
            for rows in (random.integers(len(states), size=size) for size in (5, 1, 64, 1024))
        ]

    def dynamic_shapes(self) -> dict[str, dict[int, Any]]:
        batch = torch.export.Dim("batch")
        return {name: {0: batch} for name in ("state", "agent", "mask")}

    @torch.no_grad()
    def disagreements(self, inputs: Inputs, outputs: Sequence[Array]) -> int:
        state, agent, mask = self._tensors(inputs)
        tied = self.model.heads(state[:, None], agent)[0][:, 0].abs().cpu().numpy() < _NEAR_TIE
        same = np.abs(self.model(state, agent, mask).cpu().numpy() - outputs[0]) < _NEAR_TIE
        return int(np.sum(~same & ~tied))
