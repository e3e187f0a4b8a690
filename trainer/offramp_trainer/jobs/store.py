"""The cache of jobs' results: a file for each, which is used only if its checksum matches."""

import hashlib
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from offramp.files import write_atomically

_FORMAT = "offramp-result 1"
_ABANDONED_AFTER_S = 3600  # a newer temporary file may be in use by another run


def _header(digest: str, result: bytes) -> bytes:
    return f"{_FORMAT} {digest} {hashlib.sha256(result).hexdigest()}\n".encode()


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def _path(self, digest: str) -> Path:
        return self.folder / f"{digest}.result"

    def prepare(self) -> None:
        """Fail before any work is done if the folder cannot be written."""
        write_atomically(self.folder / ".gitignore", "*\n")

    def read(self, digest: str) -> bytes | None:
        """None: it is absent, damaged or in another format."""
        try:
            with self._path(digest).open("rb") as file:
                header, result = file.readline(), file.read()
        except OSError:
            return None
        return result if header == _header(digest, result) else None

    def write(self, digest: str, result: bytes) -> None:
        write_atomically(self._path(digest), _header(digest, result) + result)

    def delete(self, digest: str) -> None:
        with suppress(OSError):
            self._path(digest).unlink()

    def clean_up(self, digests: Iterable[str]) -> None:
        """Delete these results, and the temporary files of writers that were killed."""
        for digest in digests:
            self.delete(digest)
        for temporary in self.folder.glob(".*.result.*"):
            with suppress(OSError):
                if time.time() - temporary.stat().st_mtime > _ABANDONED_AFTER_S:
                    temporary.unlink()
