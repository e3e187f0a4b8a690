"""Keeps a number of simulated runs going side by side."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Generic, Protocol, TypeVar

from offramp_sim.run import Run


class Env(Protocol):
    def step(self) -> bool:
        """Carry out the last choice, and go on to the next decision. False: there is none."""


E = TypeVar("E", bound=Env)


class VectorEnv(Generic[E]):
    """`make` is called with each run's number and the run."""

    def __init__(self, make: Callable[[int, Run], E], runs: Iterator[Run], count: int) -> None:
        self._coming = (make(number, run) for number, run in enumerate(runs))
        self.envs = list(islice(self._coming, count))

    def step_all(self) -> list[E]:
        """Bring each environment to a decision. Returns those that ended, and were replaced."""
        going, ended = [], []
        for first in self.envs:
            env: E | None = first
            while env and not env.step():
                ended.append(env)
                env = next(self._coming, None)
            if env:
                going.append(env)
        self.envs = going
        return ended
