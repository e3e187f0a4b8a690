"""What the training loop and the exporter need of a learner."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
import torch

from offramp_controller.arrays import Array
from offramp_sim.engine.figures import Figures
from offramp_sim.run import Run
from offramp_sim.scenario.model import Scenario
from offramp_sim.seeds import TRAINING_SEEDS, VALIDATION_SEEDS

Sites = Callable[[np.random.Generator], Scenario | Run]  # a Run brings its own tasks
Inputs = dict[str, Array]


def seeded(seed: int, update: int = 0) -> np.random.Generator:
    """Seed torch, and return numpy's generator. With `update`, a resumed run draws new sites."""
    torch.manual_seed(seed)
    return np.random.default_rng([seed, update])


def _run(site: Scenario | Run, seed: int) -> Run:
    return site.with_seed(seed) if isinstance(site, Run) else Run(site, seed)


def training_runs(sites: Sites, random: np.random.Generator) -> Iterator[Run]:
    while True:
        yield _run(sites(random), int(random.integers(TRAINING_SEEDS.start, TRAINING_SEEDS.stop)))


def validation_runs(sites: Sites, runs: int) -> list[Run]:
    """The same for every training seed."""
    return [_run(sites(np.random.default_rng(seed)), seed) for seed in VALIDATION_SEEDS[:runs]]


class Learner(ABC):
    """`model` is what is exported. `parts` is all that a checkpoint saves, including the model."""

    kind: str
    outputs: ClassVar[tuple[str, ...]]
    model: torch.nn.Module
    parts: dict[str, Any]
    terminals: tuple[str, ...] = ()  # those with an agent of their own
    nodes: int | None = None  # set if the model works only with this number of nodes

    @abstractmethod
    def copy_to_targets(self) -> None:
        """Make the target networks equal the online ones."""

    @abstractmethod
    def step(self, progress: float) -> dict[str, float]:
        """Act once in every world and update once. `progress` runs from 0 to 1."""

    @abstractmethod
    def play(self, runs: Sequence[Run]) -> list[Figures]:
        """Run the model as it is, with no exploration."""

    @abstractmethod
    def recorded_inputs(self, runs: Sequence[Run]) -> list[Inputs]:
        """The model's inputs in states that it meets in `runs`, in batches of several shapes."""

    @abstractmethod
    def dynamic_shapes(self) -> dict[str, dict[int, Any]]:
        """The axes of each input that may vary."""

    @abstractmethod
    def disagreements(self, inputs: Inputs, outputs: Sequence[Array]) -> int:
        """The number of rows in which `outputs` give another action, not counting near ties."""
