"""`offramp compare`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated

import typer

from offramp.cli.flags import JsonFlag
from offramp.errors import UsageError
from offramp.output import note, print_json, print_table, printable
from offramp_controller.policies import load_policy
from offramp_controller.policies.rules import RECORDED
from offramp_sim.commands.options import POLICY_HELP, takes_run
from offramp_sim.engine.figures import Figures
from offramp_sim.engine.simulation import simulate
from offramp_sim.evaluation import recorded
from offramp_sim.evaluation.bound import hindsight_drop_rate
from offramp_sim.evaluation.comparison import Comparison, interval, mean_of
from offramp_sim.evaluation.curves import check_curves, curve, curves_report
from offramp_sim.evaluation.tuning import Objective, tuned
from offramp_sim.run import Run


def _print_warnings(results: Mapping[str, Sequence[Figures]]) -> None:
    if all(len(figures) > 1 and figures[1:] == figures[:-1] for figures in results.values()):
        print("The seeds drew nothing, so the intervals say nothing of how other days would go.")
    for spec, figures in results.items():
        for key in ("violations",) if spec == RECORDED else ("violations", "fallbacks"):
            if total := sum(getattr(each, key) for each in figures):
                print(printable(f"{spec} had {total:,} {key}"))


@takes_run
def compare(
    run: Run,
    policy: Annotated[
        list[str] | None,
        typer.Option(help=f"{POLICY_HELP} The first is the baseline. [lookahead, greedy, d3qn]"),
    ] = None,
    seeds: Annotated[int, typer.Option(min=1, max=10_000, help="How many, from --seed on.")] = 5,
    bound: Annotated[
        bool, typer.Option("--bound", help="Add the drop rate that hindsight could not beat.")
    ] = False,
    tune_for: Annotated[
        Objective, typer.Option(help="What rules with parameters are tuned to lower.")
    ] = "cost",
    curves: Annotated[
        Path | None,
        typer.Option(metavar="FILE.html", help="Draw each policy's drop rate against its cost."),
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Run policies on identical workloads, with 95% confidence intervals."""
    specs = policy or ["lookahead", "greedy", "d3qn"]
    if len(set(specs)) < len(specs):
        raise UsageError("--policy names the same policy twice")
    if RECORDED in specs:
        recorded.check_recorded(run)
    if curves:
        check_curves(run, curves)
    # All are loaded first, so that a typo fails before any run.
    loaded = {spec: load_policy(spec) for spec in specs if spec != RECORDED}
    names = {spec: tuned(named, run, objective=tune_for).name for spec, named in loaded.items()}
    runs = [run.with_seed(run.seed + offset) for offset in range(seeds)]
    # Under the rule `recorded`: the figures and the counts of each run.
    repeats = [recorded.simulate_recorded(each) for each in runs if RECORDED in specs]
    results = {
        # Loaded anew for each run, since a user's policy may keep state.
        spec: [simulate(each, load_policy(names[spec]).policy) for each in runs]
        if spec in names
        else [figures for figures, _ in repeats]
        for spec in specs
    }
    counts = mean_of([each for _, each in repeats])
    comparison = Comparison(results, baseline=specs[0])
    bound_rate = interval([hindsight_drop_rate(each) for each in runs]) if bound else None
    tunings = {spec: name for spec, name in names.items() if name != loaded[spec].name}
    points = {spec: curve(spec, runs) for spec in loaded if curves}
    if json:
        about = {"scenario": run.scenario.name, "seeds": [each.seed for each in runs]}
        found = {
            "tuned": tunings,
            "bound": bound_rate and {"drop_rate": bound_rate.as_dict()},
            "curves": {spec: [p.as_dict() for p in each] for spec, each in points.items()} or None,
        }
        print_json(about | comparison.as_dict() | found | {RECORDED: counts})
    else:
        print(printable(f"{run.scenario.name}: means of {seeds} seeds, ± their 95% intervals"))
        print_table(*comparison.table())
        for line in (*comparison.ties(), *(f"Tuned: {name}" for name in tunings.values())):
            print(printable(line))
        if bound_rate:
            print(f"Hindsight bound on the drop rate: {bound_rate.text()}")
        if counts:
            print(recorded.summary(counts))
        _print_warnings(results)
    if curves:
        curves_report(run, points).write(curves)
        note(f"The curves are in {curves}")
