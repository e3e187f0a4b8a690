"""A site's own log, divided by time: to train on, to validate on, and never seen until the end."""

from dataclasses import replace

import numpy as np

from offramp.errors import OfframpError
from offramp_sim.run import Run
from offramp_sim.traces.trace import Trace
from offramp_trainer.learners.randomization import Random, load_factor

_TRAINING_SHARE, _UNSEEN_SHARE = 0.6, 0.25
_FEWEST_TASKS = 2000
_FEWEST_DEADLINES = 8  # that an episode lasts, at the log's mean rate
_LONGEST_SILENCE = 100  # mean deadlines. Nothing is learnt in a longer one, and it takes time.
_MOST_JUDGED = 200_000


class SiteLog:
    """`training`, `validation` and `unseen` are ranges of the trace's rows."""

    def __init__(self, run: Run) -> None:
        assert run.trace
        self._run, self.trace, tasks = run, run.trace, len(run.trace)
        if tasks < _FEWEST_TASKS or self.trace.duration_s <= 0:
            raise OfframpError(
                f"training needs a log of at least {_FEWEST_TASKS:,} tasks at different times, "
                f"and this has {tasks:,} over {self.trace.duration_s:g} s"
            )
        self.training = range(int(_TRAINING_SHARE * tasks))
        self.unseen = range(int((1 - _UNSEEN_SHARE) * tasks), tasks)
        self.validation = range(self.training.stop, self.unseen.start)

    def _run_of(self, rows: range, load: float = 1.0, longest_gap_s: float = np.inf) -> Run:
        columns = self.trace.rows(rows.start, rows.stop)
        gaps_s = np.minimum(np.diff(columns["time"], prepend=columns["time"][0]), longest_gap_s)
        columns = {**columns, "time": np.cumsum(gaps_s) / load}
        return replace(self._run, trace=Trace(columns, node_names=self.trace.node_names))

    def episode(self, random: Random, rows: range, tasks: int) -> Run:
        """So many tasks in a row, from anywhere in `rows`, at a load around their own."""
        scenario = self._run.scenario
        deadline_s = scenario.tasks.deadline_s.expected
        fewest = int(_FEWEST_DEADLINES * deadline_s * len(self.trace) / self.trace.duration_s)
        tasks = min(max(tasks, fewest), len(rows))
        first = int(random.integers(len(rows) - tasks + 1))
        return self._run_of(
            rows[first:][:tasks], load_factor(random), _LONGEST_SILENCE * deadline_s
        )

    def unseen_run(self) -> Run:
        return self._run_of(self.unseen[:_MOST_JUDGED])
