"""Learns `d3qn`: double Q-learning of one node's value, from multi-step returns."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from offramp_controller.arrays import Array
from offramp_controller.core.features.versions import D3QN_VERSIONS
from offramp_sim.engine.figures import Figures
from offramp_sim.run import Run
from offramp_trainer.learners.base import Inputs, Learner, Sites, training_runs
from offramp_trainer.learners.d3qn.network import Network
from offramp_trainer.learners.d3qn.rollout import Rollout

_NEAR_TIE = 1e-4


@dataclass(frozen=True)
class D3qnSettings:
    """Checkpoints store these by name."""

    feature_version: int = len(D3QN_VERSIONS)
    updates: int = 40_000
    worlds: int = 24  # stepped together, one decision each per update
    episode_tasks: int = 1500  # before a world is replaced by another
    width: int = 64
    batch: int = 192
    memory: int = 500_000  # transitions
    learning_rate: float = 2e-3  # falls linearly to 0
    clip: float = 10.0  # the largest norm of a gradient
    target_every: int = 25  # updates between copies to the target network
    first_epsilon: float = 0.1
    last_epsilon: float = 0.01  # reached a third of the way through
    horizon: float = 10.0  # mean deadlines over which the discount falls to 1/e
    span: float = 0.15  # mean deadlines of real rewards in each return
    least_scale: float = 0.25  # of a dropped task's cost: smaller differences weigh alike
    twin_life: float = 0.3  # mean deadlines before a counterfactual starts again, roughly


class D3qn(Learner):
    kind = "d3qn"
    outputs = ("action", "advantages")
    model: Network

    def __init__(
        self, settings: D3qnSettings, sites: Sites, random: np.random.Generator, device: str
    ) -> None:
        self.settings = settings
        self._features = D3QN_VERSIONS[settings.feature_version - 1]
        self.model = Network(settings.width).to(device)
        self._target = copy.deepcopy(self.model)
        self._optimiser = torch.optim.Adam(self.model.parameters(), fused=True)
        self.parts = {"model": self.model, "target": self._target, "optimiser": self._optimiser}
        self._sites, self._random, self._device = sites, random, device
        self._updates = 0

    @cached_property
    def _rollout(self) -> Rollout:
        runs, settings = training_runs(self._sites, self._random), self.settings
        rollout = Rollout(
            self._features, runs, settings.worlds, settings.memory, settings.twin_life
        )
        for _ in range(100):  # so that the first returns have somewhere to lead
            rollout.step(self.model, settings.last_epsilon, self._random)
        return rollout

    def copy_to_targets(self) -> None:
        self._target.load_state_dict(self.model.state_dict())

    def _sample(self) -> tuple[torch.Tensor, torch.Tensor]:
        buffer, settings = self._rollout.buffer, self.settings
        rows = self._random.integers(max(len(buffer.transitions), 1), size=settings.batch)
        states, terms = buffer.sample(rows.tolist(), settings.span, settings.horizon)
        return torch.from_numpy(states).to(self._device), torch.from_numpy(terms).to(self._device)

    def _update(self, learning_rate: float) -> float:
        """Each pair below holds a node and its counterfactual."""
        states, terms = self._sample()
        if not terms.numel():
            return 0.0
        first_states, next_states = states[:, :2], torch.unflatten(states[:, 2:], 1, (2, 2))
        reward, discount, taking_rewards, thresholds = torch.split(terms, [1, 1, 2, 2], dim=1)
        with torch.no_grad():
            # Each takes the next task or leaves it to the best allowed place; the threshold is
            # infinite where the mask forbids taking. The online network chooses (R32), and the
            # target network values the choice (R33).
            without, with_task = next_states.unbind(2)
            takes = self.model.gains(next_states) > thresholds
            after = torch.where(takes[..., None], with_task, without)
            next_values = self._target.value(after).squeeze(-1) + takes * taking_rewards
            td_target = reward - discount * next_values.diff(dim=1)
        value_gap = -self.model.value(first_states).squeeze(-1).diff(dim=1)
        # R34, relative to large differences. On a finer scale, rare drops would make most of the
        # gradient, and its noise would set the values' level.
        scale = self.settings.least_scale + value_gap.detach().abs()
        loss = ((value_gap - td_target) / scale).square().mean()
        self._optimiser.param_groups[0]["lr"] = learning_rate
        self._optimiser.zero_grad()
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.settings.clip)
        self._optimiser.step()
        self._updates += 1
        if self._updates % self.settings.target_every == 0:
            self.copy_to_targets()
        return float(loss.item())

    def step(self, progress: float) -> dict[str, float]:
        settings = self.settings
        epsilon = float(
            np.interp(progress, [0, 1 / 3], [settings.first_epsilon, settings.last_epsilon])
        )
        self._rollout.step(self.model, epsilon, self._random)
        scalars = {
            "loss": self._update(settings.learning_rate * (1 - progress)),
            "epsilon": epsilon,
        }
        while self._rollout.finished:
            _, figures = self._rollout.finished.popitem()
            scalars |= {"episode_cost": figures.cost, "episode_drop_rate": figures.drop_rate}
        return scalars

    def play(self, runs: Sequence[Run]) -> list[Figures]:
        rollout, random = Rollout(self._features, iter(runs), len(runs)), np.random.default_rng(0)
        while rollout.envs:
            rollout.step(self.model, 0.0, random)
        return [figures for _, figures in sorted(rollout.finished.items())]

    def recorded_inputs(self, runs: Sequence[Run]) -> list[Inputs]:
        rollout, random = Rollout(self._features, iter(runs), len(runs)), np.random.default_rng(0)
        for _ in range(300):
            rollout.step(self.model, 0.0, random)
        costs_by_row = np.array([each.cost for each in rollout.buffer.transitions] or [0.0])
        batches = []
        for size, nodes in ((5, 3), (1, 1), (1, 8), (64, 2), (512, 8), (33, 64)):
            rows = random.integers(len(costs_by_row), size=(size, nodes))
            costs = np.column_stack([random.uniform(0.1, 1.1, size), costs_by_row[rows]])
            mask = random.random((size, nodes + 1)) < 0.7
            batches.append(
                {
                    "nodes": rollout.buffer.states[rows, :2],
                    "costs": costs.astype(np.float32),
                    "mask": mask,
                }
            )
        return batches

    def dynamic_shapes(self) -> dict[str, dict[int, Any]]:
        batch, nodes = torch.export.Dim("batch"), torch.export.Dim("nodes", min=1)
        places = {0: batch, 1: nodes + 1}
        return {"nodes": {0: batch, 1: nodes}, "costs": places, "mask": places}

    def disagreements(self, inputs: Inputs, outputs: Sequence[Array]) -> int:
        with torch.no_grad():
            _, advantages = self.model(
                *(torch.from_numpy(v).to(self._device) for v in inputs.values())
            )
        scores = advantages.cpu().numpy()
        chosen = np.take_along_axis(scores, outputs[0][:, None], axis=1)[:, 0]
        return int(np.sum(~(chosen >= scores.max(axis=1) - _NEAR_TIE)))
