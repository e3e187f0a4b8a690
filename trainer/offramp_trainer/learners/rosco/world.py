"""A simulated run as RoSCo's learners see it. Action 0 is local, and 1 + i the ith fastest node."""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from offramp.errors import OfframpError
from offramp_controller.arrays import Array
from offramp_controller.core.kernels.paper_states import rosco_width
from offramp_controller.core.kernels.records import LOCAL
from offramp_sim.engine.simulation import Simulation
from offramp_sim.run import Run
from offramp_trainer.kernels.rosco_step import LOAD_TERM, TASK_TERMS, observe

# R29 has no bound, and under Rayleigh fading an upload's time has no finite mean. One explored
# link in a deep fade can ruin a network, so a task costs at most so many times its weights.
_WORST = 10.0
_EMPTY_RUNS = 100
_NO_TASKS = "no task arrives in this scenario; raise its rate or its duration"


class World:
    """`state`, `rewards` and `now_s` are those of the task in view, while `running`."""

    def __init__(self, run: Run) -> None:
        nodes = len(run.scenario.each_node)
        self.ended: list[Array] = []
        self.simulation = Simulation(run, on_retire=self.ended.append)
        self.slot_s = run.scenario.slot_s
        self.state = np.zeros(rosco_width(nodes), np.float32)
        self.mask = self.state[-1 - nodes :]
        self.rewards = np.zeros((1 + nodes, 2))
        self._columns = np.zeros(nodes, np.int64)
        self._least = -_WORST * (run.scenario.weights.delay + run.scenario.weights.energy)
        self.now_s = 0.0
        self._move_on(LOCAL)

    def _move_on(self, node: int) -> None:
        self.running = self.simulation.step(node)
        if self.running:
            self.now_s = observe(self.simulation.belief, self._columns, self.state, self.rewards)
            if self.now_s < 0:
                raise OfframpError("RoSCo's learners need every node to be there from the start")

    def reward(self, action: int) -> tuple[float, float]:
        """R29 in two parts: that of the task, and the load term."""
        own, load = self.rewards.item(action, TASK_TERMS), self.rewards.item(action, LOAD_TERM)
        return max(own, self._least), load

    def act(self, action: int) -> None:
        """An infeasible action runs locally, and counts as a fallback, as it does when served."""
        if not self.mask[action]:
            self.simulation.belief.task["fell_back"], action = 1, 0
        self._move_on(int(self._columns[action - 1]) if action else LOCAL)


def first_running(runs: Iterator[Run]) -> World:
    """The world of the next run that has a task."""
    for run in islice(runs, _EMPTY_RUNS):
        if (world := World(run)).running:
            return world
    raise OfframpError(_NO_TASKS)


def random_states(runs: Sequence[Run], each: int) -> Array:
    """The first states of `runs`, under random actions."""
    random, states = np.random.default_rng(0), []
    for world in map(World, runs):
        for _ in range(each):
            if world.running:
                states.append(world.state.copy())
                world.act(int(random.integers(len(world.mask))))
    if not states:
        raise OfframpError(_NO_TASKS)
    return np.array(states)
