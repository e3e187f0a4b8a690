"""`offramp init`."""

import os
import shlex
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import typer

from offramp.errors import OfframpError, UsageError
from offramp.files import write_atomically
from offramp.output import note, printable
from offramp_controller import toml_files
from offramp_controller.service.config import Config
from offramp_sim.commands.options import (
    Deadlines,
    DecimalMark,
    Encoding,
    Map,
    SkipBadRows,
    Spread,
    TraceFile,
    parse_deadlines,
    trace_keys,
)
from offramp_sim.run import TRACE_FLAGS
from offramp_sim.scaffold.derive import LIKELY_COLUMNS, DerivedScenario
from offramp_sim.scaffold.gateway import DerivedGateway, is_access_log
from offramp_sim.scaffold.likeness import excerpt, likeness
from offramp_sim.scaffold.log_profile import LogProfile
from offramp_sim.scaffold.templates import (
    EXAMPLE_SITE,
    config_text,
    gateway_config_text,
    scenario_text,
)
from offramp_sim.scenario.model import Scenario, load_scenario
from offramp_sim.scenario.tables import TraceFormat
from offramp_sim.traces.fields import parse_map
from offramp_sim.traces.request_log import RequestLog, open_log

_FILES = {"scenario": Path("scenario.toml"), "config": Path("offramp.toml")}
_GATEWAY_ALONE = (
    "`offramp init config --trace LOG --out FILE` writes the gateway's routes and nodes."
)


def _parsed(text: str, trace: Path | None) -> Scenario:
    return toml_files.validate(Scenario, tomllib.loads(text), f"the site in {trace}")


class LoggedSite(NamedTuple):
    log: RequestLog
    profile: LogProfile
    deadlines_s: Mapping[str, float]
    derived: DerivedScenario
    scenario: Scenario


@contextmanager
def logged_site(
    trace: Path, keys: Mapping[str, Any], given: Mapping[str, str], deadlines: Sequence[str]
) -> Iterator[LoggedSite]:
    """The site that a request log shows, with the log still open."""
    with open_log(trace, TraceFormat(**keys), given, LIKELY_COLUMNS) as log:
        log.check_duration()
        profile = LogProfile(log)
        deadlines_s = parse_deadlines(deadlines, profile.services)
        derived = DerivedScenario(log, profile, given, deadlines_s)
        scenario = _parsed(scenario_text(derived.site), trace)
        yield LoggedSite(log, profile, deadlines_s, derived, scenario)


def print_list(title: str, lines: Sequence[str]) -> None:
    if lines:
        print(title, *(f"- {printable(line)}" for line in lines), sep="\n")


def _write_gateway(out: Path, gateway: DerivedGateway) -> None:
    text = gateway_config_text(gateway.keys)
    toml_files.validate(Config, tomllib.loads(text), "the log's routes and nodes")
    write_atomically(out, text)
    print(printable(f"Wrote {out}: {gateway.summary}."))
    print_list("Before you serve it:", gateway.advice)


def init(
    kind: Annotated[
        Literal["scenario", "config"], typer.Argument(help="`config` is for the daemon.")
    ] = "scenario",
    out: Annotated[Path | None, typer.Option(help="[scenario.toml, or offramp.toml]")] = None,
    trace: TraceFile = None,
    map_: Map = None,
    decimal_mark: DecimalMark = None,
    encoding: Encoding = None,
    skip_bad_rows: SkipBadRows = False,
    spread: Spread = False,
    deadline: Deadlines = None,
    scenario: Annotated[
        str | None, typer.Option(metavar="NAME|FILE", help="For `config`: take this one's nodes.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
) -> None:
    """Write a commented scenario or configuration, derived from a request log if given one.

    An access log also gives the gateway's routes and nodes, in offramp.toml.
    """
    out = out or _FILES[kind]
    keys = trace_keys(decimal_mark, encoding, skip_bad_rows, spread)
    if trace is None and (map_ or deadline or keys):
        raise UsageError(f"--map, --deadline, {TRACE_FLAGS} need --trace")
    if scenario and (trace or kind != "config"):
        raise UsageError("--scenario goes with `init config`, in place of --trace")
    if out.exists():
        sources = [Path(source) for source in (trace, scenario) if source]
        if any(source.exists() and out.samefile(source) for source in sources):
            raise UsageError(f"--out {out} is the file to be read")
        if not force:
            raise OfframpError(f"{out} exists; give another --out, or --force to replace it")
    site, guesses, guessed, tasks, gateway = EXAMPLE_SITE, [], set(), None, None
    if trace:
        given = parse_map(map_ or [])
        with logged_site(trace, keys, given, deadline or []) as found:
            log, profile, deadlines_s, derived, parsed = found
            for line in log.notes:
                note(line)
            site, guesses, guessed = derived.site, derived.guesses, derived.guessed
            if is_access_log(log):
                gateway = DerivedGateway(log, profile, parsed, deadlines_s)
            if kind == "scenario":
                tasks = excerpt(log, parsed, given, deadlines_s)
    text = scenario_text(site, guessed)
    if gateway and kind == "config":
        _write_gateway(out, gateway)
    else:
        parsed = load_scenario(scenario) if scenario else _parsed(text, trace)
        write_atomically(out, text if kind == "scenario" else config_text(parsed, guessed))
        print(printable(f"Wrote {out}: {parsed.summary}."))
        print_list("Guessed, for you to check:", guesses)
    if tasks:
        print(likeness(parsed, tasks))
    if gateway and kind == "scenario":
        # --force speaks for the scenario alone, and this may be a running daemon's file.
        if os.path.lexists(beside := out.with_name(_FILES["config"].name)):
            print(printable(f"Left {beside} as it is. {_GATEWAY_ALONE}"))
        else:
            _write_gateway(beside, gateway)
    command = ["serve", "--config"] if kind == "config" else ["compare", "--scenario"]
    command.append(str(out))
    if trace and kind == "scenario":
        command += ["--trace", str(trace)]
        if profile.nodes:
            command += ["--policy", "recorded", "--policy", "lookahead", "--policy", "d3qn"]
    print(printable(f"Next: offramp {shlex.join(command)}"))
