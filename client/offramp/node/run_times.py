"""How long a waiting task will need on this node, by its service's recent runs.

A task is given up on this figure, so it errs on the short side. The rules that it keeps:

- It is the lower quartile of the last nine runs, each scaled down if it was a larger task. Only a
  terminal's own declared work scales a run up, since terminals' declarations may disagree.
- With fewer than three recent runs it is the declared work at the declared speed, or else 0.
- A run that missed its deadline may have been cut short, so it can only raise the figure.
- Once a service's tasks have been given up for 5 s with none run, one is let through.
"""

import math
from collections import deque
from typing import NamedTuple

from offramp.v1.agent_pb2 import RunRequest

_KEPT_RUNS, _FEWEST_RUNS = 9, 3
_FORGET_S = 30.0  # or this many times the run's length, if that is longer
_TRIAL_AFTER_S = 5.0


class _Run(NamedTuple):
    run_s: float
    forget_s: float
    terminal: str
    size_bytes: int
    work_cycles: float  # 0: not declared

    def scaled_s(self, request: RunRequest, size_bytes: int) -> float:
        if request.work_cycles and self.work_cycles:
            scale = request.work_cycles / self.work_cycles
            if request.key.terminal == self.terminal:
                return self.run_s * scale
        else:
            scale = max(size_bytes, 1) / max(self.size_bytes, 1)
        return self.run_s * min(scale, 1.0)


class RunTimes:
    """Of one service."""

    def __init__(self, speed_hz: float | None) -> None:
        self._speed_hz = speed_hz or math.inf
        self._runs: deque[_Run] = deque(maxlen=_KEPT_RUNS)
        self._trial_s = math.inf  # when a task is next let through

    def expected_s(self, request: RunRequest, size_bytes: int, now_s: float) -> float:
        runs_s = [run.scaled_s(request, size_bytes) for run in self._runs if now_s < run.forget_s]
        if len(runs_s) < _FEWEST_RUNS:
            return request.work_cycles / self._speed_hz
        return sorted(runs_s)[(len(runs_s) - 1) // 4]

    def ran(
        self, request: RunRequest, size_bytes: int, run_s: float, on_time: bool, now_s: float
    ) -> None:
        if on_time or run_s > self.expected_s(request, size_bytes, now_s):
            forget_s = now_s + _FORGET_S * max(run_s, 1.0)
            terminal = request.key.terminal
            self._runs.append(_Run(run_s, forget_s, terminal, size_bytes, request.work_cycles))
            self._trial_s = math.inf

    def may_give_up(self, now_s: float) -> bool:
        """Asked for a task that seems unable to finish. False: this one is to be let through."""
        is_trial = now_s >= self._trial_s
        if is_trial or self._trial_s == math.inf:
            self._trial_s = now_s + _TRIAL_AFTER_S
        return not is_trial
