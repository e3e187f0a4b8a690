"""A simulated task with all that really happens to it, and its row in an array of records."""

import math
from typing import Final

import numpy as np
from librt.vecs import vec
from mypy_extensions import i64, mypyc_attr
from numpy.lib.recfunctions import structured_to_unstructured

from offramp_controller.arrays import Array, record
from offramp_controller.core.enums import Outcome
from offramp_controller.core.events import TaskKey
from offramp_controller.core.queues.queue import Job
from offramp_sim.workload.tasks import WORKLOAD

UNDECIDED: Final = -99
FIRST_STEP: Final = 1 << 48  # the handles of pipelines' steps count from here

_FLOATS: Final = (
    "arrival_s size_bytes work_cycles real_cycles deadline_s priority decided_s share upload_s"
    " printed_wait_s run_s penalty end_s used_share device_j server_j uplink_bits_per_s"
    " price"
)
_INTS: Final = (
    "handle terminal service node window overruled violation ran_on outcome refusals route"
)
TASK_RECORD: Final = record(_FLOATS, _INTS)
_ALL_FLOATS: Final = record(f"{_FLOATS} {_INTS}")
_WIDTH: Final[i64] = TASK_RECORD.itemsize // 8
_WORKLOAD_WIDTH: Final[i64] = WORKLOAD.itemsize // 8


@mypyc_attr(acyclic=True)
class KeptOutput:
    """A step's output, on the agent that ran it. It is lost if that agent restarts."""

    def __init__(self, node: int, node_starts: int, size_bytes: float, on_terminal: bool) -> None:
        self.node = node
        self.node_starts = node_starts
        self.size_bytes = size_bytes
        self.on_terminal = on_terminal


@mypyc_attr(acyclic=True)
class StepLinks:
    """What a step of a pipeline has beyond a task."""

    def __init__(self, pipeline: int, index: int) -> None:
        self.pipeline = pipeline  # its handle
        self.index = index
        self.kept: list[KeptOutput] = []  # of its inputs
        self.output_stays = False  # on an agent


@mypyc_attr(acyclic=True)
class SimTask:
    """A task, a pipeline, or one of its steps. Made from one of the `workload_rows`."""

    def __init__(self, rows: vec[float], row: i64) -> None:
        at = row * _WORKLOAD_WIDTH
        self.arrival_s = rows[at]
        self.size_bytes = rows[at + 1]
        self.work_cycles = rows[at + 2]  # as its terminal would declare it
        self.real_cycles = rows[at + 3]
        self.deadline_s = rows[at + 4]
        self.priority = rows[at + 5]
        self.uplink_bits_per_s = rows[at + 6]  # to every node, on measured links
        self.output_bytes = rows[at + 7]
        self.handle = int(rows[at + 8])
        self.terminal = int(rows[at + 9])
        self.service = int(rows[at + 10])
        self.reported_service = self.service  # of a pipeline: that of its first step to be decided
        self.step: StepLinks | None = None
        self.due_s = self.arrival_s + self.deadline_s
        # As it arrives:
        self.key: TaskKey | None = None
        self.uplinks: vec[float] = vec[float]()
        self.in_range: list[int] | None = None  # the nodes that `uplinks` is for; unset: all
        self.local_allowed = False
        # As it is decided:
        self.node = UNDECIDED  # or LOCAL, or REJECT
        self.decided_s = 0.0
        self.share = 0.0
        self.node_priority = self.priority  # as the decision gives it
        self.window = 0
        self.fallbacks: vec[i64] = vec[i64]()  # the places that are left to try
        self.overruled = False
        self.violation = False
        self.upload_s = 0.0
        self.printed_wait_s = 0.0  # R11
        self.run_s = 0.0  # of its declared work, at full speed
        self.penalty = 0.0  # L, just after the decision (R20)
        # As it is tried:
        self.ran_on = UNDECIDED
        self.job: Job | None = None  # while it is in a queue
        self.given_up: tuple[tuple[str, Outcome], ...] = ()
        self.refusals = 0
        self.used_share = 0.0
        self.served_s = 0.0
        self.price = 0.0
        self.route = 0  # of a pipeline that has ended: a hash of its steps' places, never 0
        self.breaks_s = math.inf  # when its link to the node that has it does
        self.device_j = 0.0
        self.server_j = 0.0
        self.outcome = Outcome.UNSPECIFIED
        self.end_s = 0.0
        self.node_must_report = Outcome.UNSPECIFIED  # how it has ended there
        self.reported = False  # by its terminal

    def copy(self, handle: int) -> "SimTask":
        """As it arrived, but with no output."""
        amounts = [self.arrival_s, self.size_bytes, self.work_cycles, self.real_cycles]
        row = [*amounts, self.deadline_s, self.priority, 0.0, 0.0]
        row += [float(handle), float(self.terminal), float(self.service)]
        return SimTask(vec[float](row), 0)


def workload_rows(chunk: Array) -> vec[float]:
    """An array of WORKLOAD as one flat list of numbers, which compiled code reads quickly."""
    return vec[float](structured_to_unstructured(chunk, np.float64).ravel())


class RecordWriter:
    """Turns up to `capacity` tasks at a time into an array of TASK_RECORD."""

    def __init__(self, capacity: int) -> None:
        self._values = vec[float](np.empty(_WIDTH * capacity))
        self.count: i64 = 0

    def add(self, task: SimTask) -> None:
        out, at = self._values, _WIDTH * self.count
        out[at], out[at + 1], out[at + 2] = task.arrival_s, task.size_bytes, task.work_cycles
        out[at + 3], out[at + 4], out[at + 5] = task.real_cycles, task.deadline_s, task.priority
        out[at + 6], out[at + 7], out[at + 8] = task.decided_s, task.share, task.upload_s
        out[at + 9], out[at + 10], out[at + 11] = task.printed_wait_s, task.run_s, task.penalty
        out[at + 12], out[at + 13] = task.end_s, task.used_share
        out[at + 14], out[at + 15] = task.device_j, task.server_j
        out[at + 16], out[at + 17] = task.uplink_bits_per_s, task.price
        out[at + 18], out[at + 19], out[at + 20] = task.handle, task.terminal, task.service
        out[at + 21], out[at + 22], out[at + 23] = task.node, task.window, task.overruled
        out[at + 24], out[at + 25], out[at + 26] = task.violation, task.ran_on, task.outcome
        out[at + 27], out[at + 28] = task.refusals, task.route
        self.count += 1

    def take(self) -> Array:
        count, self.count = self.count, 0
        return np.asarray(self._values).view(_ALL_FLOATS)[:count].astype(TASK_RECORD)
