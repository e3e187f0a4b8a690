"""Plays whole episodes with the scheduler in the loop, and rewards each decision afterwards."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from offramp_controller.arrays import Array
from offramp_controller.core.decision.context import LOCAL, OFFLOAD
from offramp_controller.core.features.base import FeatureSet
from offramp_controller.policies.learned import ModelInput
from offramp_sim.engine.figures import Figures
from offramp_sim.engine.simulation import Simulation
from offramp_sim.run import Run
from offramp_trainer.learners.bilevel.rewards import printed_reward
from offramp_trainer.learners.vector_env import VectorEnv

# From states (B, features), terminals (B,) and masks (B, 2) to actions (B,).
Act = Callable[[Array, Array, Array], Array]


class Problem(NamedTuple):
    """What the agents see, and how they are rewarded."""

    features: FeatureSet
    rewards: Callable[[Simulation, Array], Array]  # from an ended run and its tasks, for each task


class Trajectory(NamedTuple):
    """One row for each decision, in order."""

    states: Array
    terminals: Array
    masks: Array
    actions: Array
    rewards: Array
    figures: Figures
    printed_reward: float  # of the whole episode


class _Env:
    def __init__(self, number: int, run: Run) -> None:
        self.number = number
        self._tasks: list[Array] = []
        self.simulation = Simulation(run, on_retire=self._tasks.append)
        self.steps: list[tuple[Array, int, Array, float]] = []
        self.choice = (LOCAL, 1.0)

    def step(self) -> bool:
        return self.simulation.step(*self.choice)

    def episode(self, problem: Problem) -> Trajectory:
        figures, tasks = self.simulation.world.finish(), np.concatenate(self._tasks)
        states, terminals, masks, actions = map(np.array, zip(*self.steps, strict=True))
        rewards = problem.rewards(self.simulation, tasks)
        printed = printed_reward(figures, tasks)
        return Trajectory(states, terminals, masks, actions, rewards, figures, printed)


class Episodes(VectorEnv[_Env]):
    """Keeps `count` of the `runs` going. `finished` holds each episode, by its number."""

    def __init__(self, problem: Problem, runs: Iterator[Run], count: int) -> None:
        super().__init__(_Env, runs, count)
        self._problem = problem
        self._input = ModelInput(problem.features, len(problem.features.names))
        self.finished: dict[int, Trajectory] = {}

    def step(self, act: Act) -> None:
        """Make one decision in every run."""
        for env in self.step_all():
            if env.steps:
                self.finished[env.number] = env.episode(self._problem)
        if not (envs := self.envs):
            return
        states = np.empty((len(envs), len(self._input.array)), np.float32)
        masks = np.empty((len(envs), 2), np.bool_)
        for row, env in enumerate(envs):
            context = env.simulation.context
            states[row] = self._input.read(context)
            masks[row] = context.local_allowed, bool(context.candidates)
        terminals = np.array([env.simulation.task.terminal for env in envs])
        for row, action in enumerate(act(states, terminals, masks).tolist()):
            envs[row].steps.append((states[row], terminals[row], masks[row], action))
            envs[row].choice = (LOCAL, action) if action > 0 else (OFFLOAD, 1.0)
