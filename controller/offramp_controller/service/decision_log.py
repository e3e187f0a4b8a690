"""The decision log: a line of JSON for each placed task, written by a thread of its own.

Decisions never wait for the disk. Lines that it cannot take in time are lost, and counted.
"""

import json
import logging
import math
import threading
import time
from collections.abc import Callable
from pathlib import Path
from queue import SimpleQueue

from offramp.errors import OfframpError
from offramp.words import PLACEMENTS
from offramp_controller.core.decision.context import Context
from offramp_controller.core.tasks.task import Task
from offramp_controller.service.log_file import LogFile

log = logging.getLogger("offramp")

FORMAT_VERSION = 1
WAITING_LINES = 32_768
_LINES_PER_WRITE = 32  # deciding threads get the interpreter back at each write
_GATHER_S = 0.02
_STOP_S = 5.0
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode

Entry = tuple[Task, float, float]  # with its arrival, and its work as declared or estimated


def _line(entry: Entry, origin_s: float) -> str:
    task, arrival_s, work_cycles = entry
    assignment = task.assignment
    assert assignment
    predicted_s = assignment.predicted_delay_s
    return _encode(
        {
            "version": FORMAT_VERSION,
            "time": round(origin_s + arrival_s, 6) if origin_s else arrival_s,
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
        self._shed = self._unwritten = 0  # one counter for each thread
        self._writer = threading.Thread(target=self._write_all, name="offramp-log", daemon=True)
        self._writer.start()

    @property
    def lost_lines(self) -> int:
        return self._shed + self._unwritten

    def add(self, context: Context) -> None:
        """The caller keeps calls from overlapping."""
        if self._waiting.qsize() < WAITING_LINES:
            self._waiting.put((context.task, context.arrival_s, context.work_cycles))
        else:
            self._shed += 1

    def _write_all(self) -> None:
        while True:
            entries = [self._waiting.get()]
            if entries[0] and self._waiting.qsize() < _LINES_PER_WRITE:
                time.sleep(_GATHER_S)
            while len(entries) < _LINES_PER_WRITE and not self._waiting.empty():
                entries.append(self._waiting.get())
            self._write([entry for entry in entries if entry])
            if None in entries:
                self._file.close()
                return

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
