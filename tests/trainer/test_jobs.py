"""The runner of experiments, on local cores."""

import os
import signal
import subprocess
import sys
from functools import partial

import psutil
import pytest

from job_functions import die, holder, job, listing, ran, refuse, stages, threads
from offramp.errors import OfframpError, UsageError
from offramp_trainer.experiments.tables import csv_text
from offramp_trainer.jobs import local_pool
from offramp_trainer.jobs.runner import Job, Workers
from real_site import HELPERS


@pytest.fixture
def workers(tmp_path):
    return Workers(tmp_path / "cache")


def titles(jobs):
    return [each.title for each in jobs]


def test_equal_jobs_run_once_and_all_start_in_the_order_given(tmp_path, workers, monkeypatch):
    monkeypatch.setattr(local_pool, "core_count", lambda: 1)
    new = partial(job, tmp_path)
    jobs = [new("c", new("b"), new("a"), new("b")), new("d"), new("a"), new("c", new("a"))]
    assert titles(workers.missing(jobs)) == ["b", "a", "c", "d", "c"]
    assert workers.run(jobs) == [b"babc", b"d", b"a", b"ac"]
    assert ran(tmp_path) == ["b", "a", "c", "d", "c"]


def test_a_cached_job_needs_neither_its_needs_nor_a_process(tmp_path, workers, monkeypatch):
    first = job(tmp_path, "a")
    last = job(tmp_path, "b", first)
    workers.run([last])
    next(tmp_path.glob(f"cache/{first.digest}*")).unlink()
    monkeypatch.delattr(local_pool.LocalPool, "start")
    again = Workers(tmp_path / "cache")
    assert again.missing([last]) == []
    assert again.run([last]) == [b"ab"]
    assert ran(tmp_path) == ["a", "b"]


def test_a_damaged_file_is_computed_again(tmp_path, workers):
    jobs = [job(tmp_path, "word")]
    workers.run(jobs)
    (path,) = tmp_path.glob("cache/*.result")
    whole = path.read_bytes()
    for damaged in (b"", whole[:-1], whole[:-1] + b"k", whole + b"\n", b"\xff" * 200):
        path.write_bytes(damaged)
        assert workers.run(jobs) == [b"word"]
        assert path.read_bytes() == whole


def test_what_rests_on_an_uncached_job_runs_every_time(tmp_path, workers):
    stage = job(tmp_path, "a", keep=False)
    jobs = [job(tmp_path, "c", job(tmp_path, "b", stage, cached=False))]
    assert workers.run(jobs) == workers.run(jobs) == [b"abc"]
    assert ran(tmp_path) == ["a", "b", "c", "b", "c"]


def test_a_long_chain_keeps_one_stage_at_a_time(tmp_path, workers):
    stage = job(tmp_path, "a", keep=False)
    for number in range(1100):  # deeper than Python recurses
        stage = Job(
            "stage", str(number), partial(listing, tmp_path / "cache"), (stage,), keep=False
        )
        if number == 20:
            early = stage
    assert len(workers.missing([stage])) == 1101
    assert workers.run([early]) == [b"1"]
    assert len(workers.missing([stage])) == 1079


def test_a_stage_stays_until_its_last_reader_is_stored(tmp_path, workers):
    stage = job(tmp_path, "a", keep=False)
    reader = job(tmp_path, "b", stage)
    with pytest.raises(RuntimeError, match=r"(?s)late: .*Traceback.*TypeError"):
        workers.run([Job("late", "late", refuse, (reader, stage))])
    assert workers.run([job(tmp_path, "c", reader, stage)]) == [b"abac"]
    assert ran(tmp_path) == ["a", "b", "c"]
    assert titles(workers.missing([stage, reader])) == ["a"]


def test_failures_name_their_job_and_the_workers_go_on(workers):
    with pytest.raises(UsageError, match=r"^first: no such node$"):
        workers.run([Job("first", "1", refuse)])
    with pytest.raises(OfframpError, match="second: its worker was killed"):
        workers.run([Job("second", "2", die)])
    assert workers.run([Job("third", "3", threads)]) == [b"1"]


def test_a_cache_that_cannot_be_written_fails_before_the_work(tmp_path, workers):
    (tmp_path / "cache").write_text("a file")
    with pytest.raises(OfframpError, match="cannot write"):
        workers.run([job(tmp_path, "a")])
    assert not (tmp_path / "log").exists()


@pytest.mark.parametrize("how", ["kill -9", "Ctrl-C"])
def test_a_stopped_run_leaves_no_worker_and_resumes(tmp_path, workers, how):
    command = [sys.executable, "-c", "import job_functions; job_functions.main()", tmp_path]
    options = {"cwd": HELPERS, "start_new_session": True, "text": True}
    with subprocess.Popen(command, stderr=subprocess.PIPE, **options) as process:
        try:
            worker = psutil.Process(holder(tmp_path))
            if how == "Ctrl-C":
                os.killpg(process.pid, signal.SIGINT)
            else:
                process.kill()
            _, said = process.communicate(timeout=60)  # a worker would hold the pipe open
        finally:
            process.kill()
    if how == "Ctrl-C":
        assert not worker.is_running()
        assert "The same command resumes" in said and "Traceback" not in said
    assert titles(workers.missing([stages(tmp_path)])) == ["c"]
    assert workers.run([stages(tmp_path)]) == [b"abc"]
    assert ran(tmp_path) == ["a", "b", "c"]
    assert len(list(tmp_path.glob("cache/*.result"))) == 1


def test_csv_cells_are_never_formulas():
    rows = [{"policy": "=1+1", "cost": -1.5}, {"cost": 2, "policy": "a,b", "seed": 3}]
    assert csv_text(rows) == 'policy,cost,seed\n\'=1+1,-1.5,\n"a,b",2,3\n'
