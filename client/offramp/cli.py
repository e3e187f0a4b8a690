"""The `offramp` command. Each package adds its subcommands as entry points."""

import io
import sys
from importlib.metadata import entry_points, version
from typing import Annotated

import typer

from offramp.errors import OfframpError, UsageError
from offramp.flags import completed


def _show_version(asked: bool) -> None:
    if asked:
        print(f"offramp {version('offramp')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Decide where each task runs, so that the most meet their deadlines."""


def main(arguments: list[str] | None = None) -> None:
    """Run a subcommand. A failure exits with 1, a wrong call with 2."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may not fit the locale's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    app = typer.Typer(
        callback=_root,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    commands = entry_points(group="offramp.commands")
    called = [command for command in commands if [command.name] == arguments[:1]]
    for command in called or commands:
        app.command(command.name)(completed(command.load()))
    try:
        app(arguments, prog_name="offramp")
    except OfframpError as error:
        print(f"offramp: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
