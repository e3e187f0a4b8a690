"""Opens a file or a pipe, gzipped or not, and decodes it."""

import codecs
import gzip
import io
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, filterfalse, islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from offramp.errors import OfframpError

START_LINES = 50  # enough to allow for a title above the header

_CHUNK = 2**18
# A log has too few words to tell other code pages from Windows-1252, so --encoding names those.
_DETECTED = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
_NOT_READ = {
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it, or use gzip",
    b"\xfd7zXZ": "compressed with xz; unpack it, or use gzip",
    b"BZh9": "compressed with bzip2; unpack it, or use gzip",
}


def check_encoding(name: str) -> str:
    try:
        b"\0\0\0\0".decode(name, "replace")
    except (LookupError, ValueError):
        raise ValueError(
            f"expected an encoding, such as utf-8, cp1252 or shift_jis, found {name!r}"
        ) from None
    return name


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Its content, unpacked, which can be read more than once."""
    with ExitStack() as files:
        try:
            stream: Any = files.enter_context(path.open("rb"))
        except OSError as error:
            raise OfframpError(f"cannot read {path}: {error.strerror}") from None
        except ValueError as error:
            raise OfframpError(f"cannot read {str(path)!r}: {error}") from None
        if not stream.seekable():
            pipe, stream = stream, files.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(pipe, stream)
            stream.seek(0)
        if stream.peek(2)[:2] == b"\x1f\x8b":
            stream = files.enter_context(gzip.GzipFile(fileobj=stream, mode="rb"))
        try:
            for mark, kind in _NOT_READ.items():
                if stream.peek(8).startswith(mark):
                    raise OfframpError(f"{path} is {kind}")
            yield stream
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise OfframpError(f"{path} is a damaged or unfinished gzip file: {error}") from None
        except UnicodeError as error:
            raise OfframpError(f"cannot decode {path}: {error}") from None


def _encoding_of(stream: IO[bytes]) -> str:
    import chardet

    start = stream.read(_CHUNK)
    chunks = chain([start], iter(lambda: stream.read(_CHUNK), b""))
    sample = next(filterfalse(bytes.isascii, chunks), start)  # ASCII fits most encodings
    sample += stream.read(4)  # its only other character may be at its very end
    stream.seek(0)
    found = chardet.detect(sample, max_bytes=_CHUNK + 4, include_encodings=_DETECTED)
    return found["encoding"] or "utf-8"


class Copy(NamedTuple):
    path: Path
    lines: int
    line_bytes: int  # no line is longer
    has_quotes: bool


class Text:
    """`start` has the first lines, and `rest` the others. Whatever ended a line becomes "\\n"."""

    def __init__(self, stream: IO[bytes], encoding: str | None) -> None:
        self._encoding = encoding or _encoding_of(stream)
        self.rest = io.TextIOWrapper(stream, self._encoding, "replace")
        self.start = [line.lstrip("\ufeff") for line in islice(self.rest, START_LINES)]
        self._replaced = 0

    def copy(self, path: Path, skipped: int = 0, change: Callable[[str], str] = str) -> Copy:
        """Write it in UTF-8 without its first `skipped` lines. `change` is given whole lines."""
        lines, line_bytes, has_quotes = 0, 0, False
        with path.open("wb") as file:
            chunk = "".join(self.start[skipped:])
            while chunk := chunk + self.rest.read(_CHUNK) + self.rest.readline():
                self._replaced += chunk.count("\ufffd")
                content = change(chunk if chunk.endswith("\n") else chunk + "\n").encode()
                file.write(content)
                lines, line_bytes = lines + content.count(b"\n"), max(line_bytes, len(content))
                has_quotes, chunk = has_quotes or b'"' in content, ""
        return Copy(path, lines, line_bytes, has_quotes)

    @property
    def notes(self) -> list[str]:
        notes = []
        if not codecs.lookup(self._encoding).name.startswith(("utf-8", "ascii")):
            notes.append(f"Read as {self._encoding} text; --encoding names another encoding.")
        if self._replaced:
            notes.append(
                f"Characters that are not {self._encoding} became \ufffd: {self._replaced:,}. "
                "--encoding names another encoding."
            )
        return notes


@contextmanager
def open_text(path: Path) -> Iterator[Iterator[str]]:
    """Its lines, each with its ending."""
    with open_bytes(path) as stream:
        text = Text(stream, None)
        yield chain(text.start, text.rest)
