"""Rows of numbers that need not fit in memory, and their sorting."""

import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from offramp.errors import OfframpError
from offramp_controller.arrays import Array

IN_MEMORY_BYTES = 2**23
SORTED_AT_ONCE = 2**17  # rows


class Spool:
    """Structured rows: in memory while they are few, then in a temporary file with no name.

    A pickle carries the rows, so it needs no shared disk.
    """

    def __init__(self, dtype: np.dtype[Any], blocks: Iterable[Array] = ()) -> None:
        self.dtype = dtype
        self._count = 0
        self._lock = threading.Lock()
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        for block in blocks:
            self.append(block)

    def __len__(self) -> int:
        return self._count

    def __reduce__(self) -> tuple[Any, ...]:
        return Spool, (self.dtype, [self.read(0, len(self))])

    def append(self, rows: Array) -> None:
        try:
            with self._lock:
                self._file.seek(self._count * self.dtype.itemsize)
                self._file.write(np.ascontiguousarray(rows).view(np.uint8).data)
                self._file.flush()
                self._count += len(rows)
        except OSError as error:
            raise OfframpError(
                f"cannot keep a long trace in {tempfile.gettempdir()}: {error.strerror}; "
                "TMPDIR names another folder"
            ) from None

    def read(self, start: int, stop: int) -> Array:
        size = self.dtype.itemsize
        with self._lock:
            self._file.seek(start * size)
            content = self._file.read(max(min(stop, self._count) - start, 0) * size)
        return np.frombuffer(content, self.dtype)

    def blocks(self, rows: int, start: int = 0, stop: int | None = None) -> Iterator[Array]:
        stop = len(self) if stop is None else min(stop, len(self))
        for first in range(start, stop, rows):
            yield self.read(first, min(first + rows, stop))


def _sorted(parts: list[Array]) -> Array:
    # As bytes, since numpy copies structured rows field by field.
    rows = np.concatenate([part.view(np.uint8) for part in parts]).view(parts[0].dtype)
    return np.take(rows, np.argsort(rows["key"], kind="stable"))


class Sorter:
    """An external merge sort of rows by their field `key`."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self._spool = Spool(dtype)
        self._runs: list[tuple[int, int]] = []  # sorted stretches of the spool
        self._waiting: list[Array] = []

    def __len__(self) -> int:
        return len(self._spool) + sum(map(len, self._waiting))

    def add(self, rows: Array) -> None:
        self._waiting.append(rows)
        if len(self) - len(self._spool) >= SORTED_AT_ONCE:
            self._end_run()

    def _end_run(self) -> None:
        if self._waiting:
            start, rows, self._waiting = len(self._spool), _sorted(self._waiting), []
            self._spool.append(rows)
            self._runs.append((start, len(self._spool)))

    def blocks(self) -> Iterator[Array]:
        """All the rows, in order."""
        self._end_run()
        size = max(SORTED_AT_ONCE // max(len(self._runs), 1), 16)
        sources = [self._spool.blocks(size, *run) for run in self._runs]
        heads = [(next(source), source) for source in sources]
        while heads:
            # No unread row sorts before the smallest last key among the blocks in memory.
            limit = np.sort([head["key"][-1] for head, _ in heads])[0]
            taken, later = [], []
            for head, source in heads:
                count = np.searchsorted(head["key"], limit, "right")
                taken.append(head[:count])
                rest = head[count:]
                if len(rest) <= size // 2 and (more := next(source, None)) is not None:
                    rest = np.concatenate([rest, more])
                if len(rest):
                    later.append((rest, source))
            heads = later
            yield _sorted(taken)
