"""`offramp train` and `offramp export`. Torch is imported only once one is called."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import typer

from offramp.errors import OfframpError, UsageError
from offramp.output import print_table, printable
from offramp_controller.policies import load_policy, named_bundle
from offramp_controller.policies.bundle import Bundle, Kind, bundle_path
from offramp_sim.commands.options import Seed
from offramp_sim.engine.simulation import simulate
from offramp_sim.evaluation.comparison import Comparison
from offramp_sim.run import Run
from offramp_sim.scenario.model import Scenario, load_scenario
from offramp_trainer.learners.rosco.settings import LEARNERS, RoscoSettings

_VERDICT_SEEDS = range(5)
_VERDICT_TASKS = 50_000


@contextmanager
def needs_train_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise OfframpError(
            f"training needs {error.name}: run `pip install '.[train]'` in Offramp's folder"
        ) from None


def _compare_with_start(tuned: bytes, start: str, scenario: Scenario) -> None:
    """Say whether a fine-tuned bundle beats the one that it started from, on unseen seeds."""
    policies = {start: load_policy(start), "tuned": named_bundle(Bundle(tuned, "tuned"), "tuned")}
    runs = [Run(scenario, seed).shortened(_VERDICT_TASKS) for seed in _VERDICT_SEEDS]
    results = {name: [simulate(run, p.policy) for run in runs] for name, p in policies.items()}
    comparison = Comparison(results, baseline=start)
    print_table(*comparison.table())
    difference = comparison.difference("tuned", "cost")
    if abs(difference.mean) <= (difference.half_width or 0.0):
        verdict = "no better than"
    else:
        verdict = "better than" if difference.mean < 0 else "worse than"
    print(printable(f"On {scenario.name}, the tuned policy is {verdict} {start}."))


def train(
    policy: Annotated[Kind | None, typer.Option(help="[that of --from, or d3qn]")] = None,
    out: Annotated[Path | None, typer.Option(help="The run's folder. [runs/POLICY]")] = None,
    scenario: Annotated[
        str | None, typer.Option(metavar="NAME|FILE", help="[randomized sites, or the paper's]")
    ] = None,
    start: Annotated[
        str | None, typer.Option("--from", metavar="BUNDLE", help="Go on from this bundle.")
    ] = None,
    agents: Annotated[
        Literal["shared", "per-terminal"],
        typer.Option(help="For bilevel: one actor, or one for each terminal of --scenario."),
    ] = "shared",
    discount_per: Annotated[
        Literal["decision", "slot"] | None,
        typer.Option(help="For the learners of RoSCo's paper, which says both. [decision]"),
    ] = None,
    updates: Annotated[int | None, typer.Option(min=1, help="How long to train.")] = None,
    seed: Seed = 0,
    device: Annotated[Literal["cpu", "cuda"], typer.Option(help="For the networks.")] = "cpu",
    resume: Annotated[bool, typer.Option("--resume", help="Go on with a stopped run.")] = False,
) -> None:
    """Learn a policy in the simulator."""
    with needs_train_extra():
        from offramp_trainer import training
        from offramp_trainer.export import make_bundle
        from offramp_trainer.learners.bilevel.learner import BilevelSettings
        from offramp_trainer.plan import Plan, default_settings

    started = Bundle.read(bundle_path(start)).metadata.kind if start else None
    kind, site = policy or started or "d3qn", load_scenario(scenario) if scenario else None
    settings = default_settings(kind, fine_tuning=start is not None)
    settings = replace(settings, updates=updates or settings.updates)
    if discount_per:
        if not isinstance(settings, RoscoSettings):
            raise UsageError(f"--discount-per is for {', '.join(LEARNERS)}, not for {kind}")
        settings = replace(settings, discount_per=discount_per)
    if (site and kind == "bilevel-paper") or (agents == "per-terminal" and kind != "bilevel-paper"):
        if not isinstance(settings, BilevelSettings) or site is None:
            raise UsageError("--agents per-terminal needs --policy bilevel and a --scenario")
        settings = replace(settings, own_agents=site.terminal_count)
    folder = out or Path("runs", f"{kind}-{Path(site.name).name}" if site else kind)
    plan = Plan(settings, seed, site, start)
    checkpoint = training.train(plan, folder, device, resume)
    if start:
        _compare_with_start(make_bundle(checkpoint)[0], start, plan.evaluation_scenario)
    print(printable(f"Trained. Make its bundle with: offramp export {shlex.quote(str(folder))}"))


def export(
    run: Annotated[Path, typer.Argument(help="A folder that `offramp train` wrote.")],
    out: Annotated[Path | None, typer.Option(help="The bundle. [RUN.onnx]")] = None,
) -> None:
    """Make a bundle from a run, and check it against the torch model."""
    with needs_train_extra():
        from offramp_trainer import export as exporter
        from offramp_trainer.checkpoint import Checkpoint

    out = out or Path(f"{run.resolve()}.onnx")
    if out.suffix != ".onnx":
        raise UsageError(f"--out must end in .onnx, found {out}")
    checkpoint = Checkpoint.load(run)
    done, total = checkpoint.update, checkpoint.plan.settings.updates
    unfinished = f"is unfinished, at update {done:,} of {total:,}"
    resume = "repeat its `offramp train` command with --resume"
    if done < total and not checkpoint.best_update:
        raise OfframpError(
            f"the run in {run} {unfinished}, and has kept only the model that it began with; "
            f"{resume}"
        )
    metadata, checked = exporter.export(run, out)
    figures = ", ".join(f"{k.replace('_', ' ')} {v:.3f}" for k, v in metadata.evaluation.items())
    print(printable(f"Bundle: {out}"))
    print(f"  ONNX Runtime and torch agree on {checked:,} recorded states.")
    print(printable(f"  On {metadata.evaluated_on}: {figures}."))
    if done < total:
        print(f"  The run {unfinished}. This is its model of update {metadata.updates:,}.")
        print(f"  To finish it, {resume}.")
    else:
        print(printable(f"  Serve it with: offramp serve --policy {shlex.quote(str(out))}"))
