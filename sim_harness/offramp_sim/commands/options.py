"""The flags that every simulating command shares."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from offramp.errors import OfframpError, UsageError
from offramp.output import note
from offramp_controller.core.settings import PlacementName
from offramp_sim import variations
from offramp_sim.run import Run
from offramp_sim.scenario import BUILT_IN, load_scenario
from offramp_sim.seeds import USER_SEEDS
from offramp_sim.trace import FIELDS, parse_map, read_trace

POLICY_HELP = "A rule, a shipped bundle, a bundle's path or MODULE:OBJECT."

Seed = Annotated[
    int, typer.Option(min=0, max=USER_SEEDS[-1], help="One seed gives one result.", metavar="N")
]


def build_run(
    scenario: Annotated[
        str, typer.Option(metavar="NAME|FILE", help=f"A TOML file, or {', '.join(BUILT_IN)}.")
    ] = "reference",
    seed: Seed = 0,
    rate: Annotated[float | None, typer.Option(help="Tasks a second, from all terminals.")] = None,
    duration: Annotated[float | None, typer.Option(help="Seconds of arrivals.")] = None,
    nodes: Annotated[
        int | None, typer.Option(min=1, max=8192, help="Repeat the nodes up to this number.")
    ] = None,
    terminals: Annotated[int | None, typer.Option(min=1, help="The number of terminals.")] = None,
    eligibility: Annotated[
        float | None, typer.Option(help="Draw each service onto this fraction of the nodes.")
    ] = None,
    work_error: Annotated[
        float | None, typer.Option(help="σ of log(real work / declared work).")
    ] = None,
    lag: Annotated[float | None, typer.Option(help="Seconds that each decision takes.")] = None,
    slowdown: Annotated[
        float | None, typer.Option(min=1e-6, max=1e6, help="Make every time this much longer.")
    ] = None,
    placement: Annotated[
        PlacementName, typer.Option(help="`softmax` leaves every edge choice to the scheduler.")
    ] = "policy",
    trace: Annotated[
        Path | None, typer.Option(help="Take arrivals from this CSV or JSON Lines file.")
    ] = None,
    map_: Annotated[
        list[str] | None,
        typer.Option("--map", metavar="FIELD=COLUMN", help=f"Fields: {', '.join(FIELDS)}."),
    ] = None,
    fit: Annotated[
        bool, typer.Option("--fit", help="Scale the trace's means to the scenario's.")
    ] = False,
) -> Run:
    if trace is None and (map_ or fit):
        raise UsageError("--map and --fit need --trace")
    if trace and duration is not None:
        raise UsageError("a trace runs to its end, so --duration does not go with --trace")
    if trace and not fit and (rate is not None or slowdown is not None):
        raise UsageError("--rate and --slowdown change a trace only with --fit")
    site = load_scenario(scenario)
    changes: dict[str, tuple[Any, Callable[[Any], Any]]] = {
        "--nodes": (nodes, lambda n: variations.with_nodes(site, n)),
        "--terminals": (terminals, lambda n: variations.with_terminals(site, n)),
        "--rate": (rate, lambda x: variations.changed(site, arrivals={"rate_per_s": x})),
        "--duration": (duration, lambda x: variations.changed(site, duration_s=x)),
        "--eligibility": (eligibility, lambda x: variations.changed(site, eligibility=x)),
        "--work-error": (work_error, lambda x: variations.changed(site, tasks={"work_error": x})),
        "--lag": (lag, lambda x: variations.changed(site, control={"decision_lag_s": x})),
        "--slowdown": (slowdown, lambda x: variations.slowed(site, x)),
    }
    for flag, (value, change) in changes.items():
        try:
            site = site if value is None else change(value)
        except OfframpError as error:
            raise UsageError(f"{flag}: {error}") from None
    arrivals = read_trace(trace, site, parse_map(map_ or []), fit) if trace else None
    for line in arrivals.notes if arrivals else ():
        note(line)
    return Run(site, seed, arrivals, placement)


def takes_run(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's first parameter, a Run, with the flags of `build_run`."""
    shared = inspect.signature(build_run).parameters
    own = list(inspect.signature(command).parameters.values())[1:]
    parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in (*own, *shared.values())]

    @functools.wraps(command)
    def call(**flags: Any) -> None:
        command(build_run(**{name: flags.pop(name) for name in shared}), **flags)

    call.__dict__["__signature__"] = inspect.Signature(parameters)
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return call
