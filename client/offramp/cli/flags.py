"""The flags that several commands share, and the units and OFFRAMP_* variables of all flags."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, get_args

import typer
from typer.models import OptionInfo

from offramp import units

Command = Callable[..., None]

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
Target = Annotated[str, typer.Option(metavar="HOST:PORT", help="The daemon's address.")]
TlsCa = Annotated[
    Path | None,
    typer.Option(envvar="OFFRAMP_TLS_CA", help="Use TLS, and trust this authority (PEM)."),
]
TokenFile = Annotated[
    Path | None,
    typer.Option(envvar="OFFRAMP_TOKEN_FILE", help="Use TLS, and send the token in this file."),
]
TlsCert = Annotated[Path | None, typer.Option(help="Serve TLS with this certificate (PEM).")]
TlsKey = Annotated[Path | None, typer.Option(help="The certificate's private key (PEM).")]
AccessPath = Annotated[
    Path | None, typer.Option(help="Let in only the tokens listed here. It needs TLS.")
]
Insecure = Annotated[
    bool, typer.Option("--insecure", help="Listen beyond loopback without TLS and tokens.")
]

# A number whose flag shows one of these placeholders may come with a unit.
_DIMENSIONS = {
    "SECONDS": units.TIME,
    "BYTES": units.SIZE,
    "CYCLES": units.WORK,
    "HZ": units.SPEED,
    "TASKS/S": units.RATE,
    "PRICE/S": units.RATE,
    "BITS/S": units.BIT_RATE,
}


def variable(key: str) -> str:
    return f"OFFRAMP_{key.strip('_').upper()}"


def with_parameters(command: Command, parameters: Iterable[inspect.Parameter]) -> Command:
    """`command` with these parameters as its signature, from which typer makes its flags."""
    listed = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]

    @functools.wraps(command)
    def call(**flags: Any) -> None:
        command(**flags)

    call.__dict__["__signature__"] = inspect.Signature(listed)
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in listed}
    return call


def _with_options(command: Command, change: Callable[[str, OptionInfo], None]) -> Command:
    """Let `change` alter a copy of each option, since commands share them."""

    def changed(parameter: inspect.Parameter) -> inspect.Parameter:
        match get_args(parameter.annotation):
            case (kind, OptionInfo() as shared):
                change(parameter.name, option := copy.copy(shared))
                return parameter.replace(annotation=Annotated[kind, option])
        return parameter

    return with_parameters(command, map(changed, inspect.signature(command).parameters.values()))


def takes_variables(**keys: str) -> Callable[[Command], Command]:
    """Let OFFRAMP_NAME set each flag. `keys` gives NAME where it is not the flag's own name."""

    def name_variable(name: str, option: OptionInfo) -> None:
        option.envvar = option.envvar or variable(keys.get(name, name))

    return lambda command: _with_options(command, name_variable)


def parse_quantity(text: str | float, wanted: units.Dimension) -> float:
    try:
        return units.quantity(str(text), wanted)
    except ValueError as error:
        raise typer.BadParameter(f"{error}; found {text!r}") from None


def completed(command: Command) -> Command:
    """`command` with units on its quantities, and OFFRAMP_TARGET for its --target."""

    def complete(name: str, option: OptionInfo) -> None:
        if wanted := _DIMENSIONS.get(option.metavar or ""):
            option.parser = lambda text: parse_quantity(text, wanted)
        if name == "target":
            option.envvar = variable(name)

    return _with_options(command, complete)
