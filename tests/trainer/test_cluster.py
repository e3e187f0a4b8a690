"""The same jobs on two Dask workers, which lack the user's files."""

import os
import pickle
import shutil
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
from distributed import LocalCluster

from job_functions import held, holder, job, refuse
from offramp.errors import OfframpError, UsageError
from offramp_controller.policies import load_policy
from offramp_controller.policies.bundle import bundle_path
from offramp_sim.engine.simulation import simulate
from offramp_sim.run import Run
from offramp_sim.scenario.model import load_scenario
from offramp_trainer.experiments.papers.axes import FIXED
from offramp_trainer.experiments.papers.budgets import BUDGETS
from offramp_trainer.experiments.papers.rosco_jobs import learner_jobs
from offramp_trainer.experiments.policies import PolicySpec, eval_job, read_eval
from offramp_trainer.jobs import cluster
from offramp_trainer.jobs.runner import Job, Workers
from offramp_trainer.learners.rosco.settings import LEARNERS

RUN = Run(load_scenario("reference")).shortened(200)
ROTATION = """
from offramp_controller.policies import Choice

class Rotation:
    turn = 0

    def choose(self, view):
        self.turn += 1
        return Choice.on(view.options["node"][self.turn % len(view.options)])

policy = Rotation()
"""


def loopback_cluster(n_workers, **options):
    # With no dashboard the scheduler still serves HTTP, by default on a fixed port.
    http = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    return LocalCluster(
        host="127.0.0.1",
        n_workers=n_workers,
        threads_per_worker=1,
        dashboard_address=None,
        scheduler_kwargs=http,
        **options,
    )


@pytest.fixture(scope="module")
def address():
    with loopback_cluster(2) as started:
        yield started.scheduler_address


@pytest.fixture
def policies(tmp_path, monkeypatch):
    """A rule, a bundle and a module, whose files are gone by the time that they run."""
    folder = tmp_path / "own"
    folder.mkdir()
    (folder / "rotation.py").write_text(ROTATION)
    shutil.copy(bundle_path("d3qn"), folder / "mine.onnx")
    monkeypatch.syspath_prepend(folder)
    found = [PolicySpec.of(spec) for spec in ("greedy", f"{folder}/mine.onnx", "rotation:policy")]
    shutil.rmtree(folder)
    del sys.modules["rotation"]
    return found


def test_a_cluster_that_loses_a_worker_gives_the_local_results(tmp_path, address, policies):
    jobs = [eval_job(RUN, policy, [1, 2], tune=False) for policy in policies]
    local = Workers(tmp_path / "local").run(jobs)
    jobs[1] = replace(jobs[1], function=partial(held, tmp_path, jobs[1].function))
    workers = Workers(tmp_path / "far", address)
    with ThreadPoolExecutor(1) as thread:
        killed = thread.submit(lambda: os.kill(holder(tmp_path), signal.SIGKILL))
        assert workers.run(jobs) == local
        killed.result()
        assert workers.missing(jobs) == jobs[2:]
    expected = [simulate(RUN.with_seed(seed), load_policy("d3qn").policy) for seed in (1, 2)]
    assert read_eval(local[1]).figures == expected


def test_a_learner_trains_to_the_same_figures_on_a_cluster(tmp_path, address):
    test = learner_jobs("rosco", LEARNERS["rosco"], FIXED, BUDGETS["smoke"])[0]
    workers = Workers(tmp_path, address)
    assert workers.run([test]) == [test.function(test.needs[0].function())]


def test_a_policy_spec_loads_a_new_policy_and_its_key_follows_its_content(policies):
    rule, bundle, module = pickle.loads(pickle.dumps(policies))
    assert simulate(RUN, module.load().policy) == simulate(RUN, module.load().policy)
    assert [each.cached for each in (rule, bundle, module)] == [True, True, False]
    assert replace(bundle, bundle=bundle_path("bilevel").read_bytes()).key != bundle.key
    with pytest.raises(UsageError, match="did you mean 'greedy'"):
        PolicySpec.of("gredy")


def test_errors_and_large_results_come_back_from_a_cluster(tmp_path, address, recwarn):
    large = Job("large", "large", partial(bytes, 12_000_000))
    workers = Workers(tmp_path / "cache", address)
    with pytest.raises(UsageError, match=r"^first: no such node$"):
        workers.run([Job("first", "1", refuse)])
    assert workers.run([job(tmp_path, "a", large)]) == [bytes(12_000_000) + b"a"]
    assert not [each for each in recwarn if "large graph" in str(each.message)]


def test_workers_with_other_code_are_refused(tmp_path, address, monkeypatch):
    monkeypatch.setattr(cluster, "code_digest", lambda: "newer")
    workers = Workers(tmp_path / "cache", address)
    with pytest.raises(OfframpError, match=r"worker tcp://127.0.0.1:\d+ runs other Offramp code"):
        workers.run([job(tmp_path, "a")])
    assert not (tmp_path / "log").exists()


def test_a_scheduler_that_goes_away_is_an_error(tmp_path, monkeypatch):
    with loopback_cluster(0) as empty:
        workers = Workers(tmp_path, empty.scheduler_address)
        monkeypatch.setattr(cluster, "note", lambda _waiting: empty.close())
        monkeypatch.setattr(cluster, "_CONNECT_S", 2)
        with pytest.raises(OfframpError, match="lost the Dask scheduler"):
            workers.run([job(tmp_path, "a")])


def test_a_missing_scheduler_or_library_is_named(tmp_path, monkeypatch):
    def run(address):
        Workers(tmp_path, address).run([job(tmp_path, "a")])

    monkeypatch.setattr(cluster, "_CONNECT_S", 0.3)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(OfframpError, match=f"cannot reach the Dask scheduler at {address}"):
            run(address)
        for wrong in ("", "127.0.0.1:port", address.replace("tcp", "http")):
            with pytest.raises(UsageError, match="takes an address such as"):
                run(wrong)
        monkeypatch.setitem(sys.modules, "distributed", None)
        with pytest.raises(OfframpError, match="`cluster` extra"):
            run(address)
