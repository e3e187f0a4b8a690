"""`offramp train` and `offramp export`. Torch is imported only once one is called."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from offramp.errors import OfframpError, UsageError
from offramp.output import printable
from offramp_controller.policies import load_policy, named_bundle
from offramp_controller.policies.bundle import Bundle, Kind, bundle_path
from offramp_sim.commands.init import logged_site, print_list
from offramp_sim.commands.options import (
    Deadlines,
    DecimalMark,
    Encoding,
    Fit,
    Map,
    Seed,
    SkipBadRows,
    Spread,
    TraceFile,
    parse_deadlines,
    trace_keys,
)
from offramp_sim.run import TRACE_FLAGS, Run, build_run
from offramp_sim.scenario.model import Scenario, load_scenario
from offramp_sim.traces.fields import parse_map
from offramp_trainer.learners.rosco.settings import LEARNERS, RoscoSettings
from offramp_trainer.site_log import SiteLog
from offramp_trainer.verdict import print_verdict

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


def _logged_run(
    site: Scenario | None,
    trace: Path,
    columns: Mapping[str, str],
    keys: Mapping[str, Any],
    deadlines: Sequence[str],
    fit: bool,
) -> Run:
    """The log's tasks on `site`, or else on the site that `offramp init` would derive."""
    if site is None:
        if fit:
            raise UsageError("--fit scales the trace to a site, so it needs --scenario")
        with logged_site(trace, keys, columns, deadlines) as found:
            site = found.scenario.model_copy(update={"name": trace.stem})
        print(printable(f"The site, from the log: {site.summary}."))
        print_list("Guessed; to correct it, give --scenario:", found.derived.guesses)
    deadlines_s = parse_deadlines(deadlines, [service.name for service in site.services])
    return build_run(
        site, deadlines_s=deadlines_s, trace=trace, columns=columns, trace_keys=keys, fit=fit
    )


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
    trace: TraceFile = None,
    map_: Map = None,
    decimal_mark: DecimalMark = None,
    encoding: Encoding = None,
    skip_bad_rows: SkipBadRows = False,
    spread: Spread = False,
    deadline: Deadlines = None,
    fit: Fit = False,
) -> None:
    """Learn a policy in the simulator, from random sites, a scenario or a site's own log."""
    keys = trace_keys(decimal_mark, encoding, skip_bad_rows, spread)
    if trace is None and (map_ or deadline or keys or fit):
        raise UsageError(f"--map, --deadline, --fit, {TRACE_FLAGS} need --trace")
    with needs_train_extra():
        from offramp_trainer import training
        from offramp_trainer.export import make_bundle
        from offramp_trainer.learners.bilevel.learner import BilevelSettings
        from offramp_trainer.plan import Plan, default_settings

    started = Bundle.read(bundle_path(start)).metadata if start else None
    kind = policy or (started.kind if started else "d3qn")
    site = load_scenario(scenario) if scenario else None
    log = None
    if trace:
        run = _logged_run(site, trace, parse_map(map_ or []), keys, deadline or [], fit)
        site, log = run.scenario, SiteLog(run)
    settings = default_settings(kind, started)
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
    plan = Plan(settings, seed, site, start, log)
    checkpoint = training.train(plan, folder, device, resume)
    if start and not checkpoint.best_update:
        print(printable(f"No checkpoint beat {start} in validation, so the run keeps its weights."))
    if log:
        runs, where = [log.unseen_run()], "the end of the log, whose tasks training never saw"
    else:
        site = plan.evaluation_scenario
        runs, where = [Run(site, n).shortened(_VERDICT_TASKS) for n in _VERDICT_SEEDS], site.name
    if log or start:
        tuned = named_bundle(Bundle(make_bundle(checkpoint)[0], "tuned"), "tuned")
        print_verdict(load_policy(start or "d3qn"), tuned, runs, where)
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
