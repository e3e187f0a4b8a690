"""Many worlds stepped together, writing their visits into one ring."""

from collections.abc import Iterator

import numpy as np
import torch

from offramp_controller.core.kernels.d3qn_features import NODE_FEATURES
from offramp_controller.core.kernels.records import LOCAL, OPTION
from offramp_sim.engine.figures import Figures
from offramp_sim.engine.simulation import Simulation
from offramp_sim.run import Run
from offramp_trainer.kernels import visits
from offramp_trainer.learners.d3qn.network import Network
from offramp_trainer.learners.vector_env import Seats


class _Seat:
    def __init__(self, number: int, run: Run) -> None:
        self.number = number
        self.simulation = Simulation(run)
        self.nodes = len(self.simulation.belief.nodes)
        self.decision = np.zeros(1, visits.DECISION)[0]
        self.twins = self._new_twins()
        self.choice = LOCAL

    def _new_twins(self) -> visits.Twins:
        belief = self.simulation.belief
        threads = np.zeros(self.nodes, visits.THREAD)
        return visits.Twins(threads, belief.nodes.copy(), belief.held.copy(), np.zeros(1, OPTION))

    def move_on(self) -> bool:
        belief = self.simulation.belief
        more = self.simulation.step(self.choice)
        if self.simulation.belief is not belief:  # it has grown
            self.twins = self._new_twins()
        return more


class Worlds(Seats[_Seat]):
    """Keeps `count` of the `runs` going. `finished` holds the figures of each, by its number."""

    def __init__(self, runs: Iterator[Run], count: int, capacity: int, twin_life: float) -> None:
        super().__init__(_Seat, runs, count)
        capacity = max(capacity, 16 * sum(seat.nodes for seat in self.seats))
        self.visits = np.zeros(capacity, visits.VISIT)
        self.states = np.zeros((capacity, 4, len(NODE_FEATURES)), np.float32)
        self.filled = 0
        self.finished: dict[int, Figures] = {}
        self._twin_life = twin_life
        self._row = 0
        self._serial = 1

    def step(self, network: Network, epsilon: float, random: np.random.Generator) -> None:
        """Make one decision in every world."""
        for seat in self.move_on():
            if seat.simulation.world.truth.world["arrived"][0]:
                self.finished[seat.number] = seat.simulation.world.finish()
        if self._row + sum(seat.nodes for seat in self.seats) > len(self.visits):
            self._row = 0
        first, starts = self._row, []
        for seat in self.seats:
            seat.decision["first"] = self._row
            starts.append(self._row - first)
            count = visits.record_visits(
                seat.simulation.belief,
                seat.twins,
                self.visits,
                self.states,
                seat.decision,
                self._serial,
            )
            self._row += count
            self._serial += count
        self.filled = max(self.filled, self._row)
        states = torch.unflatten(torch.from_numpy(self.states[first : self._row]), 1, (2, 2))
        with torch.no_grad():
            gains = network.gains(states.to(next(network.parameters()).device)).cpu().numpy()
        draws = random.random(len(gains) + 2 * len(starts))
        for index, (seat, start) in enumerate(zip(self.seats, starts, strict=True)):
            seat.choice = visits.act(
                seat.simulation.belief,
                seat.twins,
                self.visits,
                seat.decision,
                gains[start:],
                draws[start + 2 * index :],
                epsilon,
                self._twin_life,
            )
