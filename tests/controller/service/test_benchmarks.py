"""The daemon's benchmarks take minutes, so these run their parts at a small size."""

import importlib
from pathlib import Path

import pytest

from offramp.channel import connect
from offramp.errors import OfframpError

BENCHMARKS = Path(__file__).parents[3] / "benchmarks"


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module


@pytest.mark.parametrize("name", ["bench", "soak", "soak_failover", "versus_haproxy"])
def test_a_benchmark_can_be_imported(load, name):
    load(name)


def test_no_refusal_is_timed_as_a_decision(load, serve):
    assert all(request.best_effort for request in load("speed.reference").traffic(10)[1])
    target = serve().address
    with connect(target) as channel, pytest.raises(OfframpError, match="not placed"):
        load("speed.overload").Site(target, channel, partial=True).decide_ms()


def test_the_simulator_is_judged_only_where_nothing_is_declared(load):
    versus, arm = load("versus_haproxy"), {"loss": 0.5, "simulated_loss": 0.25}
    results = [{"case": name, "offramp": [arm]} for name in ("overload", "hang", "wrong-speed")]
    assert versus.prediction_errors(results) == [0.25]
