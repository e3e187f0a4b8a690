"""A simulated run as RoSCo's learners see it. Action 0 is local, and 1 + i the ith fastest node."""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from offramp.errors import OfframpError
from offramp_controller.arrays import Array
from offramp_controller.core.decision import cost
from offramp_controller.core.decision.context import LOCAL
from offramp_controller.core.features import papers
from offramp_controller.policies.learned import ModelInput, rosco_place
from offramp_sim.engine.simulation import Simulation
from offramp_sim.run import Run

# R29 has no bound, and under Rayleigh fading an upload's time has no finite mean. One explored
# link in a deep fade can ruin a network, so a task costs at most so many times its weights.
_WORST = 10.0
_EMPTY_RUNS = 100
_NO_TASKS = "no task arrives in this scenario; raise its rate or its duration"


class RoscoEnv:
    """`state` and `now_s` are those of the task that waits for an action, while `running`."""

    def __init__(self, run: Run) -> None:
        self._nodes = nodes = len(run.scenario.each_node)
        self.ended: list[Array] = []
        self.simulation = Simulation(run, on_retire=self.ended.append)
        self.slot_s = run.scenario.slot_s
        self._input = ModelInput(papers.RoscoState(), papers.rosco_width(nodes))
        self.state = self._input.array
        self.mask = self.state[-1 - nodes :]
        self._loads = self.state[papers.start(papers.LOADS, nodes) :][:nodes]
        self._least_reward = -_WORST * (run.scenario.weights.delay + run.scenario.weights.energy)
        self.now_s = 0.0
        self.running = False
        self._step(LOCAL)

    def _step(self, place: int) -> None:
        self.running = self.simulation.step(place, 1.0)
        if self.running:
            context = self.simulation.context
            if len(context.site.nodes.by_name) != self._nodes:
                raise OfframpError(
                    "RoSCo's learners need each node from the start, and none down for ten minutes"
                )
            self._input.read(context)
            self.now_s = context.arrival_s

    def reward(self, action: int) -> tuple[float, float]:
        """R29 in two parts: that of the task, and the load term. An infeasible action is local."""
        context = self.simulation.context
        site, own, penalty = context.site, context.local_cost, 0.0
        loads: list[float] = self._loads.tolist()
        for load in loads:
            penalty += site.weights.load * (load * load) / self._nodes  # R20
        if context.local_allowed:
            own += cost.local_lateness_cost(context)
        node = papers.fastest_first(context)[action - 1] if action else None
        for candidate in context.candidates:
            if candidate.node is node:
                added = cost.load_cost(site, candidate)
                own, penalty = candidate.cost - added, penalty + added
        return max(site.weights.drop - own, self._least_reward), -penalty

    def act(self, action: int) -> None:
        self._step(rosco_place(self.simulation.context, action))


def first_running(runs: Iterator[Run]) -> RoscoEnv:
    """The environment of the next run that has a task."""
    for run in islice(runs, _EMPTY_RUNS):
        if (env := RoscoEnv(run)).running:
            return env
    raise OfframpError(_NO_TASKS)


def random_states(runs: Sequence[Run], each: int) -> Array:
    """The first states of `runs`, under random actions."""
    random, states = np.random.default_rng(0), []
    for env in map(RoscoEnv, runs):
        for _ in range(each):
            if env.running:
                states.append(env.state.copy())
                env.act(int(random.integers(len(env.mask))))
    if not states:
        raise OfframpError(_NO_TASKS)
    return np.array(states)
