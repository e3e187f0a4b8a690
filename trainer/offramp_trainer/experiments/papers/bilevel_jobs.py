"""The jobs of the bi-level paper's experiment, on `iot`."""

import json
from dataclasses import replace
from functools import partial

from offramp_sim.evaluation.comparison import mean_of
from offramp_sim.run import Run
from offramp_sim.scenario.model import load_scenario
from offramp_trainer.experiments.papers.budgets import TEST_SEEDS, Budget
from offramp_trainer.experiments.papers.measures import Row, bilevel_row, trainer_code
from offramp_trainer.experiments.policies import PolicySpec
from offramp_trainer.jobs.runner import Job
from offramp_trainer.learners import randomization
from offramp_trainer.learners.base import seeded
from offramp_trainer.learners.bilevel.episodes import Trajectory
from offramp_trainer.learners.bilevel.learner import Bilevel, BilevelSettings
from offramp_trainer.learners.bilevel.paper import BilevelPaper, PaperSettings
from offramp_trainer.learners.bilevel.rewards import printed_reward
from offramp_trainer.training import denormals_flushed

LEARNERS = {"bilevel-paper": (BilevelPaper, PaperSettings), "bilevel": (Bilevel, BilevelSettings)}


def _test_runs(budget: Budget, seed: int) -> list[Run]:
    count, site = budget.bilevel_test_episodes, load_scenario("iot")
    return [Run(site, number) for number in TEST_SEEDS[seed * count : (seed + 1) * count]]


def _train(name: str, budget: Budget, seed: int) -> bytes:
    kind, defaults = LEARNERS[name]
    site, tasks = load_scenario("iot"), PaperSettings.episode_tasks
    settings = replace(defaults(), worlds=budget.bilevel_worlds, episode_tasks=tasks)
    learner = kind(
        settings, partial(randomization.same_site, scenario=site, tasks=tasks), seeded(seed), "cpu"
    )

    def row(episode: Trajectory) -> Row:
        return bilevel_row(episode.figures, episode.printed_reward, site.duration_s)

    episodes: list[Row] = []
    learner.on_episode = lambda episode: episodes.append(row(episode))
    made, planned = 0, budget.bilevel_episodes * tasks // budget.bilevel_worlds
    with denormals_flushed():
        while len(episodes) < budget.bilevel_episodes:
            learner.step(min(made / planned, 1.0))
            made += 1
    test = {"seed": seed} | mean_of(
        [row(each) for each in learner.played(_test_runs(budget, seed))]
    )
    curve = episodes[: budget.bilevel_episodes]
    return json.dumps({"rows": [test], "episodes": curve, "updates": made}).encode()


def _key(budget: Budget, *more: object) -> str:
    site = Run(load_scenario("iot")).digest
    return json.dumps([trainer_code(), site, repr(TEST_SEEDS), budget.bilevel_test_episodes, *more])


def learner_jobs(name: str, budget: Budget) -> list[Job]:
    """A job for each seed. Its result holds the training `episodes`, and one test in `rows`."""
    length = (budget.bilevel_episodes, budget.bilevel_worlds)
    return [
        Job(
            f"{name}, seed {seed}",
            _key(budget, name, length, seed),
            partial(_train, name, budget, seed),
        )
        for seed in range(budget.seeds)
    ]


def _test_policy(policy: PolicySpec, budget: Budget) -> bytes:
    policy = policy.tuned(_test_runs(budget, 0)[0]) if budget.full else policy

    def row(run: Run) -> Row:
        figures, tasks = policy.simulate(run)
        return bilevel_row(figures, printed_reward(figures, tasks), run.duration_s)

    rows = [
        {"seed": seed, "policy": policy.name} | mean_of(list(map(row, _test_runs(budget, seed))))
        for seed in range(budget.seeds)
    ]
    return json.dumps({"rows": rows}).encode()


def policy_job(policy: PolicySpec, budget: Budget) -> Job:
    """Its result holds `rows`, by seed."""
    key = _key(budget, policy.key, budget.seeds, budget.full)
    test = partial(_test_policy, policy, budget)
    return Job(f"{policy.name} on iot", key, test, cached=policy.cached)
