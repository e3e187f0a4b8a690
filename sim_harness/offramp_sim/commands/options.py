"""The flags that every simulating command shares."""

import functools
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from offramp import units
from offramp.cli.flags import takes_variables, with_parameters
from offramp.errors import UsageError, suggest
from offramp_controller.settings import PlacementName
from offramp_sim.run import Run, build_run
from offramp_sim.scenario.model import BUILT_IN, load_scenario
from offramp_sim.seeds import USER_SEEDS
from offramp_sim.traces.fields import FIELDS, parse_map
from offramp_sim.traces.tables.text import check_encoding
from offramp_sim.traces.tasks import find_name

POLICY_HELP = "A rule, a shipped bundle, a bundle's path or MODULE:OBJECT."

Seed = Annotated[
    int, Option(min=0, max=USER_SEEDS[-1], help="One seed gives one result.", metavar="N")
]
TraceFile = Annotated[
    Path | None, Option(help="A request log: CSV, JSON, Parquet, xlsx or an access log.")
]
Map = Annotated[
    list[str] | None,
    Option("--map", metavar="FIELD=COLUMN[:UNIT]", help=f"Fields: {', '.join(FIELDS)}."),
]
DecimalMark = Annotated[
    Literal["point", "comma"] | None, Option(help="Of the trace. [as the file shows]")
]
Encoding = Annotated[
    str | None, Option(metavar="NAME", help="Of the trace, such as shift_jis. [as the file shows]")
]
SkipBadRows = Annotated[
    bool, Option("--skip-bad-rows", help="Skip and count the trace's rows that cannot be read.")
]
Spread = Annotated[
    bool, Option("--spread", help="Spread the trace's tasks over each step of its coarse times.")
]
Fit = Annotated[bool, Option("--fit", help="Scale the trace's means to the scenario's.")]
Deadlines = Annotated[
    list[str] | None,
    Option(metavar="[SERVICE=]TIME", help="The deadline of one service, or of the rest."),
]


def trace_keys(
    decimal_mark: str | None, encoding: str | None, skip_bad_rows: bool, spread: bool
) -> dict[str, Any]:
    """The keys of a scenario's [trace] that these flags set."""
    try:
        encoding = encoding and check_encoding(encoding)
    except ValueError as error:
        raise UsageError(f"--encoding: {error}") from None
    keys = {"decimal_mark": decimal_mark, "encoding": encoding, "skip_bad_rows": skip_bad_rows}
    return {key: value for key, value in (keys | {"ties": "spread" * spread}).items() if value}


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


def _run_from_flags(
    scenario: Annotated[
        str, Option(metavar="NAME|FILE", help=f"A TOML file, or {', '.join(BUILT_IN)}.")
    ] = "reference",
    seed: Seed = 0,
    rate: Annotated[
        float | None, Option(metavar="TASKS/S", help="From all terminals together.")
    ] = None,
    duration: Annotated[float | None, Option(metavar="SECONDS", help="Of the arrivals.")] = None,
    nodes: Annotated[
        int | None, Option(min=1, max=8192, help="Repeat the nodes up to this number.")
    ] = None,
    add_node: Annotated[
        list[str] | None, Option(metavar="NODE", help="Add a copy of this node.")
    ] = None,
    terminals: Annotated[int | None, Option(min=1, help="The number of terminals.")] = None,
    eligibility: Annotated[
        float | None, Option(help="Draw each service onto this fraction of the nodes.")
    ] = None,
    work_error: Annotated[float | None, Option(help="σ of log(real work / declared work).")] = None,
    deadline: Deadlines = None,
    lag: Annotated[
        float | None, Option(metavar="SECONDS", help="What each decision takes.")
    ] = None,
    slowdown: Annotated[
        float | None, Option(min=1e-6, max=1e6, help="Make every time this much longer.")
    ] = None,
    placement: Annotated[
        PlacementName, Option(help="`softmax` leaves every edge choice to the scheduler.")
    ] = "policy",
    uplink: Annotated[
        list[Path] | None, Option(help="Uplink rates from this file in Mahimahi's format.")
    ] = None,
    uplink_mean: Annotated[
        float | None, Option(metavar="BITS/S", help="Scale measured uplinks to this mean.")
    ] = None,
    trace: TraceFile = None,
    map_: Map = None,
    decimal_mark: DecimalMark = None,
    encoding: Encoding = None,
    skip_bad_rows: SkipBadRows = False,
    spread: Spread = False,
    fit: Fit = False,
) -> Run:
    site = load_scenario(scenario)
    return build_run(
        site,
        seed=seed,
        rate_per_s=rate,
        duration_s=duration,
        nodes=nodes,
        copied_nodes=add_node,
        terminals=terminals,
        eligibility=eligibility,
        work_error=work_error,
        deadlines_s=parse_deadlines(deadline or [], [service.name for service in site.services]),
        lag_s=lag,
        slowdown=slowdown,
        placement=placement,
        uplink_files=uplink,
        mean_bits_per_s=uplink_mean,
        trace=trace,
        columns=parse_map(map_ or []),
        trace_keys=trace_keys(decimal_mark, encoding, skip_bad_rows, spread),
        fit=fit,
    )


def takes_run(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's first parameter, a Run, with the flags of `_run_from_flags`."""
    shared = inspect.signature(_run_from_flags).parameters
    own = list(inspect.signature(command).parameters.values())[1:]

    @functools.wraps(command)
    def call(**flags: Any) -> None:
        command(_run_from_flags(**{name: flags.pop(name) for name in shared}), **flags)

    # OFFRAMP_METRICS is the daemon's own port.
    with_variables = takes_variables(metrics="harness_metrics")
    return with_variables(with_parameters(call, [*own, *shared.values()]))
