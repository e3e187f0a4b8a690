"""`offramp token`."""

import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Annotated, get_args

import typer

from offramp import wire
from offramp.access.grants import FORMAT_VERSION, Grant, Role, entry_for, parse_grants
from offramp.errors import OfframpError, UsageError, suggest
from offramp.files import read_bytes, text_encoding, write_atomically
from offramp.output import note


def _write_secret(path: Path, token: str) -> None:
    try:
        with open(path, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(f"{token}\n")
    except OSError as error:
        raise OfframpError(f"cannot write {path}: {error.strerror}") from None


@contextmanager
def _write_lock(path: Path) -> Iterator[None]:
    """Lock the file's folder, since writing replaces the file. Without flock, do nothing."""
    with ExitStack() as stack:
        with suppress(ImportError, OSError):
            import fcntl

            folder = os.open(path.resolve().parent, os.O_RDONLY)
            stack.callback(os.close, folder)
            fcntl.flock(folder, fcntl.LOCK_EX)
        yield


def _with_entry(path: Path, secret: str, grant: Grant) -> bytes:
    old = read_bytes(path) if path.exists() else f"version = {FORMAT_VERSION}\n".encode()
    parse_grants(old, path)
    content = (old.decode(text_encoding(old)) + entry_for(secret, grant)).encode()
    parse_grants(content, path)
    return content


def token(
    out: Annotated[Path, typer.Argument(help="A new file for the token, readable only by you.")],
    role: Annotated[list[str], typer.Option(help="terminal, node or operator. Repeatable.")],
    access_file: Annotated[Path, typer.Option(help="Its hash is added here.")],
    name: Annotated[
        list[str] | None,
        typer.Option(help="A terminal or node that it speaks for, or PREFIX*. Repeatable."),
    ] = None,
) -> None:
    """Make a token, and list it in an access file."""
    for each in role:
        if each not in get_args(Role):
            raise UsageError(f"--role: unknown role {each!r}; {suggest(each, get_args(Role))}")
    if not name and set(role) != {"operator"}:
        raise UsageError("--name: say which terminals or nodes the token speaks for")
    for each in name or ():
        wire.check_name("--name", each)
        if "*" in each[:-1]:
            raise UsageError(f"--name: a * may stand only at the end, found {each!r}")
    if out.resolve() == access_file.resolve():
        raise UsageError("the token and the access file must be two files")
    secret = secrets.token_urlsafe(32)
    with _write_lock(access_file):
        content = _with_entry(access_file, secret, Grant(frozenset(role), tuple(name or ())))
        _write_secret(out, secret)
        try:
            write_atomically(access_file, content)
        except OfframpError:
            out.unlink()
            raise
    note(f"Wrote the token to {out}, and its hash to {access_file}.")
