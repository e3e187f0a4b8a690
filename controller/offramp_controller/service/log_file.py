"""Appends whole lines to a file, and survives its rotation, a crash or a full disk."""

import os
import stat
from contextlib import suppress
from pathlib import Path

_LONGEST_LINE_BYTES = 65_536


class LogFile:
    """Every line starts with `prefix`, which tells our partial line from another program's text."""

    def __init__(self, path: Path, prefix: bytes) -> None:
        self.path = path
        self.error: OSError | None = None  # of the last append
        self._prefix = prefix
        self._descriptor: int | None = None
        self._open()

    def _open(self) -> int:
        descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o640)
        try:
            self._repair_last_line(descriptor)
        except OSError:
            os.close(descriptor)
            raise
        self._descriptor = descriptor
        return descriptor

    def _repair_last_line(self, descriptor: int) -> None:
        """Remove our own partial last line. Other text with no final newline gets one."""
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode) or not status.st_size:
            return
        with self.path.open("rb") as file:
            file.seek(max(status.st_size - _LONGEST_LINE_BYTES, 0))
            partial = file.read().rpartition(b"\n")[2]
        if not partial:
            return
        if self._prefix.startswith(partial.rstrip(b"\0")[: len(self._prefix)]):
            with suppress(PermissionError):  # an append-only file
                os.ftruncate(descriptor, status.st_size - len(partial))
                return
        os.write(descriptor, b"\n")

    def _current(self) -> int:
        """The descriptor of the file now at `path`, which is reopened after a rotation."""
        with suppress(FileNotFoundError):
            if self._descriptor is not None and os.path.samestat(
                os.fstat(self._descriptor), self.path.stat()
            ):
                return self._descriptor
        self.close()
        return self._open()

    def append(self, lines: bytes) -> int:
        """Returns how many of the lines could not be written."""
        written, self.error = 0, None
        try:
            descriptor = self._current()
            while written < len(lines):
                written += os.write(descriptor, lines[written:])
        except OSError as error:
            self.error = error
            if written:
                with suppress(OSError):
                    self._repair_last_line(descriptor)
            self.close()
        return lines.count(b"\n", written)

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with suppress(OSError):
                os.close(descriptor)
