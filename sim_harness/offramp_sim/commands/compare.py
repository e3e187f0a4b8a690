"""`offramp compare`."""

from typing import Annotated

import typer

from offramp.cli.flags import JsonFlag
from offramp.errors import UsageError
from offramp.output import print_json, print_table, printable
from offramp_controller.policies import load_policy
from offramp_controller.policies.rules import RECORDED
from offramp_sim.commands.options import POLICY_HELP, takes_run
from offramp_sim.engine.simulation import simulate
from offramp_sim.evaluation import recorded
from offramp_sim.evaluation.bound import hindsight_drop_rate
from offramp_sim.evaluation.comparison import Comparison, interval, mean_of
from offramp_sim.evaluation.tuning import tuned
from offramp_sim.run import Run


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
    json: JsonFlag = False,
) -> None:
    """Run policies on identical workloads, with 95% confidence intervals."""
    specs = policy or ["lookahead", "greedy", "d3qn"]
    if len(set(specs)) < len(specs):
        raise UsageError("--policy names the same policy twice")
    if RECORDED in specs:
        recorded.check_recorded(run)
    # All are loaded first, so that a typo fails before any run.
    loaded = {spec: load_policy(spec) for spec in specs if spec != RECORDED}
    names = {spec: tuned(named, run).name for spec, named in loaded.items()}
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
    if json:
        about = {"scenario": run.scenario.name, "seeds": [each.seed for each in runs]}
        found = {"tuned": tunings, "bound": bound_rate and {"drop_rate": bound_rate.as_dict()}}
        print_json(about | comparison.as_dict() | found | {RECORDED: counts})
        return
    print(printable(f"{run.scenario.name}: means of {seeds} seeds, ± their 95% intervals"))
    print_table(*comparison.table())
    if ties := comparison.ties():
        tied = f"{', '.join(ties)} cannot be told apart from {specs[0]}"
        print(printable(f"By cost, {tied} with {seeds} seeds."))
    for name in tunings.values():
        print(f"Tuned: {name}")
    if bound_rate:
        print(f"Hindsight bound on the drop rate: {bound_rate.text()}")
    if seeds > 1 and all(each == figures[0] for figures in results.values() for each in figures):
        print("The seeds drew nothing, so the intervals say nothing of how other days would go.")
    if counts:
        print(recorded.summary(counts))
    for spec, figures in results.items():
        for key in ("violations",) if spec == RECORDED else ("violations", "fallbacks"):
            if total := sum(getattr(each, key) for each in figures):
                print(printable(f"{spec} had {total:,} {key}"))
