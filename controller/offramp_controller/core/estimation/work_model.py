"""A task's work: as declared or by its size, times a factor for a terminal that is unlike others.

A terminal's factor is judged only beside other terminals on the same node, where each terminal
has one vote however much it sends. So one that declares absurd work, or whose slow link adds to
its run times, changes the estimates for its own tasks alone.
"""

import math
import statistics
from typing import Final

from offramp_controller.core.enums import Placement
from offramp_controller.core.estimation.work_curve import Host, RunTime, WorkCurve

_UNLIKE: Final = math.log(2.0)
_SIGNIFICANT: Final = 3.0  # standard errors


class WorkModel:
    def __init__(self, curve: WorkCurve, factors: dict[str, float]) -> None:
        self.curve = curve
        self.factors = factors  # by terminal

    def cycles(self, terminal: str, size_bytes: float, declared_cycles: float) -> float:
        cycles = declared_cycles or self.curve.cycles(size_bytes)
        if self.factors:
            return min(max(cycles * self.factors.get(terminal, 1.0), 1e-9), 1e18)
        return cycles

    def cycles_of(self, run: RunTime) -> float:
        return self.cycles(run.terminal, run.size_bytes, run.declared_cycles)


def _mean(values: list[float]) -> float:
    total = 0.0
    for value in values:
        total += value
    return total / float(len(values))


def terminal_factors(runs: list[RunTime], curve: WorkCurve, default_hz: float) -> dict[str, float]:
    """Where a node has run tasks of only two terminals, its declared speed breaks the tie."""
    by_node: dict[Host, dict[str, list[float]]] = {}  # logarithms of seconds a cycle
    priors: dict[Host, float] = {}
    for run in runs:
        if run.host[0] is Placement.EDGE:
            pace = run.run_s / (run.declared_cycles or curve.cycles(run.size_bytes))
            by_node.setdefault(run.host, {}).setdefault(run.terminal, []).append(math.log(pace))
            priors[run.host] = run.declared_hz or default_hz
    offsets: dict[str, list[float]] = {}
    squares = freedom = 0.0
    for host, by_terminal in by_node.items():
        if len(by_terminal) < 2:
            continue
        votes = [_mean(paces) for paces in by_terminal.values()]
        tie_break = [-math.log(priors[host])] if len(votes) % 2 == 0 else []
        usual: float = statistics.median(votes + tie_break)
        for index, (terminal, paces) in enumerate(by_terminal.items()):
            offsets.setdefault(terminal, []).extend([pace - usual for pace in paces])
            freedom += float(len(paces) - 1)
            for pace in paces:
                squares += (pace - votes[index]) * (pace - votes[index])
    spread = math.sqrt(squares / max(freedom, 1.0))
    factors: dict[str, float] = {}
    for terminal, own in offsets.items():
        error = spread / math.sqrt(float(len(own)))
        if len(own) > 1 and abs(_mean(own)) > _UNLIKE + _SIGNIFICANT * error:
            factors[terminal] = math.exp(_mean(own))
    return factors
