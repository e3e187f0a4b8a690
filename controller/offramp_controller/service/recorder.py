"""Keeps what the controller tells of its tasks, for people to look at. It runs under the lock.

The rules that it keeps:

- Only the site's own nodes have counts, and a node's outlast its restart but not its removal.
- A run that was cut short is no run time.
- A task's ending waits for its node's account of the run, but not for ever.
"""

from collections import OrderedDict, deque
from collections.abc import Callable

from offramp.errors import OfframpError
from offramp_controller.core.controller import Listener
from offramp_controller.core.decision.context import Context
from offramp_controller.core.enums import Outcome
from offramp_controller.core.events import Report, TaskKey
from offramp_controller.core.nodes.node import MISSED_HEARTBEATS, NodeState
from offramp_controller.core.tasks.task import Task
from offramp_controller.service.config import Config
from offramp_controller.service.decision_log import DecisionLog
from offramp_controller.service.ending import Ending
from offramp_controller.service.frontend import Frontend
from offramp_controller.service.outcome_log import OutcomeLog

KEPT_DROPS = 1000  # of each outcome, so that a flood of refusals hides no miss
_LEAST_PATIENCE_S = 2.0
_ON_TIME, _MISSED = Outcome.ON_TIME, Outcome.MISSED  # an enum's members are slow to look up


class NodeCounts:
    __slots__ = ("misses", "run_s", "runs")

    def __init__(self) -> None:
        self.runs = self.misses = 0
        self.run_s = 0.0


NO_COUNTS = NodeCounts()


class Recorder(Listener):
    frontend: Frontend
    _decision_log: DecisionLog | None
    _outcome_log: OutcomeLog | None

    def __init__(self, config: Config, origin_s: Callable[[], float]) -> None:
        self._decision_log = self._outcome_log = None
        try:
            if config.decision_log:
                self._decision_log = DecisionLog(config.decision_log, origin_s)
            if config.outcome_log:
                self._outcome_log = OutcomeLog(config.outcome_log, origin_s)
        except OfframpError:
            self.close_logs()
            raise
        self.forget_records()

    @property
    def lost_lines(self) -> int:
        return sum(log.lost_lines for log in (self._decision_log, self._outcome_log) if log)

    def close_logs(self) -> None:
        for log in (self._decision_log, self._outcome_log):
            if log:
                log.close()

    def forget_records(self) -> None:
        self.drops: dict[Outcome, deque[Ending]] = {
            outcome: deque(maxlen=KEPT_DROPS)
            for outcome in (Outcome.MISSED, Outcome.FAILED, Outcome.REFUSED)
        }
        self._counts: dict[str, NodeCounts] = {}
        self._untimed: OrderedDict[TaskKey, Ending] = OrderedDict()  # the oldest first

    def node_counts(self) -> dict[str, NodeCounts]:
        """Of the site's nodes that have any."""
        nodes = self.frontend.site.nodes.by_name
        for name in self._counts.keys() - nodes.keys():
            del self._counts[name]
        return self._counts

    def _new_counts(self, name: str) -> NodeCounts:
        if len(self._counts) > 2 * len(self.frontend.site.nodes.by_name):
            self.node_counts()
        counts = self._counts[name] = NodeCounts()
        return counts

    def decided(self, context: Context) -> None:
        if self._decision_log:
            self._decision_log.add((context.task, context.arrival_s, context.work_cycles))

    def ended(self, task: Task, outcome: Outcome, report: Report | None, now_s: float) -> None:
        if outcome is _ON_TIME and not self._outcome_log:
            return
        timed_on = task.timed_on
        name = report.node if report else timed_on.name if timed_on else ""
        ending = Ending(task, outcome, report, name, now_s)
        node = self.frontend.site.nodes.by_name.get(name)
        if timed_on is not None and timed_on.name == name:
            ending.run_s = task.served_s
        elif node is not None and report is not None and _lacks_run_time(report):
            self._await_run_time(ending, node)
        if outcome is _MISSED and node is not None:
            (self._counts.get(name) or self._new_counts(name)).misses += 1
        if outcome in self.drops:
            self.drops[outcome].append(ending)
        if self._outcome_log:
            self._outcome_log.add(ending)

    def _await_run_time(self, ending: Ending, node: NodeState) -> None:
        ending.patience_s = _LEAST_PATIENCE_S + MISSED_HEARTBEATS * node.interval_s
        untimed = self._untimed
        untimed[ending.task.key] = ending
        while (oldest := next(iter(untimed.values()))).ended_s + oldest.patience_s < ending.ended_s:
            untimed.popitem(last=False)

    def ran(self, task: Task, node: NodeState, run_s: float, finished: bool) -> None:
        if finished:
            counts = self._counts.get(node.name) or self._new_counts(node.name)
            counts.runs += 1
            counts.run_s += run_s
        if self._untimed and (ending := self._untimed.get(task.key)) and ending.node == node.name:
            ending.run_s = run_s
            del self._untimed[task.key]


def _lacks_run_time(report: Report) -> bool:
    if report.run_s is not None or (report.timing and report.timing.running_s is not None):
        return False
    return report.outcome is _ON_TIME or report.outcome is _MISSED
