"""Runs policies on cases over all cores, keeping each result so that a stopped run resumes."""

import hashlib
import json
import multiprocessing
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from offramp.files import write_atomically
from offramp.imports import names_object
from offramp.output import note
from offramp_controller.policies import load_policy
from offramp_sim.figures import Figures, PrintedFigures
from offramp_sim.run import Run
from offramp_sim.simulator import simulate
from offramp_sim.tuning import tuned


class Result(NamedTuple):
    policy: str  # with its tuned parameters
    figures: list[Figures]  # by seed


def _result(run: Run, spec: str, seeds: Sequence[int], folder: Path, tune: bool) -> Result:
    policy = load_policy(spec)
    name = f"{run.digest} {policy.revision} {list(seeds)} {tune}"
    path = folder / f"{hashlib.sha256(name.encode()).hexdigest()[:24]}.json"
    with suppress(OSError, ValueError, KeyError, TypeError):
        found, rows = json.loads(path.read_text())
        return Result(
            found, [Figures(**row | {"printed": PrintedFigures(**row["printed"])}) for row in rows]
        )
    name = tuned(policy, run, quiet=True).name if tune else policy.name
    figures = [simulate(run.with_seed(seed), load_policy(name).policy) for seed in seeds]
    if not names_object(spec):  # a user's code may change under the same name
        write_atomically(path, json.dumps([name, [asdict(each) for each in figures]]))
    return Result(name, figures)


def run_all(
    cases: Mapping[str, Run],
    policies: Sequence[str],
    seeds: Sequence[int],
    folder: Path,
    tune: bool,
) -> dict[str, dict[str, Result]]:
    """The results by case and policy. `folder` keeps them."""
    for spec in policies:  # a typo fails now, and the kernels compile once
        simulate(next(iter(cases.values())).shortened(100), load_policy(spec).policy)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    pool = ProcessPoolExecutor(cores, multiprocessing.get_context("spawn"))
    try:
        jobs = {
            case: {spec: pool.submit(_result, run, spec, seeds, folder, tune) for spec in policies}
            for case, run in cases.items()
        }
        results = {}
        for number, (case, by_policy) in enumerate(jobs.items(), start=1):
            results[case] = {spec: job.result() for spec, job in by_policy.items()}
            note(f"{number} of {len(cases)}: {case}")
        return results
    finally:
        pool.shutdown(cancel_futures=True)
