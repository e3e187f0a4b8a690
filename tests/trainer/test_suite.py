"""`offramp experiment suite`."""

import csv
from statistics import fmean

import pytest

from offramp_sim.engine.simulation import simulate
from offramp_sim.evaluation import tuning
from offramp_trainer.experiments import policies
from offramp_trainer.experiments.cases import TRACES, suite_cases
from offramp_trainer.experiments.suite import BUDGETS
from processes import offramp
from worlds import built_in


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_the_smoke_run_writes_figures_that_agree_and_a_second_run_reuses_them(tmp_path):
    command = ["experiment", "suite", "--budget", "smoke", "--out", tmp_path, "--data", tmp_path]
    done = offramp(*command)
    assert done.returncode == 0, done.stderr
    assert "Leaving out the case azure-llm" in done.stderr
    per_seed, summary = rows(tmp_path / "per-seed.csv"), rows(tmp_path / "summary.csv")
    assert len({row["case"] for row in summary}) >= 20
    assert {row["violations"] for row in per_seed} == {"0"}

    def cost(case, policy):
        return fmean(
            float(r["cost"]) for r in per_seed if (r["case"], r["policy"]) == (case, policy)
        )

    for row in summary:
        middle = (float(row["cost_difference_low"]) + float(row["cost_difference_high"])) / 2
        difference = cost(row["case"], row["policy"]) - cost(row["case"], "lookahead")
        assert middle == pytest.approx(difference, abs=1e-9)
    written = {path: path.stat().st_mtime_ns for path in tmp_path.glob("cache/*")}
    assert offramp(*command).stdout == done.stdout
    assert {path: path.stat().st_mtime_ns for path in tmp_path.glob("cache/*")} == written


def test_a_rule_is_tuned_on_other_seeds_than_it_is_judged_on(monkeypatch, tmp_path):
    seeds = {tuning: set(), policies: set()}
    for module, seen in seeds.items():
        monkeypatch.setattr(
            module, "simulate", lambda run, p, seen=seen: seen.add(run.seed) or simulate(run, p)
        )
    monkeypatch.setenv("OFFRAMP_CACHE_DIR", str(tmp_path))
    budget, rule = BUDGETS["standard"], policies.PolicySpec.of("priced")
    policies.eval_job(built_in(duration_s=0.01), rule, budget.seeds, budget.tune).function()
    assert seeds[policies] == set(budget.seeds)
    assert seeds[tuning]
    assert not seeds[tuning] & seeds[policies]


def test_the_public_traces_become_cases(public_data):
    cases = suite_cases(5.0, public_data)
    assert [len(cases[name].trace) for name in TRACES] == [19_366, 3993, 800]
