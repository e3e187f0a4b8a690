"""The flags that every simulating command shares."""

import functools
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from offramp import units
from offramp.errors import OfframpError, UsageError, suggest
from offramp.flags import takes_variables, with_parameters
from offramp.output import note
from offramp_controller.settings import PlacementName
from offramp_sim.run import Run
from offramp_sim.scenario import variations
from offramp_sim.scenario.model import BUILT_IN, load_scenario
from offramp_sim.seeds import USER_SEEDS
from offramp_sim.traces.fields import FIELDS, parse_map
from offramp_sim.traces.tasks import find_name, traced_speeds_hz
from offramp_sim.traces.trace import read_trace

POLICY_HELP = "A rule, a shipped bundle, a bundle's path or MODULE:OBJECT."

Seed = Annotated[
    int, typer.Option(min=0, max=USER_SEEDS[-1], help="One seed gives one result.", metavar="N")
]
TraceFile = Annotated[
    Path | None, typer.Option(help="A request log: CSV, TSV or JSON Lines, gzipped or not.")
]
Map = Annotated[
    list[str] | None,
    typer.Option("--map", metavar="FIELD=COLUMN[:UNIT]", help=f"Fields: {', '.join(FIELDS)}."),
]
DecimalMark = Annotated[
    Literal["point", "comma"] | None, typer.Option(help="Of the trace. [as the file shows]")
]
Deadlines = Annotated[
    list[str] | None,
    typer.Option(metavar="[SERVICE=]TIME", help="The deadline of one service, or of the rest."),
]


def parse_deadlines(pairs: Sequence[str], services: Sequence[str]) -> dict[str, float]:
    """By service, from `[SERVICE=]TIME` arguments."""
    deadlines_s: dict[str, float] = {}
    for pair in sorted(pairs, key=lambda pair: "=" in pair):
        name, _, text = (part.strip() for part in pair.rpartition("="))
        index = find_name(name, services)
        try:
            if name and index is None:
                raise ValueError(f"unknown service; {suggest(name, services)}")
            if not 0 < (deadline_s := units.quantity(text, units.TIME)) <= 1e9:
                raise ValueError("expected a time above 0")
        except ValueError as error:
            raise UsageError(f"--deadline {pair!r}: {error}") from None
        deadlines_s |= dict.fromkeys(services if index is None else [services[index]], deadline_s)
    return deadlines_s


def build_run(
    scenario: Annotated[
        str, typer.Option(metavar="NAME|FILE", help=f"A TOML file, or {', '.join(BUILT_IN)}.")
    ] = "reference",
    seed: Seed = 0,
    rate: Annotated[
        float | None, typer.Option(metavar="TASKS/S", help="From all terminals together.")
    ] = None,
    duration: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Of the arrivals.")
    ] = None,
    nodes: Annotated[
        int | None, typer.Option(min=1, max=8192, help="Repeat the nodes up to this number.")
    ] = None,
    add_node: Annotated[
        list[str] | None, typer.Option(metavar="NODE", help="Add a copy of this node.")
    ] = None,
    terminals: Annotated[int | None, typer.Option(min=1, help="The number of terminals.")] = None,
    eligibility: Annotated[
        float | None, typer.Option(help="Draw each service onto this fraction of the nodes.")
    ] = None,
    work_error: Annotated[
        float | None, typer.Option(help="σ of log(real work / declared work).")
    ] = None,
    deadline: Deadlines = None,
    lag: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="What each decision takes.")
    ] = None,
    slowdown: Annotated[
        float | None, typer.Option(min=1e-6, max=1e6, help="Make every time this much longer.")
    ] = None,
    placement: Annotated[
        PlacementName, typer.Option(help="`softmax` leaves every edge choice to the scheduler.")
    ] = "policy",
    uplink: Annotated[
        list[Path] | None, typer.Option(help="Uplink rates from this file in Mahimahi's format.")
    ] = None,
    uplink_mean: Annotated[
        float | None, typer.Option(metavar="BITS/S", help="Scale measured uplinks to this mean.")
    ] = None,
    trace: TraceFile = None,
    map_: Map = None,
    decimal_mark: DecimalMark = None,
    fit: Annotated[
        bool, typer.Option("--fit", help="Scale the trace's means to the scenario's.")
    ] = False,
) -> Run:
    if trace is None and (map_ or fit or decimal_mark):
        raise UsageError("--map, --decimal-mark and --fit need --trace")
    if trace and duration is not None:
        raise UsageError("a trace runs to its end, so --duration does not go with --trace")
    if trace and not fit and (rate is not None or slowdown is not None):
        raise UsageError("--rate and --slowdown change a trace only with --fit")
    site = load_scenario(scenario)
    if trace:  # its run times were measured on the nodes as they are before any change
        marks = {"decimal_mark": decimal_mark or site.trace.decimal_mark}
        site = variations.changed(site, trace={"speeds_hz": traced_speeds_hz(site)} | marks)
    deadlines_s = parse_deadlines(deadline or [], [service.name for service in site.services])
    measured = {"model": "measured", "files": [file.absolute() for file in uplink or ()]}
    changes: dict[str, tuple[Any, Callable[[Any], Any]]] = {
        "--nodes": (nodes, lambda n: variations.with_nodes(site, n)),
        "--add-node": (add_node or None, lambda names: variations.with_copies(site, names)),
        "--terminals": (terminals, lambda n: variations.with_terminals(site, n)),
        "--rate": (rate, lambda x: variations.changed(site, arrivals={"rate_per_s": x})),
        "--duration": (duration, lambda x: variations.changed(site, duration_s=x)),
        "--eligibility": (eligibility, lambda x: variations.changed(site, eligibility=x)),
        "--work-error": (work_error, lambda x: variations.changed(site, tasks={"work_error": x})),
        "--deadline": (deadlines_s or None, lambda x: variations.with_deadlines(site, x)),
        "--uplink": (uplink or None, lambda _: variations.changed(site, links=measured)),
        "--uplink-mean": (
            uplink_mean,
            lambda x: variations.changed(site, links={"mean_bits_per_s": x}),
        ),
        "--lag": (lag, lambda x: variations.changed(site, control={"decision_lag_s": x})),
        "--slowdown": (slowdown, lambda x: variations.slowed(site, x)),
    }
    for flag, (value, change) in changes.items():
        try:
            site = site if value is None else change(value)
        except OfframpError as error:
            raise UsageError(f"{flag}: {error}") from None
    arrivals = read_trace(trace, site, parse_map(map_ or []), fit, deadlines_s) if trace else None
    if arrivals and "uplink" in arrivals.fields and site.links.files:
        raise UsageError("the trace has uplink rates of its own; --map uplink= ignores them")
    run = Run(site, seed, arrivals, placement)
    for source in (run.trace, run.uplinks):
        for line in source.notes if source else ():
            note(line)
    return run


def takes_run(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's first parameter, a Run, with the flags of `build_run`."""
    shared = inspect.signature(build_run).parameters
    own = list(inspect.signature(command).parameters.values())[1:]

    @functools.wraps(command)
    def call(**flags: Any) -> None:
        command(build_run(**{name: flags.pop(name) for name in shared}), **flags)

    # OFFRAMP_METRICS is the daemon's own port.
    with_variables = takes_variables(metrics="harness_metrics")
    return with_variables(with_parameters(call, [*own, *shared.values()]))
