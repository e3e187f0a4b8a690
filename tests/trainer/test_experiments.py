"""The papers' experiments, and how their claims are judged."""

import csv
import io
import json
import pkgutil
import re
from dataclasses import replace
from statistics import fmean

import numpy as np
import pytest
import torch

from manual import ROOT
from offramp_trainer.experiments.papers import claims
from offramp_trainer.experiments.papers.axes import FIXED, RATE
from offramp_trainer.experiments.papers.budgets import BUDGETS
from offramp_trainer.experiments.papers.plans import PLANS
from offramp_trainer.experiments.papers.plots import running_mean
from offramp_trainer.experiments.papers.rosco_jobs import learner_jobs
from offramp_trainer.experiments.papers.run import estimate
from offramp_trainer.experiments.papers.series import Series
from offramp_trainer.jobs.runner import Workers
from offramp_trainer.learners.rosco.settings import LEARNERS
from processes import offramp

NOISE = np.array([0.001, -0.002, 0.003, 0.0, -0.001])


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_the_smoke_run_writes_every_experiment_with_a_users_policy_in_it(tmp_path):
    command = ["--budget", "smoke", "--out", tmp_path, "--policy", "priced,a=2"]
    done = offramp("experiment", "papers", *command)
    assert done.returncode == 0, done.stderr
    for name in PLANS:
        per_seed, report = rows(tmp_path / name / "per-seed.csv"), tmp_path / name / "report.html"
        assert {"greedy", "lookahead", "d3qn", "priced,a=2"} < {row["line"] for row in per_seed}
        assert {row["seed"] for row in per_seed} == {"0", "1"}
        assert {float(row["violations"]) for row in per_seed} == {0}
        assert report.read_text().count("<svg") == len(list(report.parent.glob("*.png"))) > 0
        assert " src=" not in report.read_text()
        judged = rows(tmp_path / name / "claims.csv")
        assert {row["printed_verdict"] or row["realised_verdict"] for row in judged} == {
            "not converged"
        }

    def mean(line):
        own = [r for r in rows(tmp_path / "arrival-rate/per-seed.csv") if r["line"] == line]
        assert {row["tasks_per_slot"] for row in own} == {"80", "420"}
        return fmean(float(row["drop_rate"]) for row in own)

    first = rows(tmp_path / "arrival-rate/claims.csv")[0]
    found = float(first["realised_percent"])
    assert found == pytest.approx(100 * (mean("rosco") / mean("ca-rl") - 1))
    # One experiment alone finds all that it needs in the cache.
    workers = Workers(tmp_path / "cache")
    part = PLANS["ablation"](BUDGETS["smoke"], [])["fixed"]
    assert not workers.missing([job for jobs in part.values() for job in jobs])


def test_a_training_in_stages_carries_on_with_its_memory_and_its_optimiser():
    budget = replace(BUDGETS["smoke"], episodes=3, stage_episodes=1)
    third = learner_jobs("rosco", LEARNERS["rosco"], RATE, budget)[0].needs[0]
    second = third.needs[0]
    stored = second.function(second.needs[0].function())
    state = torch.load(io.BytesIO(stored))
    assert state["training"]["counts"].tolist() == [100, 100]
    finished = torch.load(io.BytesIO(third.function(stored)))
    assert finished["record"]["returns"][:-1] == state["record"]["returns"] != []
    assert not third.needs[0].keep and third.keep


def test_the_papers_budget_is_table_1s_and_says_how_long_it_takes(tmp_path):
    jobs = learner_jobs("rosco", LEARNERS["rosco"], RATE, BUDGETS["paper"])
    said = estimate(Workers(tmp_path).missing(jobs))
    assert f"{5 * 1000 * 200 * 250:,} updates" in said
    assert "hours of one core" in said or "days of one core" in said


