"""The tasks that the controller remembers, and the counting of their outcomes.

The rules that it keeps:

- A task is counted once. The first outcome stands, whoever reports it.
- A task that was decided here and has no outcome a grace period after its deadline is
  unreported, or refused if it was rejected. Its key is remembered that long.
- A task with an outcome is forgotten a grace period later, however far off its deadline is.
- A report counts even for a task that was never seen here, and never counts twice.
"""

import heapq
from collections import OrderedDict, deque
from dataclasses import dataclass

from offramp.v1.task_pb2 import TaskKey
from offramp.v1.terminal_pb2 import DecideResponse
from offramp_controller.core import limits
from offramp_controller.core.nodes import Node
from offramp_controller.core.totals import UNREPORTED, Totals

Key = tuple[str, int, str]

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
    above: int = 0  # bit n: report floor + 1 + n has been seen

    def is_new(self, sequence: int) -> bool:
        if (excess := sequence - self.floor - limits.REPORT_SPREAD) > 0:
            self.floor += excess
            self.above >>= min(excess, limits.REPORT_SPREAD)
        bit = sequence - self.floor - 1
        if bit < 0 or self.above >> bit & 1:
            return False
        self.above |= 1 << bit
        unbroken = (self.above ^ (self.above + 1)).bit_length() - 1
        self.floor += unbroken
        self.above >>= unbroken
        return True


class Tasks:
    def __init__(self, totals: Totals, grace_s: float) -> None:
        self.by_key: dict[Key, Task] = {}
        self._totals = totals
        self._grace_s = grace_s
        self._handles = 0
        self._to_forget: list[tuple[float, int, Task]] = []
        self._ended_early: deque[tuple[float, Task]] = deque()  # with the time to forget each
        self._now_s = 0.0
        self._senders: OrderedDict[tuple[str, int], _Numbering] = OrderedDict()
        # Hashes of their keys, which take far less memory; and the same, oldest first.
        self._unreported: set[int] = set()
        self._unreported_order: deque[int] = deque()

    def remember(self, key: Key, service: str, deadline_s: float, now_s: float) -> Task:
        """The task with this key, which is added if it is new."""
        task = self.by_key.get(key)
        if task is None:
            self._handles += 1
            task = Task(key, self._handles, service, deadline_s, now_s + deadline_s)
            task.counted = hash(key) in self._unreported
            self.by_key[key] = task
            heapq.heappush(self._to_forget, (task.due_s + self._grace_s, task.handle, task))
        return task

    def is_new_report(self, sender: str, incarnation: int, sequence: int) -> bool:
        name = sender, incarnation
        if name not in self._senders:
            self._senders[name] = _Numbering()
            if len(self._senders) > limits.SENDERS:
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
        self.ended(task)
        return True

    def ended(self, task: Task) -> None:
        """Forget it in a grace period, unless it then awaits an outcome or is on a node again."""
        if self._now_s < task.due_s:
            self._ended_early.append((self._now_s + self._grace_s, task))

    def _is_remembered(self, task: Task) -> bool:
        return self.by_key.get(task.key) is task

    def _forget_ended(self, now_s: float) -> None:
        while self._ended_early and self._ended_early[0][0] < now_s:
            _, task = self._ended_early.popleft()
            over = task.counted or (task.asked is None and task.node is None)
            if over and self._is_remembered(task):
                del self.by_key[task.key]
        # The heap would hold on to them until their deadlines.
        if len(self._to_forget) > 2 * len(self.by_key):
            self._to_forget = [entry for entry in self._to_forget if self._is_remembered(entry[2])]
            heapq.heapify(self._to_forget)

    def forget_old(self, now_s: float) -> None:
        self._now_s = now_s
        if self._ended_early and self._ended_early[0][0] < now_s:
            self._forget_ended(now_s)
        while self._to_forget and self._to_forget[0][0] < now_s:
            _, _, task = heapq.heappop(self._to_forget)
            if not self._is_remembered(task):
                continue
            if task.due_s + self._grace_s >= now_s:  # its deadline was learnt later
                heapq.heappush(self._to_forget, (task.due_s + self._grace_s, task.handle, task))
                continue
            del self.by_key[task.key]
            if task.asked is not None and self.count(
                task, "refused" if task.rejected else UNREPORTED
            ):
                self._unreported.add(hashed := hash(task.key))
                self._unreported_order.append(hashed)
                if len(self._unreported_order) > _UNREPORTED_KEYS:
                    self._unreported.discard(self._unreported_order.popleft())
