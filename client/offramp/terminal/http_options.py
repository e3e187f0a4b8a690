"""The path and headers that a caller gives for a task's HTTP request, and the checks on them."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from offramp.errors import UsageError

_MAX_PATH_CHARACTERS = 8192
_MAX_HEADER_CHARACTERS = 65_536  # names and values together
_HEADER_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")
_HEADER_VALUE = re.compile(r"[\t -~]*")
_FRAMING = ("content-length", "expect", "te", "trailer", "transfer-encoding", "upgrade")


class HttpOptions(NamedTuple):
    path: str | None = None  # None: that of the node's address
    headers: tuple[tuple[str, str], ...] = ()
    query: str = ""  # is added to that of the path


NO_OPTIONS = HttpOptions()


def _check_path(path: object) -> None:
    if not isinstance(path, str) or not path.startswith("/"):
        problem = "expected text that starts with '/'"
    elif len(path) > _MAX_PATH_CHARACTERS:
        problem = f"expected at most {_MAX_PATH_CHARACTERS:,} characters"
    elif "#" in path or not path.isprintable():
        problem = "'#' and unprintable characters must be percent-encoded"
    else:
        return
    raise UsageError(f"path: {problem}, found {path!r:.60}")


def _check_header(name: object, value: object) -> None:
    """A value may be a secret, so no error repeats it."""
    if not isinstance(name, str) or not _HEADER_NAME.fullmatch(name):
        shown = name.partition(":")[0] + ":" * (":" in name) if isinstance(name, str) else name
        problem = "a name is text of letters, digits and !#$%&'*+-.^_`|~"
        raise UsageError(f"headers: {problem}, found {shown!r:.60}")
    if name.lower() in _FRAMING:
        problem = "leave it out, since the terminal decides how the body is sent"
    elif not isinstance(value, str):
        problem = f"expected text, found {type(value).__name__}"
    elif not _HEADER_VALUE.fullmatch(value):
        problem = "expected printable ASCII, with no line break"
    elif name.lower() == "connection" and value.lower() not in ("close", "keep-alive"):
        problem = "expected 'close' or 'keep-alive'"
    else:
        return
    raise UsageError(f"headers[{name!r:.60}]: {problem}")


def http_options(path: str | None, headers: Mapping[str, str] | None) -> HttpOptions:
    """Raises UsageError."""
    if path is not None:
        _check_path(path)
    if headers is None:
        return HttpOptions(path)
    if not isinstance(headers, Mapping):
        raise UsageError(f"headers: expected a mapping, found {type(headers).__name__}")
    names, characters = set(), 0
    for name, value in headers.items():
        _check_header(name, value)
        if name.lower() in names:
            raise UsageError(f"headers[{name!r:.60}]: it is given twice; join the values with ', '")
        names.add(name.lower())
        if (characters := characters + len(name) + len(value)) > _MAX_HEADER_CHARACTERS:
            raise UsageError(f"headers: the limit is {_MAX_HEADER_CHARACTERS:,} characters in all")
    return HttpOptions(path, tuple(headers.items()))
