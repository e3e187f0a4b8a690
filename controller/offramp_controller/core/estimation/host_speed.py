"""How fast one host (a node or a terminal) runs one service, by its declaration and its last runs.

The rules that it keeps:

- A declared speed stands until the runs differ from it by more than their spread explains.
- The slowest few runs count for little more than the next slowest, so that a cold start or a
  stall moves the speed little. A host's first run is held near what was believed before it.
- When the latest runs are all unlike the earlier ones, the earlier ones are forgotten.
- Runs that were cut short one after another were an outage. They are forgotten once it is over.
"""

import math
from typing import Final

from offramp_controller.core.estimation.work_curve import RunTime
from offramp_controller.core.estimation.work_model import WorkModel

_RUNS: Final = 32  # the latest, from which a speed is taken
_RUNS_PER_OUTLIER: Final = 16
_OUTLIER: Final = 2.0  # times the next slowest run
_FIRST_OUTLIER: Final = 3.0  # times what was believed
_PRIOR_SPREAD: Final = 0.3  # it counts as one run
_SIGNIFICANT: Final = 3.0  # standard errors
_CHANGE_RUNS: Final = 3
_OUTAGE_OVER: Final = [False] + [True] * _CHANGE_RUNS  # whether each of the latest runs finished
_CHANGE: Final = 1.3  # times the slowest earlier run, or the inverse for the fastest
_CONTRADICTED: Final = 1.5  # a smaller correction is not worth an operator's notice
_LEAST_LEFT: Final = 0.1  # of its estimate is left of a run that has outlasted all others


class HostSpeed:
    def __init__(self, declared_hz: float) -> None:
        self.declared_hz = declared_hz
        self.location = ""  # of a node
        self.recent: list[RunTime] = []  # it is replaced, and never changed in place
        self.runs = 0
        self.has_run = False  # also true after runs that were just as declared, which are not kept
        self.warned = False
        # As of `measure`:
        self.measured_for: WorkModel | None = None
        self.measured_hz = 0.0
        self.learned = False  # the measured speed is believed, in place of any declared one
        self.spread = 0.0  # the standard deviation of a run time, over their mean
        self.error = 0.0  # that of their mean
        self._ratios: list[float] = []  # of each run time to their mean, the largest first
        # For `decision.trials`:
        self.tried_s = math.inf  # when it last ran a task or was offered a trial
        self.confirmations = 0  # runs and trials since the last surprise
        self.passed_over = 0  # tasks that were too long for its next trial
        self._first_limit = math.inf  # in seconds a cycle

    @property
    def hz(self) -> float:
        """0 if it has neither declared a speed nor run a task."""
        return self.measured_hz if self.learned else self.declared_hz

    @property
    def contradicted(self) -> bool:
        if not (self.learned and self.declared_hz):
            return False
        return abs(math.log(self.measured_hz / self.declared_hz)) > math.log(_CONTRADICTED)

    @property
    def seems_faster(self) -> bool:
        """Than it declared, though the runs may be too few to overrule that."""
        return self.measured_hz > _CONTRADICTED * self.declared_hz > 0.0

    def forget(self) -> None:
        self.recent, self._ratios, self.measured_for = [], [], None
        self.learned, self.measured_hz, self.spread, self.error = False, 0.0, 0.0, 0.0

    def move_to(self, location: str) -> None:
        """Another machine has its name."""
        self.forget()
        self.location, self.runs, self.has_run, self.warned = location, 0, False, False
        self.tried_s, self.confirmations = math.inf, 0

    def _paces(self, work: WorkModel) -> list[float]:
        return [run.run_s / work.cycles_of(run) for run in self.recent]

    def add(self, run: RunTime, believed_hz: float, work: WorkModel) -> bool:
        """Returns whether the host has changed. Call `measure` next."""
        if not self.recent:
            self._first_limit = _FIRST_OUTLIER / believed_hz
        self.recent = [*self.recent[1 - _RUNS :], run]
        self.runs, self.measured_for = self.runs + 1, None
        if [each.finished for each in self.recent[-1 - _CHANGE_RUNS :]] == _OUTAGE_OVER:
            self._forget_outages()
        if len(self.recent) < 3 * _CHANGE_RUNS:
            return False
        paces = self._paces(work)
        earlier, latest = paces[:-_CHANGE_RUNS], paces[-_CHANGE_RUNS:]
        changed = min(latest) > _CHANGE * max(earlier) or _CHANGE * max(latest) < min(earlier)
        if changed:
            self.recent = self.recent[-_CHANGE_RUNS:]
        return changed

    def _forget_outages(self) -> None:
        finished = [True, *[run.finished for run in self.recent], True]
        self.recent = [
            run
            for index, run in enumerate(self.recent)
            if run.finished or (finished[index] and finished[index + 2])
        ]

    def measure(self, work: WorkModel) -> None:
        if self.measured_for is work or not self.recent:
            return
        paces, count = sorted(self._paces(work), reverse=True), float(len(self.recent))
        outliers = max(len(paces) // _RUNS_PER_OUTLIER, 1)
        most = _OUTLIER * paces[outliers] if len(paces) > 1 else self._first_limit
        mean, squares = 0.0, _PRIOR_SPREAD * _PRIOR_SPREAD
        for pace in paces:
            mean += min(pace, most) / count
        self._ratios = [min(pace, most) / mean for pace in paces]
        for ratio in self._ratios:
            squares += (ratio - 1.0) * (ratio - 1.0)
        self.measured_for, self.measured_hz = work, min(max(1.0 / mean, 1e-9), 1e18)
        self.spread = math.sqrt(squares / count)
        self.error = self.spread / math.sqrt(count)
        self.learned = not self.declared_hz or (
            count > 1.0
            and abs(math.log(self.measured_hz / self.declared_hz)) > _SIGNIFICANT * self.error
        )

    def expected_total(self, expected: float, served: float) -> float:
        """The likely length of a run that is still going, in the unit of both arguments."""
        total = count = 0.0
        for ratio in self._ratios:
            if ratio * expected <= served:
                break
            total, count = total + ratio, count + 1.0
        if count:
            return expected * total / count
        if served < expected:
            return expected
        return served + max(_LEAST_LEFT * expected, 0.5 * (served - expected))
