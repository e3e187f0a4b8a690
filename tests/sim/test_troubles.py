"""Overload and other troubles, with default settings: nothing collapses, and all recovers."""

from dataclasses import replace

import numpy as np
import pytest

from offramp_controller.core.enums import Outcome
from offramp_controller.policies import load_policy
from offramp_sim.engine.simulation import Simulation
from offramp_sim.run import Run
from offramp_sim.scenario.variations import changed
from troubles import WORK, agent, drop_rate, event, random_site, random_trouble, server, site
from worlds import built_in, plain, play, scripted

DECLARED = {"work_declared": True}
RULES = ["least-loaded", "lookahead", "greedy", "round-robin", "two-choices"]


def dropped(run, policy="d3qn"):
    return play(run, policy)[0].drop_rate


def without_admission(run):
    control = {"admission": False, "hold": False}
    return replace(run, scenario=changed(run.scenario, control=control))


def mean_dropped(run, policy="d3qn", seeds=3):
    return np.mean([dropped(run.with_seed(seed), policy) for seed in range(seeds)])


# The simulated troubles themselves


def outcomes(node=None, times=(0, 0, 0), deadline=100, **changes):
    scenario = plain(node, **changes)
    tasks = play(scripted(scenario, time=times, work=2, deadline=deadline))[1]
    return [
        task["end_s"] if task["outcome"] == Outcome.ON_TIME else Outcome(task["outcome"]).name
        for task in tasks
    ]


def test_a_plain_server_works_through_abandoned_requests():
    tasks = {"times": (0, 0, 0, 0), "deadline": (1, 1, 1, 100)}
    assert outcomes({"agent": False}, control={"hold": False}, **tasks) == ["MISSED"] * 3 + [8]
    assert outcomes({"cancels_running": False}, **tasks) == ["MISSED"] * 3 + [4]


@pytest.mark.parametrize("has_agent", [True, False])
def test_a_node_can_start_slowly_stall_hang_and_refuse(has_agent):
    node, times = {"agent": has_agent}, (2, 40)
    assert outcomes(node | {"warm_up_s": 3}, times) == [7, 42]
    assert outcomes(node, times, events=[event(3, "stall", for_s=5)]) == [9, 42]
    for action, outcome in (("hang", "MISSED"), ("refuse", "REFUSED")):
        events = [event(1, action), event(30, "recover")]
        assert outcomes(node, times, deadline=20, events=events) == [outcome, 42]


def test_bypassing_traffic_takes_its_share_of_a_node():
    run = without_admission(site([server(0.1, background_load=0.4)], 2, 100, duration_s=600))
    # M/D/1 at a load of 0.6: the mean wait is 0.75 run times.
    assert play(run, "least-loaded")[0].mean_delay_s == pytest.approx(0.175, rel=0.1)


# Overload


@pytest.mark.parametrize("node", [server, agent])
@pytest.mark.parametrize("policy", ["d3qn", "least-loaded"])
def test_a_tenth_too_much_loses_about_a_tenth(node, policy):
    run = site([node(0.06), node(0.12), node(0.24)], 1.1 * (1 / 0.06 + 1 / 0.12 + 1 / 0.24), 0.6)
    figures = play(run, policy)[0]
    assert figures.drop_rate < 0.13
    assert figures.outcomes["missed"] < 0.01 * figures.tasks


def test_plain_servers_collapse_without_admission():
    run = site([server(0.21, count=2)], 12.5, 2)
    assert dropped(run) < 0.27
    assert dropped(without_admission(run), "least-loaded") > 0.5


def test_an_agent_that_gets_half_too_much_does_all_that_it_can():
    figures = play(site([agent(0.1)], 15, 1, duration_s=20), "d3qn")[0]
    assert figures.outcomes["on_time"] >= 190


def test_after_a_burst_misses_stop_within_two_deadlines():
    times = np.sort([*np.arange(0, 20, 0.06), *np.linspace(10, 10.5, 200)])
    scenario = site([server(0.06), server(0.12), server(0.24)], 1, 0.6).scenario
    tasks = play(scripted(scenario, time=times, work=WORK, deadline=0.6), "d3qn")[1]
    assert drop_rate(tasks) > 0.2
    assert drop_rate(tasks[tasks["arrival_s"] > 10.5 + 1.2]) == 0


# Estimates


def test_a_server_that_was_slow_to_start_is_used_again():
    assert mean_dropped(site([server(0.2, warm_up_s=2.8), server(0.2, count=2)], 11, 2)) < 0.03


def test_hidden_content_is_learned_and_costs_d3qn_no_more_than_a_rule():
    run = site([server(0.025, count=4)], 20, 0.5, {"slow_share": 0.2, "slow_factor": 16})
    best = min(mean_dropped(run, rule) for rule in RULES)
    assert mean_dropped(run) < best + 0.01  # about two standard errors
    simulation = Simulation(run)
    simulation.play(load_policy("d3qn").policy)
    known = simulation.controller.site.run_times.estimate("default", False)
    speeds = known.speeds.values()
    means_s = [known.work.curve.cycles(1000) / speed.measured_hz for speed in speeds]
    assert np.mean(means_s) == pytest.approx(0.1, rel=0.35)
    assert np.mean([speed.spread for speed in speeds]) == pytest.approx(1.5, rel=0.35)


