"""How one task ended, and where its time went.

An Ending is made under the daemon's lock, so it only keeps what it is given.
"""

from typing import NamedTuple

from offramp.wire import request_id
from offramp.words import MASK_REASONS
from offramp_controller.core.enums import Outcome, Placement
from offramp_controller.core.events import Report, Timing
from offramp_controller.core.tasks.task import Task

_NO_TIMING = Timing()


class Split(NamedTuple):
    """None is not known."""

    deciding_s: float | None
    waiting_s: float | None
    transfer_s: float | None
    running_s: float | None

    @property
    def known_s(self) -> float:
        return sum(filter(None, self), 0.0)


class Ending:
    """`node` is the node on which it ended, or empty. `run_s` is by that node's account."""

    __slots__ = ("ended_s", "node", "outcome", "patience_s", "report", "run_s", "task")

    def __init__(
        self, task: Task, outcome: Outcome, report: Report | None, node: str, ended_s: float
    ) -> None:
        self.task = task
        self.outcome = outcome
        self.report = report
        self.node = node
        self.ended_s = ended_s
        self.run_s: float | None = None
        self.patience_s = 0.0  # for `run_s`, while that may yet come

    @property
    def request_id(self) -> str:
        return request_id(self.task.key.incarnation, self.task.key.task_id)

    @property
    def is_local(self) -> bool:
        return self.report is not None and self.report.placement is Placement.LOCAL

    @property
    def given_up(self) -> list[str]:
        return [name for name, _ in self.report.given_up] if self.report else []

    @property
    def refusal(self) -> str | None:
        """Why the controller gave it no place, if it gave none."""
        return MASK_REASONS.get(self.task.assignment.refusal) if self.task.assignment else None

    def _reported(self) -> Split:
        timing = (self.report and self.report.timing) or _NO_TIMING
        return Split(timing.deciding_s, timing.waiting_s, timing.transfer_s, timing.running_s)

    @property
    def delay_s(self) -> float | None:
        """The gateway's split begins before its delay does, with the request's upload."""
        return max(self.report.delay_s, self._reported().known_s) if self.report else None

    def split(self) -> Split:
        """Once the running time is known, whatever nobody has accounted for counts as waiting."""
        split, report = self._reported(), self.report
        if split.running_s is not None:
            return split
        run_s = self.run_s if report is None or report.run_s is None else report.run_s
        if run_s is None or report is None:
            return split._replace(running_s=run_s)
        left_s = max(report.delay_s - split.known_s, 0.0)
        run_s = min(run_s, left_s)  # a node may go on after its terminal has left
        return split._replace(waiting_s=(split.waiting_s or 0.0) + left_s - run_s, running_s=run_s)
