"""The daemon's benchmarks take minutes, so these run their parts at a small size."""

import importlib
from pathlib import Path

import numpy as np
import pytest

from offramp.channel import connect
from offramp.errors import OfframpError
from offramp_controller.core import limits
from offramp_controller.service import terminal_service

BENCHMARKS = Path(__file__).parents[3] / "benchmarks"


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module


@pytest.mark.parametrize(
    "name", ["bench", "soak", "soak_failover", "soak_gateway", "soak_restart", "versus_haproxy"]
)
def test_a_benchmark_can_be_imported(load, name):
    load(name)


def test_no_refusal_is_timed_as_a_decision(load, serve):
    assert all(request.best_effort for request in load("speed.reference").traffic(10)[1])
    target = serve().address
    with connect(target) as channel, pytest.raises(OfframpError, match="not placed"):
        load("speed.overload").Site(target, channel, partial=True).decide_ms()


def test_rollouts_gain_from_a_better_choice_but_not_from_luck(load):
    gains = load("rollouts").gains
    assert np.array(gains(np.full((8, 2), [0.5, 1.0]))).tolist() == [[0.5, 1.0]] * 2
    assert not np.any(gains(np.full((8, 2), [-0.5, 1.0])))
    luck = np.random.default_rng(0).normal(size=(1000, 32, 2))
    low, high = np.mean([gains(savings) for savings in luck], axis=0)[:, 0]
    assert abs(low) < 0.01 < 0.05 < high


def test_the_simulator_is_judged_only_where_nothing_is_declared(load):
    versus, arm = load("versus_haproxy"), {"loss": 0.5, "simulated_loss": 0.25}
    results = [{"case": name, "offramp": [arm]} for name in ("overload", "hang", "wrong-speed")]
    assert versus.prediction_errors(results) == [0.25]


def test_the_checks_at_the_limits_pass_with_smaller_limits(load, monkeypatch):
    at_limits = load("at_limits")
    smaller = {"NODES": 20, "DRAINED_NAMES": 20, "SERVICES": 5, "TASKS_PER_BATCH": 100}
    smaller |= {"TASKS_PER_NODE": 8, "ENTRIES_PER_NODE": 16, "REMEMBERED_TASKS": 200}
    smaller |= {"REPORTS_PER_CALL": 30, "REPORT_SPREAD": 30, "SENDERS": 40, "LEARNED_SPEEDS": 20}
    for name, value in smaller.items():
        monkeypatch.setattr(limits, name, value)
    for name in ("CALLS_IN_FLIGHT", "HELD_CALLS", "OPEN_STREAMS", "UNREAD_REPLIES"):
        monkeypatch.setattr(terminal_service, name, 4)
    monkeypatch.setattr("offramp.health.WATCHERS", 4)
    monkeypatch.setattr("offramp_controller.service.server.MAX_CALLS", 100)
    monkeypatch.setattr(at_limits, "MAX_CALLS", 100)
    at_limits.main()
