"""How Offramp reads and writes files."""

import os
import secrets
import stat
from contextlib import suppress
from pathlib import Path

from offramp.errors import OfframpError


def _inherit_access(temporary: Path, old: os.stat_result) -> None:
    if hasattr(os, "chown"):
        for owner in (old.st_uid, -1):  # only root may give a file away, but the group may stay
            with suppress(OSError):
                os.chown(temporary, owner, old.st_gid)
                break
    with suppress(OSError):  # some file systems have no modes
        temporary.chmod(stat.S_IMODE(old.st_mode))


def write_atomically(path: Path, content: bytes | str) -> None:
    """Write all of `content` or nothing. Symbolic links, the owner and the mode are kept."""
    try:
        real = Path(os.path.realpath(path))
        old = path.stat() if path.exists() else None
        if old and not stat.S_ISREG(old.st_mode):
            raise OfframpError(f"cannot write {path}: it is there already, and is not a file")
        real.parent.mkdir(parents=True, exist_ok=True)
        temporary = real.parent / f".{real.name}.{secrets.token_hex(4)}"
        try:
            with temporary.open("xb") as file:
                if old:
                    _inherit_access(temporary, old)
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(real)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise OfframpError(f"cannot write {path}: {error.strerror}") from error


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise OfframpError(f"cannot read {path}: {error.strerror}") from error


def text_encoding(start: bytes) -> str:
    """The codec for a file with these first bytes: UTF-16 after its byte order mark, else UTF-8."""
    return "utf-16" if start[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
