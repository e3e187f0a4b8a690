"""What holds in every run, whatever the site and the policy."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from offramp.words import OUTCOMES
from offramp_controller.core.decision.context import LOCAL
from offramp_controller.policies import Choice, load_policy
from offramp_controller.policies.bundle import SHIPPED
from offramp_controller.policies.rules import RULES
from offramp_sim.engine.simulation import Simulation, simulate
from offramp_sim.evaluation.tuning import tuned
from offramp_sim.run import Run
from offramp_sim.scenario.model import BUILT_IN
from offramp_sim.scenario.site import site_nodes
from offramp_sim.scenario.variations import changed, slowed, with_nodes
from offramp_sim.workload.tasks import chunks
from worlds import any_edge_run, any_run, built_in, plain, play, scripted

POLICIES = [*RULES, *SHIPPED]
policies = st.sampled_from(POLICIES)


@settings(max_examples=120)
@given(any_run(troubled=True) | any_edge_run(), policies)
def test_every_task_ends_once_and_only_where_it_may(run, policy):
    figures, tasks = play(run, policy)
    count = sum(map(len, chunks(run.scenario, run.seed)))
    assert tasks["handle"].tolist() == list(range(count))
    assert sum(figures.outcomes.values()) == figures.tasks == count
    assert not np.any(tasks["outcome"] == 0)
    assert np.all(tasks["end_s"] >= tasks["arrival_s"])
    assert figures.violations == figures.fallbacks == 0
    nodes, services = site_nodes(run.scenario, run.seed), run.scenario.services
    on_time = tasks[tasks["outcome"] == 1]
    assert np.all(on_time["end_s"] <= on_time["arrival_s"] + on_time["deadline_s"] + 1e-9)
    for task in tasks[(tasks["node"] >= 0) & (tasks["route"] == 0)]:
        assert services[task["service"]].name in nodes[task["node"]].services


@given(any_run(troubled=False), policies)
def test_with_exact_knowledge_no_limit_is_passed(run, policy):
    figures, _ = play(run, policy)
    assert figures.refusals == 0
    simulation, random = Simulation(run), np.random.default_rng(0)
    choice = LOCAL
    while simulation.step(choice):
        queues = [node.queue for node in simulation.world.nodes]
        assert all(queue.backlog_cycles <= queue.limit_cycles * (1 + 1e-9) for queue in queues)
        assert all(len(queue.jobs) <= queue.limit_jobs for queue in queues)
        nodes = [candidate.node for candidate in simulation.context.candidates]
        # The mask brought the eligible nodes up to now; the truth is at the last event.
        # With admission on, only a heartbeat shows that an agent has given up a task.
        assert run.scenario.control.admission or all(
            n.queue.backlog_cycles <= queues[n.handle].backlog_cycles + 1e-9 for n in nodes
        )
        choice = nodes[random.integers(len(nodes))].handle if nodes else LOCAL


@given(any_run(troubled=True), st.sampled_from(["random", "bilevel", "threshold,share=0.4"]))
def test_a_terminals_shares_never_sum_above_one(run, policy):
    run = replace(run, scenario=changed(run.scenario, terminals={"cpu": "shares"}))
    _, tasks = play(run, policy)
    done = tasks[(tasks["ran_on"] == LOCAL) & (tasks["outcome"] == 1)]
    speeds = np.array([terminal.queue.speed_hz for terminal in Simulation(run).world.terminals])
    starts = done["end_s"] - done["real_cycles"] / (done["used_share"] * speeds[done["terminal"]])
    for task, start in zip(done, starts, strict=True):
        beside = (done["terminal"] == task["terminal"]) & (starts <= start + 1e-9)
        assert done["used_share"][beside & (done["end_s"] > start + 1e-9)].sum() <= 1 + 1e-9


@pytest.mark.parametrize("scenario", BUILT_IN)
def test_every_policy_runs_on_every_scenario_and_meets_the_same_tasks(scenario):
    run = built_in(scenario).shortened(600)
    played = [play(run, policy) for policy in POLICIES]
    fields = ["arrival_s", "size_bytes", "real_cycles", "deadline_s", "priority", "terminal"]
    first = played[-1][1]
    for figures, tasks in played:
        assert figures.violations == figures.fallbacks == 0
        assert np.array_equal(tasks[fields], first[fields])
        same_node = (tasks["node"] == first["node"]) & (tasks["node"] >= 0)
        same_node &= not run.scenario.steps  # a step's upload depends on the steps before it
        assert np.array_equal(tasks["upload_s"][same_node], first["upload_s"][same_node])


def test_one_seed_gives_one_result():
    run = built_in(duration_s=1, tasks={"work_error": 0.3})
    assert play(run, "random")[0] == play(run, "random")[0]
    assert play(run, "random")[0] != play(run.with_seed(1), "random")[0]


@pytest.mark.parametrize("policy", ["lookahead", "random", "softmax"])
def test_stepping_a_simulation_decides_as_playing_it_does(policy):
    run, chooser = built_in(duration_s=0.3), load_policy(policy).policy
    simulation, choice = Simulation(run), (LOCAL, 1.0)
    while simulation.step(*choice):
        choice = chooser.choose(simulation.context) if simulation.context.candidates else (LOCAL, 1)
    assert simulation.world.finish() == play(run, policy)[0]


@pytest.mark.parametrize("choice", [Choice.on(1), Choice.local(), Choice.on(2**70), None])
def test_a_choice_against_the_mask_falls_back_to_a_rule(choice):
    class Stubborn:
        def choose(self, view):
            return choice

    site = plain(nodes=[{"speed_hz": 1}, {"speed_hz": 9, "services": []}])
    figures, tasks = play(scripted(site, time=[0, 1]), Stubborn())
    assert (figures.fallbacks, figures.violations) == (2, 0)
    assert tasks["node"].tolist() == [0, 0]


def test_the_simulators_own_check_catches_a_broken_mask():
    nodes = [{"speed_hz": 1}, {"speed_hz": 1, "queue_limit_s": 1.5}]
    simulation = Simulation(scripted(plain(nodes=nodes), time=[0, 0, 0]))
    simulation.step()
    simulation.world.nodes[0].spec.speeds_hz.clear()
    simulation.controller.site.nodes.by_name["node-1"].queue.limit_cycles = np.inf
    for choice in (0, 1, 1):
        simulation.step(choice)
    assert simulation.world.finish().violations == 2


def outage(node, from_s, to_s=1e6):
    return [
        {"at_s": from_s, "node": node, "action": "fail"},
        {"at_s": to_s, "node": node, "action": "recover"},
    ]


def test_a_dead_node_is_chosen_until_it_is_missed_and_again_once_it_is_back():
    site = plain(terminal={"cpu": "parallel"}, events=outage("node-0", 10.2, 20.2))
    figures, tasks = play(scripted(site, time=[5, 11, 13, 14, 20.5, 22], work=0.5, deadline=2))
    assert tasks["node"].tolist() == [0, 0, 0, LOCAL, LOCAL, 0]
    assert tasks["ran_on"].tolist() == [0, LOCAL, LOCAL, LOCAL, LOCAL, 0]
    assert figures.drop_rate == 0


@pytest.mark.parametrize(
    ("spare", "deadline_s", "outcome", "end_s"),
    [(True, 20, "on_time", 3 + 2 + 5), (True, 9, "missed", 9), (False, 20, "failed", 3)],
)
def test_a_task_lost_in_a_crash_is_sent_again_to_its_fallback(spare, deadline_s, outcome, end_s):
    site = plain(nodes=[{"speed_hz": 1}] * (1 + spare), events=outage("node-0", 3))
    _, tasks = play(scripted(site, time=[0, 30], size=2, work=5, deadline=deadline_s))
    assert (OUTCOMES[tasks["outcome"][0]], tasks["end_s"][0]) == (outcome, end_s)


def test_a_refused_task_tries_each_fallback_after_an_upload_to_each():
    """No heartbeat has yet said that the nodes slowed, so they are fuller than they seem."""
    nodes = [{"speed_hz": 1, "queue_limit_tasks": 1}] * 2
    slow = [{"at_s": 0.5, "node": f"node-{i}", "action": "slow", "factor": 0.01} for i in (0, 1)]
    site = plain(terminal={"cpu": "parallel", "speed_hz": 0.1}, nodes=nodes, events=slow, slot_s=50)
    figures, tasks = play(scripted(site, time=[0, 0, 5, 20], size=[0, 0, 2, 0], work=1))
    assert (tasks["node"][2], tasks["ran_on"][2], tasks["refusals"][2]) == (0, LOCAL, 2)
    assert (tasks["end_s"][2], figures.violations) == (5 + 2 + 2 + 10, 0)


@pytest.mark.parametrize("events", [[], outage("node-0", 5)])
def test_a_terminal_leaves_at_its_deadline_though_its_node_cannot_cancel(events):
    site = plain({"cancels_running": False}, events=events)
    simulation = Simulation(scripted(site, time=[0, 20], work=30, deadline=2))
    simulation.step()
    simulation.step(0)
    state = simulation.controller.site
    assert (state.totals.by_outcome()["missed"], state.totals.by_outcome()["failed"]) == (1, 0)


@pytest.mark.parametrize(("declared", "refusals"), [(True, 1), (False, 0)])
def test_a_node_limits_its_work_only_if_the_work_is_declared(declared, refusals):
    slow = [{"at_s": 0.1, "node": "node-0", "action": "slow", "factor": 0.01}]
    site = plain({"queue_limit_s": 15}, events=slow, slot_s=50)
    site = changed(site, tasks={"work_declared": declared})
    assert play(scripted(site, time=[0, 12], work=10))[0].refusals == refusals


def test_a_simulated_site_may_have_more_services_than_a_daemon_allows():
    site = plain(services=[{"name": f"service-{i}"} for i in range(1500)])
    assert play(scripted(site, time=[0], service=1499))[0].drop_rate == 0


def test_the_health_rules_set_aside_a_node_that_fails_tasks_before_it_is_silent():
    site = plain(nodes=[{"speed_hz": 100}, {"speed_hz": 10}], events=outage("node-0", 10.1))
    times = [10.2, 10.3, 10.4, 10.5, 11.5, 12.5]  # reports come at whole seconds
    figures, tasks = play(scripted(site, time=times), "greedy")
    assert (tasks["node"].tolist(), figures.drop_rate) == ([0, 0, 0, 0, 1, 0], 0)


def test_undeclared_work_and_speeds_are_estimated_from_run_times():
    fields = {
        "tasks": {"size_bytes": {"low": 1, "high": 9}, "cycles_per_byte": 1, "deadline_s": 4},
        "links": {"uplink_bits_per_s": 1e6},
        "duration_s": 600,
        "arrivals": {"rate_per_s": 2},
    }
    nodes = [{"speed_hz": 2}, {"speed_hz": 4}, {"speed_hz": 12}]
    declared = plain(terminal={"cpu": "shares"}, nodes=nodes, **fields)
    hidden = {"speed_declared": False}
    site = changed(declared, tasks={"work_declared": False}, nodes=hidden, terminals=hidden)
    simulation = Simulation(Run(site))
    figures = simulation.play(load_policy("lookahead").policy)
    estimate = simulation.controller.site.run_times.estimate("default", False)
    run_s = {
        name: estimate.work.curve.cycles(6.0) / speed.measured_hz
        for (_, name), speed in estimate.speeds.items()
    }
    expected = {"node-0": 3, "node-1": 1.5, "node-2": 0.5}
    assert {name: run_s[name] for name in expected} == pytest.approx(expected, rel=0.1)
    told = play(Run(declared), "lookahead")[0]
    assert figures.decisions_sha256 != told.decisions_sha256
    assert figures.drop_rate == pytest.approx(told.drop_rate, abs=0.02)


def test_real_work_differs_from_declared_by_the_work_error():
    _, tasks = play(built_in(duration_s=4, tasks={"work_error": 0.3}), "greedy")
    ratio = tasks["real_cycles"] / tasks["work_cycles"]
    assert ratio.mean() == pytest.approx(1, abs=0.01)
    assert np.log(ratio).std() == pytest.approx(0.3, abs=0.01)


@pytest.mark.parametrize(
    ("pattern", "low", "high"), [("periodic", 0, 0.1), ("poisson", 0.8, 1.2), ("bursty", 10, 200)]
)
def test_arrival_patterns_keep_the_rate_and_differ_in_dispersion(pattern, low, high):
    run = built_in(duration_s=60, arrivals={"pattern": pattern})
    times = np.concatenate([chunk["arrival_s"] for chunk in chunks(run.scenario, 0)])
    counts = np.bincount((times / 0.1).astype(int))
    assert np.all(np.diff(times) >= 0)
    assert counts.mean() == pytest.approx(250, rel=0.06)
    assert low <= counts.var() / counts.mean() <= high


def test_drawn_services_reach_their_fraction_of_the_nodes_and_every_node():
    scenario = changed(with_nodes(built_in().scenario, 20), eligibility=0.2)
    nodes = site_nodes(scenario, seed=3)
    assert [node.speed_hz for node in nodes[8:16]] == [node.speed_hz for node in nodes[:8]]
    assert all(node.services for node in nodes)
    for service in scenario.services:
        assert 4 <= sum(service.name in node.services for node in nodes) <= 8


@pytest.mark.parametrize("policy", ["greedy", "d3qn"])
def test_neither_the_time_scale_nor_the_order_of_nodes_matters(policy):
    scenario = built_in(duration_s=2).scenario
    usual = play(Run(scenario), policy)[0]
    slow = play(Run(slowed(scenario, 1000)), policy)[0]
    reordered = play(Run(changed(scenario, nodes=scenario.each_node[::-1])), policy)[0]
    assert slow.mean_delay_s == pytest.approx(1000 * usual.mean_delay_s, rel=0.02)
    assert slow.energy_j_per_task == pytest.approx(usual.energy_j_per_task, rel=0.02)
    assert slow.drop_rate == pytest.approx(usual.drop_rate, abs=0.005)
    assert reordered.drop_rate == pytest.approx(usual.drop_rate, abs=0.005)


@pytest.mark.parametrize(
    ("rule", "drop_rate"), [("random", 0.377), ("least-loaded", 0.420), ("greedy", 0.306)]
)
def test_the_rules_agree_with_an_independent_prototype(rule, drop_rate):
    assert play(built_in(), rule)[0].drop_rate == pytest.approx(drop_rate, abs=0.02)


def test_tuning_lowers_the_cost_and_leaves_given_parameters_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("OFFRAMP_CACHE_DIR", str(tmp_path))
    run = built_in(duration_s=2)
    best = tuned(load_policy("priced"), run)
    assert simulate(run, best.policy).cost < 0.7 * play(run, "priced")[0].cost
    assert tuned(load_policy("priced"), run.with_seed(7)).name == best.name
    assert len(list(tmp_path.glob("tuning/*"))) == 1
    assert tuned(load_policy("priced,a=1"), run).name == "priced,a=1.0"
