"""`offramp token`."""

import os
import secrets
from pathlib import Path
from typing import Annotated, get_args

import typer

from offramp import wire
from offramp.access.grants import FORMAT_VERSION, Grant, Role, entry_for, parse_grants
from offramp.errors import OfframpError, UsageError, suggest
from offramp.files import read_bytes, write_atomically
from offramp.output import note


def _write_secret(path: Path, token: str) -> None:
    try:
        with open(path, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(f"{token}\n")
    except OSError as error:
        raise OfframpError(f"cannot write {path}: {error.strerror}") from None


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
    if out.resolve() == access_file.resolve():
        raise UsageError("the token and the access file must be two files")
    content = f"version = {FORMAT_VERSION}\n".encode()
    if access_file.exists():
        content = read_bytes(access_file)
    secret = secrets.token_urlsafe(32)
    content += entry_for(secret, Grant(frozenset(role), tuple(name or ()))).encode()
    parse_grants(content, access_file)
    _write_secret(out, secret)
    try:
        write_atomically(access_file, content)
    except OfframpError:
        out.unlink()
        raise
    note(f"Wrote the token to {out}, and its hash to {access_file}.")
