"""Writes a log's lines of JSON, by a thread of its own.

Decisions never wait for the disk. Lines that it cannot take in time are lost, and counted.
"""

import json
import logging
import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Generic, TypeVar

from offramp.errors import OfframpError
from offramp_controller.service.log_file import LogFile

log = logging.getLogger("offramp")

WAITING_LINES = 32_768
_LINES_PER_WRITE = 32  # deciding threads get the interpreter back at each write
_GATHER_S = 0.02
_LOOK_S = 0.1  # between looks at the entries that are not complete
_STOP_S = 5.0
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode

Entry = TypeVar("Entry")


def epoch_time(clock_s: float, origin_s: float) -> float:
    return round(origin_s + clock_s, 6) if origin_s else clock_s


class LogWriter(ABC, Generic[Entry]):
    """`origin_s` tells the time at which the controller's clock read 0."""

    title: str

    def __init__(self, path: Path, origin_s: Callable[[], float]) -> None:
        try:
            self._file = LogFile(path, prefix=b'{"version":')
        except OSError as error:
            raise OfframpError(f"cannot open the {self.title} {path}: {error.strerror}") from None
        self._name = f"the {self.title} {path}"
        self._origin_s = origin_s
        self._waiting: SimpleQueue[Entry | None] = SimpleQueue()
        self._incomplete: list[tuple[float, Entry]] = []  # each with the end of its patience
        self._shed = self._unwritten = 0  # one counter for each thread
        self._writer = threading.Thread(target=self._write_all, name="offramp-log", daemon=True)
        self._writer.start()

    @abstractmethod
    def line(self, entry: Entry, origin_s: float) -> dict[str, object]:
        """Its first key is `version`."""

    def patience_s(self, entry: Entry) -> float:
        """How long its line may wait for what the entry lacks. 0: it is complete."""
        return 0.0

    @property
    def lost_lines(self) -> int:
        return self._shed + self._unwritten

    def add(self, entry: Entry) -> None:
        """The caller keeps calls from overlapping."""
        if self._waiting.qsize() + len(self._incomplete) < WAITING_LINES:
            self._waiting.put(entry)
        else:
            self._shed += 1

    def _next_entries(self) -> list[Entry | None]:
        try:
            entries = [self._waiting.get(timeout=_LOOK_S if self._incomplete else None)]
        except Empty:
            return []
        if entries[0] and self._waiting.qsize() < _LINES_PER_WRITE:
            time.sleep(_GATHER_S)
        while len(entries) < _LINES_PER_WRITE and not self._waiting.empty():
            entries.append(self._waiting.get())
        return entries

    def _write_all(self) -> None:
        look_s = 0.0
        while True:
            entries, now_s = self._next_entries(), time.monotonic()
            ready = []
            for entry in filter(None, entries):
                if patience_s := self.patience_s(entry):
                    self._incomplete.append((now_s + patience_s, entry))
                else:
                    ready.append(entry)
            self._write(ready)
            if None in entries:
                self._write_completed(math.inf)
                self._file.close()
                return
            if self._incomplete and now_s >= look_s:
                look_s = now_s + _LOOK_S
                self._write_completed(now_s)

    def _write_completed(self, now_s: float) -> None:
        """Write the entries that are now complete, or no longer waited for."""
        ready, incomplete = [], []
        for until_s, entry in self._incomplete:
            if now_s < until_s and self.patience_s(entry):
                incomplete.append((until_s, entry))
            else:
                ready.append(entry)
        for first in range(0, len(ready), _LINES_PER_WRITE):
            self._write(ready[first : first + _LINES_PER_WRITE])
        self._incomplete = incomplete

    def _write(self, entries: list[Entry]) -> None:
        if not entries:
            return
        file, origin_s = self._file, self._origin_s()
        was_failing = file.error is not None
        lines = "".join([_encode(self.line(entry, origin_s)) + "\n" for entry in entries])
        self._unwritten += file.append(lines.encode())
        if file.error and not was_failing:
            log.warning("%s is losing lines: %s", self._name, file.error.strerror)
        elif was_failing and not file.error:
            log.info("%s takes lines again", self._name)

    def close(self) -> None:
        """Write the lines that wait, unless the disk has stalled."""
        self._waiting.put(None)
        self._writer.join(_STOP_S)
        if self._writer.is_alive():
            log.warning("%s has stalled; its last lines are lost", self._name)
