"""Where Offramp keeps files, and how it writes them."""

import os
import secrets
from pathlib import Path

from offramp.errors import OfframpError


def write_atomically(path: Path, content: bytes | str) -> None:
    """Leave `path` either as it was or with all of `content`."""
    draft = path.parent / f".{path.name}.{secrets.token_hex(4)}"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("xb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise OfframpError(f"cannot write {path}: {error.strerror}") from error


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise OfframpError(f"cannot read {path}: {error.strerror}") from error


def text_encoding(start: bytes) -> str:
    """The codec for a text file that starts so: UTF-16 if it is marked as such, else UTF-8."""
    return "utf-16" if start[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"


def cache_folder(*parts: str) -> Path | None:
    """A writable folder under OFFRAMP_CACHE_DIR or the user's cache; None if there is none."""
    try:
        root = os.environ.get("OFFRAMP_CACHE_DIR") or Path(
            os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "offramp"
        )
        folder = Path(root, *parts)
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return None
    return folder if os.access(folder, os.W_OK) else None
