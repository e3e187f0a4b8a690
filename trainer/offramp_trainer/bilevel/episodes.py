"""Plays whole episodes with the scheduler in the loop, and pays each decision afterwards."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from offramp_controller.core.kernels import bilevel_features
from offramp_controller.core.kernels.records import HELD, LOCAL, OFFLOAD, Array
from offramp_sim.figures import Figures
from offramp_sim.run import Run
from offramp_sim.simulator import Simulation
from offramp_trainer.kernels.harm import harms

_NEIGHBOURS = 24  # the tasks around an offload that are run again without it

# From states (B, features), terminals (B,) and masks (B, 2) to actions (B,).
Act = Callable[[Array, Array, Array], Array]


class Episode(NamedTuple):
    """One row for each decision, in order."""

    states: Array
    terminals: Array
    masks: Array
    actions: Array
    rewards: Array
    figures: Figures


class _Seat:
    def __init__(self, number: int, run: Run) -> None:
        self.number = number
        self._tasks: list[Array] = []
        self.simulation = Simulation(run, on_retire=self._tasks.append)
        self.steps: list[tuple[Array, int, Array, float]] = []
        self.choice = (LOCAL, 1.0)

    def _rewards(self) -> Array:
        """Minus each decision's own part of the site's cost.

        That is its task's cost, and for an offload also what the task cost the others on its
        node. What a local task costs its terminal's later tasks is left to the discounted return.
        """
        world, site = self.simulation.world, self.simulation.belief.site[0]
        tasks = np.concatenate(self._tasks)
        costs = world.tally.costs(tasks) - site["load_weight"] * tasks["penalty"]
        held = np.zeros(_NEIGHBOURS, HELD)
        for handle, node in enumerate(world.truth.queues[: len(world.specs)].copy()):
            here = tasks["ran_on"] == handle
            harm = np.zeros(here.sum())
            harms(site, node, held, tasks[here], harm)
            costs[here] += harm
        rewards: Array = -costs / max(site["delay_weight"] + site["drop_weight"], 1e-9)
        return rewards

    def episode(self) -> Episode:
        figures = self.simulation.world.finish()
        states, terminals, masks, actions = map(np.array, zip(*self.steps, strict=True))
        return Episode(states, terminals, masks, actions, self._rewards(), figures)


class Episodes:
    """Keeps `count` of the `runs` going. `finished` holds each episode, by its number."""

    def __init__(self, runs: Iterator[Run], count: int) -> None:
        self._seats = (_Seat(number, run) for number, run in enumerate(runs))
        self.seats = [seat for _, seat in zip(range(count), self._seats, strict=False)]
        self.finished: dict[int, Episode] = {}

    def step(self, act: Act) -> None:
        """Make one decision in every world."""
        seats = []
        for first in self.seats:
            seat: _Seat | None = first
            while seat and not seat.simulation.step(*seat.choice):
                if seat.steps:
                    self.finished[seat.number] = seat.episode()
                seat = next(self._seats, None)
            if seat:
                seats.append(seat)
        self.seats = seats
        if not seats:
            return
        states = np.empty((len(seats), len(bilevel_features.TERMINAL_FEATURES)), np.float32)
        masks = np.empty((len(seats), 2), np.bool_)
        for row, seat in enumerate(seats):
            belief = seat.simulation.belief
            bilevel_features.terminal_features(belief, states[row])
            masks[row] = belief.task["local_allowed"][0], belief.task["options"][0]
        terminals = np.array([seat.simulation.terminal for seat in seats])
        for row, action in enumerate(act(states, terminals, masks).tolist()):
            seats[row].steps.append((states[row], terminals[row], masks[row], action))
            seats[row].choice = (LOCAL, action) if action > 0 else (OFFLOAD, 1.0)
