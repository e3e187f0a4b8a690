"""One measured line, and how it is judged."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

_RELATIONS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}


def shown(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


@dataclass(frozen=True)
class Line:
    """With a `baseline`, the target is for the ratio to it."""

    name: str
    unit: str
    measured: float
    baseline: float | None
    relation: Literal["at least", "at most", "under"] | None = None  # None: it has no target
    target: float = 0.0
    conditions: str = ""

    @property
    def figure(self) -> float:
        return self.measured if self.baseline is None else self.measured / self.baseline

    @property
    def holds(self) -> bool:
        return self.relation is None or bool(_RELATIONS[self.relation](self.figure, self.target))

    def cells(self) -> list[str]:
        def amount(value: float) -> str:
            return f"{shown(value)} {self.unit}".strip()

        compared, target = ["", ""], amount(self.target)
        if self.baseline is not None:
            compared, target = [amount(self.baseline), shown(self.figure)], f"{self.target:.3g}"
        judged = [f"{self.relation} {target}", "holds" if self.holds else "MISSED"]
        return [
            self.name,
            amount(self.measured),
            *compared,
            *(judged if self.relation else ["", ""]),
        ]


def side_by_side(
    measure: Callable[[], float], baseline: Callable[[], float], rounds: int = 5
) -> tuple[float, float]:
    """Takes turns, since a machine's speed drifts, and returns the round of the median ratio."""
    pairs = sorted([(measure(), baseline()) for _ in range(rounds)], key=lambda p: p[0] / p[1])
    return pairs[rounds // 2]
