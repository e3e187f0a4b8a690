"""Rows of numbers that need not fit in memory."""

import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from offramp.errors import OfframpError
from offramp_controller.arrays import Array

IN_MEMORY_BYTES = 2**23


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

    def blocks(self, rows: int, stop: int | None = None) -> Iterator[Array]:
        stop = len(self) if stop is None else min(stop, len(self))
        for first in range(0, stop, rows):
            yield self.read(first, min(first + rows, stop))
