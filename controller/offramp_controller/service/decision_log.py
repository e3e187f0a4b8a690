"""The decision log: lines of JSON for each task's place and outcome, by a thread of its own.

Decisions never wait for the disk. Lines that it cannot take in time are lost, and counted.
"""

import json
import logging
import math
import threading
import time
from collections.abc import Callable
from pathlib import Path
from queue import Empty, SimpleQueue

from offramp.errors import OfframpError
from offramp.wire import request_id
from offramp.words import PLACEMENTS
from offramp_controller.core.tasks.task import Task
from offramp_controller.core.tasks.totals import OUTCOME_WORDS
from offramp_controller.service.ending import Ending
from offramp_controller.service.log_file import LogFile

log = logging.getLogger("offramp")

FORMAT_VERSION = 2
WAITING_LINES = 32_768
_LINES_PER_WRITE = 32  # deciding threads get the interpreter back at each write
_GATHER_S = 0.02
_LOOK_S = 0.1  # between looks at the endings that wait for a run time
_STOP_S = 5.0
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode

Decision = tuple[Task, float, float]  # with its arrival, and its work as declared or estimated
Entry = Decision | Ending


def _time(clock_s: float, origin_s: float) -> float:
    return round(origin_s + clock_s, 6) if origin_s else clock_s


def _rounded(span_s: float | None) -> float | None:
    return span_s and round(span_s, 6)


def _outcome_line(ending: Ending, origin_s: float) -> str:
    deciding_s, waiting_s, transfer_s, running_s = ending.split()
    return _encode(
        {
            "version": FORMAT_VERSION,
            "event": "outcome",
            "time": _time(ending.ended_s, origin_s),
            "request_id": ending.request_id,
            "terminal": ending.task.key.terminal,
            "outcome": OUTCOME_WORDS[ending.outcome],
            "node": ending.node or None,
            "given_up": ending.given_up,
            "refusal": ending.refusal,
            "is_step": ending.task.is_step,
            "delay_s": _rounded(ending.delay_s),
            "deciding_s": _rounded(deciding_s),
            "waiting_s": _rounded(waiting_s),
            "transfer_s": _rounded(transfer_s),
            "running_s": _rounded(running_s),
        }
    )


def _line(entry: Entry, origin_s: float) -> str:
    if isinstance(entry, Ending):
        return _outcome_line(entry, origin_s)
    task, arrival_s, work_cycles = entry
    assignment = task.assignment
    assert assignment
    predicted_s = assignment.predicted_delay_s
    return _encode(
        {
            "version": FORMAT_VERSION,
            "event": "decision",
            "time": _time(arrival_s, origin_s),
            "request_id": request_id(task.key.incarnation, task.key.task_id),
            "terminal": task.key.terminal,
            "task_id": task.key.task_id,
            "service": task.service,
            "size": task.size_bytes,
            "work": work_cycles,
            "deadline": task.deadline_s,
            "priority": assignment.priority,
            "node": assignment.node.name if assignment.node else None,
            "placement": PLACEMENTS[assignment.placement],
            "terminal_incarnation": str(task.key.incarnation),
            "work_declared": task.declared_cycles > 0.0,
            "cpu_share": assignment.cpu_share or None,
            "predicted_delay_s": predicted_s if 0.0 < predicted_s < math.inf else None,
            "fell_back": assignment.overruled,
            "policy_revision": assignment.policy_revision,
        }
    )


class DecisionLog:
    """`origin_s` tells the time at which the controller's clock read 0."""

    def __init__(self, path: Path, origin_s: Callable[[], float]) -> None:
        try:
            self._file = LogFile(path, prefix=b'{"version":')
        except OSError as error:
            raise OfframpError(f"cannot open the decision log {path}: {error.strerror}") from None
        self._origin_s = origin_s
        self._waiting: SimpleQueue[Entry | None] = SimpleQueue()
        self._untimed: list[tuple[float, Ending]] = []  # each with the end of its patience
        self._look_s = 0.0
        self._shed = self._unwritten = 0  # one counter for each thread
        self._writer = threading.Thread(target=self._write_all, name="offramp-log", daemon=True)
        self._writer.start()

    @property
    def lost_lines(self) -> int:
        return self._shed + self._unwritten

    def add(self, entry: Entry) -> None:
        """The caller keeps calls from overlapping."""
        if self._waiting.qsize() + len(self._untimed) < WAITING_LINES:
            self._waiting.put(entry)
        else:
            self._shed += 1

    def _next_entries(self) -> list[Entry | None]:
        try:
            entries = [self._waiting.get(timeout=_LOOK_S if self._untimed else None)]
        except Empty:
            return []
        if entries[0] and self._waiting.qsize() < _LINES_PER_WRITE:
            time.sleep(_GATHER_S)
        while len(entries) < _LINES_PER_WRITE and not self._waiting.empty():
            entries.append(self._waiting.get())
        return entries

    def _write_all(self) -> None:
        while True:
            entries, now_s = self._next_entries(), time.monotonic()
            ready: list[Entry] = []
            for entry in filter(None, entries):
                if isinstance(entry, Ending) and entry.patience_s and entry.run_s is None:
                    self._untimed.append((now_s + entry.patience_s, entry))
                else:
                    ready.append(entry)
            self._write(ready)
            if None in entries:
                self._write_timed(math.inf)
                self._file.close()
                return
            if self._untimed and now_s >= self._look_s:
                self._look_s = now_s + _LOOK_S
                self._write_timed(now_s)

    def _write_timed(self, now_s: float) -> None:
        """Write the endings whose run time has come, or is no longer waited for."""
        ready: list[Entry] = []
        untimed = []
        for until_s, ending in self._untimed:
            if ending.run_s is None and now_s < until_s:
                untimed.append((until_s, ending))
            else:
                ready.append(ending)
        for first in range(0, len(ready), _LINES_PER_WRITE):
            self._write(ready[first : first + _LINES_PER_WRITE])
        self._untimed = untimed

    def _write(self, entries: list[Entry]) -> None:
        if not entries:
            return
        file, origin_s = self._file, self._origin_s()
        was_failing = file.error is not None
        lines = "".join([_line(entry, origin_s) + "\n" for entry in entries])
        self._unwritten += file.append(lines.encode())
        if file.error and not was_failing:
            log.warning("the decision log %s is losing lines: %s", file.path, file.error.strerror)
        elif was_failing and not file.error:
            log.info("the decision log %s takes lines again", file.path)

    def close(self) -> None:
        """Write the lines that wait, unless the disk has stalled."""
        self._waiting.put(None)
        self._writer.join(_STOP_S)
        if self._writer.is_alive():
            log.warning("the decision log %s has stalled; its last lines are lost", self._file.path)
