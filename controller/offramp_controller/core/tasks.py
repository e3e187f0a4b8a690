"""The tasks that the controller remembers, and the counting of their outcomes.

The rules that it keeps:

- A task is counted once. The first outcome stands, whoever reports it.
- A task that was decided here and has no outcome a grace period after its deadline is
  unreported, or refused if it was rejected. Its key is remembered that long.
- A report counts even for a task that was never seen here, and never counts twice.
"""

import heapq
from collections import OrderedDict
from dataclasses import dataclass, field

from offramp.v1.task_pb2 import TaskKey
from offramp.v1.terminal_pb2 import DecideResponse
from offramp_controller.core.nodes import Node
from offramp_controller.core.totals import UNREPORTED, Totals

Key = tuple[str, int, str]

_SENDERS = 65_536  # whose numbering is remembered; the longest unheard is forgotten first
_GAPS = 4096  # how far a sender's reports may overtake one another
_UNREPORTED_KEYS = 65_536  # kept, so that a very late report is not counted as well


def key_of(key: TaskKey) -> Key:
    return key.terminal, key.terminal_incarnation, key.task_id


@dataclass(slots=True, eq=False)
class Task:
    key: Key
    handle: int
    service: str
    deadline_s: float
    due_s: float
    asked: tuple[str, float, float] | None = None  # service, size and work, if it was asked here
    reply: bytes = b""  # a DecideResponse, which takes far less memory as bytes
    node: Node | None = None  # where it is booked
    left: tuple[Node, ...] = ()  # where its attempts have ended
    counted: bool = False
    measured: bool = False  # its run time has been learnt from
    rejected: bool = False  # unless its terminal reports otherwise, it was refused
    node_decides: bool = False  # its terminal will not report
    timed_on: Node | None = None  # the last node whose run time for it was learnt from
    unqueued: bool = False  # it was booked on a server with no agent that had a core free
    terminal_hz: float = 0.0  # its terminal's speed, if that was declared

    def response(self) -> DecideResponse:
        return DecideResponse.FromString(self.reply)


@dataclass(slots=True)
class _Numbering:
    floor: int = 0  # every report up to this one has been seen
    above: set[int] = field(default_factory=set)

    def is_new(self, sequence: int) -> bool:
        if sequence <= self.floor or sequence in self.above:
            return False
        self.above.add(sequence)
        if len(self.above) > _GAPS:
            self.floor = min(self.above) - 1
        while self.floor + 1 in self.above:
            self.floor += 1
            self.above.remove(self.floor)
        return True


class Tasks:
    def __init__(self, totals: Totals, grace_s: float) -> None:
        self.by_key: dict[Key, Task] = {}
        self._totals = totals
        self._grace_s = grace_s
        self._handles = 0
        self._to_forget: list[tuple[float, int, Task]] = []
        self._senders: OrderedDict[tuple[str, int], _Numbering] = OrderedDict()
        self._unreported: OrderedDict[Key, None] = OrderedDict()

    def remember(self, key: Key, service: str, deadline_s: float, now_s: float) -> Task:
        """The task with this key, which is added if it is new."""
        task = self.by_key.get(key)
        if task is None:
            self._handles += 1
            task = Task(key, self._handles, service, deadline_s, now_s + deadline_s)
            task.counted = key in self._unreported
            self.by_key[key] = task
            heapq.heappush(self._to_forget, (task.due_s + self._grace_s, task.handle, task))
        return task

    def is_new_report(self, sender: str, incarnation: int, sequence: int) -> bool:
        name = sender, incarnation
        if name not in self._senders:
            self._senders[name] = _Numbering()
            if len(self._senders) > _SENDERS:
                self._senders.popitem(last=False)
        self._senders.move_to_end(name)
        return self._senders[name].is_new(sequence)

    def count(self, task: Task, outcome: str) -> bool:
        """Count a task's outcome, unless it has one."""
        if task.counted:
            return False
        task.counted = True
        self._totals.outcomes[outcome, task.service] += 1
        self._totals.open_tasks -= task.asked is not None
        return True

    def forget_old(self, now_s: float) -> None:
        while self._to_forget and self._to_forget[0][0] < now_s:
            _, _, task = heapq.heappop(self._to_forget)
            if task.due_s + self._grace_s >= now_s:  # its deadline was learnt later
                heapq.heappush(self._to_forget, (task.due_s + self._grace_s, task.handle, task))
                continue
            del self.by_key[task.key]
            if task.asked is not None and self.count(
                task, "refused" if task.rejected else UNREPORTED
            ):
                self._unreported[task.key] = None
                if len(self._unreported) > _UNREPORTED_KEYS:
                    self._unreported.popitem(last=False)