def test_a_learners_figures_are_means_of_snapshots_from_each_of_its_last_two_quarters():
    long = BUDGETS["long"]
    assert (long.updates, long.seeds) == (400_000, 5)
    assert sorted(long.tested_episodes(0)) == list(range(310, 401, 10))
    assert sorted(long.tested_episodes(1)) == list(range(210, 301, 10))
    budget = replace(BUDGETS["smoke"], episodes=8, snapshots=2)
    job = learner_jobs("rosco", LEARNERS["rosco"], FIXED, budget)[0]
    stored = job.needs[0].function()
    training, runs = job.function.args
    learner, costs = training.learner(), {}
    for episode, weights in torch.load(io.BytesIO(stored))["record"]["snapshots"].items():
        learner.model.load_state_dict(weights)
        costs[episode] = learner.play(runs.values())[0].cost
    assert len(set(costs.values())) == 4
    result = json.loads(job.function(stored))
    assert result["rows"][0]["cost"] == pytest.approx((costs[7] + costs[8]) / 2)
    assert result["earlier_rows"][0]["cost"] == pytest.approx((costs[5] + costs[6]) / 2)


def series(level, earlier=None, updates=80_000):
    """Five seeds at one point. `earlier` is their level a quarter of the training before."""
    last, before = (
        [{"seed": seed, "drop_rate": value} for seed, value in enumerate(values)]
        for values in (level, level if earlier is None else earlier)
    )
    return Series(last, before, updates=updates)


@pytest.mark.parametrize(
    ("name", "subject", "verdict"),
    [
        ("rosco", series(0.19 + NOISE), "holds"),
        ("rosco", series(0.21 + NOISE), "does not hold"),
        ("rosco", series(0.1995 + NOISE), "does not hold"),  # no gain, and surely not the claimed
        ("rosco", series(0.1995 + 10 * NOISE), "within noise"),
        ("rosco", series(0.21 + NOISE, 0.22 + NOISE), "not converged"),  # it is catching up
        ("rosco", series(0.19 + NOISE, 0.18 + NOISE), "not converged"),  # its lead is going
        ("rosco", series(0.30 + NOISE, 0.31 + NOISE), "does not hold"),  # too slowly to matter
        ("rosco", series(0.19 + NOISE, 0.20 + NOISE), "holds"),  # its lead grows
        ("rosco", series(0.21 + NOISE, 0.22 + 10 * NOISE), "does not hold"),  # the trend is noise
        ("rosco (per slot)", series(0.21 + NOISE), "not converged"),
        ("rosco (per slot)", series(0.21 + NOISE, updates=50_000_000), "does not hold"),
    ],
)
def test_a_verdict_stands_unless_more_training_would_change_it(name, subject, verdict, monkeypatch):
    claim = claims._versus("fixed", name, "ca-rl", {"drop_rate": -4.67})
    monkeypatch.setitem(claims.CLAIMS, "ablation", [claim])
    parts = {"fixed": {name: subject, "ca-rl": series(np.full(5, 0.2))}}
    (result,) = claims.results("ablation", parts)
    assert result.realised.verdict == verdict


def test_the_best_baseline_is_the_lowest_of_them():
    levels = {"rosco": 0.2, "dqn": 0.4, "ddqn": 0.25, "ca-rl": 0.3, "ps-rl": 0.5}
    part = {
        name: series(level + NOISE) for name, level in (levels | {"greedy (fifo)": 0.6}).items()
    }
    _, (name, values) = claims.CLAIMS["terminals"][0].sides(part, "drop_rate")
    assert (name, values) == ("ddqn", pytest.approx(0.25 + NOISE))


def test_a_running_mean_uses_as_many_episodes_as_there_are():
    assert running_mean(np.array([[2.0, 4, 6, 8, 10]]), 3).tolist() == [[2, 3, 4, 6, 8]]


def test_the_table_of_equations_names_code_that_exists():
    table = (ROOT / "docs/experiments.md").read_text().partition("## From equations")[2]
    names = re.findall(r"`(offramp_[\w.]+)`", table)
    assert len(names) > 20
    assert all(callable(pkgutil.resolve_name(name)) for name in names)
