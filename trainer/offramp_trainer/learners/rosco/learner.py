"""Algorithm 1 of Liu et al.: one decision, one stored transition, one update."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from offramp_controller.arrays import Array
from offramp_sim.engine.figures import Figures
from offramp_sim.run import Run
from offramp_trainer.learners.base import (
    Inputs,
    Learner,
    Sites,
    seeded,
    training_runs,
    validation_runs,
)
from offramp_trainer.learners.rosco import dqn
from offramp_trainer.learners.rosco.env import RoscoEnv, first_running, random_states
from offramp_trainer.learners.rosco.network import Network
from offramp_trainer.learners.rosco.settings import RoscoSettings

_SAMPLED_STATES = 300  # of each site, to standardise the inputs
_NEAR_TIE = 1e-4  # of the size of the values


class Played(NamedTuple):
    figures: Figures
    tasks: Array
    infeasible_share: float  # of decisions whose best action before the mask is infeasible


class Rosco(Learner):
    """It has an environment for each of `sites`, and these take turns to make a decision.

    So the replay memory always holds every site, however long an episode is.
    """

    outputs = ("action", "values")
    model: Network

    def __init__(
        self, settings: RoscoSettings, sites: Sequence[Sites], seed: int, update: int = 0
    ) -> None:
        self.settings, self.kind, self._update = settings, settings.kind, update
        self._random = seeded(seed, update)
        samples = [validation_runs(site, 1)[0] for site in sites]
        self.nodes = len(samples[0].scenario.each_node)
        self.model = Network(settings, self.nodes)
        self.model.standardise(random_states(samples, _SAMPLED_STATES))
        self._shape, self._weights = self.model.shape, self.model.weights.detach().numpy()
        self._width = int(self._shape.widths[0])
        self._target = self._weights.copy()
        self._moments = np.zeros((2, len(self._weights)), np.float32)
        self._rows = np.zeros((settings.memory, 2 * self._width + 3), np.float32)
        self._counts = np.zeros(2, np.int64)  # of transitions added, and of Adam's steps
        self.parts = {"model": self.model, "training": torch.nn.Module()}
        for name in ("target", "moments", "rows", "counts"):
            self.parts["training"].register_buffer(
                name, torch.from_numpy(getattr(self, f"_{name}"))
            )
        # Workloads have streams of their own, so that every learner meets the same ones.
        self._runs = [
            training_runs(site, np.random.default_rng([seed, update, 1 + number]))
            for number, site in enumerate(sites)
        ]
        self._envs = [first_running(runs) for runs in self._runs]

    def copy_to_targets(self) -> None:
        self._target[:] = self._weights

    def _act(self, turn: int, action: int) -> float:
        """Store the transition, and return its whole reward, whatever part is learnt from."""
        settings, env, width = self.settings, self._envs[turn], self._width
        own, load = env.reward(action)
        state, before_s = env.state.copy(), env.now_s
        env.act(action)
        if env.running:
            per_slot = settings.discount_per == "slot"
            steps = (env.now_s - before_s) / env.slot_s if per_slot else 1.0
            row = self._rows[self._counts[0] % settings.memory]
            row[:width], row[width : 2 * width] = state, env.state
            row[dqn.ACTION :] = action, own + load * settings.load_term, settings.discount**steps
            self._counts[0] += 1
        else:  # an episode's end is no part of the state, so nothing is learnt from it
            self._envs[turn] = first_running(self._runs[turn])
        return own + load

    def _learn(self, draws: Array) -> float:
        filled, rate = min(self._counts.item(0), len(self._rows)), self.settings.learning_rate
        if not filled:
            return 0.0
        rows = self._rows.take((draws * filled).astype(np.int64), axis=0)
        self._counts[1] = step = self._counts.item(1) + 1
        return dqn.learn(self._shape, self._weights, self._target, self._moments, rows, rate, step)

    def step(self, progress: float) -> dict[str, float]:
        settings, turn = self.settings, self._update % len(self._envs)
        epsilon = max(1.0 - progress / settings.exploring, settings.last_epsilon)
        draws = self._random.random(1 + self._shape.actions + settings.batch, np.float32)
        action, _ = dqn.choose(self._shape, self._weights, self._envs[turn].state, epsilon, draws)
        scalars = {"reward": self._act(turn, action), "loss": self._learn(draws[-settings.batch :])}
        self._update += 1
        if self._update % settings.target_every == 0:
            self.copy_to_targets()
        return scalars

    def played(self, run: Run) -> Played:
        env, infeasible = RoscoEnv(run), 0
        no_draws = np.zeros(1 + self._shape.actions, np.float32)
        while env.running:
            action, preferred = dqn.choose(self._shape, self._weights, env.state, 0.0, no_draws)
            infeasible += not env.mask[preferred]
            env.act(action)
        figures = env.simulation.world.finish()
        tasks = np.concatenate(env.ended)
        return Played(figures, tasks, infeasible / len(tasks))

    def play(self, runs: Sequence[Run]) -> list[Figures]:
        return [self.played(run).figures for run in runs]

    def recorded_inputs(self, runs: Sequence[Run]) -> list[Inputs]:
        states, random = random_states(runs, 100), np.random.default_rng(0)
        picks = (random.integers(len(states), size=size) for size in (5, 1, 64, 1024))
        return [{"state": states[rows]} for rows in picks]

    def dynamic_shapes(self) -> dict[str, dict[int, Any]]:
        return {"state": {0: torch.export.Dim("batch")}}

    @torch.no_grad()
    def disagreements(self, inputs: Inputs, outputs: Sequence[Array]) -> int:
        actions, values = (each.numpy() for each in self.model(torch.from_numpy(inputs["state"])))
        own, other = (values[np.arange(len(values)), chosen] for chosen in (actions, outputs[0]))
        return int(np.sum(~(np.abs(own - other) <= _NEAR_TIE * np.maximum(np.abs(own), 1.0))))
