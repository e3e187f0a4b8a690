"""The state's folder and its files. The rules that it keeps:

- Only the daemon that holds the folder's lock writes to it.
- A file is replaced whole. One that cannot be used is set aside, and never overwritten.
"""

import errno
import itertools
import json
import logging
import sys
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, TypeVar

from pydantic import BaseModel

from offramp.errors import OfframpError
from offramp.files import read_bytes, text_encoding, write_atomically
from offramp.output import printable
from offramp_controller import toml_files

log = logging.getLogger("offramp")

M = TypeVar("M", bound=BaseModel)
Content = Mapping[str, Iterable[object]]  # a file's lists, by key

FORMAT_VERSION = 1
_MOST_BYTES = 256 * 2**20  # more than is written at the limits
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


class _DiskFull(OfframpError):
    pass


class _Newer(OfframpError):
    pass


def _try_lock(file: IO[bytes]) -> bool:
    """It ends with the process, however that ends."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True


def _parsed(model: type[M], path: Path) -> M:
    if not path.is_file() or path.stat().st_size > _MOST_BYTES:
        raise OfframpError(f"{path}: not a file of at most {_MOST_BYTES >> 20} MiB")
    content = read_bytes(path)
    try:
        data = json.loads(content.decode(text_encoding(content)))
    except (ValueError, RecursionError) as error:
        raise OfframpError(f"{path}: not valid JSON: {error}") from None
    version = data.pop("version", None) if isinstance(data, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise _Newer(f"{path}: version {version} needs a newer Offramp")
    if version != FORMAT_VERSION:
        raise OfframpError(f'{path}: expected an object with "version": {FORMAT_VERSION}')
    return toml_files.validate(model, data, str(path))


def _as_json(content: Content) -> str:
    """An item at a time, since one long call would keep the interpreter from other threads."""
    lists = [
        f'"{key}": [\n' + ",\n".join(json.dumps(item, ensure_ascii=False) for item in items) + "]"
        for key, items in content.items()
    ]
    return ",\n".join([f'{{"version": {FORMAT_VERSION}', *lists]) + "}\n"


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock_file: IO[bytes] | None = None
        self._not_ours: set[str] = set()  # files that could be neither read nor set aside
        with suppress(_DiskFull):  # each write tries again, and says so
            self._claim()

    def _claim(self) -> None:
        if self._lock_file is not None:
            return
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            with ExitStack() as stack:
                file = stack.enter_context((self.path / "lock").open("ab"))
                if not _try_lock(file):
                    raise OfframpError(
                        f"state_dir: another daemon is using {self.path}; give each its own"
                    )
                self._lock_file = file
                stack.pop_all()
        except OSError as error:
            kind = _DiskFull if error.errno in _DISK_FULL else OfframpError
            raise kind(f"state_dir: cannot use {self.path}: {error.strerror}") from None

    def read(self, name: str, model: type[M]) -> M | None:
        """None if there is none to use. It also removes what a killed writer left."""
        path = self.path / name
        for leftover in self.path.glob(f".{name}.????????") if self._lock_file else ():
            with suppress(OSError):
                leftover.unlink()
        try:
            return _parsed(model, path) if path.exists() else None
        except OfframpError as error:
            fate = self._set_aside(path, "newer" if isinstance(error, _Newer) else "damaged")
            problem = printable(str(error).partition("\n")[0])
            log.warning("%.400s. %s, and the daemon starts without it", problem, fate)
            return None

    def age_s(self, name: str) -> float:
        """Since a file was written. 0 if that is not known."""
        try:
            return max(time.time() - (self.path / name).stat().st_mtime, 0.0)
        except OSError:
            return 0.0

    def _set_aside(self, path: Path, why: str) -> str:
        names = (path.with_name(f"{path.name}.{why}-{number}") for number in itertools.count(1))
        free = next(name for name in names if not name.exists())
        try:
            path.rename(free)
        except OSError as error:
            self._not_ours.add(path.name)
            return f"It could not be set aside ({error.strerror})"
        return f"It is set aside as {free.name}"

    def write(self, name: str, content: Content) -> None:
        """Raises OfframpError."""
        self._claim()
        if name in self._not_ours and (self.path / name).exists():
            raise OfframpError(f"{self.path / name} could not be set aside; move it away")
        self._not_ours.discard(name)
        write_atomically(self.path / name, _as_json(content))

    def close(self) -> None:
        if self._lock_file is not None:
            self._lock_file.close()
