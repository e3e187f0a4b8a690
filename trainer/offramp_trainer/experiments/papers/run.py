"""Runs experiments of the papers, after saying how long they will take."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from offramp.output import note
from offramp_trainer.experiments.papers import reports
from offramp_trainer.experiments.papers.budgets import Budget
from offramp_trainer.experiments.papers.plans import PLANS, REFERENCE_POLICIES
from offramp_trainer.experiments.papers.rosco_jobs import Stage
from offramp_trainer.experiments.papers.series import all_jobs, measured
from offramp_trainer.experiments.policies import PolicySpec
from offramp_trainer.jobs.local_pool import core_count
from offramp_trainer.jobs.runner import Job, Workers


def _duration_text(seconds: float) -> str:
    for unit, unit_s in (("days", 86_400), ("hours", 3600)):
        if seconds >= 2 * unit_s:
            return f"{seconds / unit_s:.1f} {unit}"
    return f"{max(seconds / 60, 1):.0f} min"


def estimate(jobs: Sequence[Job]) -> str:
    """How long the jobs will take, from a timed sample. Only RoSCo's training is counted."""
    stages = [job.function for job in jobs if isinstance(job.function, Stage)]
    if not stages:
        return f"{len(jobs):,} jobs to run."
    updates, cores = sum(stage.updates for stage in stages), core_count()
    core_s = updates * stages[-1].update_s()
    return (
        f"{len(jobs):,} jobs to run, with {updates:,} updates of RoSCo's learners. Those take "
        f"about {_duration_text(core_s)} of one core, or {_duration_text(core_s / cores)} on the "
        f"{cores} here. Ctrl-C stops, and the same command resumes."
    )


def run(
    folders: Mapping[str, Path], budget: Budget, policies: Sequence[str], workers: Workers
) -> None:
    """`folders` names the experiments, and where each is written."""
    others = [PolicySpec.of(name) for name in dict.fromkeys([*REFERENCE_POLICIES, *policies])]
    plans = {name: PLANS[name](budget, others) for name in folders}
    missing = workers.missing(all_jobs(plans))
    if missing and budget.full:
        note(estimate(missing))
    for name, parts in measured(plans, workers).items():
        reports.write(name, parts, budget, folders[name])
