"""Callers that wait for a task to leave a scheduling window or the waiting room."""

from collections import defaultdict
from collections.abc import Callable

from offramp.v1.terminal_pb2 import DecideResponse
from offramp_controller.core.decision.result import Assignment
from offramp_controller.core.events import TaskKey
from offramp_controller.service import encoding
from offramp_controller.service.overload import Expired

Deferred = DecideResponse | Exception  # a reply that has been filled in, or why it never will be
Deliver = Callable[[Deferred], None]  # it runs under the daemon's lock, so it must not block


class Waiters:
    """Use it under the daemon's lock. A task may have several, since a caller may retry."""

    def __init__(self) -> None:
        self._calls: dict[TaskKey, list[tuple[DecideResponse, Deliver]]] = defaultdict(list)
        self._in_process: dict[TaskKey, Callable[[Assignment], None]] = {}

    def add_call(self, key: TaskKey, response: DecideResponse, deliver: Deliver) -> None:
        self._calls[key].append((response, deliver))

    def add_in_process(self, key: TaskKey, deliver: Callable[[Assignment], None]) -> None:
        self._in_process[key] = deliver

    def dismiss(self, key: TaskKey, deliver: Deliver) -> bool:
        """End a call's wait for a task. True: it was the last call that waited for it."""
        calls = self._calls.pop(key, [])
        for response, each in calls:
            if each == deliver:
                deliver(Expired("the caller stopped waiting"))
            else:
                self._calls[key].append((response, each))
        return bool(calls) and key not in self._calls

    def answer(self, assignment: Assignment, epoch: str) -> None:
        for response, deliver in self._calls.pop(assignment.key, ()):
            encoding.write_assignment(response, assignment, epoch)
            deliver(response)
        if (tell := self._in_process.pop(assignment.key, None)) is not None:
            tell(assignment)

    def fail(self) -> None:
        """After an internal error. Callers in this process wait only until their deadlines."""
        self._in_process.clear()
        while self._calls:
            for _, deliver in self._calls.popitem()[1]:
                deliver(RuntimeError("the controller failed to release the task"))
