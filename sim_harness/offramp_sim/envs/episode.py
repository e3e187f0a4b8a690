"""One run, played a decision at a time, with each task's cost charged once it is certain."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from offramp.errors import OfframpError, UsageError
from offramp_controller.arrays import Array
from offramp_controller.core.policy import Choice, View
from offramp_sim.engine.figures import Figures
from offramp_sim.engine.simulation import Simulation
from offramp_sim.engine.world import terminal_name
from offramp_sim.kernels.records import OPEN
from offramp_sim.run import Run, build_run
from offramp_sim.seeds import TRAINING_SEEDS

NOT_RUNNING = "no episode is running: call reset() first"


def run_of(
    scenario: str | Path | Run,
    duration_s: float | None,
    trace: str | Path | None,
    columns: Mapping[str, str] | None,
    fit: bool,
) -> Run:
    """From an environment's arguments, which mean what the commands' flags do."""
    if isinstance(scenario, Run):
        if duration_s is not None or trace or columns or fit:
            raise UsageError("a Run is complete: it takes no duration_s, trace, columns or fit")
        return scenario
    return build_run(scenario, duration_s=duration_s, trace=trace, columns=columns, fit=fit)


def seeded(run: Run, random: np.random.Generator, options: Mapping[str, Any] | None) -> Run:
    """With a seed that no command evaluates on, unless the options name one."""
    seed = (options or {}).get("run_seed")
    if seed is None:
        seed = random.integers(TRAINING_SEEDS.start, TRAINING_SEEDS.stop)
    if not isinstance(seed, int | np.integer) or not 0 <= int(seed) < TRAINING_SEEDS.stop:
        raise UsageError(f"run_seed is a whole number from 0 to 2**62 - 1, found {seed!r}")
    return run.with_seed(int(seed))


class Ended(NamedTuple):
    task: int  # counted from 0, in order of arrival
    terminal: str
    cost: float


class Episode:
    """It stops where `simulate` asks a policy: at each task that has an eligible node."""

    def __init__(self, run: Run) -> None:
        self._retired: list[Array] = []
        self._simulation = Simulation(run, self._retired.append)
        self._open: list[int] = []  # tasks that have arrived and are not yet charged
        self._arrived = 0
        self.figures: Figures | None = None  # set at the end
        self._advance(Choice.local())
        if self.figures:
            raise OfframpError("no task of this run has an eligible node, so nothing is decided")

    def _advance(self, choice: Choice) -> None:
        simulation = self._simulation
        while simulation.step(*choice):
            if simulation.belief.task["options"][0]:
                self.view = View(simulation.belief, terminal_name(simulation.terminal))
                self.task = int(self.view.task["handle"])
                return
            choice = Choice.local()
        self.figures = simulation.world.finish()

    def decide(self, choice: Choice) -> tuple[Ended, ...]:
        """Move on to the next decision. Returns the tasks whose cost has become certain."""
        self._advance(choice)
        world = self._simulation.world
        if self.figures:
            arrived, blocks = self.figures.tasks, self._retired
        else:
            arrived, blocks = self.task, [*self._retired, world.truth.tasks]
        self._open += range(self._arrived, arrived)
        self._arrived = arrived
        ended = tuple(each for block in blocks for each in self._charge(block))
        self._retired.clear()
        return ended

    def _charge(self, block: Array) -> list[Ended]:
        """`block` holds consecutive tasks."""
        rows = np.array(self._open, np.int64) - block["handle"][0]
        rows = rows[(rows >= 0) & (rows < len(block))]
        rows = rows[block["outcome"][rows] != OPEN]
        if not len(rows):
            return []
        tasks = block.take(rows)
        numbers, costs = tasks["handle"].tolist(), self._simulation.world.tally.costs(tasks)
        self._open = sorted(set(self._open).difference(numbers))
        names = map(terminal_name, tasks["terminal"].tolist())
        return [Ended(*row) for row in zip(numbers, names, costs.tolist(), strict=True)]
