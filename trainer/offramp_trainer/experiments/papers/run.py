"""Runs experiments of the papers, after saying how long they will take."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from offramp.output import note
from offramp_trainer.experiments.papers import reports
from offramp_trainer.experiments.papers.budgets import Budget
from offramp_trainer.experiments.papers.plans import FOR_SCALE, PLANS
from offramp_trainer.experiments.papers.rosco_jobs import Stage
from offramp_trainer.experiments.papers.series import flat, measured
from offramp_trainer.experiments.policies import Entrant
from offramp_trainer.jobs.local_pool import core_count
from offramp_trainer.jobs.runner import Job, Workers


def _span(seconds: float) -> str:
    for unit, unit_s in (("days", 86_400), ("hours", 3600)):
        if seconds >= 2 * unit_s:
            return f"{seconds / unit_s:.1f} {unit}"
    return f"{max(seconds / 60, 1):.0f} min"


def estimate(jobs: Sequence[Job]) -> str:
    """From the pace of one training here. Tests and the bi-level learners are not counted."""
    stages = [job.function for job in jobs if isinstance(job.function, Stage)]
    if not stages:
        return f"{len(jobs):,} jobs to run."
    updates, cores = sum(stage.updates for stage in stages), core_count()
    core_s = updates * stages[-1].update_s()
    return (
        f"{len(jobs):,} jobs to run, with {updates:,} updates of RoSCo's learners. Those take "
        f"about {_span(core_s)} of one core, or {_span(core_s / cores)} on the {cores} here. "
        "Ctrl-C stops, and the same command resumes."
    )


def run(
    folders: Mapping[str, Path], budget: Budget, policies: Sequence[str], workers: Workers
) -> None:
    """`folders` names the experiments, and where each is written."""
    others = [Entrant.of(name) for name in dict.fromkeys([*FOR_SCALE, *policies])]
    plans = {name: PLANS[name](budget, others) for name in folders}
    missing = workers.missing([job for parts in plans.values() for job in flat(parts)])
    if missing and budget.whole:
        note(estimate(missing))
    for name, parts in measured(plans, workers).items():
        reports.write(name, parts, budget, folders[name])
