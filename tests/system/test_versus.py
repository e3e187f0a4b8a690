"""The parts of `make versus` on which its figures depend."""

import importlib
import math
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from offramp_sim.scenario.variations import changed

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def versus(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    names = "plain_server", "targets", "through_haproxy", "workload"
    return SimpleNamespace(**{name: importlib.import_module(f"versus.{name}") for name in names})


def first_server(versus, case):
    run = versus.targets.CASES[case].run(seed=0)
    return versus.plain_server.PlainServer(run, run.scenario.each_node[0])


@pytest.mark.parametrize(
    ("case", "arrivals_s", "status", "answers_s"),
    [
        ("two-servers", [0, 0, 0.05, 1], 200, [0.1, 0.2, 0.3, 1.1]),
        ("slow-start", [1, 2, 5], 200, [3.9, 4.0, 5.1]),
        ("stall", [9, 9.95, 11, 13], 200, [9.1, 12.05, 12.15, 13.1]),
        ("stall", [11], 200, [12.1]),
        ("always-503", [1, 1], 503, [1, 1]),
        ("hang", [1], 200, [math.inf]),
    ],
)
def test_a_plain_server_has_its_cases_trouble(versus, case, arrivals_s, status, answers_s):
    server = first_server(versus, case)
    answers = [server.answer(arrival_s, 1e8) for arrival_s in arrivals_s]
    assert answers == [(status, pytest.approx(answer_s)) for answer_s in answers_s]


def test_other_callers_take_their_share_of_a_server(versus):
    server, now_s, served = first_server(versus, "bypass"), 0.0, 0
    while now_s < 30:
        now_s, served = server.answer(now_s, 1e8)[1], served + 1
    assert served == pytest.approx(150, rel=0.25)


def test_every_scenario_is_a_case_with_requests(versus):
    assert {path.stem for path in BENCHMARKS.glob("versus/cases/*")} == set(versus.targets.CASES)
    for case in versus.targets.CASES.values():
        assert len(versus.workload.requests_of(case.run(seed=0))) > 250


def test_recovery_ends_at_the_last_loss_before_a_quiet_spell(versus):
    ends = [(12.0, "refused"), (13.5, "missed"), (15.0, "missed"), (16, "on_time"), (22, "missed")]
    replies = [versus.workload.Reply(outcome, end_s, 0.0) for end_s, outcome in ends]
    assert versus.targets.recovery_s(versus.workload.Arm("", replies, {})) == 2.0


def test_haproxy_takes_every_setting_and_retries_only_where_it_is_told_to(versus, program):
    program("haproxy")
    run = versus.targets.CASES["always-503"].run(seed=0)
    run = replace(run, scenario=changed(run.scenario, duration_s=1.0))
    arms = versus.through_haproxy.measure(run, versus.workload.requests_of(run))
    best = {
        mode: min(arm.loss for arm in arms if arm.name.endswith(mode))
        for mode in ("wait", "eject", "retry")
    }
    assert max(best["eject"], best["retry"]) < best["wait"] / 2
