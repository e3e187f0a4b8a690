"""`offramp train --trace`."""

from dataclasses import replace

import numpy as np
import pytest

from in_process import result
from offramp.errors import OfframpError
from offramp_controller.policies import load_policy
from offramp_sim.replay.harness import replay
from offramp_trainer import training
from offramp_trainer.checkpoint import Checkpoint
from offramp_trainer.learners.d3qn.learner import D3qnSettings
from offramp_trainer.plan import Plan
from offramp_trainer.site_log import SiteLog
from offramp_trainer.verdict import print_verdict
from processes import offramp
from worlds import built_in, plain, scripted

BRIEF = D3qnSettings(updates=3, worlds=2, episode_tasks=200, batch=16, memory=1000)


def numbered_log(times):
    """Each task's size is its row."""
    site = plain(
        links={"uplink_bits_per_s": 1e9},
        tasks={"size_bytes": 1, "work_cycles": 0.5, "deadline_s": 2},
    )
    return SiteLog(scripted(site, time=times, size=np.arange(len(times))))


def rows_of(runs):
    return np.concatenate([run.trace.columns["size"] for run in runs])


def test_training_validation_and_the_verdict_share_no_task():
    log = numbered_log(np.arange(4000.0))
    plan, random = Plan(BRIEF, scenario=plain(), log=log), np.random.default_rng(0)
    trained = rows_of(plan.sites(200)(random) for _ in range(500))
    assert (trained.min() < 50, 2350 < trained.max() < 2400) == (True, True)
    validated = rows_of(plan.validation())
    assert 2400 <= validated.min() <= validated.max() < 3000
    assert list(rows_of([log.unseen_run()])) == list(range(3000, 4000))


def test_an_episode_skips_long_silences_and_the_verdict_keeps_them():
    times = np.arange(4000.0) + 1e4 * (np.arange(4000) // 100)
    log = numbered_log(times)
    gaps = np.diff(log.episode(np.random.default_rng(0), log.training, 200).trace.columns["time"])
    assert gaps.max() / gaps.min() == pytest.approx(200)
    assert 0.8 <= gaps.min() <= 1.25
    assert list(log.unseen_run().trace.columns["time"]) == list(times[3000:] - times[3000])


@pytest.mark.parametrize("seeds", [1, 3])
@pytest.mark.parametrize(
    ("old", "tuned", "verdict"),
    [("random", "d3qn", "better"), ("d3qn", "random", "worse"), ("greedy", "greedy", "no better")],
)
def test_the_verdict_follows_the_cost(capsys, seeds, old, tuned, verdict):
    runs = [built_in(seed=seed, duration_s=0.5) for seed in range(seeds)]
    print_verdict(load_policy(old), load_policy(tuned), runs, "it")
    assert f"On it, the tuned policy is {verdict} than {old}." in capsys.readouterr().out


def test_a_short_log_is_refused():
    with pytest.raises(OfframpError, match=r"at least 2,000 tasks.*has 1,999"):
        numbered_log(np.arange(1999.0))


def test_a_run_resumes_only_on_its_own_log(tmp_path):
    log = numbered_log(np.arange(4000.0))
    plan = Plan(BRIEF, scenario=plain(), log=log)
    training.train(plan, tmp_path)
    assert Checkpoint.load(tmp_path).plan == plan
    with pytest.raises(OfframpError, match="differs in its trace"):
        training.train(replace(plan, log=numbered_log(np.arange(4001.0))), tmp_path, resume=True)


def test_a_request_log_alone_gives_a_verdict_and_a_bundle(tmp_path):
    random = np.random.default_rng(0)
    times, run_times = np.cumsum(random.exponential(0.02, 2000)), random.uniform(10, 90, 2000)
    lines = (
        f"{time:.4f},{ms:.1f},s{i % 3}"
        for i, (time, ms) in enumerate(zip(times, run_times, strict=True))
    )
    (tmp_path / "log.csv").write_text("\n".join(["timestamp,duration_ms,server", *lines]))
    flags = ["--trace", tmp_path / "log.csv", "--deadline", "200ms", "--out", tmp_path / "run"]
    done = offramp("train", "--from", "d3qn", "--updates", "2", *flags)
    assert done.returncode == 0, done.stderr
    assert "3 nodes" in done.stdout
    assert "whose tasks training never saw, the tuned policy is no better than d3qn." in done.stdout
    (tmp_path / "log.csv").unlink()
    assert offramp("export", tmp_path / "run").returncode == 0


def test_a_controllers_decision_log_gives_a_verdict_and_a_bundle(serve, tmp_path):
    log, run = tmp_path / "decisions.jsonl", tmp_path / "run"
    server = serve(policy="greedy", clock="replay", decision_log=log)
    tasks = replay(built_in(duration_s=1), server.address, None).figures.tasks
    server.close()
    done = offramp("train", "--from", "d3qn", "--updates", "2", "--trace", log, "--out", run)
    assert done.returncode == 0, done.stderr
    assert "8 nodes" in done.stdout
    assert "whose tasks training never saw, the tuned policy is no better than d3qn." in done.stdout
    assert offramp("export", run).returncode == 0
    again = result(f"simulate --trace {log} --policy {run}.onnx")
    assert (again["tasks"], again["fallbacks"]) == (tasks, 0)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [("--deadline 1s", "need --trace"), ("--trace log.csv --fit", "needs --scenario")],
)
def test_flags_that_do_not_go_together_are_refused(flags, cause):
    done = offramp("train", *flags.split())
    assert (done.returncode, cause in done.stderr) == (2, True)
