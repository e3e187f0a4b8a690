"""Keeps a number of simulated runs going side by side."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Generic, Protocol, TypeVar

from offramp_sim.run import Run


class Seat(Protocol):
    def move_on(self) -> bool:
        """Carry out the last choice and bring the next task into view. False: there is none."""


S = TypeVar("S", bound=Seat)


class Seats(Generic[S]):
    """`seat` is called with each run's number and the run."""

    def __init__(self, seat: Callable[[int, Run], S], runs: Iterator[Run], count: int) -> None:
        self._coming = (seat(number, run) for number, run in enumerate(runs))
        self.seats = list(islice(self._coming, count))

    def move_on(self) -> list[S]:
        """Bring a task into view in every seat. Returns those that ended, and gave their place."""
        going, ended = [], []
        for first in self.seats:
            seat: S | None = first
            while seat and not seat.move_on():
                ended.append(seat)
                seat = next(self._coming, None)
            if seat:
                going.append(seat)
        self.seats = going
        return ended
