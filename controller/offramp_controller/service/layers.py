"""Merges the daemon's settings. Flags override variables, then the file, then the scenario."""

import difflib
import os
import tomllib
from collections.abc import Mapping, Sequence
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from offramp.cli.flags import variable
from offramp.errors import OfframpError, UsageError
from offramp.output import note
from offramp_controller import toml_files
from offramp_controller.service.config import Config, http_origin, load_config

# OFFRAMP_NODES is the simulator's --nodes, and OFFRAMP_VERSION often names an image.
_KEYS = {variable(key): key for key in Config.model_fields if key not in ("nodes", "version")}
_TABLES = ("weights", "priority", "shares", "budget", "routes")


def _value(name: str, text: str) -> Any:
    if _KEYS[name] not in _TABLES:
        return text
    try:
        return tomllib.loads(f"table = {text}")["table"]
    except tomllib.TOMLDecodeError:
        raise UsageError(f"{name}: expected a TOML table in braces, found {text!r}") from None


def _validated(values: Mapping[str, Any], source: str) -> Config:
    try:
        return toml_files.validate(Config, values, source)
    except OfframpError as error:
        raise UsageError(str(error)) from None


def set_variables() -> dict[str, str]:
    """The OFFRAMP_* variables that are set, with their values. An empty one counts as unset."""
    return {name: text for name in _KEYS if (text := os.environ.get(name))}


def _warn_of_typos() -> None:
    """Other programs have OFFRAMP_* variables too, so an unknown one is no error."""
    known = [*map(str.upper, _KEYS.values()), "CONFIG", "SCENARIO"]
    for name in os.environ:
        if name.startswith("OFFRAMP_") and (key := name.removeprefix("OFFRAMP_")) not in known:
            for nearest in difflib.get_close_matches(key, known, n=1, cutoff=0.8):
                note(f"{name} is not a setting; did you mean OFFRAMP_{nearest}?")


def _server(text: str) -> dict[str, str]:
    """The node that `--server [NAME=]URL` stands for."""
    name, _, address = text.partition("=") if "=" in text.partition("://")[0] else ("", "", text)
    if "@" in address:
        raise UsageError("--server: a password belongs in a node's credentials_file, not its URL")
    if (origin := http_origin(address)) is None:
        raise UsageError(f"--server: expected [NAME=]http(s)://HOST:PORT, found {text!r}")
    return {"name": name or origin.partition("://")[2], "address": address}


def layered(
    scenario: str | None, path: Path | None, flags: Mapping[str, Any], servers: Sequence[str] = ()
) -> Config:
    """`flags` are by key, with None for one that was not given. `servers` add to the nodes."""
    values: dict[str, Any] = {}
    if scenario:
        read_site = entry_points(group="offramp.sites")["scenario"].load()
        values |= read_site(scenario).model_dump(exclude_unset=True)
    if path:
        values |= load_config(path).model_dump(exclude_unset=True)
    if servers:
        values["nodes"] = [*values.get("nodes", ()), *map(_server, servers)]
    given = {key: value for key, value in flags.items() if value is not None}
    _warn_of_typos()
    for name, text in set_variables().items():
        if (key := _KEYS[name]) not in given:
            values[key] = _value(name, text)
            _validated({key: values[key]}, name)
    return _validated(values | given, "serve")
