"""The access file, which says what each token may do. It holds hashes, never tokens.

No error quotes a value from the file, in case a token was pasted there by mistake.
"""

import hashlib
import json
import logging
import re
import time
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from offramp.errors import AccessDenied, OfframpError
from offramp.files import read_bytes, text_encoding

log = logging.getLogger("offramp")

Role = Literal["terminal", "node", "operator"]

FORMAT_VERSION = 1
_REREAD_S = 1.0


@dataclass(frozen=True)
class Grant:
    """A token's roles, and the terminals and nodes it may act as. A final `*` is a wildcard."""

    roles: frozenset[str]
    names: tuple[str, ...]

    def check_name(self, field: str, name: str) -> None:
        for own in self.names:
            if name == own or (own.endswith("*") and name.startswith(own[:-1])):
                return
        raise AccessDenied(f"{field}: this token does not speak for {name!r:.130}")


def digest(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def entry_for(token: str, grant: Grant) -> str:
    """The lines of an access file that admit a token."""
    roles, names = (json.dumps(sorted(v), ensure_ascii=False) for v in (grant.roles, grant.names))
    return f'\n[[tokens]]\nroles = {roles}\nnames = {names}\nsha256 = "{digest(token)}"\n'


def _is_string_list(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(word, str) and word for word in value)


def _grant(entry: Any, where: str) -> Grant:
    if not isinstance(entry, dict) or set(entry) - {"roles", "names", "sha256"}:
        raise OfframpError(f"{where}: expected only the keys roles, names and sha256")
    roles, names, hashed = entry.get("roles"), entry.get("names", []), entry.get("sha256")
    if not (roles and _is_string_list(roles) and set(roles) <= set(get_args(Role))):
        raise OfframpError(f"{where}.roles: expected a list of terminal, node or operator")
    if not _is_string_list(names) or (not names and set(roles) != {"operator"}):
        raise OfframpError(f"{where}.names: expected a list of the names that it speaks for")
    if not (isinstance(hashed, str) and re.fullmatch("[0-9a-f]{64}", hashed)):
        raise OfframpError(f"{where}.sha256: expected the token's hash, as 64 hex digits")
    return Grant(frozenset(roles), tuple(names))


def parse_grants(content: bytes, path: Path) -> dict[str, Grant]:
    """The grants in an access file, by the hash of their tokens."""
    try:
        data = tomllib.loads(content.decode(text_encoding(content)))
    except UnicodeError:
        raise OfframpError(f"{path}: not UTF-8 text") from None
    except tomllib.TOMLDecodeError as error:
        raise OfframpError(f"{path}: not valid TOML ({str(error).rpartition('(')[2]}") from None
    entries = data.pop("tokens", [])
    if data != {"version": FORMAT_VERSION} or not isinstance(entries, list):
        raise OfframpError(f"{path}: expected `version = {FORMAT_VERSION}`, then only [[tokens]]")
    grants: dict[str, Grant] = {}
    for index, entry in enumerate(entries):
        grant = _grant(entry, f"{path}: tokens[{index}]")
        if grants.setdefault(entry["sha256"], grant) is not grant:
            raise OfframpError(f"{path}: tokens[{index}] repeats an earlier token")
    return grants


class AccessFile:
    """Picks up changes within a second. While the file is invalid, its last valid grants apply."""

    def __init__(self, path: Path, clock: Callable[[], float] = time.monotonic) -> None:
        self._path, self._clock = path, clock
        self._content = read_bytes(path)
        self._grants = parse_grants(self._content, path)
        self._read_s, self._problem = clock(), ""

    def adopt(self, new: "AccessFile") -> bool:
        """Follow the other's file from now on. Returns whether its grants differ."""
        differs = new._grants != self._grants
        self._path, self._content, self._grants = new._path, new._content, new._grants
        return differs

    def _reread(self) -> None:
        try:
            if (content := read_bytes(self._path)) != self._content:
                self._grants, self._content = parse_grants(content, self._path), content
                log.info("the access file now lists %d tokens", len(self._grants))
            self._problem = ""
        except OfframpError as error:
            if str(error) != self._problem:
                log.error("the earlier tokens stay in force: %s", error)
            self._problem = str(error)

    def grant_of(self, authorization: str) -> Grant | None:
        """The grant of the token in an `authorization` header; None if it has none."""
        if (now_s := self._clock()) >= self._read_s + _REREAD_S:
            self._read_s = now_s
            self._reread()
        scheme, _, token = authorization.partition(" ")
        return self._grants.get(digest(token)) if scheme.lower() == "bearer" else None
