"""Learns `d3qn`: double Q-learning of one node's value, from multi-step returns."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from offramp_controller.arrays import Array
from offramp_controller.core.kernels.d3qn_features import NODE_FEATURES
from offramp_sim.engine.figures import Figures
from offramp_sim.run import Run
from offramp_trainer.kernels import visits
from offramp_trainer.learners.base import Inputs, Learner, Sites, training_runs
from offramp_trainer.learners.d3qn.network import Network
from offramp_trainer.learners.d3qn.worlds import Worlds

_NEAR_TIE = 1e-4


@dataclass(frozen=True)
class D3qnSettings:
    updates: int = 40_000
    worlds: int = 24  # stepped together, one decision each per update
    episode_tasks: int = 1500  # before a world is replaced by another
    width: int = 64
    batch: int = 192
    memory: int = 500_000  # visits
    learning_rate: float = 2e-3  # falls linearly to 0
    clip: float = 2.0  # the largest norm of a gradient
    target_every: int = 25  # updates between copies to the target network
    first_epsilon: float = 0.1
    last_epsilon: float = 0.01  # reached a third of the way through
    horizon: float = 3.0  # mean deadlines over which the discount falls to 1/e
    span: float = 0.15  # mean deadlines of real rewards in each return
    least_scale: float = 0.03  # of a dropped task's cost: smaller differences weigh alike
    twin_life: float = 0.3  # mean deadlines before a twin starts again, roughly


class D3qn(Learner):
    kind = "d3qn"
    outputs = ("action", "advantages")
    model: Network

    def __init__(
        self, settings: D3qnSettings, sites: Sites, random: np.random.Generator, device: str
    ) -> None:
        self.settings = settings
        self.model = Network(settings.width).to(device)
        self._target = copy.deepcopy(self.model)
        self._optimiser = torch.optim.Adam(self.model.parameters(), fused=True)
        self.parts = {"model": self.model, "target": self._target, "optimiser": self._optimiser}
        self._sites, self._random, self._device = sites, random, device
        self._samples = np.zeros(settings.batch, visits.SAMPLE)
        self._updates = 0

    @cached_property
    def _worlds(self) -> Worlds:
        runs = training_runs(self._sites, self._random)
        worlds = Worlds(runs, self.settings.worlds, self.settings.memory, self.settings.twin_life)
        for _ in range(100):  # so that the first returns have somewhere to lead
            worlds.step(self.model, self.settings.last_epsilon, self._random)
        return worlds

    def copy_to_targets(self) -> None:
        self._target.load_state_dict(self.model.state_dict())

    def _batch(self) -> tuple[torch.Tensor, torch.Tensor]:
        worlds, settings = self._worlds, self.settings
        starts = self._random.integers(max(worlds.filled, 1), size=settings.batch)
        count = visits.sample(worlds.visits, starts, settings.span, settings.horizon, self._samples)
        rows = np.empty((6, count, len(NODE_FEATURES)), np.float32)
        terms = np.empty((6, count), np.float32)
        visits.gather(worlds.visits, worlds.states, self._samples[:count], rows, terms)
        return torch.from_numpy(rows).to(self._device), torch.from_numpy(terms).to(self._device)

    def _update(self, learning_rate: float) -> float:
        rows, terms = self._batch()
        if not terms.numel():
            return 0.0
        reward, discount, surplus, hurdle = terms[0], terms[1], terms[2:4], terms[4:]
        with torch.no_grad():
            # Node and twin each take the last task or leave it to the best allowed place; the
            # hurdle is infinite where the mask forbids taking. The online network chooses (R32),
            # and the target network values the choice (R33).
            without, with_task = rows[2::2], rows[3::2]
            values = self.model.value(rows[2:]).squeeze(-1)
            taken = values[1::2] - values[::2] > hurdle
            after = torch.where(taken[..., None], with_task, without)
            node, twin = self._target.value(after).squeeze(-1) + taken * surplus
            target = reward + discount * (node - twin)
        node, twin = self.model.value(rows[:2]).squeeze(-1)
        # R34, on a relative scale: at light load, differences of a hundredth decide.
        scale = self.settings.least_scale + (node - twin).detach().abs()
        loss = ((node - twin - target) / scale).square().mean()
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
        self._worlds.step(self.model, epsilon, self._random)
        scalars = {
            "loss": self._update(settings.learning_rate * (1 - progress)),
            "epsilon": epsilon,
        }
        while self._worlds.finished:
            _, figures = self._worlds.finished.popitem()
            scalars |= {"episode_cost": figures.cost, "episode_drop_rate": figures.drop_rate}
        return scalars

    def play(self, runs: Sequence[Run]) -> list[Figures]:
        worlds, random = Worlds(iter(runs), len(runs), 65_536, math.inf), np.random.default_rng(0)
        while worlds.seats:
            worlds.step(self.model, 0.0, random)
        return [figures for _, figures in sorted(worlds.finished.items())]

    def recorded_inputs(self, runs: Sequence[Run]) -> list[Inputs]:
        worlds, random = Worlds(iter(runs), len(runs), 65_536, math.inf), np.random.default_rng(0)
        for _ in range(300):
            worlds.step(self.model, 0.0, random)
        batches = []
        for size, nodes in ((5, 3), (1, 1), (1, 8), (64, 2), (512, 8), (33, 64)):
            rows = random.integers(max(worlds.filled, 1), size=(size, nodes))
            costs = np.column_stack([random.uniform(0.1, 1.1, size), worlds.visits["cost"][rows]])
            mask = random.random((size, nodes + 1)) < 0.7
            batches.append(
                {"nodes": worlds.states[rows, :2], "costs": costs.astype(np.float32), "mask": mask}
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
