"""The jobs of RoSCo's experiments: train a learner across an axis, and test policies along it."""

import copy
import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from timeit import timeit
from typing import Any

import torch

from offramp_sim.evaluation.comparison import mean_of
from offramp_sim.run import Run
from offramp_sim.scenario.model import Scenario
from offramp_sim.scenario.variations import changed
from offramp_trainer.experiments.papers.axes import Axis
from offramp_trainer.experiments.papers.budgets import TEST_SEEDS, Budget
from offramp_trainer.experiments.papers.measures import Row, rosco_row, trainer_code
from offramp_trainer.experiments.policies import PolicySpec
from offramp_trainer.jobs.runner import Job
from offramp_trainer.learners import randomization
from offramp_trainer.learners.rosco.learner import Rosco
from offramp_trainer.learners.rosco.settings import RoscoSettings
from offramp_trainer.training import denormals_flushed

_TIMED_UPDATES = 1000


def _loaded(stored: bytes) -> dict[str, Any]:
    state: dict[str, Any] = torch.load(io.BytesIO(stored), weights_only=True)
    return state


@dataclass(frozen=True)
class Training:
    settings: RoscoSettings
    sites: tuple[Scenario, ...]
    seed: int
    tested: Mapping[str, Sequence[int]]  # for each field of a series' rows, its snapshots' episodes

    def learner(self, update: int = 0) -> Rosco:
        tasks = self.settings.episode_tasks
        sites = [
            partial(randomization.same_site, scenario=site, tasks=tasks) for site in self.sites
        ]
        return Rosco(self.settings, sites, self.seed, update)


@dataclass(frozen=True)
class Stage:
    """Some episodes of a training. It resumes the stage before it, replay buffer included."""

    training: Training
    first_update: int
    updates: int

    def __call__(self, *earlier: bytes) -> bytes:
        learner, settings = self.training.learner(self.first_update), self.training.settings
        # Each episode's mean reward (the paper's R29), and the network after some episodes.
        record: dict[str, Any] = {"returns": [], "snapshots": {}}
        for state in map(_loaded, earlier):
            for name, part in learner.parts.items():
                part.load_state_dict(state[name])
            record = state["record"]
        end, total = self.first_update + self.updates, settings.updates
        with denormals_flushed():
            for start in range(self.first_update, end, settings.episode_tasks):
                episode = range(start, start + settings.episode_tasks)
                record["returns"].append(fmean(learner.step(i / total)["reward"] for i in episode))
                done = len(record["returns"])
                if any(done in episodes for episodes in self.training.tested.values()):
                    record["snapshots"][done] = copy.deepcopy(learner.model.state_dict())
        parts = learner.parts if end < total else {}
        content = io.BytesIO()
        torch.save(
            {"record": record} | {k: part.state_dict() for k, part in parts.items()}, content
        )
        return content.getvalue()

    def update_s(self) -> float:
        """How long an update takes on one core here."""
        learner = self.training.learner()
        learner.step(0.0)
        return timeit(lambda: learner.step(0.0), number=_TIMED_UPDATES) / _TIMED_UPDATES


def _test_runs(site: Scenario, budget: Budget) -> list[Run]:
    site = changed(site, duration_s=budget.test_slots * site.slot_s)
    return [Run(site, seed) for seed in TEST_SEEDS[: budget.seeds]]


def _test_learner(training: Training, runs: Mapping[float, Run], stored: bytes) -> bytes:
    learner, record = training.learner(), _loaded(stored)["record"]

    def row(run: Run, episode: int) -> Row:
        learner.model.load_state_dict(record["snapshots"][episode])
        figures, tasks, infeasible_share = learner.played(run)
        return rosco_row(run, figures, tasks) | {"infeasible_share": infeasible_share}

    tests = {
        field: [
            {"point": point, "seed": training.seed} | mean_of([row(run, each) for each in episodes])
            for point, run in runs.items()
        ]
        for field, episodes in training.tested.items()
    }
    about = {"updates": training.settings.updates, "returns": record["returns"]}
    return json.dumps(tests | about).encode()


def _training_job(title: str, training: Training, stage_updates: int) -> Job:
    sites, total = [Run(site).digest for site in training.sites], training.settings.updates
    key = [trainer_code(), repr(training.settings), sites, training.seed, training.tested]
    stages: list[Job] = []
    for first in range(0, total, stage_updates):
        end = min(first + stage_updates, total)
        stage, needs = Stage(training, first, end - first), tuple(stages[-1:])
        heading = f"{title}, to update {end:,}"
        stages.append(Job(heading, json.dumps([*key, end]), stage, needs, keep=end == total))
    return stages[-1]


def learner_jobs(name: str, settings: RoscoSettings, axis: Axis, budget: Budget) -> list[Job]:
    """A job for each seed. Its result holds `rows` and `earlier_rows`, by point, and `returns`."""
    settings = replace(settings, updates=budget.updates, episode_tasks=budget.episode_tasks)
    sites = {point: settings.site(site) for point, site in axis.sites(budget).items()}
    tests, jobs = {point: _test_runs(site, budget) for point, site in sites.items()}, []
    tested = {"rows": budget.tested_episodes(0), "earlier_rows": budget.tested_episodes(1)}
    for seed in range(budget.seeds):
        title = f"{name}{f' across {axis.label}' if len(sites) > 1 else ''}, seed {seed}"
        training = Training(settings, tuple(sites.values()), seed, tested)
        trained = _training_job(title, training, budget.stage_episodes * budget.episode_tasks)
        runs = {point: own[seed] for point, own in tests.items()}
        key = json.dumps([(point, run.digest, run.seed) for point, run in runs.items()])
        jobs.append(Job(f"{title}, test", key, partial(_test_learner, training, runs), (trained,)))
    return jobs


def _test_policy(policy: PolicySpec, point: float, runs: list[Run], tune: bool) -> bytes:
    policy, rows = policy.tuned(runs[0]) if tune else policy, list[Row]()
    for seed, run in enumerate(runs):
        row = rosco_row(run, *policy.simulate(run))
        rows.append({"point": point, "seed": seed, "policy": policy.name} | row)
    return json.dumps({"rows": rows}).encode()


def policy_jobs(policy: PolicySpec, axis: Axis, budget: Budget, fifo: bool = False) -> list[Job]:
    """A job for each point. Its result holds `rows`, by seed."""
    jobs = []
    for point, site in axis.sites(budget).items():
        runs = _test_runs(changed(site, nodes={"discipline": "fifo"}) if fifo else site, budget)
        key = [trainer_code(), policy.key, point, [(r.digest, r.seed) for r in runs], budget.full]
        title = f"{policy.name}{' on fifo nodes' if fifo else ''}, {axis.label} {point:g}"
        test = partial(_test_policy, policy, point, runs, budget.full)
        jobs.append(Job(title, json.dumps(key), test, cached=policy.cached))
    return jobs
