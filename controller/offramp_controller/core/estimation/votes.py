"""A quantity that terminals report, such as a node's round trip or the size of an output.

A terminal gets the mean of its own reports. One with none gets the median of the others, if there
are several, so that no one terminal misleads the rest. A value that is not renewed is forgotten,
so that a place that it keeps tasks from is tried again.
"""

from typing import Final

_VOTERS: Final = 16  # the latest
_MEMORY: Final = 8.0  # reports
_FORGET_S: Final = 60.0


class _Vote:
    def __init__(self) -> None:
        self.mean = 0.0
        self.reports = 0.0
        self.at_s = 0.0


class Votes:
    def __init__(self) -> None:
        self._usual: float | None = None  # until it is needed
        self._by_terminal: dict[str, _Vote] = {}  # the oldest first

    def add(self, terminal: str, value: float, now_s: float) -> None:
        votes = self._by_terminal
        vote = votes.pop(terminal) if terminal in votes else _Vote()
        votes[terminal] = vote
        vote.reports, vote.at_s = min(vote.reports + 1.0, _MEMORY), now_s
        vote.mean += (value - vote.mean) / vote.reports
        if len(votes) > _VOTERS:
            del votes[next(iter(votes))]
        self._usual = None

    def of(self, terminal: str) -> float:
        """0 if nothing is known."""
        if not self._by_terminal:
            return 0.0
        if (own := self._by_terminal.get(terminal)) is not None:
            return own.mean
        if self._usual is None:
            means = sorted([vote.mean for vote in self._by_terminal.values()])
            self._usual = means[(len(means) - 1) // 2] if len(means) > 1 else 0.0
        return self._usual

    def forget_old(self, now_s: float) -> None:
        votes = self._by_terminal
        self._by_terminal = {name: v for name, v in votes.items() if v.at_s + _FORGET_S > now_s}
        self._usual = None