@pytest.mark.parametrize("tasks", [{}, DECLARED], ids=["undeclared", "declared"])
def test_a_node_that_overstates_its_speed_is_corrected_within_seconds(tasks):
    honest = agent(0.1, count=3, speed_declared=True)
    run = site([honest | {"count": 1, "declared_speed_hz": 1e10}, honest], 34, 0.6, tasks)
    records = play(run, "d3qn")[1]
    later = records[records["arrival_s"] > 3]
    assert drop_rate(later) < 0.01
    assert 0.15 < (later["ran_on"] == 0).mean() < 0.35


@pytest.mark.parametrize("declared_hz", [1e8, 5e7])
def test_a_node_that_understates_its_speed_is_found_out(declared_hz):
    node = agent(0.1, speed_declared=True, declared_speed_hz=declared_hz)
    records = play(site([node], 5, 0.6, DECLARED, duration_s=80), "d3qn")[1]
    assert drop_rate(records[:10]) == 1
    assert drop_rate(records[records["arrival_s"] > 45]) < 0.05


@pytest.mark.parametrize("factor", [1e-8, 1e10])
def test_a_terminal_that_declares_absurd_work_harms_no_other(factor):
    terminal = {"speed_hz": 1e9, "cpu": "none"}
    terminals = [terminal | {"declared_work_factor": factor}, terminal | {"count": 3}]
    tasks = DECLARED | {"work_error": 0.5}
    run = site([server(0.1, count=3, speed_declared=True)], 24, 0.6, tasks, terminals=terminals)
    records = play(run, "d3qn")[1]
    assert drop_rate(records[records["terminal"] > 0]) < 0.02


def test_a_first_request_with_a_day_to_spare_changes_little():
    run = built_in().shortened(5000)
    usual = play(run, "d3qn")[1]
    names = {"time": "arrival_s", "size": "size_bytes", "work": "work_cycles"}
    columns = {key: usual[name] for key, name in names.items()}
    columns |= {name: usual[name] for name in ("priority", "terminal", "service")}
    rates = []
    for first_s in (usual["deadline_s"][0], 86_400):
        deadlines_s = [first_s, *usual["deadline_s"][1:]]
        rates.append(dropped(scripted(run.scenario, deadline=deadlines_s, **columns)))
    assert rates[1] == pytest.approx(rates[0], abs=0.01)


# Health


@pytest.mark.parametrize("action", ["hang", "refuse"])
def test_a_broken_server_is_set_aside_and_used_again_once_it_recovers(action):
    events = [event(0, action), event(20, "recover")]
    run = site([server(0.1, count=3, speed_declared=True)], 12, 0.6, DECLARED, events=events)
    records = play(replace(run, scenario=changed(run.scenario, duration_s=80)), "d3qn")[1]
    assert (records[records["arrival_s"] < 20]["node"] == 0).sum() <= 12
    assert drop_rate(records) < 0.02
    assert (records[records["arrival_s"] > 60]["ran_on"] == 0).mean() > 0.1


def test_a_broken_link_keeps_only_its_terminal_from_the_node():
    terminal = {"speed_hz": 1e9, "cpu": "none"}
    terminals = [terminal | {"broken_links": ["node-0"]}, terminal]
    records = play(site([server(0.02), server(0.1)], 8, 0.6, terminals=terminals), "greedy")[1]
    bad, good = (records[records["terminal"] == index]["node"] for index in (0, 1))
    assert (bad == 0).mean() < 0.1
    assert (good == 0).mean() > 0.9


# Any site


@pytest.mark.parametrize("seed", range(16))
def test_overload_leaves_most_of_the_work_on_time(seed):
    def work_on_time(load):
        tasks = play(random_site(seed, load), "d3qn")[1]
        return tasks["real_cycles"][tasks["outcome"] == Outcome.ON_TIME].sum()

    assert min(work_on_time(1.5), work_on_time(3)) >= 0.85 * work_on_time(1)


@pytest.mark.parametrize("seed", range(32))
def test_once_a_trouble_has_passed_the_drop_rate_returns(seed):
    def later_drop_rate(run: Run):
        tasks = play(run, "d3qn")[1]
        return drop_rate(tasks[tasks["arrival_s"] > 25])

    run = random_site(seed, 0.7)
    assert later_drop_rate(random_trouble(seed, run, 8, 13)) <= later_drop_rate(run) + 0.05


@pytest.mark.parametrize("rate_per_s", [40, 150])
def test_a_shared_core_that_is_flooded_from_the_start_still_learns_to_refuse(rate_per_s):
    run = site([agent(0.1, discipline="shares")], rate_per_s, 1.0, duration_s=20)
    tasks = play(run)[1]
    later = tasks[tasks["arrival_s"] > 10]
    assert (later["outcome"] == Outcome.ON_TIME).sum() > 0.85 * 100
