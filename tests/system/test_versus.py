"""The parts of `make versus` on which its figures depend."""

import functools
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
    names += "gateway.arms", "gateway.cases", "gateway.haproxy_model", "gateway.results"
    names += ("gateway.plot",)
    modules = {name.split(".")[-1]: importlib.import_module(f"versus.{name}") for name in names}
    return SimpleNamespace(**modules)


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


def test_each_gateway_case_has_the_load_that_it_names(versus):
    for case in versus.cases.CASES.values():
        run = case.run(seed=0)
        cycles = sum(float(request.payload) for request in versus.workload.requests_of(run))
        load = cycles / run.scenario.duration_s / run.scenario.capacity_hz
        assert load == pytest.approx(case.load_percent / 100, abs=0.005)


def test_a_server_slows_in_the_middle_of_a_request(versus):
    run = versus.cases.CASES["slowing"].run(seed=0)
    server = versus.plain_server.PlainServer(run, run.scenario.each_node[0])
    ends_s = [server.answer(arrival_s, 2e8)[1] for arrival_s in (1, 29.95, 40)]
    assert ends_s == pytest.approx([1.1, 30.1, 40.2])


@pytest.mark.parametrize(
    ("case", "offramp", "lag_s", "holds"),
    [
        ("mixed-150", 0.119, 0, True),
        ("mixed-150", 0.121, 0, False),
        ("mixed-110", 0.074, 0, True),
        ("mixed-110", 0.076, 0, False),
        ("slowing", 0.074, 0, True),
        ("slowing", 0.076, 0, False),
        ("slowing", 0.0, 0.1, False),
        ("slowing", None, 0, None),
    ],
)
def test_the_gateway_is_judged_against_haproxys_best(versus, case, offramp, lag_s, holds):
    losses = {"haproxy": 0.15, "haproxy_with_classes": 0.1, "offramp": offramp}
    result = {
        kind: [{"loss": loss, "p99_send_lag_s": lag_s}]
        for kind, loss in losses.items()
        if loss is not None
    }
    assert versus.results.judge(case, result | {"least_deadline_s": 0.6})["holds"] is holds


def test_haproxy_and_its_model_agree_on_classes_and_every_proxy_serves(versus, program):
    """Work is 2.5 times the servers' capacity, so only the classes can spare the small requests."""
    program("haproxy")
    program("nginx")
    arms, model = versus.arms, versus.haproxy_model
    case = versus.cases.Case("mixed", 250)
    run = case.run(seed=0, duration_s=1.5)
    requests = versus.workload.requests_of(run)
    plain = model.Setting("first", (100, 50, 25), (1, 1, 1), False, queue_ms=400)
    settings = {
        "plain": plain,
        "large refused": plain._replace(step_ms=model.STRICT, margins_ms=(20, 700)),
    }
    proxies = {n: functools.partial(arms.proxies.haproxy, setting=s) for n, s in settings.items()}
    proxies["nginx"] = functools.partial(arms.proxies.nginx, limited=True)
    proxies["offramp"] = arms.proxies.gateway
    figures = arms.measure(
        run, [arms.Plan(name, name, proxy, {}) for name, proxy in proxies.items()]
    )
    for name, (arm,) in figures.items():
        assert "failed" not in arm["outcomes"] or name == "nginx"  # it refuses with 502
        assert arm["outcomes"]["on_time"] and all(arm["received"].values())
    (by_class,) = figures["large refused"]
    assert by_class["by_service"]["large"] == 1.0
    assert by_class["by_service"]["small"] < figures["plain"][0]["by_service"]["small"]
    losses = [model.modelled_loss(run, requests, setting) for setting in settings.values()]
    assert losses[1] == pytest.approx(0.2, abs=0.01)
    assert losses[1] < losses[0]


def test_the_plot_has_each_proxys_best_loss_by_load(versus, tmp_path):
    def arms(*losses):
        return [{"loss": loss} for loss in losses]

    results = {
        "mixed-150": {"offramp": arms(0.1), "haproxy": arms(0.3, 0.4)},
        "mixed-70": {"offramp": arms(0.0), "haproxy": arms(0.02, 0.05)},
        "uniform-90": {"nginx": arms(0.03)},
        "slowing": {"offramp": arms(0.9)},
    }
    figure = versus.plot.draw(results, tmp_path / "plot.png")
    drawn = [[line.get_xydata().tolist() for line in axes.lines] for axes in figure.axes]
    assert drawn == [[[[70, 0.02], [150, 0.3]], [[70, 0.0], [150, 0.1]]], [[[90, 0.03]]]]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
