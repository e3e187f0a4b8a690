"""Opens a text file, gzipped or not, in the encodings that spreadsheets save."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from offramp.errors import OfframpError
from offramp.files import text_encoding

_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or a zip archive; save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "a workbook; save it as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it, or use gzip",
    b"\xfd7zXZ": "compressed with xz; unpack it, or use gzip",
    b"BZh9": "compressed with bzip2; unpack it, or use gzip",
}


def _as_windows(error: Any) -> tuple[str, int]:
    """What is not UTF-8 is read as Windows-1252, which Excel's plain CSV is in."""
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("offramp-windows", _as_windows)


@contextmanager
def open_text(path: Path) -> Iterator[Iterator[str]]:
    """Its lines, each with its ending. A failure to read them becomes an OfframpError."""
    try:
        with path.open("rb") as raw:
            source: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            start = source.peek(8)
            for mark, kind in _NOT_TEXT.items():
                if start.startswith(mark):
                    raise OfframpError(f"{path} is {kind}")
            encoding = text_encoding(start)
            if encoding != "utf-16" and start[:4].count(0) == 2:
                raise OfframpError(f"{path} is UTF-16 with no byte order mark; save it as UTF-8")
            errors = "strict" if encoding == "utf-16" else "offramp-windows"
            with io.TextIOWrapper(source, encoding, errors, newline="") as text:
                yield text
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise OfframpError(f"{path} is a damaged or unfinished gzip file: {error}") from None
    except UnicodeError as error:
        raise OfframpError(f"{path} is not whole UTF-16 text: {error}") from None
    except OSError as error:
        raise OfframpError(f"cannot read {path}: {error.strerror}") from None
