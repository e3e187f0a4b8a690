"""Plays whole episodes with the scheduler in the loop, and pays each decision afterwards."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from offramp_controller.arrays import Array
from offramp_controller.core.kernels.records import LOCAL, OFFLOAD, Belief
from offramp_sim.engine.figures import Figures
from offramp_sim.engine.simulation import Simulation
from offramp_sim.run import Run
from offramp_trainer.learners.bilevel.rewards import printed_reward
from offramp_trainer.learners.vector_env import Seats

# From states (B, features), terminals (B,) and masks (B, 2) to actions (B,).
Act = Callable[[Array, Array, Array], Array]


class Problem(NamedTuple):
    """What the agents see, and what they are paid."""

    features: tuple[str, ...]
    observe: Callable[[Belief, Array], None]
    rewards: Callable[[Simulation, Array], Array]  # from an ended run and its tasks, for each task


class Episode(NamedTuple):
    """One row for each decision, in order."""

    states: Array
    terminals: Array
    masks: Array
    actions: Array
    rewards: Array
    figures: Figures
    printed_reward: float  # of the whole episode


class _Seat:
    def __init__(self, number: int, run: Run) -> None:
        self.number = number
        self._tasks: list[Array] = []
        self.simulation = Simulation(run, on_retire=self._tasks.append)
        self.steps: list[tuple[Array, int, Array, float]] = []
        self.choice = (LOCAL, 1.0)

    def move_on(self) -> bool:
        return self.simulation.step(*self.choice)

    def episode(self, problem: Problem) -> Episode:
        figures, tasks = self.simulation.world.finish(), np.concatenate(self._tasks)
        states, terminals, masks, actions = map(np.array, zip(*self.steps, strict=True))
        rewards = problem.rewards(self.simulation, tasks)
        printed = printed_reward(figures, tasks)
        return Episode(states, terminals, masks, actions, rewards, figures, printed)


class Episodes(Seats[_Seat]):
    """Keeps `count` of the `runs` going. `finished` holds each episode, by its number."""

    def __init__(self, problem: Problem, runs: Iterator[Run], count: int) -> None:
        super().__init__(_Seat, runs, count)
        self._problem = problem
        self.finished: dict[int, Episode] = {}

    def step(self, act: Act) -> None:
        """Make one decision in every world."""
        for seat in self.move_on():
            if seat.steps:
                self.finished[seat.number] = seat.episode(self._problem)
        if not (seats := self.seats):
            return
        states = np.empty((len(seats), len(self._problem.features)), np.float32)
        masks = np.empty((len(seats), 2), np.bool_)
        for row, seat in enumerate(seats):
            belief = seat.simulation.belief
            self._problem.observe(belief, states[row])
            masks[row] = belief.task["local_allowed"][0], belief.task["options"][0]
        terminals = np.array([seat.simulation.terminal for seat in seats])
        for row, action in enumerate(act(states, terminals, masks).tolist()):
            seats[row].steps.append((states[row], terminals[row], masks[row], action))
            seats[row].choice = (LOCAL, action) if action > 0 else (OFFLOAD, 1.0)
