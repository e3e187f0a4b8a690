"""One run, played a decision at a time, with each task's cost charged once it is certain."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from offramp.errors import OfframpError, UsageError
from offramp_controller.core.enums import Outcome
from offramp_controller.policies import Choice, View
from offramp_sim.engine.figures import Figures
from offramp_sim.engine.hosts import terminal_name
from offramp_sim.engine.simulation import Simulation
from offramp_sim.engine.task import RecordWriter, SimTask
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
    """It stops where `simulate` asks a policy: at each task or step that has an eligible node."""

    def __init__(self, run: Run) -> None:
        self._simulation = Simulation(run)
        self._open: list[SimTask] = []  # have arrived, and are not yet charged
        self._simulation.world.on_arrival = self._open.append
        self.figures: Figures | None = None  # set at the end
        self._advance(Choice.local())
        if self.figures:
            raise OfframpError("no task of this run has an eligible node, so nothing is decided")

    def _advance(self, choice: Choice) -> None:
        simulation = self._simulation
        while simulation.step(*choice):
            if simulation.context.candidates:
                self.view, step = View(simulation.context), simulation.task.step
                self.task = simulation.task.handle if step is None else step.pipeline
                return
            choice = Choice.local()
        self.figures = simulation.world.finish()

    def decide(self, choice: Choice) -> tuple[Ended, ...]:
        """Move on to the next decision. Returns the tasks whose cost has become certain."""
        self._advance(choice)
        ended = [task for task in self._open if task.outcome is not Outcome.UNSPECIFIED]
        if not ended:
            return ()
        self._open[:] = [task for task in self._open if task.outcome is Outcome.UNSPECIFIED]
        writer = RecordWriter(len(ended))
        for task in ended:
            writer.add(task)
        costs = self._simulation.world.tally.costs(writer.take()).tolist()
        return tuple(
            Ended(task.handle, terminal_name(task.terminal), cost)
            for task, cost in zip(ended, costs, strict=True)
        )
