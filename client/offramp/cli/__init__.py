"""The `offramp` command. Each package adds its subcommands as entry points."""

import io
import sys
from importlib.metadata import entry_points
from typing import Annotated

import typer

from offramp.cli.flags import completed
from offramp.errors import OfframpError, UsageError
from offramp.installs import COMMAND_INSTALLS, description, needs_install


def _show_version(asked: bool) -> None:
    if asked:
        print(description())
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
    commands = entry_points(group="offramp.commands")
    absent = [name for name in COMMAND_INSTALLS if name not in commands.names]
    app = typer.Typer(
        callback=_root,
        epilog=f"Larger installs also have: {', '.join(absent)}." if absent else None,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    first = arguments[0] if arguments else ""
    try:
        if first in absent:
            raise needs_install(f"`{first}`", COMMAND_INSTALLS[first])
        if first != "--version":  # loading a command loads its libraries
            for command in commands.select(name=first) or commands:
                app.command(command.name)(completed(command.load()))
        app(arguments, prog_name="offramp")
    except OfframpError as error:
        print(f"offramp: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
